"""The packed format, version 1. Only connectors read it. `docs/formats.md` has its layout.

A value keeps its low byte, and a 4-bit code for its high byte: the sign, and the last three bits
of the other seven, its magnitude. A tile's window of eight magnitudes supplies the upper four
bits, and an exception does so for each value outside the window.

All packed blocks of one plain size are equally long, so room can be reserved before packing. A
block with too many exceptions is stored plain. Its size says which of the two a block is.
"""

import functools
import math
from typing import NamedTuple

from kvcached.block import MAX_BLOCK_BYTES, padded

MAGIC = b"KVP\x01"
HEADER_BYTES = 8
ALIGNMENT = 128
TILE_VALUES = 4096
VALUES_PER_EXCEPTION = 64
WINDOW = 8
MAX_BASE = 128 - WINDOW
# The window reaches a tile's largest value, unless a few outliers would pull it off the rest.
MAX_ABOVE_MEAN = 4
POSITION_BITS = 12
END_BITS = 24


class Format(NamedTuple):
    """Where the parts of a packed block lie, in bytes from its start."""

    plain_bytes: int
    tiles: int
    tiles_at: int
    exceptions_at: int
    max_exceptions: int
    bytes: int

    def stored_bytes(self, layers: int) -> int | None:
        """`bytes`, padded to divide into `layers`. None if that saves no page of the daemon's."""
        size = self.bytes + -self.bytes % math.lcm(2, layers)
        return size if padded(size) < padded(self.plain_bytes) else None


@functools.lru_cache(256)
def format_of(plain_bytes: int) -> Format | None:
    """None for a size that the format cannot hold."""
    if not 0 < plain_bytes <= MAX_BLOCK_BYTES or plain_bytes % ALIGNMENT:
        return None
    values = plain_bytes // 2
    tiles, max_exceptions = -(-values // TILE_VALUES), values // VALUES_PER_EXCEPTION
    tiles_at = -(-(HEADER_BYTES + 4 * tiles) // ALIGNMENT) * ALIGNMENT
    exceptions_at = tiles_at + values * 3 // 2
    size = exceptions_at + 2 * max_exceptions
    return Format(plain_bytes, tiles, tiles_at, exceptions_at, max_exceptions, size)
