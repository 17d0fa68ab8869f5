"""Saving what RAM alone holds when the daemon stops, most useful first."""

from collections.abc import Iterator

import numpy as np
import trio

from kvcached.core.eviction.spilling import BATCH_BLOCKS
from kvcached.core.store import Store
from kvcached.services.sweep import ancestors_first
from kvcached.services.tiers.disk.saver import Saver
from kvcached.wire.table import IN_RAM, IN_SSD, STORED


async def save_ram(store: Store, saver: Saver) -> None:
    """Start writes until all is saved or the SSD has had its size. The caller sets a deadline.

    Nothing else may be using the store's blocks by now. Whenever this is cut short, every block
    that it has written has its ancestors before it.
    """
    while not store.recency.settle():
        await trio.lowlevel.checkpoint()
    catalog, room = store.catalog, store.limits.ssd_bytes
    blocks, is_over = _most_useful_first(store), False
    catalog.flushes += 1  # So that a policy does not evict the new copies first.
    try:
        while not is_over:
            while saver.is_usable and not saver.has_capacity:
                await saver.progress.wait()
            if not saver.is_usable:
                return
            batch, batch_bytes, is_over = [], 0, True
            for block in blocks:
                if catalog.tiers[block] & STORED != IN_RAM or store.is_writing(block):
                    continue
                if store.guests.is_foreign(block):
                    continue
                if store.recency.is_expired(block, trio.current_time()):
                    continue  # It is past the SSD's time to live.
                if (room := room - store.footprint(catalog.sizes[block])) < 0:
                    break
                batch.append(block)
                batch_bytes += catalog.sizes[block]
                if len(batch) == BATCH_BLOCKS or batch_bytes > saver.batch_bytes:
                    is_over = False
                    break
            if batch:
                saver.save(batch)
            await trio.lowlevel.checkpoint()
    finally:
        catalog.flushes -= 1


def _most_useful_first(store: Store) -> Iterator[int]:
    """The blocks that the SSD's own need, then the most recently used; each after its ancestors."""
    catalog, end = store.catalog, store.catalog.end
    tiers = np.asarray(catalog.tiers)[:end]
    is_needed = np.zeros(end, np.bool_)
    is_needed[np.asarray(catalog.needs)[:end][tiers & IN_SSD != 0]] = True
    unsaved = np.flatnonzero(tiers & STORED == IN_RAM)
    order = np.lexsort((-np.asarray(catalog.touches)[unsaved], ~is_needed[unsaved]))
    return ancestors_first(catalog, map(int, unsaved[order]))
