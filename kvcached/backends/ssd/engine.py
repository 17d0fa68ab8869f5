"""What the two I/O engines have in common."""

import errno
import os
from collections.abc import Sequence
from typing import Protocol

import attrs

from kvcached.abc import Lease
from kvcached.wire import kvb

# Operations in flight at once. Each kind has its own bound, so spills never queue ahead of reads.
MAX_READS = 64
MAX_WRITES = 16
MAX_UNLINKS = 2

FILE_MODE = 0o600
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@attrs.define
class Transfer:
    """One whole file to read or write: open, move the header and the block, close."""

    name: bytes
    flags: int
    lease: Lease
    pages_at: int
    """The address of the lease's memory."""
    opened: bool = False
    error: int = errno.ECANCELED

    def finish(self, result: int, header: memoryview) -> None:
        """Record the outcome: a count of bytes or `-errno`."""
        writing = self.flags & os.O_WRONLY
        if result < 0:
            self.error = -result
        elif result != kvb.file_bytes(self.lease.meta.size):
            self.error = errno.ENOSPC if writing else errno.ENODATA
        elif writing or kvb.describes(header, self.lease.meta):
            self.error = 0
        else:
            self.error = errno.EBADMSG


class Engine(Protocol):
    """Works on one folder's files off the event loop. No call returns while its work goes on."""

    async def run(self) -> None: ...

    async def read(self, transfers: Sequence[Transfer]) -> None: ...

    async def write(self, transfers: Sequence[Transfer]) -> None: ...

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        """For each name, 0 or an errno."""

    def close(self) -> None: ...
