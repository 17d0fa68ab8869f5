"""Writing blocks to the SSD's drives, and holding its cap."""

from collections import Counter
from collections.abc import Sequence

import attrs
import trio

from kvcached.abc import LeaseRun
from kvcached.block import PAGE_BYTES
from kvcached.core.eviction.dropping import TRIM_SLACK, trim_ssd
from kvcached.core.flat import integers
from kvcached.core.store import Store
from kvcached.core.tenancy.limits import begin_within_limits, trim_to_limits
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.deleter import Deleter
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.space import Account, Space
from kvcached.tuning import Tuning
from kvcached.wire.meta import unpack_meta
from kvcached.wire.table import IN_SSD

# For each drive.
_MAX_BLOCKS_IN_FLIGHT = 128
_MAX_BYTES_IN_FLIGHT = 128 << 20
# A batch costs the event loop several turns, so a large RAM has few large ones in flight.
_LARGE_FLIGHT_BYTES = 32 << 20
# A drive that keeps up never has this much of its share in flight, so equal drives get equal parts.
_LAGGING_SHARE = 1.75


@attrs.define(eq=False)
class _Save:
    """Blocks on their way to the SSD, as columns. Their slots are pinned."""

    run: LeaseRun
    tokens: list[int]
    last_uses: list[float]
    scopes: list[int]
    footprints: list[int]
    failures: int = 0
    is_taken_over: bool = False
    """Its drive went out of service, and another write now answers for the blocks."""

    @property
    def ram_bytes(self) -> int:
        return sum(map(len, self.run.pages))

    @property
    def slots(self) -> list[int]:
        return [offset // PAGE_BYTES for offset in self.run.offsets]

    def pick(self, positions: Sequence[int]) -> "_Save":
        if len(positions) == len(self.tokens):
            return attrs.evolve(self)
        return _Save(
            self.run.pick(positions),
            [self.tokens[at] for at in positions],
            [self.last_uses[at] for at in positions],
            [self.scopes[at] for at in positions],
            [self.footprints[at] for at in positions],
            self.failures,
            self.is_taken_over,
        )


class Saver:
    """The SSD's `TierWriter`."""

    def __init__(self, store: Store, drives: Drives, tuning: Tuning) -> None:
        self._store = store
        self._drives = drives
        self._trim_batch = tuning.trim_blocks
        self.progress = Pulse()
        self._accounts = [
            Account(d, Deleter(store.garbage[d.number], d.health, self.progress, tuning))
            for d in drives
        ]
        self.space = Space(store, drives, self._accounts)
        self._first_syncs = integers("I", store.catalog.capacity)
        """For each block that this daemon wrote, its drive's first sync to cover it."""
        self._unsynced: Counter[tuple[Drive, int]] = Counter()
        self._waiting_blocks = self._waiting_bytes = 0
        """In saves that have no drive yet."""
        self._writing: dict[_Save, Account] = {}
        self._claiming = trio.StrictFIFOLock()
        self._nursery: trio.Nursery
        store.ssd_listeners.append(self._notice_change)
        # What is in flight is pinned, so it must leave puts most of the arena.
        most = min(store.limits.ram_bytes // 8, store.limits.ssd_bytes // 4)
        self._drive_bytes = min(_MAX_BYTES_IN_FLIGHT, most // len(self._accounts))
        in_flight = self._drive_bytes * len(self._accounts)
        self.batch_bytes = in_flight // (3 if in_flight >= _LARGE_FLIGHT_BYTES else 8)
        store.can_spill, store.may_gain_copies = False, True
        drives.listeners.append(self._notice_health)

    @property
    def is_usable(self) -> bool:
        return bool(self._drives.writable)

    @property
    def unsynced_blocks(self) -> int:
        """How many were written since the last sync of their drive that passed."""
        return sum(n for (d, sync), n in self._unsynced.items() if sync > d.health.syncs_passed)

    @property
    def has_capacity(self) -> bool:
        accounts = self.space.in_service() or self._accounts
        blocks = self._waiting_blocks + sum(account.blocks for account in accounts)
        size = self._waiting_bytes + sum(account.ram_bytes for account in accounts)
        return not blocks or (
            blocks < _MAX_BLOCKS_IN_FLIGHT * len(accounts)
            and size < self._drive_bytes * len(accounts)
        )

    @property
    def is_writing(self) -> bool:
        return self._waiting_blocks > 0 or not all(save.is_taken_over for save in self._writing)

    def is_writing_to(self, drive: Drive) -> bool:
        return self._accounts[drive.number].blocks > 0

    def is_unsynced(self, block: int) -> bool:
        health = self._drives.all[self._store.catalog.drives[block]].health
        return self._first_syncs[block] > health.syncs_passed

    def is_doubtful(self, block: int) -> bool:
        """Whether the first sync since it was written failed."""
        health = self._drives.all[self._store.catalog.drives[block]].health
        return health.syncs_failed > health.syncs_passed and self.is_unsynced(block)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            for account in self._accounts:
                self._nursery.start_soon(account.deleter.run)
            task_status.started()

    def save(self, run: Sequence[int]) -> None:
        """Begin to write RAM blocks that are neither on the SSD nor on their way there."""
        run = list(dict.fromkeys(run))  # A client may have named a block twice.
        self._store.begin_save(run, trio.current_time())
        self.write(run)

    def write(self, run: Sequence[int]) -> None:
        store, catalog, arena = self._store, self._store.catalog, self._store.arena
        if not (run := begin_within_limits(store, run, trio.current_time())):
            return
        slots, sizes = [catalog.pages[b] for b in run], [catalog.sizes[b] for b in run]
        pages = list(map(arena.view, slots))
        for slot, size, memory in zip(slots, sizes, pages, strict=True):
            arena.pin(slot)
            if size % PAGE_BYTES:
                # The file takes whole pages, and their end may hold a part of some earlier block.
                memory[size:] = bytes(len(memory) - size)
        footprints = {size: store.footprint(size) for size in set(sizes)}
        save = _Save(
            LeaseRun(catalog.packed_metas(run), pages, [slot * PAGE_BYTES for slot in slots]),
            [catalog.tokens[block] for block in run],
            [catalog.touches[block] for block in run],
            [catalog.scope_numbers[block] for block in run],
            list(map(footprints.__getitem__, sizes)),
        )
        self._start(save, None)

    async def trim(self, extra_bytes: int = 0, extra_blocks: int = 0) -> None:
        """Evict from the SSD until its blocks, the writes in flight and these extras fit."""
        self.space.update_cap()
        if self._drives.is_listing:
            return
        while trim_to_limits(self._store, trio.current_time(), self._trim_batch):
            await trio.lowlevel.checkpoint()
        if self._excess(extra_bytes, extra_blocks) <= 0:
            return
        while (wanted := self._excess(extra_bytes, extra_blocks, TRIM_SLACK)) > 0:
            if not trim_ssd(self._store, trio.current_time(), wanted, self._trim_batch):
                return
            await trio.lowlevel.checkpoint()

    async def await_deletions(self, stall_seconds: float, drive: Drive | None = None) -> None:
        """Wait until the copies discarded so far are gone, or the disk stops making progress."""
        deleters = [each.deleter for each in self._accounts if drive in (None, each.drive)]
        targets = [deleter.discarded_bytes for deleter in deleters]
        while not all(map(Deleter.has_deleted, deleters, targets)):
            if not await self.progress.within(stall_seconds):
                return

    def _excess(self, extra_bytes: int, extra_blocks: int, slack: float = 0) -> float:
        store, accounts = self._store, self.space.in_service()
        size = store.ssd_bytes + sum(each.claimed_bytes for each in accounts) + extra_bytes
        blocks = store.ssd_blocks + sum(each.blocks for each in accounts) + extra_blocks
        return max(size - store.ssd_cap_bytes * (1 - slack), blocks - store.limits.ssd_blocks)

    def _fits_now(self, size: int, blocks: int) -> bool:
        """Whether the files stay under the cap, with those that are yet to be deleted."""
        self.space.update_cap()
        pending = sum(account.deleter.pending_bytes for account in self.space.in_service())
        return self._excess(size + pending, blocks) <= 0

    def _start(self, save: _Save, avoid: Drive | None) -> None:
        is_first = self.is_usable and not self._waiting_blocks
        if is_first and self._fits_now(sum(save.footprints), len(save.tokens)):
            self._deal_out(save, avoid)
        else:
            self._count_waiting(save, 1)
            self._nursery.start_soon(self._start_when_it_fits, save, avoid)

    async def _start_when_it_fits(self, save: _Save, avoid: Drive | None) -> None:
        async with self._claiming:
            size, fitting, others = 0, [], []
            for position, footprint in enumerate(save.footprints):
                if size + footprint <= self._store.ssd_cap_bytes:
                    size += footprint
                    fitting.append(position)
                else:
                    others.append(position)
            is_claimed = bool(fitting) and await self._claim(size, len(fitting))
            self._count_waiting(save, -1)
            if is_claimed:
                self._deal_out(save.pick(fitting), avoid)
            if left := others if is_claimed else range(len(save.tokens)):
                self._give_up(save.pick(left), is_refused=self.is_usable and not save.failures)

    async def _claim(self, size: int, blocks: int) -> bool:
        """Wait until `size` more bytes keep the files under the cap. False if they never will."""
        while True:
            await self.trim(size, blocks)
            if not self.is_usable:
                return False
            if self._fits_now(size, blocks):
                return True
            accounts = self.space.in_service()
            if not any(each.deleter.pending_bytes or each.blocks for each in accounts):
                return False
            await self.progress.wait()

    def _deal_out(self, save: _Save, avoid: Drive | None) -> None:
        busy_bytes = int(_LAGGING_SHARE * self._drive_bytes)
        placed = self.space.place(save.scopes, save.footprints, busy_bytes, avoid)
        for account, positions in placed.items():
            self._writing[part := save.pick(positions)] = account
            _count_writes(account, part, 1)
            self._nursery.start_soon(self._write, account, part)

    async def _write(self, account: Account, save: _Save) -> None:
        drive, cap_bytes = account.drive, account.cap_bytes
        locations = await drive.health.write(save.run)
        del self._writing[save]
        _count_writes(account, save, -1)
        if failed := [at for at, location in enumerate(locations) if location is None]:
            written = [at for at, location in enumerate(locations) if location is not None]
        else:
            written, account.vain_lowerings = list(range(len(locations))), 0
        self._finish(drive, save.pick(written), [at for at in locations if at is not None])
        if failed and save.is_taken_over:
            self._store.arena.unpin_all(save.pick(failed).slots)
        elif failed:
            await self._try_again(account, save.pick(failed), cap_bytes)

    async def _try_again(self, account: Account, save: _Save, cap_at_failure: float) -> None:
        """A full drive may take the blocks once old ones have gone, and another one at once."""
        health, save.failures = account.drive.health, save.failures + 1
        self._count_waiting(save, 1)
        await health.check()
        self._count_waiting(save, -1)
        is_capped = health.is_readable and self.space.lower_cap(account, cap_at_failure)
        has_others = any(drive is not account.drive for drive in self._drives.writable)
        # On each drive, a write may find the cap unknown, and then the last room taken by a probe.
        tries = len(self._accounts) * (2 if is_capped else 1)
        if save.failures <= tries and (is_capped or has_others):
            self._start(save, None if is_capped else account.drive)
        else:
            self._give_up(save, is_refused=False)

    def _finish(self, drive: Drive, save: _Save, locations: list[int]) -> None:
        """List what was written, unless it is no longer wanted."""
        store, catalog, now = self._store, self._store.catalog, trio.current_time()
        store.recency.settle()
        blocks, tiers = list(map(catalog.resolve, save.tokens)), catalog.tiers
        # While a drive is out of service, its other blocks are offline.
        is_kept = drive.health.is_readable and not save.is_taken_over
        written = {}
        for block, location, packed in zip(blocks, locations, save.run.metas, strict=True):
            if block and is_kept and not tiers[block] & IN_SSD:
                written[block] = location
            else:
                meta = unpack_meta(packed)
                store.discard_copy(meta.address, location, meta.size, drive.number)
        self._note_written(drive, list(written))
        store.counters.spills += len(written)
        store.counters.bytes_written += catalog.bytes_of(list(written))
        store.add_to_ssd(list(written), list(written.values()), now, drive.number)
        if save.is_taken_over:
            store.arena.unpin_all(save.slots)
            self.progress.fire()
        elif is_kept:
            self._end(save, blocks)
        else:
            self._give_up(save, is_refused=False)

    def _give_up(self, save: _Save, *, is_refused: bool) -> None:
        """The writes failed, or they are refused because the SSD prefers all that it holds."""
        priority, blocks = self._store.priority, list(map(self._store.catalog.resolve, save.tokens))
        note = priority.reject if is_refused else priority.note_failure
        note(list(filter(None, blocks)), trio.current_time())
        self._store.counters.write_failures += len(blocks)
        self._end(save, blocks)

    def _end(self, save: _Save, blocks: list[int]) -> None:
        store, touches, is_pinned = self._store, self._store.catalog.touches, self._store.is_pinned
        store.arena.unpin_all(save.slots)
        uses = zip(blocks, save.last_uses, strict=True)
        used = {b for b, last_use in uses if b and (touches[b] != last_use or is_pinned(b))}
        store.end_write(list(filter(None, blocks)), used, trio.current_time())
        self.progress.fire()

    def _count_waiting(self, save: _Save, sign: int) -> None:
        self._waiting_blocks += sign * len(save.tokens)
        self._waiting_bytes += sign * save.ram_bytes

    def _note_written(self, drive: Drive, run: list[int]) -> None:
        sync, unsynced = drive.health.syncs_begun + 1, self._unsynced
        for block in run:
            self._first_syncs[block] = sync
        if (drive, sync) not in unsynced:
            for key in [key for key in unsynced if key[1] <= key[0].health.syncs_passed]:
                del unsynced[key]
        unsynced[drive, sync] += len(run)

    def _notice_health(self) -> None:
        self._store.can_spill = self.is_usable
        self._store.may_gain_copies = len(self._drives.writable) < len(self._drives.all)
        self.space.update_cap()
        # A write that hangs on a failed drive would keep its blocks from the others for good.
        for save, account in list(self._writing.items()) if self.is_usable else ():
            if not (account.drive.health.is_readable or save.is_taken_over):
                for slot in save.slots:
                    self._store.arena.pin(slot)
                self._start(attrs.evolve(save), account.drive)
                save.is_taken_over = True
        self.progress.fire()

    def _notice_change(self, run: Sequence[int], has_arrived: bool) -> None:
        for block in () if has_arrived else run:
            self._first_syncs[block] = 0


def _count_writes(account: Account, save: _Save, sign: int) -> None:
    account.blocks += sign * len(save.tokens)
    account.ram_bytes += sign * save.ram_bytes
    account.claimed_bytes += sign * sum(save.footprints)
