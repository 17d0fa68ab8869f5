"""Keeping a new daemon out while the kernel still works for a dead one.

A read through io_uring can outlive its process. With warm RAM it would then land in a slot that
the next daemon has reused. So each ring holds a lock on the folder, which goes only with the ring.
"""

import contextlib
import fcntl
import os
import struct
import time
from pathlib import Path

from kvcached.abc import StartupError

_FLOCK = struct.Struct("hhqqi4x")
_WAIT_SECONDS = 10
_POLL_SECONDS = 0.01


def take(folder_fd: int) -> int:
    """A new descriptor that holds the lock, for a ring to register."""
    fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder_fd)
    _call(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
    return fd


def drop(fd: int) -> None:
    """For a ring with nothing in flight, which the kernel would take a moment to free."""
    _call(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
    os.close(fd)


def await_release(folder_fd: int, path: Path) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while _call(folder_fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK:
        if time.monotonic() > deadline:
            raise StartupError(
                f"the last daemon's reads and writes in {path} have not ended after "
                f"{_WAIT_SECONDS} s: its disk has stalled, so mend it or choose another ssd_dir"
            )
        time.sleep(_POLL_SECONDS)


def _call(fd: int, command: int, kind: int) -> int:
    with contextlib.suppress(OSError):  # Some network file systems have no such locks.
        return int(_FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind, 0, 0, 0, 0)))[0])
    return fcntl.F_UNLCK
