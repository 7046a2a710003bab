"""A source that tells what is read of it."""

import os


class Watched:
    def __init__(self, array, on_read=lambda rows: None):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads, self._on_read = [], on_read

    def __getitem__(self, rows):
        self.reads.append((rows.start, rows.stop))
        self._on_read(rows)
        return self.array[rows]


def open_files_under(folder):
    """Also those that have no name any more."""
    links = (os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd"))
    return [link for link in links if link.startswith(str(folder))]
