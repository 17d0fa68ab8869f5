"""What the pieces of one put share, so that none of them has to walk the whole chain."""

import math
from collections import deque
from itertools import takewhile

from kvcached.address import Address
from kvcached.core.store import Store

_MAX_AGE_SECONDS = 1.0
_MAX_OPEN_PIECES = 64


class PutSeries:
    """The pieces in which a client sends one long put."""

    def __init__(self) -> None:
        self.protected: set[int] = set()
        """The put's own blocks and their ancestors, as far as anyone has needed them."""
        self._tip: bytes | None = None
        self._used_at = -math.inf
        self._pieces = 0
        self._open_parents: deque[bytes | None] = deque(maxlen=_MAX_OPEN_PIECES)

    def add_piece(self, parent: bytes | None) -> None:
        self._pieces += 1
        self._open_parents.append(parent)

    def end_piece(self, parent: bytes | None) -> None:
        if parent in self._open_parents:
            self._open_parents.remove(parent)

    @property
    def first_open_parent(self) -> bytes | None:
        """What the reserved pieces hang from. Their own blocks are still to come, so no hole."""
        return self._open_parents[0]

    def use_time(self, now: float) -> float:
        """One time for several pieces: with a later one, each would warm all before it again."""
        if self._pieces < 2 or now - self._used_at > _MAX_AGE_SECONDS:
            self._used_at = now
        return self._used_at

    def extend(self, store: Store, parent: bytes | None, layer: int, now: float) -> bool:
        """Add `parent` and its ancestors to `protected`. Returns whether their chain is broken."""
        catalog = store.catalog
        if parent is None:
            return False
        if not (entry := catalog.find(parent, layer)):
            on_gpu = any(catalog.tiers[entry] for entry in catalog.entries_of(parent))
            is_elsewhere = on_gpu or store.peer_holds(Address(parent, layer))
            return not (is_elsewhere or store.broken.may_follow(parent, now))
        known = catalog.find(self._tip, layer) if self._tip else 0
        self.protected.update(takewhile(known.__ne__, catalog.lineage(entry)))
        self._tip = parent
        store.broken.settle(now)
        return bool(store.broken.is_broken[entry])
