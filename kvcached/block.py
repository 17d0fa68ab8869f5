"""What every tier, file and frame knows about a block."""

import enum
from collections.abc import Sequence

import attrs
from xxhash import xxh3_64_intdigest

from kvcached.address import MAX_LAYER, Address, Scope
from kvcached.errors import InvalidRequest

# Blocks start on a page and own their last page whole, which is what O_DIRECT needs.
PAGE_BYTES = 4096
MAX_BLOCK_BYTES = 1 << 30
UNKNOWN_SCOPE = Scope(model="cgn-kv/1", dtype="unknown", block_size=1)
"""The scope of bytes that came with no model, age or shape. Block files hold these very values.

Such a block could be anyone's, so every clear and any age limit covers it. It gives way to a
block of a known scope at its address.
"""
LARGE_SSD_TO_RAM = 4
"""An SSD tier over this many times RAM can spare the room for copies of the blocks in RAM."""


class Tier(enum.IntEnum):
    """Where a block lives, nearest first. The numbers are those of the gRPC schema."""

    GPU = 1
    RAM = 2
    SSD = 3
    REMOTE = 4


@attrs.frozen
class BlockMeta:
    """A block's identity: `layers` equal layers from `address.layer` on, `size` bytes in all."""

    address: Address
    layers: int
    size: int
    checksum: int
    parent: bytes | None
    scope: Scope
    first_put_ns: int
    """Unix time. It travels with the block, so that `clear` can refuse it anywhere."""


def checksum(data: bytes | memoryview) -> int:
    """The payload checksum of every format: XXH3-64 with no seed."""
    return xxh3_64_intdigest(data)


def padded(size: int) -> int:
    """`size` rounded up to whole pages."""
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def padded_sum(sizes: Sequence[int]) -> int:
    """What blocks of these sizes take together. Mostly they all have the same."""
    if sizes and sizes.count(sizes[0]) == len(sizes):
        return len(sizes) * padded(sizes[0])
    return sum(map(padded, sizes))


def check_shape(layer: int, layers: int, size: int) -> None:
    """Raise `InvalidRequest` unless a block can have this layer range and size."""
    if not (layer >= 0 and 0 < layers <= MAX_LAYER and layer + layers - 1 <= MAX_LAYER):
        raise InvalidRequest(
            f"layer={layer}, layers={layers}: a block has at least one layer, "
            f"numbered from 0 to {MAX_LAYER}"
        )
    if not 0 < size <= MAX_BLOCK_BYTES:
        raise InvalidRequest(
            f"a block of {size} bytes is outside the limit of 1 to {MAX_BLOCK_BYTES} bytes (1 GiB)"
            + (": use fewer tokens or layers a block" if size else "")
        )
    if size % layers:
        raise InvalidRequest(f"a block of {size} bytes does not divide into {layers} equal layers")
