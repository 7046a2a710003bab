"""Running a `Schedule` from Python, on data that the device never holds whole.

The plan is that of `chunked`. Each pass is one compiled function of a chunk, and Python calls it:

    read chunk i + 1 on a thread  |  compute chunk i  |  write out what chunk i - 1 left

Read `runner` first. `sources` reads the user's arrays, and `host` keeps what passes store.
"""
