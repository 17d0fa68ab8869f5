"""Finding slots in RAM at once, by evicting no more than they need."""

from collections.abc import Callable, Container
from contextlib import closing

from kvcached.block import padded
from kvcached.core.eviction.claims import claims_of
from kvcached.core.eviction.dropping import drop_from_ram
from kvcached.core.eviction.guests import drop_guests
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import Claim, Tenant


class Reclaimer:
    """Gathers `count` pinned slots of one size, from free room and by evicting blocks."""

    def __init__(
        self,
        store: Store,
        size: int,
        count: int,
        node: int | None = None,
        tenant: Tenant | None = None,
    ) -> None:
        """Free room on the NUMA `node` comes first, but nothing is evicted for its sake."""
        self.slots: list[int] = []
        self.missing = count
        self._store = store
        self._node = node
        self._tenant = tenant
        self._size = self._compact_at = padded(size)
        self._possible: int | None = None
        """How many slots there can be in all, worked out before anything is evicted for them."""

    def take_from_guests(self, now: float, keep: Callable[[], Container[int]]) -> None:
        """Use free room, then that of guests. `keep` is called only if one has to go."""
        store = self._store
        self._take_free()
        if not store.guests.bytes or self._is_over:
            return
        with closing(drop_guests(store, now, lambda: max(1, self._short_bytes), keep())) as drops:
            for _ in drops:
                self._take_free()
                if self._is_over:
                    return

    def take_saved(self, now: float, keep: Container[int] = ()) -> None:
        """Use the room of blocks that the SSD holds, except `keep`."""
        if self._is_over:
            return
        store = self._store
        store.reclaimed_bytes += max(0, self._short_bytes)
        sizes, spare, short_bytes = store.catalog.sizes, [], self._short_bytes
        for block in store.saved:
            if block not in keep and not store.is_pinned(block):
                spare.append(block)
                short_bytes -= padded(sizes[block])
                if short_bytes <= 0:
                    store.evict(spare, now)
                    self._take_free()
                    if self._is_over:
                        return
                    spare, short_bytes = [], self._short_bytes
        if spare:
            store.evict(spare, now)
        self._take_free()

    def take_from_victims(
        self, now: float, keep: Container[int], *, broken_only: bool = False
    ) -> None:
        """Drop victims, except `keep`."""
        for claim in claims_of(self._store, self._tenant, self._size):
            if not self._is_over:
                self._drop(now, keep, claim, broken_only=broken_only)

    def _drop(self, now: float, keep: Container[int], claim: Claim, *, broken_only: bool) -> None:
        store = self._store
        drops = drop_from_ram(
            store,
            now,
            lambda: self._short_bytes,
            keep,
            least_bytes=lambda: self._size - store.arena.free_bytes,
            broken_only=broken_only,
            claim=claim,
        )
        with closing(drops):
            for _ in drops:
                self._take_free()
                if self._is_over:
                    return

    @property
    def _is_over(self) -> bool:
        return not self.missing or self._attainable <= 0

    @property
    def _attainable(self) -> int:
        """How many of the missing slots eviction could still make."""
        if self._possible is None:
            self._possible = len(self.slots) + self._store.arena.could_fit(self._size, self.missing)
        return self._possible - len(self.slots)

    @property
    def _short_bytes(self) -> int:
        """What must still be freed."""
        return self._attainable * self._size - self._store.arena.free_bytes

    def _take_free(self) -> None:
        store, arena = self._store, self._store.arena
        while (wanted := min(self.missing, store.free_ram_entries)) > 0:
            slots = store.take_free(self._size, wanted, self._node)
            if self._tenant:
                store.tenants.begin_reservations(self._tenant, slots, self._size)
            self.slots += slots
            self.missing -= len(slots)
            if len(slots) == wanted or arena.free_bytes < self._compact_at:
                return
            if not arena.compact(self._size):
                self._possible = None  # The slots taken so far may have split the stretches.
                # Planning costs time, so try again only when the odds have changed.
                self._compact_at = arena.free_bytes + max(self._size, arena.free_bytes) // 4
                return
