"""The peer frame of Cognitora 0.3.1: one layer's bytes, with no scope, parent or checksum."""

import enum
import struct
from typing import NamedTuple

from kvcached.address import Address
from kvcached.errors import FormatError

ALPN = "cgn-kv/1"
MAX_BODY_BYTES = 16 << 20

# operation, digest, layer, length of the body
_FIELDS = struct.Struct("<I32sIQ")
_LENGTH = _FIELDS.size.to_bytes(4, "big")
HEADER_BYTES = len(_LENGTH) + _FIELDS.size


class Op(enum.IntEnum):
    PULL = 0
    PUSH = 1
    ACK = 2


class Header(NamedTuple):
    op: Op
    address: Address
    body_bytes: int = 0


def encode(header: Header) -> bytes:
    return _LENGTH + _FIELDS.pack(header.op, *header.address, header.body_bytes)


def decode(raw: bytes | memoryview) -> Header:
    """Read a header with its length word, or raise `FormatError`."""
    if len(raw) != HEADER_BYTES or raw[: len(_LENGTH)] != _LENGTH:
        raise FormatError("not a frame of Cognitora 0.3.1")
    code, digest, layer, body_bytes = _FIELDS.unpack_from(raw, len(_LENGTH))
    if code > Op.ACK:
        raise FormatError(f"a frame with the unknown operation {code}")
    op = Op(code)
    if body_bytes > (MAX_BODY_BYTES if op is Op.PUSH else 0):
        raise FormatError(f"a body of {body_bytes} bytes is too long for {op.name}")
    return Header(op, Address(digest, layer), body_bytes)
