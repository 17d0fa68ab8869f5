"""An index record: a block's metadata, the tiers that hold it, and when it was last used."""

import struct

from kvcached.abc import StoredBlock
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.meta import pack_meta, unpack_meta
from kvcached.wire.stamps import check_stored_stamp

VERSION = 1
_HEAD = struct.Struct("<BBqq")  # version, tiers as in the shared table, location, last use


def pack_record(block: StoredBlock, tiers: int) -> bytes:
    return _HEAD.pack(VERSION, tiers, block.location, block.last_used_ns) + pack_meta(block.meta)


def unpack_record(raw: bytes) -> tuple[StoredBlock, int]:
    if raw[:1] > bytes([VERSION]):
        raise NewerFormat(f"an index record has version {raw[0]}; this release reads {VERSION}")
    if len(raw) < _HEAD.size or raw[0] != VERSION:
        raise FormatError("malformed index record")
    _, tiers, location, last_used_ns = _HEAD.unpack_from(raw)
    meta = unpack_meta(raw[_HEAD.size :])
    check_stored_stamp(meta.first_put_ns)
    return StoredBlock(meta, location, last_used_ns), tiers
