"""One pass of a trace through the daemon's store, victim rules and policy.

No bytes move, and the evictor is taken to keep up: it runs to its end after every request.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import takewhile

import attrs

from kvcached.abc import Policy, PolicySettings, Use
from kvcached.address import DIGEST_BYTES, Address, Scope
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.states import DiskMove
from kvcached.core.store import Limits, Store
from kvcached.simulator.trace import Request, Trace
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

PolicyFactory = Callable[[PolicySettings], Policy]

DEFAULT_BLOCK_TOKENS = 512
_TICK_SECONDS = 1.0
_PROGRESS_REQUESTS = 64
# Keeps requests with one timestamp in order for a policy that goes by time.
_TIE_BREAK_SECONDS = 1e-6


@attrs.frozen
class Cache:
    """The room that blocks may fill, and how large each request's blocks are."""

    ram_bytes: int
    ssd_bytes: int = 0
    block_bytes: Callable[[Request], int] = lambda request: PAGE_BYTES

    @classmethod
    def of_blocks(cls, ram_blocks: int, ssd_blocks: int = 0) -> "Cache":
        return cls(ram_blocks * PAGE_BYTES, ssd_blocks * PAGE_BYTES)


@attrs.frozen
class Hits:
    """Shares of all the blocks requested."""

    ram: float
    ssd: float
    ratio: float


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
    return Hits(ram / total, ssd / total, (ram + ssd) / total)


class _Node:
    """Every block takes one page of an arena that never fills; `_ram_bytes` has the real sizes."""

    def __init__(
        self, trace: Trace, policy: PolicyFactory, cache: Cache, options: Mapping[str, object]
    ) -> None:
        def sized(settings: PolicySettings) -> Policy:
            return policy(
                PolicySettings(settings.blocks, cache.ram_bytes, cache.ssd_bytes, options)
            )

        everything = trace.unique_blocks * PAGE_BYTES
        self._store = Store(Limits(everything, everything, gpu_blocks=0), sized)
        self._store.listeners.append(self._notice_change)
        self._cache = cache
        self._usual_tokens = trace.block_tokens or DEFAULT_BLOCK_TOKENS
        self._scopes: dict[int, Scope] = {}
        self._entries: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        self._ram_bytes = 0
        self._next_tick = 0.0
        self.ram_hits = self.ssd_hits = 0

    def serve(self, request: Request, now: float) -> None:
        store, tiers = self._store, self._store.catalog.tiers
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            store.policy.tick(now)
        run = self._leading_run(request)
        store.record_use(Use.MATCH, run, len(request.blocks) - len(run), now)
        promoted = [block for block in run if not tiers[block] & IN_RAM]
        self.ram_hits += len(run) - len(promoted)
        self.ssd_hits += len(promoted)
        if promoted:
            self._add_to_ram(promoted := list(dict.fromkeys(reversed(promoted))))
            store.settle_in_ram(promoted, now)
            # The daemon makes room while it reads, before it hears that the read has ended.
            self._evict(now)
            run = self._leading_run(request)
        if run:
            store.record_use(Use.GET, run, 0, now)
        self._put(request, now)
        self._evict(now)

    def _leading_run(self, request: Request) -> list[int]:
        held = takewhile(self._entries.__contains__, request.blocks)
        return [self._entries[number] for number in held]

    def _put(self, request: Request, now: float) -> None:
        store = self._store
        size, scope = self._cache.block_bytes(request), self._scope(request)
        run: list[int] = []
        new, parent = [], 0
        for number in request.blocks:
            if not (block := self._entries.get(number, 0)):
                address = Address(number.to_bytes(DIGEST_BYTES, "little"))
                block = store.describe(address, 1, size, 0, parent, scope, 0, now)
                self._entries[number], self._numbers[block] = block, number
                new.append(block)
            run.append(parent := block)
        self._add_to_ram(new)
        store.record_use(Use.PUT, run, 0, now)
        store.settle_in_ram(new[::-1], now)

    def _scope(self, request: Request) -> Scope:
        tokens = request.block_tokens or self._usual_tokens
        if tokens not in self._scopes:
            self._scopes[tokens] = Scope(model="trace", dtype="", block_size=tokens)
        return self._scopes[tokens]

    def _add_to_ram(self, run: list[int]) -> None:
        store = self._store
        slots = store.arena.allocate(PAGE_BYTES, len(run))
        assert len(slots) == len(run), "the arena has a page for every block of the trace"
        store.add_to_ram(run, slots)
        store.arena.unpin_all(slots)
        self._ram_bytes += sum(padded(store.catalog.sizes[block]) for block in run)

    def _evict(self, now: float) -> None:
        self._shed_ram(now)
        self._trim_ssd(now)

    def _shed_ram(self, now: float) -> None:
        store, catalog = self._store, self._store.catalog
        store.recency.settle()
        with closing(store.ram_victims.in_order(now, lambda block: False)) as victims:
            while self._ram_bytes > self._cache.ram_bytes:
                block = next(victims)
                self._ram_bytes -= padded(catalog.sizes[block])
                if self._cache.ssd_bytes and not catalog.tiers[block] & IN_SSD:
                    store.add_to_ssd([block], [0], now)
                store.evict([block], now)

    def _trim_ssd(self, now: float) -> None:
        store = self._store
        with closing(store.ssd_victims.in_order(now, lambda block: False)) as victims:
            while store.ssd_bytes > self._cache.ssd_bytes:
                store.remove_from_ssd([next(victims)], now, DiskMove.EVICT)
        store.garbage.take(len(store.garbage))

    def _notice_change(self, block: int, before: int, after: int) -> None:
        if not after & STORED:
            del self._entries[self._numbers.pop(block)]
