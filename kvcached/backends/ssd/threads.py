"""File operations on threads, for where io_uring is refused or the native extension is absent."""

import errno
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Sequence

import trio

from kvcached.abc import LeaseRun, checksum
from kvcached.backends.ssd.engine import FILE_MODE, MAX_UNLINKS, Outcome
from kvcached.wire import kvb
from kvcached.wire.meta import size_in

# Fewer than io_uring's, because every thread competes with the event loop for the GIL.
_READ_THREADS = 16
_WRITE_THREADS = 8


class ThreadEngine:
    """A thread serves one call for `turn_seconds`, and then other calls get their turn."""

    def __init__(self, folder_fd: int, turn_seconds: float = 0.01) -> None:
        self._folder_fd = folder_fd
        self._turn_seconds = turn_seconds
        self._reads = trio.CapacityLimiter(_READ_THREADS)
        self._writes = trio.CapacityLimiter(_WRITE_THREADS)
        self._unlinks = trio.CapacityLimiter(MAX_UNLINKS)

    async def run(self) -> None:
        await trio.sleep_forever()

    async def transfer(self, names: Sequence[bytes], flags: int, run: LeaseRun) -> Outcome:
        checksums, opened, writes = [0] * len(names), [False] * len(names), flags & os.O_WRONLY

        def transfer(position: int, header: memoryview) -> int:
            meta, pages = run.metas[position], run.pages[position]
            fd = os.open(names[position], flags, FILE_MODE, dir_fd=self._folder_fd)
            opened[position] = True
            try:
                if writes:
                    header[:] = kvb.header_around(meta)
                moved = (os.writev if writes else os.readv)(fd, [header, pages])
            finally:
                os.close(fd)
            if moved != len(header) + len(pages):
                return errno.ENOSPC if writes else errno.ENODATA
            if not writes:
                if not kvb.describes(header, meta):
                    return errno.EBADMSG
                checksums[position] = checksum(pages[: size_in(meta)])
            return 0

        limiter = self._writes if writes else self._reads
        return Outcome(await self._share_out(len(names), transfer, limiter), checksums, opened)

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        def unlink(position: int, _header: memoryview) -> int:
            os.unlink(names[position], dir_fd=self._folder_fd)
            return 0

        return await self._share_out(len(names), unlink, self._unlinks)

    def close(self) -> None:
        pass

    async def _share_out(
        self, count: int, do: Callable[[int, memoryview], int], limiter: trio.CapacityLimiter
    ) -> list[int]:
        """Call `do` for each position, with a page for its header. Returns 0 or an errno each."""
        waiting, errors = deque(range(count)), [0] * count

        def take_turn() -> None:
            header = memoryview(mmap.mmap(-1, kvb.HEADER_BYTES))
            end = time.monotonic() + self._turn_seconds
            while True:
                try:
                    position = waiting.popleft()
                except IndexError:
                    return
                try:
                    errors[position] = do(position, header)
                except OSError as error:
                    errors[position] = error.errno or errno.EIO
                if time.monotonic() > end:
                    return

        async def work() -> None:
            while waiting:
                await trio.to_thread.run_sync(take_turn, limiter=limiter)

        async with trio.open_nursery() as nursery:
            for _ in range(min(count, int(limiter.total_tokens))):
                nursery.start_soon(work)
        return errors
