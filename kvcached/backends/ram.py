"""`ram_backend = "shm"`: the RAM tier as one prefaulted piece of shared memory."""

import contextlib
import errno
import os
from pathlib import Path

from kvcached.abc import RamStorage, StorageSettings
from kvcached.block import PAGE_BYTES
from kvcached.errors import StartupError
from kvcached.libc import (
    HUGE_PAGE_BYTES,
    fill_with_huge_pages,
    map_for_huge_pages,
    memory_file,
    populate,
)

_MIB = 1 << 20
# Slower than this, the kernel is defragmenting memory, and the start would wait too long.
_HUGE_PAGE_BYTES_PER_SECOND = 512 * _MIB


class SharedMemory(RamStorage):
    """A nameless file, or the start of the file at `ram_path`, whose bytes it keeps."""

    def __init__(self, settings: StorageSettings) -> None:
        size, path = settings.capacity_bytes, settings.path
        missing = size - (path.stat().st_blocks * 512 if path and os.path.exists(path) else 0)
        if missing > (available := available_memory()):
            raise StartupError(
                f"kv.ram_gib asks for {size // _MIB} MiB and only {available // _MIB} MiB of "
                "memory is available: lower it, or give the daemon more"
            )
        self._fd = (
            _open_lasting(path, size, missing) if path else memory_file("kvcached-arena", size)
        )
        try:
            # Never shorter: that would kill whichever client of the last daemon reads past the end.
            if (length := os.fstat(self._fd).st_size) < size:
                os.ftruncate(self._fd, size)
            self._buffer = map_for_huge_pages(self._fd, size)
            if missing >= HUGE_PAGE_BYTES:
                new = self._buffer[(size - missing) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES :]
                fill_with_huge_pages(new, 1 + missing / _HUGE_PAGE_BYTES_PER_SECOND)
            # Claiming every page now turns a later SIGBUS into an error here.
            if missing > 0 or length != size:
                os.posix_fallocate(self._fd, 0, size)
        except OSError as error:
            if path and missing == size:
                os.ftruncate(self._fd, 0)
            os.close(self._fd)
            raise StartupError(
                f"cannot allocate {size // _MIB} MiB for the RAM tier ({error.strerror}): "
                "lower kv.ram_gib"
            ) from None
        # Pages that exist are mapped far faster by reading, and come out writable all the same.
        if populate(self._buffer, 0, size, write=missing > 0) == errno.EINVAL:
            bytes(self._buffer[::PAGE_BYTES])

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
        if missing > (free := space.f_bavail * space.f_frsize):
            raise StartupError(
                f"kv.ram_gib asks for {size // _MIB} MiB and the file system of kv.ram_path "
                f"({path}) has {free // _MIB} MiB free: lower it, or enlarge the mount"
            )
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
    except OSError as error:
        raise StartupError(
            f"cannot use kv.ram_path ({path}): {error.strerror}; choose a writable tmpfs"
        ) from None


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
