"""Going through the whole catalog without holding up the event loop."""

from collections.abc import Callable

import trio

from kvcached.core.catalog import Catalog

_ENTRIES_PER_STEP = 4096


async def sweep(
    catalog: Catalog, tiers: int, visit: Callable[[int], object], visits_per_step: int = 64
) -> None:
    """Visit each block that one of `tiers` holds when its turn comes."""
    held, start = catalog.tiers, 1
    while start < catalog.end:
        left = visits_per_step
        for block in range(start, min(start + _ENTRIES_PER_STEP, catalog.end)):
            if held[block] & tiers:
                visit(block)
                if not (left := left - 1):
                    break
        start = block + 1
        await trio.lowlevel.checkpoint()
