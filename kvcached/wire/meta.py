"""A block's metadata as bytes. File headers, index records and peer frames embed it.

It has no version of its own: a change here is a new version of each of those formats.
"""

import struct

from kvcached.address import DIGEST_BYTES, MAX_SCOPE_BYTES, Address, Scope
from kvcached.block import BlockMeta, check_shape
from kvcached.errors import FormatError, InvalidRequest

# digest, layer, layers, size, checksum, first put, has a parent, parent, length of the scope
_FIXED = struct.Struct("<32sIIQQq?32sH")
_NO_PARENT = bytes(DIGEST_BYTES)

pack_fixed = _FIXED.pack
"""All but the scope, which follows. An empty parent is packed as zeros."""
address_in = struct.Struct("<32sI").unpack_from
"""The digest and the layer of packed metadata."""

MAX_META_BYTES = _FIXED.size + MAX_SCOPE_BYTES


def pack_meta(meta: BlockMeta) -> bytes:
    scope = meta.scope.pack()
    fixed = _FIXED.pack(
        *meta.address,
        meta.layers,
        meta.size,
        meta.checksum,
        meta.first_put_ns,
        meta.parent is not None,
        meta.parent or _NO_PARENT,
        len(scope),
    )
    return fixed + scope


def size_in(packed: bytes) -> int:
    size: int = _FIXED.unpack_from(packed)[3]
    return size


def unpack_meta(raw: bytes) -> BlockMeta:
    """Read exactly one packed `BlockMeta`, or raise `FormatError`."""
    try:
        digest, layer, layers, size, checksum, first_put_ns, has_parent, parent, scope_bytes = (
            _FIXED.unpack_from(raw)
        )
        check_shape(layer, layers, size)
    except (struct.error, InvalidRequest) as error:
        raise FormatError(f"malformed block metadata: {error}") from None
    if len(raw) != _FIXED.size + scope_bytes:
        raise FormatError("malformed block metadata: its length does not match its scope's")
    scope = Scope.unpack(raw[_FIXED.size :])
    parent = parent if has_parent else None
    return BlockMeta(Address(digest, layer), layers, size, checksum, parent, scope, first_put_ns)
