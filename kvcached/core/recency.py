"""When each block was last used, and which SSD blocks have gone unused for too long.

Using a block counts as using the ancestors that it needs. Walking them at every hit would cost a
long chain its length each time, so the walks wait until someone asks and are then shared.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockHeap, floats
from kvcached.wire.table import IN_SSD

_MAX_PENDING_WALKS = 1024
# About a millisecond's worth. Past the bound above, each use takes a few steps itself.
_WALK_STEPS = 4096
_WALK_STEPS_PER_USE = 64
_MAX_RECORD_LAG_SECONDS = 60.0
_WHEN = itemgetter(1)


class Recency:
    """The times of last use, and the queue of the SSD's blocks by their time to live."""

    def __init__(self, catalog: Catalog, ttl_seconds: float) -> None:
        self._catalog = catalog
        self.set_ttl(ttl_seconds)
        self._walks: dict[int, float] = {}
        self._begun: list[tuple[int, float]] = []
        self._expiries = BlockHeap(catalog.capacity)
        self._recorded = floats(catalog.capacity)
        self.on_record_outdated: Callable[[int], None] = lambda block: None
        """Called for an SSD block whose last use is well past what a restart would remember."""

    def set_ttl(self, seconds: float) -> None:
        """0 means that nothing expires."""
        self._ttl_seconds = seconds or math.inf
        self._record_lag = min(_MAX_RECORD_LAG_SECONDS, self._ttl_seconds / 20)

    def touch(self, run: Iterable[int], when: float) -> None:
        touches, needs, tiers = self._catalog.touches, self._catalog.needs, self._catalog.tiers
        previous = 0
        for block in run:
            if not touches[block] > when:
                touches[block] = when
            if tiers[block] & IN_SSD:
                self._check_record(block, when)
            parent = needs[block]
            if parent and parent != previous:
                self._walks[parent] = max(when, self._walks.get(parent, when))
            previous = block
        if len(self._walks) > _MAX_PENDING_WALKS:
            self.settle(_WALK_STEPS_PER_USE)

    def settle(self, steps: int = _WALK_STEPS) -> bool:
        """Bring up to `steps` ancestors of used blocks up to date, and say if that was all."""
        touches, needs, tiers = self._catalog.touches, self._catalog.needs, self._catalog.tiers
        while self._begun or self._walks:
            if not self._begun:
                # The latest goes first, which spares the others whatever they share with it.
                count = min(len(self._walks), 2 * _MAX_PENDING_WALKS)
                self._begun = sorted((self._walks.popitem() for _ in range(count)), key=_WHEN)
            block, when = self._begun.pop()
            while (steps := steps - 1) >= 0 and block and touches[block] < when:
                touches[block] = when
                if tiers[block] & IN_SSD:
                    self._check_record(block, when)
                block = needs[block]
            if steps < 0:
                self._begun.append((block, when))
                return False
        return True

    def watch(self, run: Sequence[int]) -> None:
        """Start the time to live of blocks that have reached the SSD, or are no longer retained."""
        recorded, touches = self._recorded, self._catalog.touches
        for block in run:
            recorded[block] = touches[block]
        self._expiries.add(run, recorded)

    def unwatch(self, block: int) -> None:
        self._expiries.discard(block)

    def is_expired(self, block: int, now: float) -> bool:
        return self._catalog.touches[block] + self._ttl_seconds <= now

    def take_expired(self, now: float, limit: int) -> list[int] | None:
        """Look at up to `limit` blocks that are due and return the expired. None if none is due."""
        if not self.settle():
            return []  # A block that looks expired may have a descendant in use.
        expired: list[int] = []
        for looked_at in range(limit):
            if not self._expiries or self._expiries.peek()[1] + self._ttl_seconds > now:
                return expired if looked_at else None
            block = self._expiries.peek()[0]
            if self.is_expired(block, now):
                self._expiries.discard(block)
                expired.append(block)
            else:
                self._expiries.set(block, self._catalog.touches[block])
        return expired

    def _check_record(self, block: int, when: float) -> None:
        if when - self._recorded[block] > self._record_lag:
            self._recorded[block] = when
            self.on_record_outdated(block)
