"""The folder of block files: their names, and verifying them, which may block."""

import os
import re
from binascii import hexlify
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64

from kvcached.abc import Address, FormatError, StoredBlock
from kvcached.wire import kvb

is_block_name = re.compile(rb"[0-9a-f]{16}-[0-9]+(\.[1-9][0-9]{0,17})?\.kvb").fullmatch
_CHUNK_BYTES = 4 << 20


def name_of(address: tuple[bytes, int], location: int) -> bytes:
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

    def block_paths(self) -> Iterator[bytes]:
        """Every file that is named as a block's."""
        with os.scandir(self._prefix) as entries:
            for entry in entries:
                if is_block_name(entry.name) and entry.is_file(follow_symlinks=False):
                    yield self._prefix + entry.name

    def verify(self, path: bytes) -> StoredBlock:
        """Read all of one of `block_paths` from the disk. Raises `FormatError` or `OSError`."""
        with open(path, "rb") as file:
            # What the page cache holds says nothing about the disk.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            block = identify(os.path.basename(path), file.fileno())
            file.seek(kvb.HEADER_BYTES)
            digest = xxh3_64()
            for start in range(0, block.meta.size, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, block.meta.size - start)))
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if digest.intdigest() != block.meta.checksum:
            raise FormatError("the block does not match its checksum")
        return block


def identify(name: bytes, fd: int) -> StoredBlock:
    """The block in an open file, by its header. Raises `FormatError` or `OSError`."""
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
