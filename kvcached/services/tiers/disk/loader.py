"""Promoting blocks from the SSD into RAM. Everyone who wants a block shares its one read."""

import itertools
import logging
from collections import deque
from collections.abc import Container, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import trio

from kvcached.abc import Lease
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.admission import Admission
from kvcached.core.delivery import Meter
from kvcached.core.states import RamState
from kvcached.core.store import Store
from kvcached.services.checksums import verify
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.services.tiers.disk.offline import OfflineBlocks
from kvcached.wire.table import IN_SSD

logger = logging.getLogger(__name__)

# A group is verified and made visible together, while the next ones are still being read.
_GROUP_BYTES = 2 << 20
_GROUP_BLOCKS = 32
_MAX_BLOCKS_IN_FLIGHT = 2048


class _Group(NamedTuple):
    """Blocks of one size that are read together."""

    tokens: list[int]
    slots: list[int]
    reads: list[tuple[Lease, int]]
    size: int
    done: trio.Event


class Loader:
    """Reads and verifies blocks in groups, and puts them into RAM."""

    def __init__(
        self, store: Store, admission: Admission, health: SsdHealth, offline: OfflineBlocks
    ) -> None:
        self._store = store
        self._admission = admission
        self._health = health
        self._offline = offline
        self._bytes_in_flight = self._blocks_in_flight = 0
        self._max_bytes = store.arena.capacity_bytes // 4
        self._numbers = itertools.count()
        self._unread: deque[tuple[int, _Group]] = deque()
        self._arrived: list[tuple[int, _Group, list[bool] | OSError]] = []
        # Groups arrive in bursts. One a turn keeps the loop responsive, and readers supplied.
        self._turnstile = trio.StrictFIFOLock()
        self.meter = Meter()
        self._nursery: trio.Nursery
        self.loads: dict[int, tuple[int, trio.Event]] = {}
        """Each read's slot and end, by its block's token."""
        health.listeners.append(self._give_up_if_out)

    @property
    def has_capacity(self) -> bool:
        """A stalled disk keeps its reads' slots, so they may take only part of the arena."""
        return (
            self._blocks_in_flight < _MAX_BLOCKS_IN_FLIGHT
            and self._bytes_in_flight < self._max_bytes
        )

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def start(self, blocks: Sequence[int], keep: Container[int], *, may_drop: bool = False) -> None:
        """Begin to read those of `blocks` that only the SSD has, as far as there is room."""
        catalog, states, absent = self._store.catalog, self._store.ram_states, RamState.ABSENT
        tiers = catalog.tiers
        cold = [b for b in dict.fromkeys(blocks) if states[b] == absent and tiers[b] & IN_SSD]
        if not self._health.is_readable:
            # Ahead of their turn, so that this very read can go on to the peers.
            self._offline.take(cold)
            return
        for size, alike in itertools.groupby(cold, catalog.sizes.__getitem__):
            waiting = list(alike)
            while waiting:
                if not self.has_capacity:
                    return
                allowed = min(_GROUP_BYTES, self._max_bytes - self._bytes_in_flight)
                count = min(-(-allowed // size), _GROUP_BLOCKS)
                if not self._start_group(waiting[:count], size, keep, may_drop):
                    return
                del waiting[:count]

    def _start_group(
        self, blocks: list[int], size: int, keep: Container[int], may_drop: bool
    ) -> bool:
        """False if some found no room."""
        store, catalog, now = self._store, self._store.catalog, trio.current_time()
        if slots := self._admission.take_room(size, len(blocks), now, keep, may_drop=may_drop):
            store.begin_load(run := blocks[: len(slots)])
            tokens = list(map(catalog.tokens.__getitem__, run))
            group = _Group(tokens, slots, [], size * len(slots), trio.Event())
            memory, length = store.arena.memory, padded(size)
            for block, token, slot in zip(run, tokens, slots, strict=True):
                at = slot * PAGE_BYTES
                lease = Lease(catalog.meta(block), memory[at : at + length], at)
                group.reads.append((lease, catalog.locations[block]))
                self.loads[token] = slot, group.done
            self._blocks_in_flight += len(slots)
            self._bytes_in_flight += group.size
            self._unread.append((next(self._numbers), group))
            self._nursery.start_soon(self._load_next)
        return len(slots) == len(blocks)

    async def _load_next(self) -> None:
        """trio runs tasks in any order, so each takes whichever group is first at each stage."""
        number, group = self._unread.popleft()
        self.meter.begin(group.size, trio.current_time())
        outcome: list[bool] | OSError
        try:
            outcome = await self._health.read(group.reads)
        except OSError as error:
            outcome = error
        self.meter.end(group.size, trio.current_time())
        heappush(self._arrived, (number, group, outcome))
        async with self._turnstile:
            _, group, outcome = heappop(self._arrived)
        await self._accept(group, outcome)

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
        store, loads, now = self._store, self.loads, trio.current_time()
        blocks, slots = [], []
        for token, slot, is_found, is_intact in zip(*group[:2], found, intact, strict=True):
            del loads[token]
            if not (block := store.catalog.resolve(token)):
                continue  # It was cleared, evicted or taken offline, and must not come back.
            if is_found and is_intact:
                blocks.append(block)
                slots.append(slot)
            else:
                problem = "damaged" if is_found else "missing or unreadable"
                logger.warning("block %s is %s on the SSD", store.catalog.address(block), problem)
                store.counters.read_failures += 1
                store.counters.checksum_failures += is_found
                store.remove_from_ssd([block], now)
        if blocks:
            store.end_load(blocks, slots, now)
        self._blocks_in_flight -= len(group.slots)
        self._bytes_in_flight -= group.size
        self._admission.abort(group.slots)
        group.done.set()

    def _give_up_if_out(self) -> None:
        if not self._health.is_readable:
            self._offline.take(list(filter(None, map(self._store.catalog.resolve, self.loads))))
            for _, done in self.loads.values():
                done.set()
