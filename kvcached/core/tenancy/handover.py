"""Putting `kv.tenants` into effect on a store that may hold blocks already."""

from kvcached.core.states import RamState
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import Quotas
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

_ENTRIES_PER_STEP = 256


class Handover:
    """New fractions hold at once. The blocks of tenants that came or went move in bounded steps."""

    def __init__(
        self,
        store: Store,
        quotas: Quotas,
        watermark: float = 1.0,
        *,
        tier_bytes: tuple[float, float] | None = None,
    ) -> None:
        """The previous handover must be done. `tier_bytes` replaces the sizes of RAM and SSD."""
        self._store = store
        tenants, limits = store.tenants, store.limits
        has_same_names = quotas.keys() == tenants.by_name.keys()
        self._next, self._end = 1, 1 if has_same_names else store.catalog.end
        ram_bytes, ssd_bytes = tier_bytes or (limits.ram_bytes, limits.ssd_bytes)
        tenants.configure(quotas, ram_bytes, ssd_bytes, watermark)
        self._follow()

    def step(self, now: float) -> bool:
        """Hand over some blocks, and say if that was all."""
        store, catalog, tenants = self._store, self._store.catalog, self._store.tenants
        entries = range(self._next, min(self._end, self._next + _ENTRIES_PER_STEP))
        self._next = entries.stop
        own = [e for e in entries if catalog.tiers[e] & STORED and e not in store.guests]
        self._move([b for b in own if tenants.of(b) is not tenants.named_by(catalog.scope(b))], now)
        tenants.disown([entry for entry in entries if not catalog.tiers[entry] & STORED])
        store.ram_victims.track_leaves(own)
        store.ssd_victims.track_leaves(own)
        if self._next < self._end:
            return False
        tenants.forget_departed()
        self._follow()
        return True

    def _follow(self) -> None:
        store, tenants = self._store, self._store.tenants
        store.ram_victims.follow_tenants()
        store.ssd_victims.follow_tenants()
        if tenants.is_on:
            store.arena.on_settled = tenants.end_reservations

    def _move(self, run: list[int], now: float) -> None:
        store, tenants, tiers = self._store, self._store.tenants, self._store.catalog.tiers
        saved = [block for block in run if tiers[block] & STORED == STORED]
        both = store.ram_victims, store.ssd_victims
        listed = [(victims, list(filter(victims.__contains__, run))) for victims in both]

        def count(sign: int) -> None:
            tenants.count_ram([block for block in run if tiers[block] & IN_RAM], sign)
            tenants.count_ssd([block for block in run if tiers[block] & IN_SSD], sign)
            tenants.count_writes(list(filter(store.is_writing, run)), sign)

        for victims, blocks in listed:
            victims.discard(blocks, now)
        store.saved.discard(saved)
        count(-1)
        tenants.assign(run)
        count(1)
        store.saved.add(saved)
        store.saved.stand_by([b for b in saved if store.ram_states[b] == RamState.STANDBY])
        for victims, blocks in listed:
            victims.add(blocks, now)
