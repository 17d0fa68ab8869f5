"""The folder of block files: their names, and finding and verifying them, which may block."""

import contextlib
import logging
import os
import re
from binascii import hexlify
from collections.abc import Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_64

from kvcached.abc import Address, FormatError, StartupError, StoredBlock
from kvcached.errors import NewerFormat
from kvcached.wire import kvb

logger = logging.getLogger(__name__)

_NAME = re.compile(rb"[0-9a-f]{16}-[0-9]+(?:\.([1-9][0-9]{0,17}))?\.kvb")
_CHUNK_BYTES = 4 << 20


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

    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        vouched = set()  # hashes, which take a third of the paths' memory
        for block in known:
            path = self.file(block.meta.address, block.location)
            try:
                whole = os.lstat(path).st_size == kvb.file_bytes(block.meta.size)
            except OSError:
                continue
            if whole and hash(path) not in vouched:
                vouched.add(hash(path))
                yield block
        useless, unreadable = [], 0
        with os.scandir(self._prefix) as entries:
            for entry in entries:
                if hash(entry.path) in vouched or not (name := _NAME.fullmatch(entry.name)):
                    continue
                try:
                    if entry.is_file(follow_symlinks=False):
                        yield self._identify(entry.path, int(name[1] or 0))
                except NewerFormat as error:
                    raise StartupError(
                        f"{os.fsdecode(entry.path)} is from a newer release ({error}): "
                        "upgrade kvcached, or choose another ssd_dir"
                    ) from None
                except FormatError:
                    useless.append(entry.name)
                except OSError:
                    unreadable += 1
        # Only now is it certain that no newer release owns this folder.
        self._discard(useless)
        if unreadable:
            logger.warning("cannot read %d block files in %s; left alone", unreadable, self.path)

    def block_paths(self) -> Iterator[bytes]:
        """Every file that is named as a block's."""
        with os.scandir(self._prefix) as entries:
            for entry in entries:
                if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    yield entry.path

    def verify(self, path: bytes) -> StoredBlock:
        """Read all of one of `block_paths` from the disk. Raises `FormatError` or `OSError`."""
        name = _NAME.fullmatch(os.path.basename(path))
        assert name
        with open(path, "rb") as file:
            # What the page cache holds says nothing about the disk.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            block = self._identify(path, int(name[1] or 0))
            file.seek(kvb.HEADER_BYTES)
            digest = xxh3_64()
            for start in range(0, block.meta.size, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, block.meta.size - start)))
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if digest.intdigest() != block.meta.checksum:
            raise FormatError("the block does not match its checksum")
        return block

    def _identify(self, path: bytes, location: int) -> StoredBlock:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead into the payload
            meta = kvb.unpack_header(os.read(fd, kvb.HEADER_BYTES))
            status = os.fstat(fd)
        finally:
            os.close(fd)
        if status.st_size != kvb.file_bytes(meta.size) or path != self.file(meta.address, location):
            raise FormatError("the file's length or name does not match its header")
        return StoredBlock(meta, location, status.st_mtime_ns)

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


def fsync(path: bytes | Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
