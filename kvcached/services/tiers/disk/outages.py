"""What becomes of a drive's blocks when it goes out of service, and when it comes back."""

import logging
import math
from collections.abc import Callable

import trio

from kvcached.backoff import BackOff
from kvcached.core.store import Store
from kvcached.services.sweep import sweep
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.duplicates import Duplicates
from kvcached.services.tiers.disk.lister import Lister
from kvcached.services.tiers.disk.offline import OfflineBlocks
from kvcached.services.tiers.disk.saver import Saver
from kvcached.tuning import Tuning
from kvcached.wire.table import IN_RAM, IN_SSD

logger = logging.getLogger(__name__)


class Outages:
    """The task that takes a failed drive's blocks offline, and brings them back."""

    def __init__(
        self,
        store: Store,
        drives: Drives,
        drive: Drive,
        offline: OfflineBlocks,
        saver: Saver,
        lister: Lister,
        duplicates: Duplicates,
        on_return: Callable[[], None],
        tuning: Tuning,
    ) -> None:
        self._store = store
        self._drives = drives
        self._drive = drive
        self._offline = offline
        self._saver = saver
        self._lister = lister
        self._duplicates = duplicates
        self._on_return = on_return
        self._sweep_blocks = tuning.sweep_blocks
        self._losses = 0

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        health = self._drive.health
        # A disk that keeps relapsing waits ever longer.
        back_off = BackOff(first_seconds=1, longest_seconds=30, forget_seconds=300)
        task_status.started()
        while True:
            while health.is_writable:
                await health.changed.wait()
            if self._drives.is_listing:
                if not health.is_readable:
                    await self._sweep(self._set_aside)
                await self._drives.listed()  # That may yet add some of its blocks.
            if not health.is_readable:
                await self._sweep(self._set_aside)
                self._drive.is_leaving = False
                self._drives.changed.fire()
                await trio.sleep(back_off.next_pause(trio.current_time()))
                while not await health.try_again():
                    await trio.sleep(back_off.next_pause(trio.current_time()))
            with health.until_out():
                await self._take_back()

    async def _sweep(self, visit: Callable[[list[int]], None]) -> None:
        catalog, number = self._store.catalog, self._drive.number

        def visit_own(run: list[int]) -> None:
            visit([block for block in run if catalog.drives[block] == number])

        await sweep(catalog, IN_SSD, visit_own, self._sweep_blocks)

    def _set_aside(self, run: list[int]) -> None:
        # What a failed sync was to cover may be lost whatever later ones say, so write it again.
        tiers = self._store.catalog.tiers
        self._forget([b for b in run if tiers[b] & IN_RAM and self._saver.is_doubtful(b)])
        self._offline.take([block for block in run if tiers[block] & IN_SSD])

    async def _take_back(self) -> None:
        drive, health, saver = self._drive, self._drive.health, self._saver
        await self._offline.empty(discard=health.losses > self._losses)
        if not self._lister.has_listed(drive):
            # No file may be found that is about to go, and no name be reused before it has gone.
            await saver.await_deletions(math.inf, drive)
            await self._lister.finish(drive)
            await saver.await_deletions(math.inf, drive)
        await self._duplicates.settle(drive)
        while (losses := health.losses) > self._losses:
            while saver.is_writing_to(drive):
                await saver.progress.wait()
            await self._sweep(self._forget)
            # A new copy may take a lost one's location, so no deletion may be left for later.
            await saver.await_deletions(math.inf, drive)
            self._losses = losses
        if health.is_readable:
            blocks = self._store.ssd_blocks
            logger.info("%s is back in service, with %d blocks in all", health.name, blocks)
            health.resume()
            self._on_return()

    def _forget(self, run: list[int]) -> None:
        self._store.remove_from_ssd(run, trio.current_time())
