"""File operations on threads, for where io_uring is refused."""

import errno
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import trio

from kvcached.backends.ssd.engine import FILE_MODE, MAX_UNLINKS, Transfer
from kvcached.wire.kvb import HEADER_BYTES, pack_header

# Fewer than io_uring's, because every thread competes with the event loop for the GIL.
_READ_THREADS = 16
_WRITE_THREADS = 8
# A thread serves one call for this long before other calls get their turn.
_TURN_SECONDS = 0.01

_Job = TypeVar("_Job")


class ThreadEngine:
    def __init__(self, folder_fd: int) -> None:
        self._folder_fd = folder_fd
        self._reads = trio.CapacityLimiter(_READ_THREADS)
        self._writes = trio.CapacityLimiter(_WRITE_THREADS)
        self._unlinks = trio.CapacityLimiter(MAX_UNLINKS)

    async def run(self) -> None:
        await trio.sleep_forever()

    async def read(self, transfers: Sequence[Transfer]) -> None:
        await _share_out(transfers, self._transfer, self._reads)

    async def write(self, transfers: Sequence[Transfer]) -> None:
        await _share_out(transfers, self._transfer, self._writes)

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        errors = [0] * len(names)

        def unlink(position: int, _header: memoryview) -> None:
            try:
                os.unlink(names[position], dir_fd=self._folder_fd)
            except OSError as error:
                errors[position] = error.errno or errno.EIO

        await _share_out(range(len(names)), unlink, self._unlinks)
        return errors

    def close(self) -> None:
        pass

    def _transfer(self, transfer: Transfer, header: memoryview) -> None:
        try:
            fd = os.open(transfer.name, transfer.flags, FILE_MODE, dir_fd=self._folder_fd)
            transfer.opened = True
            try:
                if transfer.flags & os.O_WRONLY:
                    header[:] = pack_header(transfer.lease.meta)
                    result = os.writev(fd, [header, transfer.lease.pages])
                else:
                    result = os.readv(fd, [header, transfer.lease.pages])
            finally:
                os.close(fd)
        except OSError as error:
            result = -(error.errno or errno.EIO)
        transfer.finish(result, header)


async def _share_out(
    jobs: Iterable[_Job], do: Callable[[_Job, memoryview], None], limiter: trio.CapacityLimiter
) -> None:
    waiting = deque(jobs)

    def take_turn() -> None:
        header = memoryview(mmap.mmap(-1, HEADER_BYTES))
        end = time.monotonic() + _TURN_SECONDS
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            do(job, header)
            if time.monotonic() > end:
                return

    async def work() -> None:
        while waiting:
            await trio.to_thread.run_sync(take_turn, limiter=limiter)

    async with trio.open_nursery() as nursery:
        for _ in range(min(len(waiting), int(limiter.total_tokens))):
            nursery.start_soon(work)
