"""Promoting blocks from the SSD into RAM. Everyone who wants a block shares its one read."""

import logging
from collections.abc import Container, Sequence
from typing import NamedTuple

import trio

from kvcached.abc import Lease
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission
from kvcached.core.delivery import Meter
from kvcached.core.store import Store
from kvcached.services.checksums import verify
from kvcached.services.health import SsdHealth
from kvcached.services.shelf import Shelf
from kvcached.wire.table import IN_RAM, IN_SSD

logger = logging.getLogger(__name__)

# A group is verified and made visible together, while the next ones are still being read.
_GROUP_BYTES = 2 << 20
_GROUP_BLOCKS = 32
_MAX_BLOCKS_IN_FLIGHT = 2048


class Load(NamedTuple):
    """A read in flight. It succeeded if, once `done`, its block owns `slot`."""

    slot: int
    done: trio.Event


class _Read(NamedTuple):
    block: int
    lease: Lease
    location: int


class Loader:
    def __init__(self, store: Store, admission: Admission, health: SsdHealth, shelf: Shelf) -> None:
        self._store = store
        self._admission = admission
        self._health = health
        self._shelf = shelf
        self._bytes_in_flight = self._blocks_in_flight = 0
        self.meter = Meter()
        self._nursery: trio.Nursery
        self.loads: dict[int, Load] = {}
        store.listeners.append(self._cancel_if_gone)
        health.listeners.append(self._give_up_if_out)

    @property
    def has_capacity(self) -> bool:
        """A stalled disk keeps its reads' slots, so they may take only part of the arena."""
        return (
            self._blocks_in_flight < _MAX_BLOCKS_IN_FLIGHT
            and self._bytes_in_flight < self._store.arena.capacity_bytes // 4
        )

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def start(self, blocks: Sequence[int], keep: Container[int], *, may_drop: bool = False) -> None:
        """Begin to read those of `blocks` that only the SSD has, as far as there is room."""
        store, catalog, now = self._store, self._store.catalog, trio.current_time()
        group: list[_Read] = []
        group_bytes, done = 0, trio.Event()
        for block in blocks:
            if catalog.tiers[block] & (IN_RAM | IN_SSD) != IN_SSD or block in self.loads:
                continue
            if not self._health.is_readable:
                # Ahead of its turn, so that this very read can go on to the peers.
                self._shelf.take(block)
                continue
            if not self.has_capacity:
                break
            size = catalog.sizes[block]
            slot = self._admission.take_spare_room(size, now, keep)
            if slot is None and may_drop:
                slot = self._admission.take_room(size, now, keep)
            if slot is None:
                break
            lease = Lease(catalog.meta(block), store.arena.view(slot), slot * PAGE_BYTES)
            self.loads[block] = Load(slot, done)
            self._blocks_in_flight += 1
            self._bytes_in_flight += size
            group.append(_Read(block, lease, catalog.locations[block]))
            group_bytes += size
            if group_bytes >= _GROUP_BYTES or len(group) == _GROUP_BLOCKS:
                self._nursery.start_soon(self._load, group, done)
                group, group_bytes, done = [], 0, trio.Event()
        if group:
            self._nursery.start_soon(self._load, group, done)

    async def _load(self, group: list[_Read], done: trio.Event) -> None:
        size = sum(read.lease.meta.size for read in group)
        self.meter.begin(size, trio.current_time())
        error = None
        try:
            found = await self._health.read([(read.lease, read.location) for read in group])
        except OSError as failure:
            found, error = [False] * len(group), failure
        intact = await verify([read.lease for read in group])
        self.meter.end(size, trio.current_time())
        if not (all(found) and all(intact)):
            # If the whole disk is at fault, its blocks are set aside instead of being removed.
            await self._health.check()
        now, counters = trio.current_time(), self._store.counters
        damaged_before = counters.checksum_failures
        # Tail first, as `Victims.add` prefers.
        for read, is_found, is_intact in reversed(list(zip(group, found, intact, strict=True))):
            self._finish(read, is_found, is_intact, now)
        done.set()
        if error:
            self._health.note_error("read", error, len(group))
        elif damaged := counters.checksum_failures - damaged_before:
            self._health.note_faults(damaged, "the last did not match its checksum")

    def _finish(self, read: _Read, is_found: bool, is_intact: bool, now: float) -> None:
        store, (block, lease, _) = self._store, read
        slot = lease.offset // PAGE_BYTES
        self._blocks_in_flight -= 1
        self._bytes_in_flight -= lease.meta.size
        load = self.loads.get(block)
        if load and load.slot == slot:
            del self.loads[block]
            if is_found and is_intact:
                store.counters.promotions += 1
                store.recency.touch([block], now)
                store.add_to_ram(block, slot)
                store.ram_victims.add(block, now)
            else:
                problem = "damaged" if is_found else "missing or unreadable"
                logger.warning("block %s is %s on the SSD", lease.meta.address, problem)
                store.counters.read_failures += 1
                store.counters.checksum_failures += is_found
                store.remove_from_ssd(block, now)
        self._admission.abort([slot])

    def _give_up_if_out(self) -> None:
        if not self._health.is_readable:
            for load in self.loads.values():
                load.done.set()
            self.loads.clear()

    def _cancel_if_gone(self, block: int, before: int, after: int) -> None:
        # The read goes on, but its result is ignored: a cleared block must not come back.
        if before & ~after & IN_SSD:
            self.loads.pop(block, None)
