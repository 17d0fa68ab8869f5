"""What the two I/O engines have in common."""

import errno
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvcached.abc import LeaseRun

# Operations in flight at once. Each kind has its own bound, so spills never queue ahead of reads.
MAX_READS = 64
MAX_WRITES = 16
# With `discard`, each waits for the disk, and a full SSD writes no faster than it deletes.
MAX_UNLINKS = 8

FILE_MODE = 0o600
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Outcome(NamedTuple):
    """What became of each file of a call."""

    errors: list[int]
    """0 or an errno: ENODATA for a file that is cut short, and EBADMSG for a wrong header."""
    checksums: list[int]
    """Of the blocks that were read."""
    opened: list[bool]


class Engine(Protocol):
    """Works on one folder's files off the event loop. No call returns while its work goes on."""

    async def run(self) -> None: ...

    async def transfer(self, names: Sequence[bytes], flags: int, run: LeaseRun) -> Outcome:
        """Open each file, move its header and its block, and close it. O_WRONLY means write."""

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        """For each name, 0 or an errno."""

    def close(self) -> None: ...
