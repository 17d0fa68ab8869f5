"""An index record: a block's metadata, the tiers that hold it, and when it was last used.

Version 2 also names the drive. Version 1 is still written wherever there is only one.
"""

import struct
from collections.abc import Iterable

from kvcached.abc import StoredBlock
from kvcached.address import ADDRESS_BYTES
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.meta import pack_meta, unpack_meta
from kvcached.wire.stamps import check_stored_stamp

VERSION = 2
_HEAD = struct.Struct("<BBqq")  # version, tiers as in the shared table, location, last use
_HEAD_WITH_DRIVE = struct.Struct("<BBqqQ")
_V1_BYTES, _FIRST_DRIVE = _HEAD.size, bytes(8)

PURGE_KEY = b"\xff" * ADDRESS_BYTES
"""Its record says under which clear marks the index was last made anew."""


def pack_head(tiers: int, location: int, last_used_ns: int, drive: int) -> bytes:
    """What comes before the packed metadata."""
    if drive:
        return _HEAD_WITH_DRIVE.pack(2, tiers, location, last_used_ns, drive)
    return _HEAD.pack(1, tiers, location, last_used_ns)


def pack_record(block: StoredBlock, tiers: int, drive: int = 0) -> bytes:
    return pack_head(tiers, block.location, block.last_used_ns, drive) + pack_meta(block.meta)


def pack_purge_note(marks: Iterable[int]) -> bytes:
    """No release takes it for a block's record, whose version is never 0."""
    return struct.pack("<BQ", 0, sum(marks) % 2**64)


def unpack_record(raw: bytes) -> tuple[StoredBlock, int]:
    tiers, location, last_used_ns, _, meta_at = _unpack_head(raw)
    meta = unpack_meta(raw[meta_at:])
    check_stored_stamp(meta.first_put_ns)
    return StoredBlock(meta, location, last_used_ns), tiers


def drive_of(raw: bytes) -> int:
    return _unpack_head(raw)[3]


def with_drive(raw: bytes) -> bytes:
    """A record of any version, laid out as in version 2. Only its version is checked."""
    if raw[:1] == b"\1":
        return raw[:_V1_BYTES] + _FIRST_DRIVE + raw[_V1_BYTES:]
    _unpack_head(raw)
    return raw


def _unpack_head(raw: bytes) -> tuple[int, int, int, int, int]:
    """The tiers, the location, the last use, the drive, and where the metadata begins."""
    version = raw[0] if raw else 0
    if version == 1 and len(raw) >= _HEAD.size:
        _, tiers, location, last_used_ns = _HEAD.unpack_from(raw)
        return tiers, location, last_used_ns, 0, _HEAD.size
    if version == 2 and len(raw) >= _HEAD_WITH_DRIVE.size:
        _, tiers, location, last_used_ns, drive = _HEAD_WITH_DRIVE.unpack_from(raw)
        return tiers, location, last_used_ns, drive, _HEAD_WITH_DRIVE.size
    if version > VERSION:
        raise NewerFormat(f"an index record has version {version}; this release reads {VERSION}")
    raise FormatError("malformed index record")
