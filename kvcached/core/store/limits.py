"""How much each tier may hold."""

import attrs

from kvcached.block import PAGE_BYTES
from kvcached.wire.local import MAX_GPU_ENTRIES
from kvcached.wire.table import Layout

MAX_TIER_BLOCKS = 1 << 29
# A tier has entries for this many blocks of one page, or for all its bytes in blocks of this size.
_SMALL_BLOCKS, _USUAL_BLOCK_BYTES = 1 << 24, 64 << 10


def _max_blocks(size: int) -> int:
    return min(size // PAGE_BYTES, max(_SMALL_BLOCKS, size // _USUAL_BLOCK_BYTES), MAX_TIER_BLOCKS)


@attrs.frozen
class Limits:
    """The tiers' sizes, and the size of the catalog that follows from them."""

    ram_bytes: int
    ssd_bytes: int = 0
    ssd_ttl_seconds: float = 0
    gpu_blocks: int = MAX_GPU_ENTRIES

    @property
    def ram_blocks(self) -> int:
        return _max_blocks(self.ram_bytes)

    @property
    def ssd_blocks(self) -> int:
        return _max_blocks(self.ssd_bytes)

    @property
    def layout(self) -> Layout:
        # Each stored block may need a placeholder for its parent.
        return Layout.for_entries(2 * (self.ram_blocks + self.ssd_blocks + 1) + self.gpu_blocks)
