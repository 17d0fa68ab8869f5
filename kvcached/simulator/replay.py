"""One pass of a trace through the daemon's own admission, store, evictor and policy.

No bytes move. A request's blocks come all at once, and the disk writes at a steady rate.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import cast

import attrs

from kvcached.abc import Blocks, Policy, PolicySettings, Use
from kvcached.address import DIGEST_BYTES, Address, Scope
from kvcached.block import PAGE_BYTES, BlockMeta, padded
from kvcached.core.admission import Admission
from kvcached.core.eviction.dropping import trim_ssd
from kvcached.core.eviction.spilling import Spiller
from kvcached.core.store import Limits, Store
from kvcached.core.tenancy.accounts import Quotas
from kvcached.core.tenancy.handover import Handover
from kvcached.core.tenancy.limits import TenantSpiller, begin_within_limits
from kvcached.simulator.trace import Request, Trace
from kvcached.stats import Loss
from kvcached.wire.table import IN_RAM, STORED

PolicyFactory = Callable[[PolicySettings], Policy]

DEFAULT_BLOCK_TOKENS = 512
_TICK_SECONDS = 1.0
_PROGRESS_REQUESTS = 64
# Keeps requests with one timestamp in order for a policy that goes by time.
_TIE_BREAK_SECONDS = 1e-6
# Sizes are scaled down until the smallest block takes at most so many pages.
_MAX_PAGES = 64
_BATCH_BYTES = 8 << 20
_TRIM_BLOCKS = 256


@attrs.frozen
class Cache:
    """The room that blocks may fill, and how large each request's blocks are."""

    ram_bytes: int
    ssd_bytes: int = 0
    block_bytes: Callable[[Request], int] = lambda request: PAGE_BYTES
    headroom_bytes: int | None = None
    """RAM above the watermark, where `ram_bytes` is what lies below. None is enough for any put."""
    ssd_bytes_per_second: float = math.inf
    """At this default the disk keeps up, even with one request."""
    tenants: Quotas = attrs.field(factory=dict)
    watermark: float = 1.0
    """What share of `kv.ram_gib` is `ram_bytes`. Tenants' fractions are of the whole."""

    @classmethod
    def of_blocks(cls, ram_blocks: int, ssd_blocks: int = 0) -> "Cache":
        return cls(ram_blocks * PAGE_BYTES, ssd_blocks * PAGE_BYTES)


@attrs.frozen
class Hits:
    """Shares of all the blocks requested."""

    ram: float
    ssd: float
    ratio: float
    dropped: float = 0.0
    """Of the bytes put, the share that left RAM before the SSD had written it."""
    written: float = 0.0
    """Bytes written to the SSD for each byte put."""
    by_tenant: Mapping[str, float] = attrs.field(factory=dict)
    """Each one's hit ratio, if the trace names any. "" stands for the requests with none."""


def trace_number(address: Address) -> int:
    """The trace's number for a simulated block."""
    return int.from_bytes(address.digest, "little")


def replay(
    trace: Trace,
    policy: PolicyFactory,
    cache: Cache,
    *,
    options: Mapping[str, object] | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Hits:
    """Each request matches its blocks, gets those that lead unbroken, and puts them all."""
    node = _Node(trace, policy, cache, options or {})
    for count, request in enumerate(trace.requests):
        node.serve(request, request.seconds + (count + 1) * _TIE_BREAK_SECONDS)
        if count % _PROGRESS_REQUESTS == 0:
            progress(count / len(trace.requests))
    ram, ssd, total = node.ram_hits, node.ssd_hits, trace.total_blocks
    counters = node.store.counters
    dropped, put = counters.lost_bytes[Loss.SSD_TOO_SLOW], max(counters.bytes_put, 1)
    asked = node.asked_by_tenant if any(node.asked_by_tenant) else {}
    by_tenant = {name: node.hits_by_tenant[name] / asked[name] for name in sorted(asked)}
    return Hits(
        ram / total,
        ssd / total,
        (ram + ssd) / total,
        dropped / put,
        counters.bytes_written / put,
        by_tenant,
    )


@attrs.frozen
class _Unscaled:
    """`Blocks` with the sizes that the trace's blocks really have."""

    _blocks: Blocks
    _scale: float

    def size(self, block: int) -> int:
        return round(self._blocks.size(block) * self._scale)

    def __getattr__(self, name: str) -> object:
        return getattr(self._blocks, name)


class _Node:
    """A daemon with no tasks, whose evictor runs between requests."""

    def __init__(
        self, trace: Trace, policy: PolicyFactory, cache: Cache, options: Mapping[str, object]
    ) -> None:
        sizes = [padded(cache.block_bytes(request)) for request in trace.requests]
        self._scale = max(math.gcd(*sizes), min(sizes) // _MAX_PAGES) / PAGE_BYTES
        self._cache = cache
        lengths = (len(request.blocks) for request in trace.requests)
        longest = max(map(int.__mul__, lengths, map(self._scaled, sizes)))
        everything = trace.unique_blocks * self._scaled(max(sizes))
        self._watermark_bytes = cache.ram_bytes / self._scale
        headroom = longest if cache.headroom_bytes is None else cache.headroom_bytes / self._scale
        ram_bytes = max(self._watermark_bytes + headroom, longest)
        # Room that the trace could never fill would only cost memory here.
        shrink = min(1.0, 2 * everything / ram_bytes)
        ssd_bytes = min(cache.ssd_bytes / self._scale * shrink, 16 * everything)
        limits = Limits(padded(int(ram_bytes * shrink)), int(ssd_bytes), gpu_blocks=0)

        def at_real_size(settings: PolicySettings) -> Policy:
            blocks = cast(Blocks, _Unscaled(settings.blocks, self._scale))
            return policy(PolicySettings(blocks, cache.ram_bytes, cache.ssd_bytes, options))

        store = self.store = Store(limits, at_real_size, carry=lambda *_: None)
        store.listeners.append(self._notice_change)
        self._admission = Admission(store)
        self._spiller = Spiller(store, overshoot=0)
        # The store's own sizes are not the config's, so shares are worked out from those.
        whole = self._watermark_bytes / cache.watermark, cache.ssd_bytes / self._scale
        Handover(store, cache.tenants, cache.watermark, tier_bytes=whole)
        self._tenant_spillers = [TenantSpiller(store, each) for each in store.tenants.limited]
        self._batch_bytes = min(_BATCH_BYTES / self._scale, ram_bytes / 64, ssd_bytes / 32)
        self._usual_tokens = trace.block_tokens or DEFAULT_BLOCK_TOKENS
        self._scopes: dict[tuple[int, str | None], Scope] = {}
        self._entries: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        self._writing: list[tuple[int, int]] = []
        """The token and the slot of each block that the disk is writing."""
        self._now = self._written_at = self._next_tick = 0.0
        self.ram_hits = self.ssd_hits = 0
        self.asked_by_tenant: Counter[str] = Counter()
        self.hits_by_tenant: Counter[str] = Counter()

    def serve(self, request: Request, now: float) -> None:
        store, tiers = self.store, self.store.catalog.tiers
        self._run_evictor(until=now)
        self._now = now
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            store.policy.tick(now)
        run = self._leading_run(request)
        store.record_use(Use.MATCH, run, len(request.blocks) - len(run), now)
        cold = [block for block in run if not tiers[block] & IN_RAM]
        self.ram_hits += len(run) - len(cold)
        self.ssd_hits += len(cold)
        self.asked_by_tenant[request.tenant or ""] += len(request.blocks)
        self.hits_by_tenant[request.tenant or ""] += len(run)
        if cold:
            self._promote(cold, set(run))
            # The daemon makes room while it reads, before it hears that the read has ended.
            self._run_evictor(until=now)
            run = self._leading_run(request)
        if run:
            store.record_use(Use.GET, run, 0, now)
        self._put(request)
        self._run_evictor(until=now)

    def _scaled(self, size: int) -> int:
        return max(1, round(size / self._scale / PAGE_BYTES)) * PAGE_BYTES

    def _leading_run(self, request: Request) -> list[int]:
        held = takewhile(self._entries.__contains__, request.blocks)
        return [self._entries[number] for number in held]

    def _promote(self, cold: list[int], keep: set[int]) -> None:
        store, catalog = self.store, self.store.catalog
        tokens = [catalog.tokens[block] for block in dict.fromkeys(cold)]
        size = max(map(catalog.sizes.__getitem__, cold))
        self._make_room(size * len(tokens))
        run = list(filter(None, map(catalog.resolve, tokens)))
        slots = self._admission.take_room(size, len(run), self._now, keep, may_drop=True)
        store.add_to_ram(run := run[: len(slots)][::-1], slots)
        store.settle_in_ram(run, self._now)
        self._admission.abort(slots)

    def _put(self, request: Request) -> None:
        store, entries, now = self.store, self._entries, self._now
        size = self._scaled(padded(self._cache.block_bytes(request)))
        scope = self._scope(request)
        if self._cache.ssd_bytes_per_second == math.inf and self._cache.ssd_bytes:
            new_bytes = size * len(set(request.blocks).difference(entries))
            self._make_room(new_bytes - self._make_own_room(scope, new_bytes))
        keep = set(map(entries.get, request.blocks, [0] * len(request.blocks)))
        wanted = len(set(request.blocks).difference(entries))
        slots = self._admission.take_room(size, wanted, now, keep, may_drop=True, scope=scope)
        run: list[int] = []
        new: list[int] = []
        for position, number in enumerate(request.blocks):
            if not (block := entries.get(number, 0)):
                if len(new) == len(slots):
                    break
                parent = _digest(request.blocks[position - 1]) if position else None
                meta = BlockMeta(Address(_digest(number)), 1, size, 0, parent, scope, 0)
                block = entries[number] = self._admission.admit_copy(meta, IN_RAM, now, now)
                self._numbers[block] = number
                new.append(block)
            run.append(block)
        store.add_to_ram(new, slots)
        store.record_use(Use.PUT, run, 0, now)
        store.counters.bytes_put += size * len(new)
        store.priority.note_put(new, 0)
        store.settle_in_ram(new[::-1], now)
        self._admission.abort(slots)

    def _scope(self, request: Request) -> Scope:
        tokens = request.block_tokens or self._usual_tokens
        tenant = request.tenant if request.tenant in self._cache.tenants else None
        if (key := (tokens, tenant)) not in self._scopes:
            owner = {"tenant": tenant} if tenant else {}
            self._scopes[key] = Scope(model="trace", dtype="", block_size=tokens, **owner)
        return self._scopes[key]

    def _make_own_room(self, scope: Scope, size: int) -> int:
        """`_make_room` under a tenant's limit. Returns how much of `size` the limit leaves out."""
        store, tenant = self.store, self.store.tenants.named_by(scope)
        if (over := size - tenant.ram.room) <= 0:
            return 0
        spiller, saved = TenantSpiller(store, tenant), store.saved.of(tenant)
        while over > saved.bytes:
            if self._writing:
                self._end_write()
            elif not self._begin(spiller.step(self._now, 0, over - saved.bytes, self._batch_bytes)):
                break
            over = size - tenant.ram.room
        return min(size, int(over))

    def _make_room(self, size: int) -> None:
        """Wait for spills, as a read does. The disk is busy for that much longer."""
        store = self.store
        while (wanted := size - store.arena.free_bytes - store.saved.spare_bytes) > 0:
            if self._writing:
                self._end_write()
            elif not self._step(wanted + store.saved.standby_bytes, 0):
                return

    def _run_evictor(self, until: float) -> None:
        while True:
            if self._writing and self._written_at <= until:
                self._now = max(self._now, self._written_at)
                self._end_write()
            excess, ahead = self._spiller.demand(self._watermark_bytes)
            has_worked = any(
                self._begin(each.advance(self._now, self._free_batch_bytes))
                for each in self._tenant_spillers
            ) or (max(excess, ahead) > 0 and self._step(excess, ahead))
            if not has_worked and (not self._writing or self._written_at > until):
                return

    @property
    def _free_batch_bytes(self) -> float | None:
        return None if self._writing else self._batch_bytes

    def _step(self, excess: float, ahead: float) -> bool:
        return self._begin(self._spiller.step(self._now, excess, ahead, self._free_batch_bytes))

    def _begin(self, batch: list[int] | None) -> bool:
        """Write what a spiller's step returned, and say whether that step did anything."""
        store, catalog = self.store, self.store.catalog
        if batch and (batch := begin_within_limits(store, batch, self._now)):
            self._writing = [(catalog.tokens[block], catalog.pages[block]) for block in batch]
            for _, slot in self._writing:
                store.arena.pin(slot)
            seconds = catalog.bytes_of(batch) * self._scale / self._cache.ssd_bytes_per_second
            self._written_at = max(self._written_at, self._now) + seconds
        return batch is not None

    def _end_write(self) -> None:
        store, catalog, now = self.store, self.store.catalog, self._now
        store.arena.unpin_all(slot for _, slot in self._writing)
        run = list(filter(None, (catalog.resolve(token) for token, _ in self._writing)))
        self._writing, size = [], catalog.bytes_of(run)
        while (excess := store.ssd_bytes + size - store.ssd_cap_bytes) > 0:
            if size > store.ssd_cap_bytes or not trim_ssd(store, now, excess, _TRIM_BLOCKS):
                store.priority.reject(run, now)
                break
        else:
            store.counters.bytes_written += size
            store.add_to_ssd(run, run, now)
        store.end_write(run, (), now)
        store.garbage.clear()

    def _notice_change(self, block: int, before: int, after: int) -> None:
        if not after & STORED:
            del self._entries[self._numbers.pop(block)]


def _digest(number: int) -> bytes:
    return number.to_bytes(DIGEST_BYTES, "little")
