"""The transitions of a block's copy on the SSD."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from kvcached.address import Address
from kvcached.core.catalog import Times
from kvcached.core.flat import MIN_VECTOR_ITEMS
from kvcached.core.states import (
    DiskMove,
    RamMove,
    RamState,
)
from kvcached.core.store.ram import RamTransitions
from kvcached.stats import Loss
from kvcached.wire.record_columns import Records
from kvcached.wire.table import IN_RAM, IN_SSD


class SsdTransitions(RamTransitions):
    """The moves of `DISK_MOVES`. Some of them move the copy in RAM too."""

    def begin_listing(self) -> None:
        """Files come in any order. So no chain is broken, and none has a leaf, until the last."""
        self._is_listing = self.broken.is_paused = True

    def end_listing(self) -> None:
        """`settle_listed` must follow, for every block on the SSD."""
        self._is_listing = self.broken.is_paused = False

    def settle_listed(self, run: Sequence[int], now: float) -> None:
        self.broken.note_listed(run)
        self.ssd_victims.offer_leaves(run, now)

    def add_records(self, records: Records, last_uses: Times, now: float, drive: int) -> list[int]:
        """`describe` and `add_to_ssd` for many, of which no tier holds any digest."""
        run = self._describe_records(records, last_uses)
        self._enter_ssd(run, records.column("location"), drive)
        self.catalog.adopt_all(run, records)
        for block in () if self._is_listing else run:
            self.broken.note_arrival(block)
        self._settle_on_ssd(run, now)
        return run

    def add_to_ssd(
        self, run: Sequence[int], locations: Sequence[int], now: float, drive: int = 0
    ) -> None:
        """List copies that were written or found, or whose drive is back in service."""
        self._enter_ssd(run, locations, drive)
        self._settle_on_ssd(run, now)

    def retain(self, run: Sequence[int], now: float) -> None:
        """Exempt copies on the SSD from eviction and from its time to live."""
        self._disk.move(DiskMove.RETAIN, run)
        self.ssd_victims.discard(run, now)
        for block in run:
            self.recency.unwatch(block)

    def end_retention(self, run: Sequence[int], now: float) -> None:
        self._disk.move(DiskMove.RELEASE, run)
        self.ssd_victims.add(run, now)
        self.recency.watch(run)

    def remove_from_ssd(
        self,
        run: Sequence[int],
        now: float,
        move: DiskMove = DiskMove.REMOVE,
        cause: Loss = Loss.SSD_FAILED,
    ) -> None:
        """Forget copies and have them deleted, unless they are only taken offline."""
        self._disk.move(move, run)
        self.ssd_victims.discard(run, now)
        if move is DiskMove.EVICT:
            self.counters.ssd_evictions += len(run)
            cause = cause if cause is Loss.TENANT_LIMIT else Loss.SSD_FULL
        elif move is DiskMove.EXPIRE:
            self.counters.expired += len(run)
            cause = Loss.EXPIRED
        catalog, deletes = self.catalog, move != DiskMove.TAKE_OFFLINE
        if in_ram := [block for block in run if catalog.tiers[block] & IN_RAM]:
            self.revive(in_ram, now)
            self.saved.discard(in_ram)
            if move is DiskMove.EVICT and (self.has_large_ssd or cause is Loss.TENANT_LIMIT):
                self.priority.reject(in_ram, now)
        if lost := [block for block in run if not catalog.tiers[block] & IN_RAM]:
            self._lose(lost, now, cause, may_return=not deletes)
        states, loading = self.ram_states, RamState.LOADING
        self._ram.move(RamMove.CANCEL_LOAD, [block for block in lost if states[block] == loading])
        self._leave_drives(run, deletes)
        for hear in self.ssd_listeners:
            hear(run, False)
        if len(run) > 1 and catalog.is_bare_tail(run, IN_SSD):
            catalog.toggle(run, IN_SSD)
            for listener in self.listeners:
                for block in run:
                    listener(block, IN_SSD, 0)
            self._discard_tail(run)
        else:
            for block in run:
                self._remove(block, IN_SSD)

    def discard_copy(self, address: Address, location: int, size: int, drive: int) -> None:
        """Have a copy deleted that the store does not list."""
        self.garbage[drive].add([address.pack()], [location], self.footprint(size))

    def _leave_drives(self, run: Sequence[int], deletes: bool) -> None:
        catalog, unwatch = self.catalog, self.recency.unwatch
        sizes, drives, locations = catalog.sizes, catalog.drives, catalog.locations
        for (drive, size), alike in groupby(run, lambda block: (drives[block], sizes[block])):
            blocks, footprint = list(alike), self.footprint(size)
            self.ssd_bytes -= footprint * len(blocks)
            self.drive_bytes[drive] -= footprint * len(blocks)
            if deletes:
                places = [locations[block] for block in blocks]
                self.garbage[drive].add(map(catalog.packed_address, blocks), places, footprint)
        for block in run:
            unwatch(block)
        self.ssd_blocks -= len(run)
        if self.tenants.is_on:
            self.tenants.count_ssd(run, -1)

    def _enter_ssd(self, run: Sequence[int], locations: Sequence[int], drive: int) -> None:
        self._disk.move(DiskMove.ADD, run)
        catalog = self.catalog
        places, drives, tiers = catalog.locations, catalog.drives, catalog.tiers
        if len(run) < MIN_VECTOR_ITEMS:
            for block, location in zip(run, locations, strict=True):
                places[block], drives[block] = location, drive
                tiers[block] |= IN_SSD
        else:
            at = np.fromiter(run, np.intp, len(run))
            np.asarray(places)[at], np.asarray(drives)[at] = locations, drive
            np.asarray(tiers)[at] |= IN_SSD
        footprint = self.footprint_of(run)
        self.ssd_bytes += footprint
        self.drive_bytes[drive] += footprint
        self.ssd_blocks += len(run)

    def _settle_on_ssd(self, run: Sequence[int], now: float) -> None:
        self.adopt(run, now)
        if self.tenants.is_on:
            self.tenants.count_ssd(run, 1)
        self.ssd_victims.add(run, now, offers=not self._is_listing)
        tiers = self.catalog.tiers
        self.saved.add([block for block in run if tiers[block] & IN_RAM])
        self.recency.watch(run)
        for listener in self.listeners:
            for block in run:
                listener(block, (after := tiers[block]) ^ IN_SSD, after)
        for hear in self.ssd_listeners:
            hear(run, True)
