"""The one-page header of a `.kvb` block file. `native/src/files/header.rs` repeats it."""

import struct

from kvcached.block import PAGE_BYTES, BlockMeta, checksum, padded
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.meta import pack_meta, unpack_meta
from kvcached.wire.stamps import check_stored_stamp

MAGIC = b"\x89KVB\r\n\x1a\n"
VERSION = 1
HEADER_BYTES = PAGE_BYTES

# Every version keeps the magic, the checksum of the rest of the page and the version where they
# are, so that a newer file can be told from a damaged one.
_SEAL = struct.Struct("<8sQ")
_LEAD = struct.Struct("<II")  # version, length of the metadata
_META_AT = _SEAL.size + _LEAD.size
# Packed metadata starts with the address, the layer count, the size and the payload's checksum.
_IDENTITY = struct.Struct("<8sQII56s")


def file_bytes(size: int) -> int:
    """The length of the file that holds a block of `size` bytes."""
    return HEADER_BYTES + padded(size)


def pack_header(meta: BlockMeta) -> bytes:
    return header_around(pack_meta(meta))


def header_around(packed: bytes) -> bytes:
    body = (_LEAD.pack(VERSION, len(packed)) + packed).ljust(HEADER_BYTES - _SEAL.size, b"\0")
    return _SEAL.pack(MAGIC, checksum(body)) + body


def unpack_header(page: bytes | memoryview) -> BlockMeta:
    """Read a file's first page. Raises `NewerFormat`, or `FormatError` if it is no header."""
    meta = unpack_meta(_packed_meta(page))
    check_stored_stamp(meta.first_put_ns)
    return meta


def describes(page: bytes | memoryview, packed: bytes) -> bool:
    """Whether `page` is an intact header for the bytes that this packed metadata names."""
    if len(page) != HEADER_BYTES:
        return False
    found, seal = _IDENTITY.unpack_from(page), checksum(page[_SEAL.size :])
    length = min(found[3], HEADER_BYTES - _META_AT)
    return found == (MAGIC, seal, VERSION, length, packed[: len(found[-1])])


def _packed_meta(page: bytes | memoryview) -> bytes:
    if len(page) != HEADER_BYTES:
        raise FormatError(f"a block file's header has {HEADER_BYTES} bytes, not {len(page)}")
    if _SEAL.unpack_from(page) != (MAGIC, checksum(page[_SEAL.size :])):
        raise FormatError("the block file's header is missing or damaged")
    version, length = _LEAD.unpack_from(page, _SEAL.size)
    if version > VERSION:
        raise NewerFormat(f"it has format version {version} and this release reads {VERSION}")
    if version != VERSION or length > HEADER_BYTES - _META_AT:
        raise FormatError("the block file's header is malformed")
    return bytes(page[_META_AT : _META_AT + length])
