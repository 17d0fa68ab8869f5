"""The tier manager: one node's store together with the tasks that move its blocks."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress

import attrs
import trio

from kvcached.abc import Index, Transport
from kvcached.core.accounting import Usage
from kvcached.core.admission import Admission
from kvcached.core.marks import RecentClears
from kvcached.core.store import Store
from kvcached.errors import FlushError, KvcachedError
from kvcached.services.clearer import Clearer
from kvcached.services.evictor import Evictor
from kvcached.services.expiry import Expiry
from kvcached.services.fetches import Fetches
from kvcached.services.reader import Reader
from kvcached.services.runtime.layers import Service, running
from kvcached.services.runtime.shared_call import SharedCall
from kvcached.services.tiers.cognitora import CognitoraTier
from kvcached.services.tiers.disk.drives import Drives
from kvcached.services.tiers.disk.duplicates import Duplicates
from kvcached.services.tiers.disk.flush import Flusher
from kvcached.services.tiers.disk.indexer import Indexer
from kvcached.services.tiers.disk.lister import Lister
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.disk.offline import OfflineBlocks
from kvcached.services.tiers.disk.outages import Outages
from kvcached.services.tiers.disk.retention import Retention
from kvcached.services.tiers.disk.saver import Saver
from kvcached.services.tiers.disk.shutdown import save_ram
from kvcached.services.tiers.disk.tier import DiskTier
from kvcached.services.tiers.lower import LowerTier
from kvcached.services.tiers.objects.tier import ObjectSettings, ObjectTier
from kvcached.services.tiers.peers.tier import PeerTier
from kvcached.services.tiers.shortcut import Shortcut
from kvcached.stats import Stats
from kvcached.tuning import USUAL, Tuning
from kvcached.wire.selector import Selector

logger = logging.getLogger(__name__)

_MAX_SKEW_NS = 86400 * 10**9
_SAVE_SECONDS = _DRAIN_SECONDS = 3.0


class TierManager:
    """Assembles the tiers around a store, and starts and stops their tasks."""

    def __init__(
        self,
        store: Store,
        drives: Drives | None,
        index: Index,
        marks_file: MarksFile,
        *,
        watermark: float,
        evict_interval_seconds: float,
        wall_ns: Callable[[], int] = time.time_ns,
        retain_bytes: int = 0,
        transport: Transport | None = None,
        peer_stall_seconds: float = 1.0,
        saves_on_stop: bool = False,
        objects: ObjectSettings | None = None,
        tuning: Tuning = USUAL,
    ) -> None:
        self.store = store
        self.drives = drives
        self.tuning = tuning
        self._saves_on_stop = saves_on_stop
        self.marks_file = marks_file
        self._wall_ns = wall_ns
        rewriting = self._rewriting = SharedCall(lambda: self._clearer.rewrite_files())
        tags = [drive.tag for drive in drives or ()]
        self.indexer = Indexer(store, index, tags, wall_ns, rewriting.request)
        self.usage = Usage(store)
        self.reporters: list[Callable[[Stats], None]] = [self.usage.report, self.indexer.report]
        """Other services add what they know to the stats here."""
        self.recent_clears = RecentClears()
        self.after_clear: list[Callable[[], None]] = [self.indexer.request_purge]
        """Each is to erase, in the background, the traces of blocks that a clear removed."""
        self._services: list[Service] = [self.indexer.run, rewriting.run]
        saver = self.saver = Saver(store, drives, tuning) if drives else None
        self.evictor = Evictor(store, saver, watermark, evict_interval_seconds)
        self.admission = Admission(store, self.evictor.notice_growth)
        self._duplicates: Duplicates | None = None
        if drives and saver:
            self._duplicates = Duplicates(store, self.admission, drives, saver.is_unsynced)
        self._lister = Lister(
            store, self.admission, drives, self._duplicates, index, self.indexer, wall_ns, tuning
        )
        self._flusher: Flusher | None = None
        self.retention: Retention | None = None
        lower: list[LowerTier] = []
        disk = None
        if drives and saver:
            self._flusher = Flusher(store, drives, saver, self.indexer, tuning.flush_blocks)
            if all(drive.retention_log for drive in drives):
                self.retention = Retention(store, drives, self._flusher, retain_bytes, wall_ns)
            lower.append(disk := self._add_disk(drives, saver))
        if self.retention:
            self._services.append(self.retention.run)
            self.reporters.append(self.retention.report)
        self.remote: PeerTier | None = None
        if transport:
            peers = self.remote = PeerTier(store, self.admission, transport, peer_stall_seconds)
            lower += [peers, CognitoraTier(peers.peers, store.marks, peers.fetcher)]
            if disk:
                lower.insert(0, shortcut := Shortcut(store, disk.meter, peers, tuning))
                self._services.append(shortcut.run)
        self._clearer: Clearer = Clearer(
            store, marks_file, self.indexer, drives, saver, self.retention, self._erase, tuning
        )
        self.expiry = Expiry(store, wall_ns, self._notice_expiry)
        fetches = Fetches(store, self.admission, self.evictor, tuning)
        self._disk = disk
        self.objects: ObjectTier | None = None
        if objects:
            local = Reader(store, [disk] if disk else [], fetches, self.expiry)
            self.objects = ObjectTier(store, self.admission, local, objects, wall_ns, tuning)
            lower.append(self.objects.fetcher)
            self._services.append(self.objects.run)
            self.reporters.append(self.objects.report)
        self.reader = Reader(store, lower, fetches, self.expiry)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Reconcile the index, the files and the limits, and move blocks until cancelled.

        With many files, it has started before they are all listed. The loops of the evictor and of
        expiry are not among these tasks: the caller runs them.
        """
        self.marks_file.load_into(self.store.marks)
        if self.retention:
            self.retention.load()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(running(self._list))
            for service in self._services:
                await stack.enter_async_context(running(service))
            if self.saver:
                await self.saver.trim()
            task_status.started()
            try:
                await trio.sleep_forever()
            finally:
                if self.saver and self._saves_on_stop:
                    with trio.move_on_after(_SAVE_SECONDS, shield=True):
                        await save_ram(self.store, self.saver)
                with trio.move_on_after(_DRAIN_SECONDS, shield=True):
                    await self._drain()

    def stamp(self) -> int:
        """The first-put time for a put that starts now."""
        clock = self.expiry.now_ns if self.expiry.max_age_seconds else self._wall_ns
        return self.store.marks.stamp(clock())

    def stamp_clear(self) -> int:
        """The mark for a clear that starts now. It covers what nodes with fast clocks listed."""
        marks = self.store.marks
        limit_ns = marks.plausible_ns or self._wall_ns() + _MAX_SKEW_NS
        peers = self.remote.peers if self.remote else ()
        marks.observe(min(max((peer.listing.latest_ns for peer in peers), default=0), limit_ns))
        if self.objects:
            marks.observe(self.objects.latest_ns)
        return self.stamp()

    async def flush(self, stall_seconds: float, model: str | None = None) -> int:
        """Save and sync the blocks that RAM holds now, and count them; or raise `FlushError`."""
        if self._flusher:
            return await self._flusher.flush(stall_seconds, model)
        held = self.store.catalog.scopes.blocks_by_model
        if blocks := self.store.ram_blocks if model is None else held.get(model, 0):
            raise FlushError(f"{blocks} blocks were not saved: kv.ssd_gib is 0", blocks)
        return 0

    async def clear(self, selector: Selector, stall_seconds: float, asker: str) -> int:
        """Remove blocks for good, and count them. Raises `KvcachedError` if some may be left."""
        mark_ns = self.stamp_clear()
        cleared = await self.enforce({selector: mark_ns}, stall_seconds, asker)
        # What was listed since may show that the clock went back, or that another's is ahead.
        if max(self._lister.latest_ns, self.objects.latest_ns if self.objects else 0) > mark_ns:
            cleared += await self.enforce({selector: self.stamp_clear()}, stall_seconds, asker)
        if left := await self.left_behind(selector):
            raise KvcachedError(f"cleared {cleared} blocks, but {left}")
        return cleared

    async def enforce(self, marks: Mapping[Selector, int], stall_seconds: float, asker: str) -> int:
        """Remove what was first put up to the times given. Every clear comes through here."""
        for selector in marks:
            logger.info("clearing %s, for %s", selector, asker)
        self.recent_clears.note(trio.current_time(), marks.values())
        refused = self._lister.refused
        cleared = await self._clearer.enforce(marks, stall_seconds)
        cleared += self._lister.refused - refused
        logger.info("cleared %d blocks, for %s", cleared, asker)
        if self.objects:
            await self.objects.enforce_marks()
        return cleared

    async def left_behind(self, selector: Selector) -> str:
        return await self._clearer.left_behind(
            selector, self.objects.scopes if self.objects else ()
        )

    def ssd_read_rate(self) -> int:
        """In bytes a second, or 0 until it is measured."""
        return self._disk.meter.bytes_per_second(trio.current_time()) if self._disk else 0

    def stats(self) -> Stats:
        store, counters = self.store, self.store.counters
        stats = Stats(
            **attrs.asdict(counters),
            ram_used_bytes=store.arena.used_bytes,
            ram_cap_bytes=store.arena.capacity_bytes,
            ssd_used_bytes=store.ssd_bytes,
            ssd_cap_bytes=store.limits.ssd_bytes,
            held_bytes=store.held_bytes,
            usable_bytes=store.held_bytes - store.broken.bytes,
            hot_blocks=store.gpu_blocks,
            warm_blocks=store.ram_blocks,
            cold_blocks=store.ssd_blocks,
            evictions=counters.ram_evictions + counters.ssd_evictions + counters.expired,
        )
        for report in self.reporters:
            report(stats)
        return stats

    def _add_disk(self, drives: Drives, saver: Saver) -> DiskTier:
        store, lister, on_return = self.store, self._lister, self._rewriting.request
        duplicates = self._duplicates
        assert duplicates is not None
        offline = [
            OfflineBlocks(store, self.admission, drive, duplicates, self.indexer, self.retention)
            for drive in drives
        ]
        disk = DiskTier(store, drives, offline, self.tuning.read_blocks)
        for drive in drives:
            self._services += [drive.storage.run, drive.health.run]
        self._services += [saver.run, disk.run]
        for drive, blocks in zip(drives, offline, strict=True):
            parts = drives, drive, blocks, saver, lister, duplicates
            self._services.append(Outages(store, *parts, on_return, self.tuning).run)
        self.reporters += [drives.report, disk.report]
        return disk

    async def _list(self, *, task_status: trio.TaskStatus[None]) -> None:
        began, has_started = trio.current_time(), trio.Event()

        def serve() -> None:
            if not has_started.is_set():
                has_started.set()
                task_status.started()

        await self._lister.run(serve)
        self.indexer.begin()
        if drives := self.drives:
            if self._duplicates:
                serve()  # Settling them takes the drives' own tasks.
                await drives.on_each(self._duplicates.settle)
            if self.retention and len(drives.readable) == len(drives.all):
                self.retention.forget_unfound()
            drives.end_listing()
        if has_started.is_set():
            seconds = trio.current_time() - began
            logger.info("listed the SSD's %d blocks in %.1f s", self.store.ssd_blocks, seconds)
        serve()
        if self.saver:
            await self.saver.space.warn_if_short()
        if self.store.marks.marks or (drives and len(drives.all) > 1):
            self._rewriting.request()  # A folder may be new, or may have missed a change.

    def _erase(self) -> None:
        for erase in self.after_clear:
            erase()

    def _notice_expiry(self, run: list[int]) -> None:
        self.indexer.request_purge(soon=False)
        if self.retention and any(block in self.retention for block in run):
            self._rewriting.request()

    async def _drain(self) -> None:
        """Let the writes in flight end, so that the next start has nothing to repair."""
        if self.drives and self.drives.is_listing:
            return
        while self.saver and self.saver.is_writing and self.saver.is_usable:
            await self.saver.progress.wait()
        with suppress(OSError):  # The next start repairs it.
            await self.indexer.sync()
        if self.saver:
            await self.saver.await_deletions(_DRAIN_SECONDS)
