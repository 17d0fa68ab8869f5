"""A lock for each session, which the kernel drops when the client's process is gone.

It works across containers, where a process id would not, and outlives the daemon if its file does.
"""

import fcntl
import os
import struct

import trio

_FLOCK = struct.Struct("hhqqi4x")
_FIRST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 1.0


class SessionLocks:
    def __init__(self, fd: int) -> None:
        """A session's lock is on the byte of this file that its number names."""
        self._fd = fd

    def take(self, session: int) -> int:
        """A descriptor that holds the lock until its last copy, anywhere, is closed."""
        fd = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_CLOEXEC)
        try:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, session, 1, 0))
        except OSError:
            os.close(fd)
            raise
        return fd

    def is_held(self, session: int) -> bool:
        probe = _FLOCK.pack(fcntl.F_WRLCK, 0, session, 1, 0)
        kind: int = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, probe))[0]
        return kind != fcntl.F_UNLCK

    async def wait_released(self, session: int) -> None:
        # The kernel offers no event for this, and a process may leave thousands to wait for.
        seconds = _FIRST_POLL_SECONDS
        while self.is_held(session):
            await trio.sleep(seconds)
            seconds = min(1.5 * seconds, _LONGEST_POLL_SECONDS)
