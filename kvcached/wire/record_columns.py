"""Many index records as columns, so that a start-up makes few objects for each block."""

import struct
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from kvcached.abc import StoredBlock
from kvcached.address import ADDRESS_BYTES, Address, Scope
from kvcached.block import BlockMeta
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.meta import unpack_meta
from kvcached.wire.record import with_drive
from kvcached.wire.stamps import LATEST_STORED_NS
from kvcached.wire.table import IN_SSD

# A record of version 2, up to its scope.
_ROW = np.dtype(
    [
        *(("version", "u1"), ("tiers", "u1")),
        *(("location", "<i8"), ("last_used_ns", "<i8"), ("drive", "<u8")),
        *(("digest", "V32"), ("layer", "<u4"), ("layers", "<u4"), ("size", "<u8")),
        *(("checksum", "<u8"), ("first_put_ns", "<i8")),
        *(("has_parent", "u1"), ("parent", "V32"), ("scope_bytes", "<u2")),
    ]
)
# It leaves out what only `read_records` looks at.
_pack_row = struct.Struct("<2xqqQ32sIIQQq?32s2x").pack
_OFFSETS = {name: field[1] for name, field in (_ROW.fields or {}).items()}
_META, _LAYER, _CHECKSUM = _OFFSETS["digest"], _OFFSETS["layer"], _OFFSETS["checksum"]
_SCOPE_BYTES = _OFFSETS["scope_bytes"]


class Record(NamedTuple):
    """A `StoredBlock`, flat, which is far quicker to make. Its fields are in a row's order."""

    location: int
    last_used_ns: int
    drive: int
    """The drive's tag, or 0 for the first."""
    digest: bytes
    layer: int
    layers: int
    size: int
    checksum: int
    first_put_ns: int
    parent: bytes | None
    scope: Scope

    @classmethod
    def of(cls, block: StoredBlock) -> "Record":
        meta = block.meta
        shape = *meta.address, meta.layers, meta.size, meta.checksum
        origin = meta.first_put_ns, meta.parent, meta.scope
        # It may be a file's time, which anyone can set to anything.
        used_ns = min(max(0, int(block.last_used_ns)), LATEST_STORED_NS)
        return cls(block.location, used_ns, 0, *shape, *origin)

    @property
    def address(self) -> Address:
        return Address(self.digest, self.layer)

    @property
    def meta(self) -> BlockMeta:
        shape = self.address, self.layers, self.size, self.checksum
        return BlockMeta(*shape, self.parent, self.scope, self.first_put_ns)


@attrs.frozen(eq=False)
class Records:
    """`rows` has a column for each of `Record`'s fields but the scope, and `has_parent`."""

    rows: NDArray[Any]
    scopes: list[Scope]

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        rows = [_pack_row(*each[:9], bool(each.parent), each.parent or b"") for each in records]
        return cls(np.frombuffer(b"".join(rows), _ROW), [each.scope for each in records])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        rows = np.frombuffer(b"".join([part.rows.tobytes() for part in parts]), _ROW)
        return cls(rows, list(chain.from_iterable([part.scopes for part in parts])))

    def __len__(self) -> int:
        return len(self.scopes)

    def row(self, at: int) -> Record:
        *fields, has_parent, parent, _ = self.rows[at].item()[2:]
        return Record._make((*fields, parent if has_parent else None, self.scopes[at]))

    def column(self, name: str) -> list[Any]:
        return self.rows[name].tolist()  # type: ignore[no-any-return]

    def part(self, start: int, end: int) -> Self:
        return type(self)(self.rows[start:end], self.scopes[start:end])

    def where(self, is_wanted: NDArray[np.bool_]) -> Self:
        if is_wanted.all():
            return self
        scopes = list(map(self.scopes.__getitem__, is_wanted.nonzero()[0].tolist()))
        return type(self)(self.rows[is_wanted], scopes)

    def keys(self) -> list[bytes]:
        """Their packed addresses."""
        return list(map(Address.pack, map(Address, self.column("digest"), self.column("layer"))))


def read_records(items: Iterable[tuple[bytes, bytes]]) -> tuple[Records, list[bytes]]:
    """The sound records of blocks on the SSD, and the keys of the others. Raises `NewerFormat`."""
    rows, scopes, others = [], [], []
    checked: dict[bytes, Scope] = {}
    row_bytes, key_end = _ROW.itemsize, _META + ADDRESS_BYTES
    for key, stored in items:
        try:
            raw = with_drive(stored)
            # Blocks that agree in their shape and scope need to be checked only once.
            if (scope := checked.get(kind := raw[_LAYER:_CHECKSUM] + raw[_SCOPE_BYTES:])) is None:
                scope = checked[kind] = unpack_meta(raw[_META:]).scope
        except NewerFormat:
            raise
        except FormatError:
            others.append(key)
            continue
        if raw[1] & IN_SSD and key == raw[_META:key_end]:
            rows.append(raw[:row_bytes])
            scopes.append(scope)
        else:
            others.append(key)
    records = Records(np.frombuffer(b"".join(rows), _ROW), scopes)
    is_in_range = records.rows["first_put_ns"] <= LATEST_STORED_NS
    return records.where(is_in_range), others + records.where(~is_in_range).keys()
