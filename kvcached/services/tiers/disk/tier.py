"""The SSD as a `LowerTier`. The store lists what it holds, and `Saver` writes to it."""

import itertools
import logging
from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import trio

from kvcached.abc import Lease
from kvcached.address import Address
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.delivery import Meter
from kvcached.core.store import Store
from kvcached.services.checksums import verify
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.services.tiers.disk.offline import OfflineBlocks
from kvcached.services.tiers.lower import Copy, End, Finder, Flight
from kvcached.stats import Stats
from kvcached.wire.table import IN_SSD

logger = logging.getLogger(__name__)

# A group is verified and made visible together, while the next ones are still being read.
_GROUP_BYTES = 2 << 20
_GROUP_BLOCKS = 32


class _Group(NamedTuple):
    """Blocks of one size that are read together."""

    flights: Sequence[Flight]
    reads: list[tuple[Lease, int]]
    size: int
    end: End


class DiskTier:
    """Reads and verifies blocks in groups. A copy's key is its block's token."""

    is_remote = False

    def __init__(self, store: Store, health: SsdHealth, offline: OfflineBlocks) -> None:
        self._store = store
        self._health = health
        self._offline = offline
        self._numbers = itertools.count()
        self._unread: deque[int] = deque()
        self._groups: dict[int, _Group] = {}
        self._arrived: list[tuple[int, list[bool] | OSError]] = []
        # Groups arrive in bursts. One a turn keeps the loop responsive, and readers supplied.
        self._turnstile = trio.StrictFIFOLock()
        self._meter = Meter()
        self._nursery: trio.Nursery
        health.listeners.append(self._give_up_if_out)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def finder(self) -> Finder:
        return self._find

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        store, catalog, size = self._store, self._store.catalog, flights[0].copy.size
        memory, length = store.arena.memory, padded(size)
        store.begin_load([flight.copy.place for flight in flights])
        count = min(-(-_GROUP_BYTES // size), _GROUP_BLOCKS)
        for start in range(0, len(flights), count):
            part, reads = flights[start : start + count], []
            for flight in part:
                assert flight.slot is not None
                block, at = flight.copy.place, flight.slot * PAGE_BYTES
                lease = Lease(catalog.meta(block), memory[at : at + length], at)
                reads.append((lease, catalog.locations[block]))
            self._unread.append(number := next(self._numbers))
            self._groups[number] = _Group(part, reads, size * len(part), end)
            self._nursery.start_soon(self._load_next)

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        """`SsdHealth` judges a slow disk by itself."""

    def report(self, stats: Stats) -> None:
        stats.ssd_read_bytes_per_sec = self._meter.bytes_per_second(trio.current_time())

    def _find(self, address: Address, block: int) -> Copy | None:
        catalog = self._store.catalog
        if not catalog.tiers[block] & IN_SSD:
            return None
        if not self._health.is_readable:
            # Ahead of its turn, so that a peer's copy can take its place for this very read.
            self._offline.take([block])
            return None
        tokens = catalog.scope(block).block_size
        return Copy(self, catalog.tokens[block], catalog.sizes[block], tokens, self._meter, block)

    async def _load_next(self) -> None:
        """trio runs tasks in any order, so each takes whichever group is first at each stage."""
        group = self._groups[number := self._unread.popleft()]
        self._meter.begin(group.size, trio.current_time())
        outcome: list[bool] | OSError
        try:
            outcome = await self._health.read(group.reads)
        except OSError as error:
            outcome = error
        self._meter.end(group.size, trio.current_time())
        heappush(self._arrived, (number, outcome))
        async with self._turnstile:
            number, outcome = heappop(self._arrived)
        await self._accept(self._groups[number], outcome)
        del self._groups[number]

    async def _accept(self, group: _Group, outcome: list[bool] | OSError) -> None:
        health, counters = self._health, self._store.counters
        found = [False] * len(group.reads) if isinstance(outcome, OSError) else outcome
        intact = await verify([lease for lease, _ in group.reads])
        if not (all(found) and all(intact)):
            # If the whole disk is at fault, its blocks are set aside instead of being removed.
            await health.check()
        damaged_before = counters.checksum_failures
        self._finish(group, found, intact)
        if isinstance(outcome, OSError):
            health.note_error("read", outcome, len(group.reads))
        elif damaged := counters.checksum_failures - damaged_before:
            health.note_faults(damaged, "the last did not match its checksum")

    def _finish(self, group: _Group, found: list[bool], intact: list[bool]) -> None:
        store, now = self._store, trio.current_time()
        blocks, slots = [], []
        for flight, (lease, _), is_found, is_intact in zip(*group[:2], found, intact, strict=True):
            if not (block := self._resolve(flight)):
                continue  # It was cleared, evicted or taken offline, and must not come back.
            if is_found and is_intact:
                flight.block = block
                blocks.append(block)
                slots.append(lease.offset // PAGE_BYTES)
            else:
                problem = "damaged" if is_found else "missing or unreadable"
                logger.warning("block %s is %s on the SSD", store.catalog.address(block), problem)
                store.counters.read_failures += 1
                store.counters.checksum_failures += is_found
                store.remove_from_ssd([block], now)
        if blocks:
            store.end_load(blocks, slots, now)
        group.end(group.flights)

    def _resolve(self, flight: Flight) -> int:
        assert isinstance(flight.copy.key, int)
        return self._store.catalog.resolve(flight.copy.key)

    def _give_up_if_out(self) -> None:
        if not self._health.is_readable:
            flights = [flight for group in self._groups.values() for flight in group.flights]
            waiting = [flight for flight in flights if not flight.done.is_set()]
            self._offline.take(list(filter(None, map(self._resolve, waiting))))
            for flight in waiting:
                flight.done.set()
