"""Running a `Schedule` from Python, on data that the device never holds whole.

The plan is that of `chunked`. Each pass is one compiled function of a chunk, and Python calls it:

    read chunk i + 1 on a thread  |  compute chunk i  |  write out what chunk i - 1 left

Read `runner` first. `host` has the arrays that stay off the device.
"""
