"""Choosing what to write to the SSD ahead of need, and what leaves RAM at the watermark."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice

import attrs

from kvcached.block import Tier, padded
from kvcached.core.eviction.claims import awaiting_tenants
from kvcached.core.eviction.dropping import drop_from_ram, drop_tail
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import UNRESERVED, Claim, Tenant
from kvcached.stats import Loss
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

RESERVE_FRACTION = 0.45
"""So much of RAM is kept free or saved, which takes a burst of a third with room to spare."""
BATCH_BLOCKS = 32
"""Starting this many writes holds the event loop, and so a put, for under a millisecond."""
# Going a little further than needed keeps every next put from starting the work again.
_OVERSHOOT = 0.02
_FULL_SSD_FRACTION = 0.98
_BURST_HALF_LIFE = 4
"""A burst is half forgotten once both tiers have been filled this many times over."""
_BLOCKS_PER_STEP = 256
_CHOICE_EFFORT = 6
"""Choosing a victim takes about as long as evicting this many blocks of a run."""
_CLIMBS_PER_STEP = 4096
_PASS_OVER_SECONDS = _OUTRUN_SECONDS = _INSIST_SECONDS = 1.0


@attrs.define
class _Prefix:
    """The unsaved blocks of one chain, which are written from its head."""

    tokens: list[int]
    """From the leaf up."""
    victims: int
    """How many of the first are to leave RAM. The others are written because those need them."""
    is_complete: bool


class Spiller:
    """The evictor's decisions, in bounded steps. Its caller does the writing."""

    def __init__(self, store: Store, overshoot: float = _OVERSHOOT) -> None:
        self._store = store
        self._overshoot = overshoot
        self._is_shedding = self._is_writing_ahead = False
        self._plan: list[_Prefix] = []
        """The coldest prefix, for each of its ranks."""
        self._planned_leaf, self._planned_use = 0, 0.0
        self._burst_bytes = 0.0
        """About how much more than the room above the watermark recent bursts have needed."""
        self._seen_put = self._seen_outrun = 0
        self._insisted: set[int] = set()
        self._insisted_at = self._outrun_at = -math.inf

    def demand(self, watermark_bytes: float) -> tuple[float, float]:
        """How many bytes to free now, and how many to write ahead."""
        store, arena = self._store, self._store.arena
        excess, slack = arena.used_bytes - watermark_bytes, self._overshoot * watermark_bytes
        was_shedding, self._is_shedding = self._is_shedding, excess + slack * self._is_shedding > 0
        excess = excess + slack if self._is_shedding else 0
        if not store.can_spill:
            return excess, 0
        if was_shedding and not self._is_shedding:
            self._end_burst()
        spare_bytes = arena.free_bytes + store.guests.bytes + store.saved.spare_bytes
        reserve = spare_bytes + store.writing_bytes
        short = RESERVE_FRACTION * arena.capacity_bytes - reserve
        self._is_writing_ahead = short + slack * self._is_writing_ahead > 0
        return excess, min(short + slack, self._room_for_copies()) if self._is_writing_ahead else 0

    def step(
        self, now: float, excess_bytes: float, ahead_bytes: float, batch_bytes: float | None
    ) -> list[int] | None:
        """Work toward freeing `excess_bytes` and toward writing `ahead_bytes`.

        `batch_bytes` is about as much as the SSD would take now, or None if it is busy. Returns the
        blocks that the caller must write, which may be none, or None if nothing could be done.
        """
        store, batch = self._store, None
        target_bytes = self._used_bytes - excess_bytes
        if store.can_spill and batch_bytes is not None:
            batch = self._write(now, target_bytes, ahead_bytes, batch_bytes)
        elif not store.can_spill and (wanted_bytes := self._urgent_bytes(target_bytes)) > 0:
            batch = self._drop(now, wanted_bytes)
        has_evicted = self._evict_standby(now, self._used_bytes - target_bytes)
        if batch is None and not has_evicted:
            return None
        # A block whose write this step began may have gone since, with an ancestor that it dropped.
        return list(filter(store.is_writing, batch or ()))

    @property
    def _used_bytes(self) -> int:
        return self._store.arena.used_bytes

    def _standby(self) -> Iterable[int]:
        return self._store.saved.on_standby()

    def _claim(self, now: float, *, is_urgent: bool) -> Claim:
        if is_urgent or not self._store.tenants.limited:
            return UNRESERVED
        return Claim(spares=lambda tenant: now < tenant.writes_resume_at)

    def _pass_over(self, tenant: Tenant, now: float) -> int:
        """One tenant's limit must not hold up the others' writes. Returns as `_take` does."""
        was_passed_over = now < tenant.writes_resume_at
        tenant.writes_resume_at = now + _PASS_OVER_SECONDS
        return 0 if was_passed_over else _CHOICE_EFFORT

    def _urgent_bytes(self, target_bytes: float) -> float:
        """How far RAM would stay above its target, even without the victims chosen so far."""
        store = self._store
        chosen_bytes = store.saved.standby_bytes + store.spilling_bytes * store.can_spill
        return store.arena.used_bytes - chosen_bytes - target_bytes

    def _room_for_copies(self) -> float:
        """On a small SSD that is full each costs another block, which only bursts are worth."""
        store = self._store
        if store.has_large_ssd:
            return math.inf
        ready_bytes = store.saved.spare_bytes + store.spilling_bytes
        return max(self._free_ssd_bytes(), self._burst_bytes - ready_bytes)

    def _end_burst(self) -> None:
        store = self._store
        put_bytes, self._seen_put = (
            store.counters.bytes_put - self._seen_put,
            store.counters.bytes_put,
        )
        turnovers = put_bytes / (store.limits.ram_bytes + store.ssd_cap_bytes)
        remembered = self._burst_bytes * 0.5 ** (turnovers / _BURST_HALF_LIFE)
        self._burst_bytes = min(max(remembered, store.reclaimed_bytes), store.ssd_cap_bytes / 4)
        store.reclaimed_bytes = 0

    def _free_ssd_bytes(self) -> float:
        store = self._store
        return _FULL_SSD_FRACTION * store.ssd_cap_bytes - store.ssd_bytes - store.writing_footprint

    def _evict_standby(self, now: float, wanted_bytes: float) -> bool:
        store, run = self._store, []
        for block in islice(self._standby(), _BLOCKS_PER_STEP):
            if wanted_bytes <= 0:
                break
            run.append(block)
            wanted_bytes -= padded(store.catalog.sizes[block])
        # A read has pinned these and has yet to report it.
        store.revive(list(filter(store.is_pinned, run)), now)
        store.evict([block for block in run if not store.is_pinned(block)], now)
        return bool(run)

    def _drop(self, now: float, wanted_bytes: float) -> list[int] | None:
        target, effort = self._used_bytes - wanted_bytes, 0
        claim = self._claim(now, is_urgent=True)
        drops = drop_from_ram(self._store, now, lambda: self._used_bytes - target, claim=claim)
        with closing(drops):
            for dropped in drops:
                effort += _CHOICE_EFFORT + dropped
                if self._used_bytes <= target or effort >= _BLOCKS_PER_STEP:
                    break
        return [] if effort else None

    def _write(
        self, now: float, target_bytes: float, ahead_bytes: float, batch_bytes: float
    ) -> list[int] | None:
        store, catalog = self._store, self._store.catalog
        if max(urgent := self._urgent_bytes(target_bytes), ahead_bytes) <= 0:
            return None
        store.settle(now)
        if catalog.touches[self._planned_leaf] > self._planned_use:
            self._plan = []
        batch: list[int] = []
        effort = 0
        with closing(self._choices(now, is_urgent=urgent > 0)) as choices:
            while (wanted := max(urgent, ahead_bytes)) > 0 and effort < _BLOCKS_PER_STEP:
                if not self._plan:
                    choice = next(choices, 0)
                    if not (choice and (spent := self._take(choice, now, target_bytes, wanted))):
                        break
                    effort += spent
                elif False in [self._climb(prefix, now) for prefix in self._plan]:
                    return batch
                else:
                    limits = BATCH_BLOCKS - len(batch), min(wanted, batch_bytes)
                    room = math.inf if urgent > 0 else self._room_for_copies()
                    if not (run := self._begin_writes(now, *limits, room)) and self._plan:
                        break
                    batch += run
                    size = catalog.bytes_of(run)
                    ahead_bytes, batch_bytes = ahead_bytes - size, batch_bytes - size
                    effort += 1
                    if len(batch) == BATCH_BLOCKS or (batch and batch_bytes <= 0):
                        break
                urgent = self._urgent_bytes(target_bytes)
        return batch if effort else None

    def _choices(self, now: float, *, is_urgent: bool) -> Generator[int, None, None]:
        """While puts outrun the disk, it serves first the tenants whose blocks they must spare."""
        store, claim = self._store, self._claim(now, is_urgent=is_urgent)
        choices, spared = store.ram_victims.choices, self._is_spared
        if (outrun := store.counters.lost_bytes[Loss.SSD_TOO_SLOW]) != self._seen_outrun:
            self._seen_outrun, self._outrun_at = outrun, now
        if now < self._outrun_at + _OUTRUN_SECONDS and not claim.only:
            for tenant in awaiting_tenants(store):
                with closing(choices(now, spared, claim=Claim(only=tenant))) as own:
                    while tenant.surplus(Tier.RAM) > 0 and (block := next(own, 0)):
                        if self._refusal(block, now):
                            break
                        yield block
        deferred = self._has_had_share if store.priority.is_unfair(now) else None
        yield from choices(now, spared, deferred, past_spared=is_urgent, claim=claim)

    def _take(self, victim: int, now: float, target_bytes: float, wanted_bytes: float) -> int:
        """Put a victim on standby, drop it or plan its write. Returns the effort, or 0 to wait."""
        store, tiers = self._store, self._store.catalog.tiers
        if tiers[victim] & IN_SSD:
            tails = store.ram_victims.tails(victim, wanted_bytes, self._is_spared)
            run = [block for tail in tails for block in tail if tiers[block] & IN_SSD]
            store.stand_by(run, now)
            return _CHOICE_EFFORT + len(run)
        cause = self._refusal(victim, now)
        if cause is Loss.TENANT_LIMIT:
            if self._used_bytes > target_bytes and drop_tail(store, [victim], now, cause=cause):
                return _CHOICE_EFFORT
            return self._pass_over(store.tenants.of(victim), now)
        if cause:
            # It stays while RAM has room. After a failure it also stays while others can give way,
            # or while a flush may write it again.
            is_failed = cause is Loss.SSD_FAILED
            if self._used_bytes <= target_bytes or (
                is_failed and (store.catalog.is_flushing or self._urgent_bytes(target_bytes) <= 0)
            ):
                return 0
            if drop_tail(store, [victim], now, cause=cause):
                return _CHOICE_EFFORT
            if not self._may_insist(victim, now):
                return 0
        self._make_plan(victim, wanted_bytes)
        return _CHOICE_EFFORT

    def _may_insist(self, block: int, now: float) -> bool:
        """A block that cannot be dropped is written even so, but not again after each refusal."""
        if now >= self._insisted_at + _INSIST_SECONDS:
            self._insisted_at, self._insisted = now, set()
        is_first = (token := self._store.catalog.tokens[block]) not in self._insisted
        self._insisted.add(token)
        return is_first

    def _is_spared(self, block: int) -> bool:
        store = self._store
        # A write that this step has begun has no pin yet.
        return store.is_pinned(block) or store.is_writing(block) or block in store.expected

    def _has_had_share(self, block: int) -> bool:
        return not self._store.priority.is_underserved(block)

    def _refusal(self, block: int, now: float) -> Loss | None:
        """Why writing the block would only wear the SSD, if it would."""
        store = self._store
        if store.priority.has_failed(block, now):
            return Loss.SSD_FAILED
        if store.recency.is_expired(block, now):
            return Loss.EXPIRED
        is_unwanted = store.priority.is_rejected(block) or store.broken.is_broken[block]
        if not is_unwanted:
            return None
        footprint = store.footprint(store.catalog.sizes[block])
        if store.tenants.of(block).ssd.room < footprint:
            return Loss.TENANT_LIMIT
        return Loss.SSD_FULL if self._free_ssd_bytes() < footprint else None

    def _make_plan(self, choice: int, wanted_bytes: float) -> None:
        """Where the SSD has room for copies, a whole prefix is written, from its head."""
        store, tokens = self._store, self._store.catalog.tokens
        is_whole = store.has_large_ssd or self._free_ssd_bytes() > wanted_bytes
        tails = store.ram_victims.tails(
            choice, math.inf if is_whole else wanted_bytes, self._is_spared, _CLIMBS_PER_STEP
        )
        self._plan = [_Prefix([tokens[b] for b in tail], len(tail), not is_whole) for tail in tails]
        self._planned_leaf, self._planned_use = choice, store.catalog.touches[choice]
        for tail in tails:
            store.priority.favour(tail[0])

    def _climb(self, prefix: _Prefix, now: float) -> bool:
        """Add unsaved ancestors to the prefix, for a bounded time. Returns whether that was all."""
        catalog, tokens = self._store.catalog, prefix.tokens
        block = 0 if prefix.is_complete else catalog.resolve(tokens[-1])
        for _ in range(_CLIMBS_PER_STEP // len(self._plan) + 1):
            block = catalog.needs[block]
            if not self._is_unsaved(block) or self._refusal(block, now):
                prefix.is_complete = True
                break
            tokens.append(catalog.tokens[block])
        return prefix.is_complete

    def _is_unsaved(self, block: int) -> bool:
        store = self._store
        return store.catalog.tiers[block] & STORED == IN_RAM and not store.is_writing(block)

    def _begin_writes(
        self, now: float, max_blocks: int, max_bytes: float, room: float
    ) -> list[int]:
        """Take the next blocks of the plan, so that its ranks advance together."""
        store, catalog = self._store, self._store.catalog
        run: dict[int, bool] = {}
        while self._plan and len(run) < max_blocks and (not run or max_bytes > 0):
            prefix = max(self._plan, key=lambda prefix: len(prefix.tokens))
            block, is_victim = (
                catalog.resolve(prefix.tokens[-1]),
                len(prefix.tokens) <= prefix.victims,
            )
            # A victim may have become a guest since the plan was made.
            if self._is_unsaved(block) and not (is_victim and block in store.guests):
                if (room := room - store.footprint(catalog.sizes[block])) < 0:
                    break
                run[block] = is_victim
                max_bytes -= padded(catalog.sizes[block])
            prefix.tokens.pop()
            if not prefix.tokens:
                self._plan = [other for other in self._plan if other is not prefix]
        store.begin_save([block for block, is_victim in run.items() if not is_victim], now)
        store.begin_spill([block for block, is_victim in run.items() if is_victim], now)
        return list(run)
