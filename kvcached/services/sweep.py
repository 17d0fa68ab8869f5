"""Going through the whole catalog without holding up the event loop."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

import numpy as np
import trio

from kvcached.core.catalog import Catalog
from kvcached.core.flat import integers

_ENTRIES_PER_STEP = 4096


async def sweep(
    catalog: Catalog, tiers: int, visit: Callable[[list[int]], object], blocks_per_step: int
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


def ancestors_first(catalog: Catalog, blocks: Iterable[int]) -> Iterator[int]:
    """Each of `blocks` after the entries that it needs, and no entry twice."""
    is_listed = integers("B", catalog.capacity)
    for start in blocks:
        chain = list(takewhile(lambda block: not is_listed[block], catalog.requirements(start)))
        for block in reversed(chain):
            is_listed[block] = True
            yield block
