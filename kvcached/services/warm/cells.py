"""The ledger's file, and the decision whether the arena beside it can be used again."""

import contextlib
import fcntl
import logging
import os
import stat
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvcached.errors import FormatError, NewerFormat, StartupError
from kvcached.libc import hugetlb_page_bytes
from kvcached.services.runtime.process import collector_paused
from kvcached.services.warm.huge_file import HugeFile
from kvcached.wire import ledger
from kvcached.wire.ledger import CELL_BYTES, Cell, SlideCell

logger = logging.getLogger(__name__)

SUFFIX = ".ledger"
_READ_BYTES = 1 << 20

Found = list[tuple[int, Cell]]


class CellFile:
    """Open this before the arena: if they cannot be trusted together, it removes both.

    Removing the arena, unlike emptying it, leaves the last daemon's clients a file of their own.
    """

    def __init__(self, arena_path: Path, arena_bytes: int, *, may_resize: bool = False) -> None:
        """`may_resize` says that the RAM plugin keeps its file's bytes, and never shortens it."""
        self.recorded_bytes = arena_bytes
        """The size of the arena that the cells describe."""
        self.arena_path, self._path = arena_path, Path(f"{arena_path}{SUFFIX}")
        self._unused = array("I")
        self._end = 1
        self._huge: HugeFile | None = None
        self.found: Found = []
        """Each cell in use, with its number, as the last daemon left it."""
        self.slide: SlideCell | None = None
        """The move that it died in."""
        self._slide_cell = 0
        self.is_reused = False
        """Whether the arena is the one that the last daemon left."""
        try:
            arena_path.parent.mkdir(parents=True, exist_ok=True)
            self.fd = self._open_locked()
            try:
                if page_bytes := hugetlb_page_bytes(self.fd):
                    self._huge = HugeFile(self.fd, page_bytes)
                self._adopt(arena_path, arena_bytes, may_resize)
                # Set aside now, so that a full file system cannot cost a moving block its safety.
                self._slide_cell = self._slide_cell or self.add([ledger.UNUSED])[0]
            except BaseException:
                self.close()
                raise
        except BlockingIOError:
            problem = f"another daemon is using {arena_path}: stop it, or change kv.ram_path"
            raise StartupError(problem) from None
        except NewerFormat as error:
            problem = f"cannot use {self._path}: {error}; upgrade kvcached, or change kv.ram_path"
            raise StartupError(problem) from None
        except OSError as error:
            fix = "raise vm.nr_hugepages" if self._huge else "set kv.ram_path to a file on tmpfs"
            raise StartupError(f"cannot use {arena_path} ({error.strerror}): {fix}") from None

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if self._huge:
            self._huge.unmap()
        if fd >= 0:
            os.close(fd)

    def is_in_place(self) -> bool:
        """Whether the next daemon would find this file, and an arena beside it."""
        try:
            is_same = os.path.samestat(self._path.lstat(), os.fstat(self.fd))
        except OSError:
            return False
        return is_same and os.path.exists(self.arena_path)

    def arena_status(self) -> os.stat_result | None:
        with contextlib.suppress(OSError):
            return self.arena_path.lstat()
        return None

    def remove_orphaned_arena(self, ours: os.stat_result | None) -> None:
        """Without its ledger, the next daemon could not tell it from another program's file."""
        found = self.arena_status()
        if ours and found and os.path.samestat(ours, found):
            with contextlib.suppress(OSError):
                self.arena_path.unlink()

    def add(self, cells: Iterable[bytes]) -> list[int]:
        """Write cells and return their numbers; or write none and raise `OSError`."""
        numbers: list[int] = []
        for cell in cells:
            number = self._unused[-1] if self._unused else self._end
            try:
                self._write(cell, number * CELL_BYTES)
            except OSError:
                self.remove(numbers)
                raise
            if self._unused:
                self._unused.pop()
            else:
                self._end += 1
            numbers.append(number)
        return numbers

    def replace(self, number: int, cell: bytes) -> None:
        # Overwriting needs no space; and a stale cell costs only a failed check at start-up.
        with contextlib.suppress(OSError):
            self._write(cell, number * CELL_BYTES)

    def record_size(self, arena_bytes: int) -> None:
        """Call once the arena has this size, and no block lies past it."""
        if arena_bytes != self.recorded_bytes:
            self.replace(0, ledger.pack_header(arena_bytes))
            self.recorded_bytes = arena_bytes

    def record_slide(self, slide: SlideCell | None) -> None:
        self.replace(self._slide_cell, slide.pack() if slide else ledger.UNUSED)

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.replace(number, ledger.UNUSED)
            self._unused.append(number)

    def _write(self, cell: bytes, offset: int) -> None:
        if self._huge and self.fd >= 0:
            self._huge.write(cell, offset)
        else:
            os.pwrite(self.fd, cell, offset)

    def _open_locked(self) -> int:
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _check_is_ours(self._path, os.fstat(fd))
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _adopt(self, arena_path: Path, arena_bytes: int, may_resize: bool) -> None:
        try:
            arena = arena_path.lstat()
            _check_is_ours(arena_path, arena)
        except FileNotFoundError:
            arena = None
        self._refuse_others_files(arena)
        try:
            recorded_bytes = ledger.unpack_header(os.pread(self.fd, CELL_BYTES, 0))
            if recorded_bytes != arena_bytes and not may_resize:
                raise FormatError(f"kv.ram_gib has changed from {recorded_bytes / 2**30:g}")
            if arena is None or arena.st_size < recorded_bytes:
                raise FormatError("the arena is missing or cut short")
            with collector_paused():
                self.found = list(self._read())
            self.is_reused, self.recorded_bytes = True, recorded_bytes
        except NewerFormat:
            raise
        except FormatError as error:
            if arena or os.fstat(self.fd).st_size:
                logger.warning("starting with empty RAM, as %s does not fit: %s", self._path, error)
            arena_path.unlink(missing_ok=True)
            os.ftruncate(self.fd, 0)
            self._write(ledger.pack_header(arena_bytes), 0)
            self._unused, self._end, self.slide, self._slide_cell = array("I"), 1, None, 0

    def _refuse_others_files(self, arena: os.stat_result | None) -> None:
        """The ledger is written first, so only a ledger proves the file beside it an arena."""
        start = os.pread(self.fd, _READ_BYTES, 0)
        if self._huge and not start.strip(b"\0"):
            start = b""  # The last daemon died between claiming a page and writing to it.
        if start and not ledger.is_ledger(start):
            raise StartupError(f"{self._path} is not a ledger: move it, or change kv.ram_path")
        if arena and arena.st_size and not start:
            self._path.unlink()
            raise StartupError(
                f"{self.arena_path} is not an arena with its ledger: remove it if it was one, "
                "or change kv.ram_path"
            )

    def _read(self) -> Iterator[tuple[int, Cell]]:
        while chunk := os.pread(self.fd, _READ_BYTES, self._end * CELL_BYTES):
            if chunk == ledger.UNUSED * (count := len(chunk) // CELL_BYTES):
                # On hugetlbfs the file may end in a gigabyte of these.
                self._unused.extend(range(self._end, self._end + count))
                self._end += count
                continue
            for start in range(0, len(chunk), CELL_BYTES):
                cell = ledger.unpack_cell(chunk[start : start + CELL_BYTES])
                if isinstance(cell, SlideCell):
                    if self.slide:
                        raise FormatError("two blocks cannot have been moving at once")
                    self.slide, self._slide_cell = cell, self._end
                elif cell:
                    yield self._end, cell
                else:
                    self._unused.append(self._end)
                self._end += 1


def _check_is_ours(path: Path, status: os.stat_result) -> None:
    # /dev/shm is open to every user, and whoever owns these files can change any block.
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
        raise StartupError(
            f"{path} is not a plain file of this user: move it, or change kv.ram_path"
        )
