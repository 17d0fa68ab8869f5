"""The object tier's names, and the table of blocks at the start of a pack."""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcached.address import DIGEST_BYTES, MAX_SCOPE_BYTES, Scope
from kvcached.block import BlockMeta, check_shape, checksum
from kvcached.errors import FormatError, InvalidRequest, NewerFormat

MAGIC = b"\x89KVO\r\n\x1a\n"
VERSION = 1
MAX_BLOCKS = 4096
PACKS, MARKS = "kvcached-packs", "kvcached-marks"
"""The two folders under the prefix."""
# A node stamps each put later than all that it has read, and a stamp must fit in 63 bits.
LATEST_NS = 1 << 62

_SEAL = struct.Struct("<8sQ")  # magic, checksum of the rest of the table
_LEAD = struct.Struct("<IIH")  # version, blocks, length of the scope
_ROW = struct.Struct("<32sIIIQq?32s")
_SCOPE_AT = _SEAL.size + _LEAD.size
_NO_PARENT = bytes(DIGEST_BYTES)
MAX_TABLE_BYTES = _SCOPE_AT + MAX_SCOPE_BYTES + MAX_BLOCKS * _ROW.size

_NUMBER = "(0|[1-9a-f][0-9a-f]{0,15})"
_PACK_NAME = re.compile(rf"{PACKS}/v1-([0-9a-f]{{32}})-{_NUMBER}-{_NUMBER}-{_NUMBER}\.")
_MARKS_NAME = re.compile(rf"{MARKS}/([0-9a-f]{{16}})-([0-9a-f]{{16}})-{_NUMBER}\.")


class PackName(NamedTuple):
    """What a listing says of a pack, before any of it is read."""

    nonce: int
    """128 random bits, so that no name is used twice."""
    blocks: int
    table_bytes: int
    size: int

    def __str__(self) -> str:
        shape = f"{self.blocks:x}-{self.table_bytes:x}-{self.size:x}"
        return _sealed(f"{PACKS}/v{VERSION}-{self.nonce:032x}-{shape}.")


class MarksName(NamedTuple):
    """The name of a file of clear marks. It sorts after those of the files that it replaces."""

    generation: int
    nonce: int
    latest_ns: int
    """No mark in it is later."""

    def __str__(self) -> str:
        return _sealed(f"{MARKS}/{self.generation:016x}-{self.nonce:016x}-{self.latest_ns:x}.")


class Row(NamedTuple):
    """One block of a pack."""

    digest: bytes
    layer: int
    layers: int
    size: int
    checksum: int
    first_put_ns: int
    has_parent: bool
    parent: bytes


class Table(NamedTuple):
    """A pack's blocks, which have one scope. Their bytes follow it, in order and unpadded."""

    scope: Scope
    packed_rows: bytes

    @classmethod
    def of(cls, metas: Sequence[BlockMeta]) -> "Table":
        return cls(metas[0].scope, b"".join(map(_pack_row, metas)))

    @property
    def blocks(self) -> int:
        return len(self.packed_rows) // _ROW.size

    def row(self, position: int) -> Row:
        return Row._make(_ROW.unpack_from(self.packed_rows, position * _ROW.size))

    def rows(self) -> Iterator[Row]:
        return map(Row._make, _ROW.iter_unpack(self.packed_rows))


def parse_pack_name(name: str) -> PackName | None:
    """None for any name that this release would not have given to a pack."""
    if not (match := _PACK_NAME.match(name)) or _sealed(match[0]) != name:
        return None
    found = PackName(*(int(field, 16) for field in match.groups()))
    is_sound = 0 < found.blocks <= MAX_BLOCKS and 0 < found.table_bytes <= MAX_TABLE_BYTES
    return found if is_sound and found.table_bytes < found.size else None


def parse_marks_name(name: str) -> MarksName | None:
    if not (match := _MARKS_NAME.match(name)) or _sealed(match[0]) != name:
        return None
    found = MarksName(*(int(field, 16) for field in match.groups()))
    return found if found.generation < 1 << 63 and found.latest_ns < 3 << 61 else None


def table_bytes(scope: Scope, blocks: int) -> int:
    return _SCOPE_AT + len(scope.pack()) + blocks * _ROW.size


def pack_table(table: Table) -> bytes:
    scope = table.scope.pack()
    body = _LEAD.pack(VERSION, table.blocks, len(scope)) + scope + table.packed_rows
    return _SEAL.pack(MAGIC, checksum(body)) + body


def unpack_table(raw: bytes) -> Table:
    """Read exactly one table. Raises `NewerFormat`, or `FormatError` if it is none."""
    if len(raw) < _SCOPE_AT or _SEAL.unpack_from(raw) != (MAGIC, checksum(raw[_SEAL.size :])):
        raise FormatError("the pack's table is missing or damaged")
    version, blocks, scope_bytes = _LEAD.unpack_from(raw, _SEAL.size)
    if version > VERSION:
        raise NewerFormat(f"it has format version {version} and this release reads {VERSION}")
    rows_at = _SCOPE_AT + scope_bytes
    if version != VERSION or not 0 < blocks <= MAX_BLOCKS:
        raise FormatError("the pack's table is malformed")
    if len(raw) != rows_at + blocks * _ROW.size:
        raise FormatError("the pack's table does not have the length that it states")
    table = Table(Scope.unpack(raw[_SCOPE_AT:rows_at]), raw[rows_at:])
    for _, layer, layers, size, _, first_put_ns, _, _ in _ROW.iter_unpack(table.packed_rows):
        try:
            check_shape(layer, layers, size)
        except InvalidRequest as error:
            raise FormatError(f"the pack's table is malformed: {error}") from None
        if not 0 <= first_put_ns < LATEST_NS:
            raise FormatError(f"the time {first_put_ns} is out of range for Unix nanoseconds")
    return table


def _pack_row(meta: BlockMeta) -> bytes:
    shape = *meta.address, meta.layers, meta.size, meta.checksum, meta.first_put_ns
    return _ROW.pack(*shape, meta.parent is not None, meta.parent or _NO_PARENT)


def _sealed(stem: str) -> str:
    """Only objects that are named so are ever read or deleted."""
    return f"{stem}{checksum(stem.encode()):016x}"
