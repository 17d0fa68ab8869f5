"""What the drives deliver with nothing of ours in the way: one large file each, all at once."""

import errno
import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from kvcached.block import padded
from kvcached.libc import HUGE_PAGE_BYTES, address_of

_THREADS_PER_DRIVE = 16


class BareDrives:
    """Each call moves `blocks` blocks, split evenly among the drives, and returns its seconds."""

    def __init__(
        self, files: Sequence[int], pool: ThreadPoolExecutor, size: int, blocks: int
    ) -> None:
        self._files = files
        self._pool = pool
        self._size = padded(size)
        self._blocks = blocks
        self._threads = _THREADS_PER_DRIVE * len(files)
        room = mmap.mmap(-1, self._threads * self._size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        with suppress(OSError):  # As the arena has them. Some disks are far slower without.
            room.madvise(mmap.MADV_HUGEPAGE)
        self._memory = memoryview(room)[-address_of(room) % HUGE_PAGE_BYTES :]
        self._memory[:] = os.urandom(len(self._memory))

    def write(self) -> float:
        """To room that was never written, as a new block's is."""
        for fd in self._files:
            os.ftruncate(fd, 0)
            os.posix_fallocate(fd, 0, -(-self._blocks // len(self._files)) * self._size)
        return self._move(os.pwritev)

    def read(self) -> float:
        return self._move(os.preadv)

    def _move(self, call: Callable[[int, list[memoryview], int], int]) -> float:
        def work(thread: int) -> None:
            buffer = self._memory[thread * self._size :][: self._size]
            for block in range(thread, self._blocks, self._threads):
                place, drive = divmod(block, len(self._files))
                if call(self._files[drive], [buffer], place * self._size) != self._size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        began = time.perf_counter()
        list(self._pool.map(work, range(self._threads)))
        return time.perf_counter() - began


@contextmanager
def bare_drives(folders: Sequence[str], size: int, blocks: int) -> Iterator[BareDrives]:
    """The files use O_DIRECT, and have no names, so nothing is left. Raises `OSError`."""
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=f)).fileno() for f in folders]
        for fd in files:
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        pool = stack.enter_context(ThreadPoolExecutor(_THREADS_PER_DRIVE * len(files)))
        yield BareDrives(files, pool, size, blocks)
