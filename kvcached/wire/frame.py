"""The frames that peers exchange, on every transport.

A frame is a 16-byte prefix, a header and a body. Only `Blocks` has a body: the bytes of the blocks
that its header describes, back to back. The codec never touches them, so that a transport can move
them straight between arenas.

    fetch      Fetch                  ->  Blocks* End
    push       Push Blocks* End       ->  Taken
    exchange   Message                ->  Message

`Refusal` may stand for any frame of a reply, and ends it.
"""

import enum
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from kvcached.address import ADDRESS_BYTES, Address
from kvcached.block import MAX_BLOCK_BYTES, BlockMeta
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.meta import MAX_META_BYTES, pack_meta, unpack_meta

VERSION = 1
MAX_REQUEST_BLOCKS = 4096
MAX_FRAME_BLOCKS = 256
# Only a frame of a single block may be longer.
MAX_BATCH_BYTES = 4 << 20
MAX_MESSAGE_BYTES = 1 << 20
MAX_REASON_BYTES = 512

_MAGIC = b"KV"
# magic, version, operation, length of the header, length of the body
_PREFIX = struct.Struct("<2sBBIQ")
_ADDRESS = struct.Struct("<32sI")
_META_LENGTH = struct.Struct("<H")
PREFIX_BYTES = _PREFIX.size


class Op(enum.IntEnum):
    FETCH = 1
    PUSH = 2
    BLOCKS = 3
    END = 4
    TAKEN = 5
    MESSAGE = 6
    REFUSAL = 7


_MAX_HEADER_BYTES = {
    Op.FETCH: MAX_REQUEST_BLOCKS * ADDRESS_BYTES,
    Op.PUSH: 0,
    Op.BLOCKS: MAX_FRAME_BLOCKS * (_META_LENGTH.size + MAX_META_BYTES),
    Op.END: 0,
    Op.TAKEN: MAX_REQUEST_BLOCKS,
    Op.MESSAGE: MAX_MESSAGE_BYTES,
    Op.REFUSAL: MAX_REASON_BYTES,
}
HEADER_LIMITS = tuple(_MAX_HEADER_BYTES[op] for op in Op)
"""For `native/src/net/landing.rs`, which reads frames too."""


@attrs.frozen
class Fetch:
    addresses: Sequence[Address] = attrs.field(converter=tuple[Address, ...])


@attrs.frozen
class Push:
    pass


@attrs.frozen
class Blocks:
    metas: Sequence[BlockMeta] = attrs.field(converter=tuple[BlockMeta, ...])


@attrs.frozen
class End:
    pass


@attrs.frozen
class Taken:
    """For each pushed block, whether it was kept."""

    flags: Sequence[bool] = attrs.field(converter=tuple[bool, ...])


@attrs.frozen
class Message:
    payload: bytes


@attrs.frozen
class Refusal:
    reason: str


Frame = Fetch | Push | Blocks | End | Taken | Message | Refusal


class Prefix(NamedTuple):
    op: Op
    header_bytes: int
    body_bytes: int


def encode(frame: Frame) -> bytes:
    """A frame's prefix and header. Raises `ValueError` if the header is over its limit."""
    header, body_bytes = b"", 0
    match frame:
        case Fetch(addresses):
            op, header = Op.FETCH, b"".join([address.pack() for address in addresses])
        case Push():
            op = Op.PUSH
        case Blocks(metas):
            packed = [pack_meta(meta) for meta in metas]
            op, header = Op.BLOCKS, b"".join([_META_LENGTH.pack(len(raw)) + raw for raw in packed])
            body_bytes = sum(meta.size for meta in metas)
        case End():
            op = Op.END
        case Taken(flags):
            op, header = Op.TAKEN, bytes(flags)
        case Message(payload):
            op, header = Op.MESSAGE, payload
        case Refusal(reason):
            op, header = Op.REFUSAL, reason.encode(errors="replace")[:MAX_REASON_BYTES]
    if len(header) > _MAX_HEADER_BYTES[op]:
        raise ValueError(
            f"{len(header)} bytes are over the limit of {_MAX_HEADER_BYTES[op]} for {op.name}"
        )
    return _PREFIX.pack(_MAGIC, VERSION, op, len(header), body_bytes) + header


def decode_prefix(raw: bytes | memoryview) -> Prefix:
    """Read a prefix, or raise `FormatError`. Its lengths are then within their limits."""
    if len(raw) != PREFIX_BYTES:
        raise FormatError(f"a frame's prefix has {PREFIX_BYTES} bytes, not {len(raw)}")
    magic, version, code, header_bytes, body_bytes = _PREFIX.unpack(raw)
    if magic != _MAGIC or version < VERSION:
        raise FormatError("not a kvcached frame")
    if version > VERSION:
        raise NewerFormat(f"a frame of version {version}; this release reads version {VERSION}")
    if code not in _MAX_HEADER_BYTES:
        raise FormatError(f"a frame with the unknown operation {code}")
    op = Op(code)
    if header_bytes > _MAX_HEADER_BYTES[op]:
        raise FormatError(f"a header of {header_bytes} bytes is too long for {op.name}")
    if body_bytes > (MAX_BLOCK_BYTES if op is Op.BLOCKS else 0):
        raise FormatError(f"a body of {body_bytes} bytes is too long for {op.name}")
    return Prefix(op, header_bytes, body_bytes)


def decode_header(prefix: Prefix, header: bytes) -> Frame:
    """Read the header that follows `prefix`, or raise `FormatError`."""
    if len(header) != prefix.header_bytes:
        raise FormatError(f"a header of {len(header)} bytes, not {prefix.header_bytes}")
    match prefix.op:
        case Op.FETCH:
            if len(header) % ADDRESS_BYTES:
                raise FormatError("a request that ends inside an address")
            return Fetch(map(Address._make, _ADDRESS.iter_unpack(header)))
        case Op.PUSH:
            return Push()
        case Op.BLOCKS:
            return _decode_blocks(header, prefix.body_bytes)
        case Op.END:
            return End()
        case Op.TAKEN:
            if header.strip(b"\0\1"):
                raise FormatError("an acknowledgement that is neither yes nor no")
            return Taken(map(bool, header))
        case Op.MESSAGE:
            return Message(header)
        case Op.REFUSAL:
            return Refusal(header.decode(errors="replace"))


def decode(raw: bytes) -> Frame:
    """The inverse of `encode`, for transports that deliver a prefix and header in one piece."""
    return decode_header(decode_prefix(raw[:PREFIX_BYTES]), raw[PREFIX_BYTES:])


def batches(sizes: Iterable[int], max_blocks: int = MAX_FRAME_BLOCKS) -> Iterator[slice]:
    """Cut a run of blocks of these sizes into parts that each fit one `Blocks` frame."""
    start = end = total = 0
    for size in sizes:
        if end > start and (total + size > MAX_BATCH_BYTES or end - start == max_blocks):
            yield slice(start, end)
            start, total = end, 0
        end += 1
        total += size
    if end > start:
        yield slice(start, end)


def _decode_blocks(header: bytes, body_bytes: int) -> Blocks:
    metas: list[BlockMeta] = []
    position = 0
    while position < len(header):
        start = position + _META_LENGTH.size
        position = start + int.from_bytes(header[position:start], "little")
        if position > len(header) or len(metas) == MAX_FRAME_BLOCKS:
            raise FormatError("a frame's list of blocks is cut or too long")
        metas.append(unpack_meta(header[start:position]))
    if not metas or sum(meta.size for meta in metas) != body_bytes:
        raise FormatError("a frame's body does not match its blocks' sizes")
    if len(metas) > 1 and body_bytes > MAX_BATCH_BYTES:
        raise FormatError(f"a batch of {body_bytes} bytes is over the limit of {MAX_BATCH_BYTES}")
    return Blocks(metas)
