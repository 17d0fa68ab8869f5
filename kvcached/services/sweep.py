"""Going through the whole catalog without holding up the event loop."""

from collections.abc import Callable

import numpy as np
import trio

from kvcached.core.catalog import Catalog

_ENTRIES_PER_STEP = 4096


async def sweep(
    catalog: Catalog, tiers: int, visit: Callable[[list[int]], object], blocks_per_step: int = 64
) -> None:
    """Visit, a run at a time, the blocks that one of `tiers` holds when their turn comes."""
    held, start = np.asarray(catalog.tiers), 1
    while start < catalog.end:
        end = min(start + _ENTRIES_PER_STEP, catalog.end)
        run = (start + np.flatnonzero(held[start:end] & tiers)[:blocks_per_step]).tolist()
        start = run[-1] + 1 if len(run) == blocks_per_step else end
        if run:
            visit(run)
        await trio.lowlevel.checkpoint()
