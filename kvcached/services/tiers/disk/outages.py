"""What becomes of the SSD's blocks when it goes out of service, and when it comes back."""

import logging
import math
from collections.abc import Callable

import trio

from kvcached.backoff import BackOff
from kvcached.core.store import Store
from kvcached.services.sweep import sweep
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.services.tiers.disk.offline import OfflineBlocks
from kvcached.services.tiers.disk.saver import Saver
from kvcached.stats import Stats
from kvcached.wire.table import IN_RAM, IN_SSD

logger = logging.getLogger(__name__)


class Outages:
    """The task that takes a failed disk's blocks offline, and brings them back."""

    def __init__(
        self,
        store: Store,
        health: SsdHealth,
        offline: OfflineBlocks,
        saver: Saver,
        on_return: Callable[[], None],
    ) -> None:
        self._store = store
        self._health = health
        self._offline = offline
        self._saver = saver
        self._on_return = on_return
        self._losses = 0

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        health = self._health
        # A disk that keeps relapsing waits ever longer.
        back_off = BackOff(first_seconds=1, longest_seconds=30, forget_seconds=300)
        task_status.started()
        while True:
            while health.is_writable:
                await health.changed.wait()
            if not health.is_readable:
                await sweep(self._store.catalog, IN_SSD, self._set_aside)
                await trio.sleep(back_off.next_pause(trio.current_time()))
                while not await health.try_again():
                    await trio.sleep(back_off.next_pause(trio.current_time()))
            with health.until_out():
                await self._take_back()

    def report(self, stats: Stats) -> None:
        stats.ssd_blocks_set_aside = self._offline.blocks

    def _set_aside(self, run: list[int]) -> None:
        # What a failed sync was to cover may be lost whatever later ones say, so write it again.
        tiers = self._store.catalog.tiers
        self._forget([b for b in run if tiers[b] & IN_RAM and self._saver.is_doubtful(b)])
        self._offline.take([block for block in run if tiers[block] & IN_SSD])

    async def _take_back(self) -> None:
        store, health, saver = self._store, self._health, self._saver
        await self._offline.empty(discard=health.losses > self._losses)
        while (losses := health.losses) > self._losses:
            while saver.is_writing:
                await saver.progress.wait()
            await sweep(store.catalog, IN_SSD, self._forget)
            # A new copy may take a lost one's location, so no deletion may be left for later.
            await saver.await_deletions(math.inf)
            self._losses = losses
        if health.is_readable:
            logger.info("the SSD is back in service, with %d blocks", store.ssd_blocks)
            health.resume()
            self._on_return()

    def _forget(self, run: list[int]) -> None:
        self._store.remove_from_ssd(run, trio.current_time())
