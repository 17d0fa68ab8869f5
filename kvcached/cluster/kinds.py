"""Vaguer kinds of block, which many scopes share, for when there are too many to list one by one.

A peer needs a block's scope only to apply its own clear marks before it fetches, and to hash a
router's tokens. Every block arrives with its true scope, and is judged by that.
"""

from functools import lru_cache

from kvcached.address import Scope, with_salt
from kvcached.wire.directory import Kind

ANY = "*"
"""As a field's value it stands for any value, and as a field's name for any further fields."""


@lru_cache(maxsize=256)
def of_any_salt(kind: Kind) -> Kind:
    """`kind` itself if it has no salt."""
    if not kind.packed_scope or not (scope := Scope.unpack(kind.packed_scope)).fields.get("salt"):
        return kind
    return kind._replace(packed_scope=with_salt(scope, ANY).pack())


@lru_cache(maxsize=256)
def of_any_scope(kind: Kind) -> Kind:
    """Only the model, the type and the block size are left."""
    if not kind.packed_scope:
        return kind
    scope = Scope.unpack(kind.packed_scope)
    if scope.fields.keys() <= {"model", "dtype", "block_size", ""}:
        return kind
    # No field is shorter than this one, so the scope stays within its limit.
    vague = Scope(model=scope.model, dtype=scope.dtype, block_size=scope.block_size, **{ANY: ""})
    return kind._replace(packed_scope=vague.pack())
