"""Writing blocks to the SSD, deleting those that are no longer wanted, and holding its cap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import trio

from kvcached.abc import Lease
from kvcached.core.eviction.dropping import TRIM_SLACK, trim_ssd
from kvcached.core.flat import integers
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.stats import SsdState
from kvcached.wire.table import IN_SSD

_MAX_BLOCKS_IN_FLIGHT = 128
_MAX_BYTES_IN_FLIGHT = 64 << 20
_DELETE_BATCH = 64
_TRIM_BATCH = 32
_LOWERED_CAP_SECONDS = 30.0
# If deleting files makes no room this often in a row, the trouble is not the room.
_MAX_VAIN_LOWERINGS = 3


class _Save(NamedTuple):
    """One write in flight."""

    token: int
    lease: Lease
    last_used: float


class Saver:
    """The SSD's `TierWriter`."""

    def __init__(self, store: Store, health: SsdHealth) -> None:
        self._store = store
        self._health = health
        self._first_syncs = integers("I", store.catalog.capacity)
        """For each block that this daemon wrote, the number of the first sync to cover it."""
        self._written_by_sync: dict[int, int] = {}
        self._claimed_bytes = self._claimed_blocks = self._deleting_bytes = 0
        self._blocks_in_flight = self._bytes_in_flight = self._deleted_bytes = 0
        self._claiming = trio.StrictFIFOLock()
        self._garbage_arrived = Pulse()
        self._nursery: trio.Nursery
        store.ssd_listeners.append(self._notice_garbage)
        # What is in flight is pinned, so it must leave puts most of the arena.
        self._max_bytes = min(
            _MAX_BYTES_IN_FLIGHT, store.limits.ram_bytes // 8, store.limits.ssd_bytes // 4
        )
        self.batch_bytes = self._max_bytes // 8
        self._lowered_at, self._vain_lowerings = -math.inf, 0
        self.progress = Pulse()
        health.listeners += [self._notice_health]

    @property
    def is_usable(self) -> bool:
        return self._health.is_writable

    @property
    def unsynced_blocks(self) -> int:
        """How many were written since the last sync that passed."""
        passed = self._health.syncs_passed
        return sum(count for sync, count in self._written_by_sync.items() if sync > passed)

    @property
    def has_capacity(self) -> bool:
        return not self._blocks_in_flight or (
            self._blocks_in_flight < _MAX_BLOCKS_IN_FLIGHT
            and self._bytes_in_flight < self._max_bytes
        )

    @property
    def is_writing(self) -> bool:
        return self._blocks_in_flight > 0

    def is_unsynced(self, block: int) -> bool:
        return self._first_syncs[block] > self._health.syncs_passed

    def is_doubtful(self, block: int) -> bool:
        """Whether the first sync since it was written failed."""
        return self._health.syncs_failed > self._health.syncs_passed and self.is_unsynced(block)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            while True:
                while not (self._store.garbage and self._health.is_readable):
                    await self._garbage_arrived.wait()
                await self._delete_some()

    def save(self, run: Sequence[int]) -> None:
        """Begin to write RAM blocks that are neither on the SSD nor on their way there."""
        run = list(dict.fromkeys(run))  # A client may have named a block twice.
        self._store.begin_save(run, trio.current_time())
        self.write(run)

    def write(self, run: Sequence[int]) -> None:
        store, catalog = self._store, self._store.catalog
        batch = [_Save(catalog.tokens[b], store.lease(b), catalog.touches[b]) for b in run]
        for _, lease, _ in batch:
            # The file takes whole pages, and their end may hold a part of some earlier block.
            lease.pages[lease.meta.size :] = bytes(len(lease.pages) - lease.meta.size)
            self._bytes_in_flight += len(lease.pages)
        self._blocks_in_flight += len(batch)
        self._nursery.start_soon(self._save, batch)

    async def trim(self, extra_bytes: int = 0, extra_blocks: int = 0) -> None:
        """Evict from the SSD until its blocks, the writes in flight and these extras fit."""
        store = self._store
        if trio.current_time() > self._lowered_at + _LOWERED_CAP_SECONDS:
            store.ssd_cap_bytes = store.limits.ssd_bytes

        def excess(slack: float) -> float:
            total_bytes = store.ssd_bytes + self._claimed_bytes + extra_bytes
            total_blocks = store.ssd_blocks + self._claimed_blocks + extra_blocks
            too_many = total_blocks - store.limits.ssd_blocks
            return max(total_bytes - store.ssd_cap_bytes * (1 - slack), too_many)

        if excess(0) > 0:
            while (wanted := excess(TRIM_SLACK)) > 0:
                if not trim_ssd(store, trio.current_time(), wanted, _TRIM_BATCH):
                    return
                await trio.lowlevel.checkpoint()

    async def await_deletions(self, stall_seconds: float) -> None:
        """Wait until the copies discarded so far are gone, or the disk stops making progress."""
        target = self._deleted_bytes + self._deleting_bytes + self._store.garbage.bytes
        while self._deleted_bytes < target and self._health.is_readable:
            if not await self.progress.within(stall_seconds):
                return

    async def _save(self, batch: list[_Save]) -> None:
        store, leases = self._store, [save.lease for save in batch]
        locations: dict[int, int | None] = {}
        cap_bytes = store.ssd_cap_bytes
        await self._write_what_fits(leases, locations)
        if failed := [lease for lease in leases if locations.get(lease.offset, 0) is None]:
            await self._health.check()
            if self._health.state is SsdState.FULL and self._lower_cap(cap_bytes):
                await self._write_what_fits(failed, locations)
        self._finish(batch, locations)
        self.progress.fire()

    async def _write_what_fits(self, leases: list[Lease], locations: dict[int, int | None]) -> None:
        """Note the location of each lease that is tried, by its offset. None means it failed."""
        claim, fitting = 0, []
        for lease in leases:
            footprint = self._store.footprint(lease.meta.size)
            if claim + footprint <= self._store.ssd_cap_bytes:
                fitting.append(lease)
                claim += footprint
        if fitting and await self._claim(claim, len(fitting)):
            written = await self._health.write(fitting)
            locations.update(zip((lease.offset for lease in fitting), written, strict=True))
            self._claimed_bytes -= claim
            self._claimed_blocks -= len(fitting)
            if None not in written:
                self._vain_lowerings = 0

    def _lower_cap(self, cap_at_failure: int) -> bool:
        """Keep to what the full file system holds now, so that old blocks give way to new."""
        store = self._store
        if store.ssd_cap_bytes < cap_at_failure:
            return True  # Another write has just done so.
        if self._vain_lowerings == _MAX_VAIN_LOWERINGS:
            return False
        self._lowered_at, self._vain_lowerings = trio.current_time(), self._vain_lowerings + 1
        on_disk = store.ssd_bytes + store.garbage.bytes + self._deleting_bytes
        store.ssd_cap_bytes = min(store.ssd_cap_bytes, on_disk)
        return True

    async def _claim(self, size: int, blocks: int) -> bool:
        """Wait until `size` more bytes keep the files under the cap. False if they never will."""
        store = self._store
        async with self._claiming:
            while True:
                await self.trim(size, blocks)
                if not self._health.is_writable:
                    return False
                over = store.ssd_bytes + self._claimed_bytes + size - store.ssd_cap_bytes
                if over + self._deleting_bytes + store.garbage.bytes <= 0:
                    self._claimed_bytes += size
                    self._claimed_blocks += blocks
                    return True
                if not (store.garbage or self._deleting_bytes or self._claimed_bytes):
                    return False
                await self.progress.wait()

    def _finish(self, batch: list[_Save], locations: dict[int, int | None]) -> None:
        """List what was written, and note why the rest was not."""
        store, catalog, now = self._store, self._store.catalog, trio.current_time()
        store.recency.settle()
        is_kept = self._health.is_readable  # If not, the other blocks are offline.
        written: dict[int, int] = {}
        current, used = [], set()
        for token, lease, last_used in batch:
            block, location = catalog.resolve(token), locations.get(lease.offset)
            self._bytes_in_flight -= len(lease.pages)
            store.release(lease)
            store.counters.write_failures += location is None or not is_kept
            if location is not None and block and is_kept and not catalog.tiers[block] & IN_SSD:
                self._note_written(block)
                written[block] = location
            elif location is not None:
                store.discard_copy(lease.meta.address, location, lease.meta.size)
                self._garbage_arrived.fire()
            elif block and lease.offset not in locations and self._health.is_writable:
                store.priority.reject([block], now)
            elif block:
                store.priority.note_failure([block], now)
            if block:
                current.append(block)
                if store.is_pinned(block) or catalog.touches[block] != last_used:
                    used.add(block)
        self._blocks_in_flight -= len(batch)
        store.counters.spills += len(written)
        store.counters.bytes_written += catalog.bytes_of(list(written))
        store.add_to_ssd(list(written), list(written.values()), now)
        store.end_write(current, used, now)

    def _note_written(self, block: int) -> None:
        sync = self._first_syncs[block] = self._health.syncs_begun + 1
        if sync not in self._written_by_sync:
            self._written_by_sync = {sync - 1: self.unsynced_blocks, sync: 0}
        self._written_by_sync[sync] += 1

    def _notice_health(self) -> None:
        self._store.can_spill = self._health.is_writable
        self.progress.fire()
        self._garbage_arrived.fire()

    def _notice_garbage(self, block: int, before: int, after: int) -> None:
        if before & ~after & IN_SSD:
            self._first_syncs[block] = 0
            self._garbage_arrived.fire()

    async def _delete_some(self) -> None:
        garbage = self._store.garbage
        before, batch = garbage.bytes, garbage.take(_DELETE_BATCH)
        self._deleting_bytes = before - garbage.bytes
        await self._health.delete(batch)
        self._deleted_bytes += self._deleting_bytes
        self._deleting_bytes = 0
        self.progress.fire()
        await trio.lowlevel.checkpoint()
