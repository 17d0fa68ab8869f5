"""The ledger beside a warm arena: what lies where in it, as cells of 128 bytes.

A cell is a kind, a body padded with zeros, and the XXH3-64 of both; all zeros means unused. Each
is written by one system call and never crosses a page, so a killed daemon leaves it old or new.
The first cell is the header. Integers are little-endian.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcached.address import Address, Scope
from kvcached.block import check_shape, checksum
from kvcached.errors import FormatError, InvalidRequest, NewerFormat
from kvcached.wire.stamps import check_stored_stamp

VERSION = 1
CELL_BYTES = 128
UNUSED = bytes(CELL_BYTES)

_MAGIC = b"KVCARENA"
_SEALED = struct.Struct("<120sQ")
_HEADER = struct.Struct("<8sIQ")  # magic, version, the arena's size
# kind, first page, scope key, digest, layer, layers, size, checksum, first put, has parent, parent,
# last use
_BLOCK = struct.Struct("<BI8s32sIIIQq?32sq")
_SCOPE = struct.Struct("<B8sBB")  # kind, scope key, part number, length; then the part
_LEASE = struct.Struct("<BQB")  # kind, session, count; then that many extents
_EXTENT = struct.Struct("<II")  # first page, bytes
_SLIDE = struct.Struct("<BIIII")  # kind, then the fields of `SlideCell`
_BLOCK_KIND, _SCOPE_KIND, _LEASE_KIND, _SLIDE_KIND = 1, 2, 3, 4
_PART_BYTES = 120 - _SCOPE.size
_EXTENTS_PER_CELL = (120 - _LEASE.size) // _EXTENT.size


class BlockCell(NamedTuple):
    slot: int
    scope_key: bytes
    address: Address
    layers: int
    size: int
    checksum: int
    first_put_ns: int
    parent: bytes | None
    last_used_ns: int = 0
    """Unix time, or 0 if it was not recorded."""

    @property
    def latest_ns(self) -> int:
        """When it was last known to be put or used."""
        return max(self.first_put_ns, self.last_used_ns)

    def pack(self) -> bytes:
        slot, key, address, *shape, parent, last_used_ns = self
        rest = parent is not None, parent or b"", last_used_ns
        return _seal(_BLOCK.pack(_BLOCK_KIND, slot, key, *address, *shape, *rest))


class ScopeCell(NamedTuple):
    """One part of a packed scope."""

    scope_key: bytes
    part: int
    data: bytes


class LeaseCell(NamedTuple):
    """Slots, with their sizes, that a client may read or write while it holds its lock."""

    session: int
    extents: list[tuple[int, int]]


class SlideCell(NamedTuple):
    """A block on its way to a lower place that overlaps its own. All four count pages."""

    source: int
    target: int
    length: int
    done: int
    """So many have arrived. The rest are still whole at the source."""

    def pack(self) -> bytes:
        return _seal(_SLIDE.pack(_SLIDE_KIND, *self))


Cell = BlockCell | ScopeCell | LeaseCell | SlideCell


def scope_key(scope: Scope) -> bytes:
    return scope.root[:8]


def pack_header(arena_bytes: int) -> bytes:
    return _seal(_HEADER.pack(_MAGIC, VERSION, arena_bytes))


def is_ledger(start: bytes) -> bool:
    """Whether a file that begins so is a ledger, however damaged."""
    whole = start[: len(start) - len(start) % CELL_BYTES]
    return start.startswith(_MAGIC) or any(
        checksum(body) == seal for body, seal in _SEALED.iter_unpack(whole)
    )


def unpack_header(cell: bytes) -> int:
    """The size of the arena that the ledger describes."""
    if len(cell) != CELL_BYTES or not cell.startswith(_MAGIC):
        raise FormatError("it has no header")
    _, version, arena_bytes = _HEADER.unpack_from(cell)
    if version > VERSION:
        raise NewerFormat(f"it has format version {version}; this release reads {VERSION}")
    if cell != pack_header(arena_bytes):
        raise FormatError("its header is damaged")
    return int(arena_bytes)


def pack_scope(scope: Scope) -> Iterator[bytes]:
    packed = scope.pack()
    for part, start in enumerate(range(0, len(packed), _PART_BYTES)):
        data = packed[start : start + _PART_BYTES]
        yield _seal(_SCOPE.pack(_SCOPE_KIND, scope_key(scope), part, len(data)) + data)


def pack_lease(session: int, extents: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    for start in range(0, len(extents), _EXTENTS_PER_CELL):
        some = [_EXTENT.pack(*extent) for extent in extents[start : start + _EXTENTS_PER_CELL]]
        yield _seal(_LEASE.pack(_LEASE_KIND, session, len(some)) + b"".join(some))


def unpack_cell(cell: bytes) -> Cell | None:
    """What a cell says, or None if it is unused. Raises `FormatError`."""
    if cell == UNUSED:
        return None
    if len(cell) != CELL_BYTES or checksum(cell[:120]) != int.from_bytes(cell[120:], "little"):
        raise FormatError("a cell is damaged")
    if cell[0] == _BLOCK_KIND:
        _, slot, key, digest, layer, layers, size, check, first_put_ns, has_parent, parent, used = (
            _BLOCK.unpack_from(cell)
        )
        try:
            check_shape(layer, layers, size)
        except InvalidRequest as error:
            raise FormatError(str(error)) from None
        check_stored_stamp(first_put_ns)
        address, parent = Address(digest, layer), parent if has_parent else None
        return BlockCell(slot, key, address, layers, size, check, first_put_ns, parent, used)
    if cell[0] == _SCOPE_KIND:
        _, key, part, length = _SCOPE.unpack_from(cell)
        return ScopeCell(key, part, cell[_SCOPE.size : 120][:length])
    if cell[0] == _LEASE_KIND:
        _, session, count = _LEASE.unpack_from(cell)
        if count <= _EXTENTS_PER_CELL and session < 2**63 - 1:
            extents = cell[_LEASE.size :][: count * _EXTENT.size]
            return LeaseCell(session, list(_EXTENT.iter_unpack(extents)))
    if cell[0] == _SLIDE_KIND:
        _, source, target, length, done = _SLIDE.unpack_from(cell)
        if target < source < target + length and done < length:
            return SlideCell(source, target, length, done)
    raise FormatError("a cell is of no known kind")


def _seal(body: bytes) -> bytes:
    body = body.ljust(120, b"\0")
    return _SEALED.pack(body, checksum(body))
