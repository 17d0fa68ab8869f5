"""The folder of block files: their names, and finding and verifying them, which may block."""

import contextlib
import logging
import os
import re
from binascii import hexlify
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from xxhash import xxh3_64

from kvcached.abc import Address, FormatError, StartupError, StoredBlock
from kvcached.errors import NewerFormat
from kvcached.wire import kvb

logger = logging.getLogger(__name__)

_NAME = re.compile(rb"[0-9a-f]{16}-[0-9]+(\.[1-9][0-9]{0,17})?\.kvb")
_CHUNK_BYTES = 4 << 20
_STATS_AT_ONCE = 256
_HEADERS_AT_ONCE = 128


def name_of(address: Address, location: int) -> bytes:
    digest, layer = address
    if location:
        return b"%s-%d.%d.kvb" % (hexlify(digest[:8]), layer, location)
    return b"%s-%d.kvb" % (hexlify(digest[:8]), layer)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._prefix = os.fsencode(self.path) + b"/"

    def file(self, address: Address, location: int) -> bytes:
        return self._prefix + name_of(address, location)

    def recover(self, known: Iterable[StoredBlock], folder_fd: int) -> Iterator[StoredBlock]:
        vouched = set()  # hashes, which take a third of the names' memory
        known = iter(known)
        while batch := list(islice(known, _STATS_AT_ONCE)):
            names = [name_of(block.meta.address, block.location) for block in batch]
            for block, name, length in zip(batch, names, _lengths(names, folder_fd), strict=True):
                if length == kvb.file_bytes(block.meta.size) and hash(name) not in vouched:
                    vouched.add(hash(name))
                    yield block
        useless, unreadable = [], 0
        others = self._names(lambda name: hash(name) not in vouched)
        while names := list(islice(others, _HEADERS_AT_ONCE)):
            for name, found in zip(names, _identify_all(names, folder_fd), strict=True):
                if isinstance(found, StoredBlock):
                    yield found
                elif isinstance(found, NewerFormat):
                    raise StartupError(
                        f"{self.path / os.fsdecode(name)} is from a newer release ({found}): "
                        "upgrade kvcached, or choose another ssd_dir"
                    )
                elif isinstance(found, FormatError):
                    useless.append(name)
                else:
                    unreadable += 1
        # Only now is it certain that no newer release owns this folder.
        self._discard(useless)
        if unreadable:
            logger.warning("cannot read %d block files in %s; left alone", unreadable, self.path)

    def block_paths(self) -> Iterator[bytes]:
        """Every file that is named as a block's."""
        return (self._prefix + name for name in self._names(bool))

    def verify(self, path: bytes) -> StoredBlock:
        """Read all of one of `block_paths` from the disk. Raises `FormatError` or `OSError`."""
        with open(path, "rb") as file:
            # What the page cache holds says nothing about the disk.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            block = _identify(os.path.basename(path), file.fileno())
            file.seek(kvb.HEADER_BYTES)
            digest = xxh3_64()
            for start in range(0, block.meta.size, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, block.meta.size - start)))
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if digest.intdigest() != block.meta.checksum:
            raise FormatError("the block does not match its checksum")
        return block

    def _names(self, is_wanted: Callable[[bytes], bool]) -> Iterator[bytes]:
        with os.scandir(self._prefix) as entries:
            for entry in entries:
                name = entry.name
                if (
                    is_wanted(name)
                    and _NAME.fullmatch(name)
                    and entry.is_file(follow_symlinks=False)
                ):
                    yield name

    def _discard(self, names: list[bytes]) -> None:
        removed = 0
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self._prefix + name)
                removed += 1
        if names:
            logger.warning(
                "discarded %d of %d .kvb files in %s that have no header (Cognitora's), "
                "are damaged or were cut short",
                removed,
                len(names),
                self.path,
            )


def _lengths(names: list[bytes], folder_fd: int) -> list[int]:
    lengths = []
    for name in names:
        try:
            lengths.append(os.lstat(name, dir_fd=folder_fd).st_size)
        except OSError:
            lengths.append(0)
    return lengths


def _identify_all(names: list[bytes], folder_fd: int) -> list[StoredBlock | Exception]:
    """Headers are not in the page cache, so the disk is asked for all before one is awaited."""
    found: dict[bytes, StoredBlock | Exception] = {}
    opened: dict[bytes, int] = {}
    try:
        for name in names:
            try:
                opened[name] = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder_fd)
                os.posix_fadvise(opened[name], 0, kvb.HEADER_BYTES, os.POSIX_FADV_WILLNEED)
            except OSError as error:
                found[name] = error
        for name, fd in opened.items():
            try:
                found[name] = _identify(name, fd)
            except (OSError, FormatError) as error:
                found[name] = error
    finally:
        for fd in opened.values():
            os.close(fd)
    return [found[name] for name in names]


def _identify(name: bytes, fd: int) -> StoredBlock:
    meta, status = kvb.unpack_header(os.read(fd, kvb.HEADER_BYTES)), os.fstat(fd)
    _, *suffix, _ = name.split(b".")
    location = int(suffix[0]) if suffix else 0
    if status.st_size != kvb.file_bytes(meta.size) or name != name_of(meta.address, location):
        raise FormatError("the file's length or name does not match its header")
    return StoredBlock(meta, location, status.st_mtime_ns)


def fsync(path: bytes | Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
