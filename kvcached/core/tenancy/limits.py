"""Holding a tenant to its limit, at the cost of its own blocks alone."""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import closing

from kvcached.block import padded
from kvcached.core.eviction.dropping import TRIM_SLACK, drop_from_ram, trim_ssd
from kvcached.core.eviction.spilling import RESERVE_FRACTION, Spiller
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import Claim, Tenant

_SMALL_RESERVE_FRACTION = 0.1
"""On a small SSD where the tenant is at its limit, each copy costs it another block."""
_MAX_WRITING_FRACTION = 0.25
"""What is being written is pinned, so it must leave the tenant's puts most of its limit."""
_OVERSHOOT = 0.02
_MAX_TRIMMED_BLOCKS = 1024


def make_ram_room(
    store: Store,
    tenant: Tenant,
    size: int,
    count: int,
    now: float,
    keep: Container[int],
    *,
    may_drop: bool,
    keeps_saved: bool = False,
) -> int:
    """Evict the tenant's blocks, except `keep`, to fit `count` more. Returns how many may come.

    A tenant that is over its limit only gives up as much as it takes: the rest is no put's work.
    Unless it `keeps_saved`, those of `keep` that the SSD holds give way too.
    """
    share, size = tenant.ram, padded(size)
    excess = max(0, -share.room)
    wanted = store.arena.could_fit(size, int(min(count, share.limit // size)))

    def short_bytes() -> float:
        return wanted * size - share.room - excess

    spare, left = [], short_bytes()
    for block in store.saved.of(tenant):
        if left <= 0:
            break
        if not store.is_pinned(block) and not (keeps_saved and block in keep):
            spare.append(block)
            left -= padded(store.catalog.sizes[block])
    if spare:
        store.evict(spare, now)
    if may_drop and short_bytes() > 0:
        drops = drop_from_ram(
            store,
            now,
            short_bytes,
            keep,
            least_bytes=lambda: size - (share.room + excess) % size,
            claim=Claim(only=tenant),
        )
        with closing(drops):
            for _ in drops:
                if short_bytes() <= 0:
                    break
    allowed = int(min(count, (share.room + excess) // size))
    tenant.refused_bytes += (count - allowed) * size
    return allowed


def begin_within_limits(store: Store, run: Sequence[int], now: float) -> list[int]:
    """Evict for writes that have begun, from their own tenants. Returns those that may go on.

    The others are ended, and not tried again until their blocks are used or their tenant has room.
    """
    if not store.tenants.limited:
        return list(run)
    parts: dict[Tenant, list[int]] = {}
    for tenant, part in store.tenants.split(run):
        parts.setdefault(tenant, []).extend(part)
    refused = set()
    for tenant, blocks in parts.items():
        share = tenant.ssd
        if (short := min(-share.room, store.footprint_of(blocks))) <= 0:
            continue
        held = share.held
        if store.footprint(min(map(store.catalog.sizes.__getitem__, blocks))) <= share.limit:
            trim_ssd(store, now, short, _MAX_TRIMMED_BLOCKS, only=tenant)
        short -= held - share.held
        while short > 0:  # Prefixes are written from their heads, so the last matter least.
            refused.add(block := blocks.pop())
            short -= store.footprint_of([block])
    store.priority.reject(list(refused), now)
    store.end_write(list(refused), (), now)
    return [block for block in run if block not in refused]


def trim_to_limits(store: Store, now: float, max_blocks: int) -> bool:
    """Evict a few SSD blocks of a tenant that holds more than its limit. False if none can go."""
    return any(
        trim_ssd(store, now, tenant.ssd.held - tenant.ssd.limit, max_blocks, only=tenant)
        for tenant in store.tenants.limited
        if tenant.ssd.held > tenant.ssd.limit
    )


class TenantSpiller(Spiller):
    """The evictor's decisions for one tenant, whose limit is to it what RAM's end is to all."""

    def __init__(self, store: Store, tenant: Tenant) -> None:
        super().__init__(store)
        self._tenant = tenant

    def needs(self) -> tuple[float, float]:
        """How many of its bytes to free now, and how many to write ahead."""
        store, tenant = self._store, self._tenant
        excess, limit = max(0, -tenant.ram.room), tenant.ram.limit
        if not store.can_spill or limit == math.inf:
            return excess, 0
        is_cheap = store.has_large_ssd or tenant.ssd.room > TRIM_SLACK * tenant.ssd.limit
        ready = tenant.ram.room + store.saved.of(tenant).bytes + tenant.writing_bytes
        short = (RESERVE_FRACTION if is_cheap else _SMALL_RESERVE_FRACTION) * limit - ready
        return excess, short + _OVERSHOOT * limit if short > 0 else 0

    def advance(self, now: float, batch_bytes: float | None) -> list[int] | None:
        """`step` toward its `needs`."""
        excess, ahead = self.needs()
        if max(excess, ahead) <= 0:
            return None
        if batch_bytes is not None:
            left = _MAX_WRITING_FRACTION * self._tenant.ram.limit - self._tenant.writing_bytes
            batch_bytes = min(batch_bytes, left) if left >= 0 else None
        return self.step(now, excess, ahead, batch_bytes)

    @property
    def _used_bytes(self) -> int:
        return self._tenant.ram.held + self._tenant.ram.coming

    def _urgent_bytes(self, target_bytes: float) -> float:
        return self._tenant.staying_bytes + self._tenant.ram.coming - target_bytes

    def _standby(self) -> Iterable[int]:
        return self._store.saved.of(self._tenant).standby

    def _room_for_copies(self) -> float:
        return math.inf

    def _claim(self, now: float, *, is_urgent: bool) -> Claim:
        return Claim(only=self._tenant)

    def _pass_over(self, tenant: Tenant, now: float) -> int:
        return 0
