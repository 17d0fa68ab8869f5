"""`ram_backend = "shm"`: the RAM tier as one prefaulted piece of shared memory."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from kvcached.abc import RamStorage, StorageSettings
from kvcached.backends import numa
from kvcached.block import PAGE_BYTES
from kvcached.errors import StartupError
from kvcached.libc import (
    HUGE_PAGE_BYTES,
    ask_for_huge_pages,
    fill_with_huge_pages,
    hugetlb_page_bytes,
    map_for_huge_pages,
    memory_file,
    populate,
)

_MIB = 1 << 20
# Slower than this, the kernel is defragmenting memory, and the start would wait too long.
_HUGE_PAGE_BYTES_PER_SECOND = 512 * _MIB
# Small, because each holds up a stop, and the process's calls to mmap.
_PIECE_BYTES = 32 * _MIB


class SharedMemory(RamStorage):
    """A nameless file, or the start of the file at `ram_path`, whose bytes it keeps."""

    def __init__(self, settings: StorageSettings) -> None:
        size, path = self._size, self._path = settings.capacity_bytes, settings.path
        self._hugetlb_bytes = hugetlbfs_page_bytes(path.parent) if path else 0
        file_bytes = size + -size % (self._hugetlb_bytes or 1)
        held = path.stat().st_blocks * 512 if path and os.path.exists(path) else 0
        missing = self._missing = file_bytes - held
        self._is_new = not held
        # The pool of hugetlbfs is set aside, and the mapping fails if that is short.
        if not self._hugetlb_bytes and missing > (available := available_memory()):
            raise StartupError(
                f"kv.ram_gib asks for {size // _MIB} MiB and only {available // _MIB} MiB of "
                "memory is available: lower it, or give the daemon more"
            )
        self._fd = (
            _open_lasting(path, size, missing) if path else memory_file("kvcached-arena", size)
        )
        try:
            # Never shorter: that would kill whichever client of the last daemon reads past the end.
            if (length := os.fstat(self._fd).st_size) < file_bytes:
                os.ftruncate(self._fd, file_bytes)
            self._buffer = map_for_huge_pages(self._fd, size)
        except OSError as error:
            failure = self._give_up(error)
            os.close(self._fd)
            raise failure from None
        ask_for_huge_pages(self._buffer)
        self._may_have_holes = missing > 0 or length != file_bytes
        self._zones = numa.divide(size, self._hugetlb_bytes or HUGE_PAGE_BYTES, numa.nodes())

    def prefault(self, advance: Callable[[int], None]) -> None:
        """Claiming every page now turns a later SIGBUS into an error here."""
        deadline = time.monotonic() + 1 + self._missing / _HUGE_PAGE_BYTES_PER_SECOND
        piece_bytes = max(_PIECE_BYTES, self._hugetlb_bytes)
        try:
            numa.visit(self._zones, piece_bytes, partial(self._claim, deadline), advance)
        except OSError as error:
            raise self._give_up(error) from None

    def _claim(self, huge_pages_until: float, start: int, length: int) -> None:
        is_empty = start + length > self._size - self._missing and not self._hugetlb_bytes
        with self._buffer[start : start + length] as piece:
            if is_empty and time.monotonic() < huge_pages_until:
                fill_with_huge_pages(piece)
            # Pages that exist are mapped far faster by reading, and come out writable all the same.
            failure = populate(piece, 0, length, write=self._missing > 0)
            # Only where it must be: this locks the file, so threads would take turns.
            if self._may_have_holes and (failure or self._missing <= 0):
                os.posix_fallocate(self._fd, start, length)
            if failure == errno.EINVAL:
                bytes(piece[::PAGE_BYTES])

    def _give_up(self, error: OSError) -> StartupError:
        if self._path and self._is_new:
            os.ftruncate(self._fd, 0)
        fix = "lower kv.ram_gib"
        if page := self._hugetlb_bytes:
            count = -(-self._missing // page)
            fix += f", or set aside {count} free huge pages of {page // 1024} KiB (vm.nr_hugepages)"
        return StartupError(
            f"cannot allocate {self._size // _MIB} MiB for the RAM tier ({error.strerror}): {fix}"
        )

    @property
    def numa_nodes(self) -> Mapping[int, range]:
        return {zone.node.number: zone.span for zone in self._zones}

    @property
    def buffer(self) -> memoryview:
        return self._buffer

    @property
    def fd(self) -> int:
        return self._fd

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
            # A view that is still alive unmaps the memory when it goes.
            with contextlib.suppress(BufferError):
                self._buffer.release()


def _open_lasting(path: Path, size: int, missing: int) -> int:
    """The file of a warm arena, with whatever it holds."""
    try:
        space = os.statvfs(path.parent)
        # A mount with no limit has a size of 0.
        if space.f_blocks and missing > (free := space.f_bavail * space.f_frsize):
            raise StartupError(
                f"kv.ram_gib asks for {size // _MIB} MiB and the file system of kv.ram_path "
                f"({path}) has {free // _MIB} MiB free: lower it, or enlarge the mount"
            )
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
    except OSError as error:
        raise StartupError(
            f"cannot use kv.ram_path ({path}): {error.strerror}; choose a writable tmpfs"
        ) from None


def hugetlbfs_page_bytes(folder: Path) -> int:
    """The size of its pages if `folder` is on hugetlbfs, or 0."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(folder, os.O_PATH))
        return hugetlb_page_bytes(fd)
    return 0


def available_memory() -> int:
    """What the kernel can give this process, within its control groups' limits."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, KeyError, ValueError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limits.append(int(fields["MemAvailable:"]) * 1024)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(name), *Path(name).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{group}/{file}").read_text())
                    )
    return min(limits)
