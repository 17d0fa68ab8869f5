"""How much of this node is its own, and how much is free for peers."""

import math
from contextlib import closing

from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.wire import pool

LEAD_FRACTION = 0.05
"""So much of RAM is lodged ahead of need, so that a burst finds room that costs nothing to take."""
_SPARE_FRACTION = 0.05
"""A node lends only while it is this far from lodging, so full nodes leave each other alone."""
_FULL_FRACTION = 0.95


class Space:
    """The accounts that both sides of the pool go by."""

    def __init__(self, store: Store, evictor: Evictor) -> None:
        self._store = store
        self._evictor = evictor

    def horizon(self, now: float) -> float:
        """The last use of the block that this node would lose next."""
        store = self._store
        victims = store.ssd_victims if store.can_spill else store.ram_victims
        store.settle(now)
        with closing(victims.choices(now, lambda leaf: False)) as choices:
            victim = next(choices, 0)
        is_worthless = not victim or store.broken.is_broken[victim]
        return -math.inf if is_worthless else min(now, store.catalog.touches[victim])

    @property
    def until_lodging_bytes(self) -> float:
        """How much more of its own RAM can hold before any should be lodged. It may be negative."""
        arena, high_bytes = self._store.arena, self._evictor.high_bytes
        own_bytes = arena.used_bytes - self._store.guests.borrowed_bytes
        return high_bytes - min(LEAD_FRACTION * arena.capacity_bytes, high_bytes / 4) - own_bytes

    @property
    def has_spare_ram(self) -> bool:
        return self.until_lodging_bytes >= _SPARE_FRACTION * self._evictor.high_bytes

    @property
    def free_for_guests_bytes(self) -> int:
        ceiling = self._evictor.high_bytes + self._evictor.guest_headroom_bytes
        return max(0, int(ceiling - self._store.arena.used_bytes))

    @property
    def free_ssd_bytes(self) -> int:
        store = self._store
        return store.can_spill * max(0, int(_FULL_FRACTION * store.ssd_cap_bytes - store.ssd_bytes))

    @property
    def only_lends(self) -> bool:
        """With no SSD and no puts, what it took as its own would never make way for guests."""
        return not (self._store.limits.ssd_bytes or self._store.counters.puts)

    def room_for_guests(self, now: float) -> pool.Room:
        if not self.has_spare_ram:
            return pool.Room()
        coldest = self._store.guests.coldest
        return pool.Room(
            self.free_for_guests_bytes, None if coldest is None else pool.age(coldest, now)
        )

    def room_for_good(self, now: float) -> pool.Room:
        if self.only_lends:
            return self.room_for_guests(now)
        free_ram = max(0, int(self.until_lodging_bytes))
        return pool.Room(free_ram + self.free_ssd_bytes, pool.age(self.horizon(now), now))
