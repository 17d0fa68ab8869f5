"""An index record: a block's metadata, the tiers that hold it, and when it was last used.

Version 2 also names the drive. Version 1 is still written wherever there is only one.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from kvcached.abc import StoredBlock
from kvcached.address import ADDRESS_BYTES, Address, Scope
from kvcached.block import BlockMeta
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.meta import FIXED_BYTES, pack_meta, unpack_fixed, unpack_meta
from kvcached.wire.stamps import LATEST_STORED_NS, check_stored_stamp
from kvcached.wire.table import IN_SSD

VERSION = 2
_HEAD = struct.Struct("<BBqq")  # version, tiers as in the shared table, location, last use
_HEAD_WITH_DRIVE = struct.Struct("<BBqqQ")
_unpack_v1, _V1_BYTES = _HEAD.unpack_from, _HEAD.size

PURGE_KEY = b"\xff" * ADDRESS_BYTES
"""Its record says under which clear marks the index was last made anew."""


class Record(NamedTuple):
    """A `StoredBlock` on a drive, flat, which is far quicker to make."""

    digest: bytes
    layer: int
    layers: int
    size: int
    checksum: int
    parent: bytes | None
    scope: Scope
    first_put_ns: int
    location: int
    last_used_ns: int
    drive: int
    """The drive's tag, or 0 for the first."""

    @classmethod
    def of(cls, block: StoredBlock, drive: int = 0) -> "Record":
        meta = block.meta
        shape = *meta.address, meta.layers, meta.size, meta.checksum
        origin = meta.parent, meta.scope, meta.first_put_ns
        return cls(*shape, *origin, block.location, block.last_used_ns, drive)

    @property
    def address(self) -> Address:
        return Address(self.digest, self.layer)

    @property
    def meta(self) -> BlockMeta:
        return BlockMeta(self.address, *self[2:8])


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


def read_records(items: Iterable[tuple[bytes, bytes]]) -> tuple[list[Record], list[bytes]]:
    """The sound records of blocks on the SSD, and the keys of the others. Raises `NewerFormat`."""
    records, others = [], []
    scopes: dict[tuple[int, int, int, int, bytes], Scope] = {}
    for key, raw in items:
        try:
            if raw[:1] == b"\1":
                (_, tiers, location, used_ns), drive, meta_at = _unpack_v1(raw), 0, _V1_BYTES
            else:
                tiers, location, used_ns, drive, meta_at = _unpack_head(raw)
            digest, layer, layers, size, checksum, put_ns, has_parent, parent, length = (
                unpack_fixed(raw, meta_at)
            )
            # Blocks that agree in all this need to be checked only once.
            kind = layer, layers, size, length, raw[meta_at + FIXED_BYTES :]
            if (scope := scopes.get(kind)) is None:
                scope = scopes[kind] = unpack_meta(raw[meta_at:]).scope
        except NewerFormat:
            raise
        except (FormatError, struct.error):
            others.append(key)
            continue
        is_its_key = key == raw[meta_at : meta_at + ADDRESS_BYTES]
        if tiers & IN_SSD and is_its_key and put_ns <= LATEST_STORED_NS:
            up = parent if has_parent else None
            row = digest, layer, layers, size, checksum, up, scope, put_ns, location, used_ns, drive
            records.append(tuple.__new__(Record, row))  # Twice as quick as `Record(*row)`.
        else:
            others.append(key)
    return records, others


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
