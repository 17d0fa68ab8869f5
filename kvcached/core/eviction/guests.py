"""Taking RAM back from guests."""

import math
from collections.abc import Callable, Container, Generator
from contextlib import closing

from kvcached.core.store import Store
from kvcached.wire.table import STORED


def drop_guests(
    store: Store,
    now: float,
    wanted_bytes: Callable[[], float],
    keep: Container[int] = (),
    *,
    before: float = math.inf,
) -> Generator[int, None, None]:
    """Evict guests last used `before` that time, except `keep`, and yield how many each time."""
    catalog, guests = store.catalog, store.guests

    def is_spared(block: int) -> bool:
        if block in keep or store.is_pinned(block):
            return True
        # One of this node's own came later, and needs it.
        return any(
            catalog.needs[child] and catalog.tiers[child] & STORED and child not in guests
            for child in catalog.children(block)
        )

    with closing(guests.tails(wanted_bytes, is_spared, before)) as tails:
        for tail in tails:
            if guests.is_copy(tail[0]):
                store.broken.wait_for_directory(tail, now)
            store.evict_guests(tail, now)
            yield len(tail)
