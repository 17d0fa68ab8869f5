"""Writing blocks to the SSD, deleting those that are no longer wanted, and holding its cap."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import trio

from kvcached.abc import Lease
from kvcached.core.flat import integers
from kvcached.core.states import DiskMove, RamState
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.wire.table import IN_SSD

_MAX_BLOCKS_IN_FLIGHT = 128
_MAX_BYTES_IN_FLIGHT = 64 << 20
_DELETE_BATCH = 64
_TRIM_BATCH = 32
# Trimming a little past the cap lets the next writes start without waiting for a deletion.
_TRIM_SLACK = 0.01


class _Save(NamedTuple):
    """One write in flight."""

    token: int
    lease: Lease
    last_used: float
    is_spill: bool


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
        self.leaving_bytes = 0
        self.progress = Pulse()
        health.listeners += [self.progress.fire, self._garbage_arrived.fire]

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

    def is_saving(self, block: int) -> bool:
        return self._store.ram_states[block] in (RamState.SAVING, RamState.SPILLING)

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
        self._store.begin_save(run)
        self._start(run, is_spill=False)

    def spill(self, run: Sequence[int]) -> None:
        self._start(run, is_spill=True)

    def _start(self, run: Sequence[int], *, is_spill: bool) -> None:
        store, tokens, touches = (
            self._store,
            self._store.catalog.tokens,
            self._store.catalog.touches,
        )
        batch = [_Save(tokens[b], store.lease(b), touches[b], is_spill) for b in run]
        for _, lease, _, _ in batch:
            size = len(lease.pages)
            # The file takes whole pages, and their end may hold a part of some earlier block.
            lease.pages[lease.meta.size :] = bytes(size - lease.meta.size)
            self._bytes_in_flight += size
            self.leaving_bytes += size * is_spill
        self._blocks_in_flight += len(batch)
        self._nursery.start_soon(self._save, batch)

    async def trim(self, extra_bytes: int = 0, extra_blocks: int = 0) -> None:
        """Evict from the SSD until its blocks, the writes in flight and these extras fit."""
        store, limits = self._store, self._store.limits

        def is_over(slack: float) -> bool:
            total_bytes = store.ssd_bytes + self._claimed_bytes + extra_bytes
            total_blocks = store.ssd_blocks + self._claimed_blocks + extra_blocks
            return total_bytes > limits.ssd_bytes * (1 - slack) or total_blocks > limits.ssd_blocks

        if not is_over(0):
            return
        while is_over(_TRIM_SLACK):
            now = trio.current_time()
            store.recency.settle()
            with closing(store.ssd_victims.in_order(now, lambda block: False)) as victims:
                for _ in range(_TRIM_BATCH):
                    if not is_over(_TRIM_SLACK) or (block := next(victims, None)) is None:
                        return
                    store.remove_from_ssd((block,), now, DiskMove.EVICT)
            await trio.lowlevel.checkpoint()

    async def await_deletions(self, stall_seconds: float) -> None:
        """Wait until the copies discarded so far are gone, or the disk stops making progress."""
        target = self._deleted_bytes + self._deleting_bytes + self._store.garbage.bytes
        while self._deleted_bytes < target and self._health.is_readable:
            if not await self.progress.within(stall_seconds):
                return

    async def _save(self, batch: list[_Save]) -> None:
        store = self._store
        room = store.limits.ssd_bytes
        fitting = []
        for save in batch:
            if (footprint := store.footprint(save.lease.meta.size)) <= room:
                fitting.append(save)
                room -= footprint
        claim = store.limits.ssd_bytes - room
        locations: dict[int, int | None] = {}
        if fitting and await self._claim(claim, len(fitting)):
            written = await self._health.write([save.lease for save in fitting])
            locations = {save.lease.offset: at for save, at in zip(fitting, written, strict=True)}
            self._claimed_bytes -= claim
            self._claimed_blocks -= len(fitting)
        self._finish(batch, locations)
        self.progress.fire()

    async def _claim(self, size: int, blocks: int) -> bool:
        """Wait until `size` more bytes keep the files under the cap. False if they never will."""
        store = self._store
        async with self._claiming:
            while True:
                await self.trim(size, blocks)
                if not self._health.is_writable:
                    return False
                over = store.ssd_bytes + self._claimed_bytes + size - store.limits.ssd_bytes
                if over + self._deleting_bytes + store.garbage.bytes <= 0:
                    self._claimed_bytes += size
                    self._claimed_blocks += blocks
                    return True
                if not (store.garbage or self._deleting_bytes or self._claimed_bytes):
                    return False
                await self.progress.wait()

    def _finish(self, batch: list[_Save], locations: dict[int, int | None]) -> None:
        """List what was written. A spilled block stays in RAM if it was used meanwhile."""
        store, catalog, now = self._store, self._store.catalog, trio.current_time()
        store.recency.settle()
        is_kept = self._health.is_readable  # If not, the other blocks are offline.
        written: dict[int, int] = {}
        current = []
        for save in batch:
            lease, block = save.lease, catalog.resolve(save.token)
            location = locations.get(lease.offset)
            self._bytes_in_flight -= len(lease.pages)
            self.leaving_bytes -= len(lease.pages) * save.is_spill
            store.release(lease)
            store.counters.write_failures += location is None or not is_kept
            if block:
                current.append((block, save))
            if location is None:
                continue
            if block and is_kept and not catalog.tiers[block] & IN_SSD:
                self._note_written(block)
                written[block] = location
            else:
                store.discard_copy(lease.meta.address, location, lease.meta.size)
                self._garbage_arrived.fire()
        self._blocks_in_flight -= len(batch)
        store.counters.spills += len(written)
        store.add_to_ssd(list(written), list(written.values()), now)
        staying: list[int] = []
        leaving: list[int] = []
        for block, save in current:
            is_idle = not store.is_pinned(block) and catalog.touches[block] == save.last_used
            (leaving if save.is_spill and is_idle else staying).append(block)
        store.end_write(staying, leaving, now)

    def _note_written(self, block: int) -> None:
        sync = self._first_syncs[block] = self._health.syncs_begun + 1
        if sync not in self._written_by_sync:
            self._written_by_sync = {sync - 1: self.unsynced_blocks, sync: 0}
        self._written_by_sync[sync] += 1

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
