"""The tier manager: one node's store together with the tasks that move its blocks."""

import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, nullcontext, suppress

import attrs
import trio

from kvcached.abc import Index, SsdStorage
from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.core.usage import Usage
from kvcached.errors import FlushError
from kvcached.services.clearer import Clearer
from kvcached.services.disk.flush import Flusher
from kvcached.services.disk.health import SsdHealth
from kvcached.services.disk.indexer import Indexer
from kvcached.services.disk.loader import Loader
from kvcached.services.disk.marks_file import MarksFile
from kvcached.services.disk.outages import Outages
from kvcached.services.disk.restore import restore
from kvcached.services.disk.retention import Retention
from kvcached.services.disk.retention_log import RetentionLog
from kvcached.services.disk.saver import Saver
from kvcached.services.disk.shelf import Shelf
from kvcached.services.evictor import Evictor
from kvcached.services.layers import Service, running
from kvcached.services.process import collector_paused
from kvcached.services.reader import Reader
from kvcached.services.shared_call import SharedCall
from kvcached.stats import Stats

_DRAIN_SECONDS = 3.0


class TierManager:
    def __init__(
        self,
        store: Store,
        ssd: SsdStorage | None,
        index: Index,
        marks_file: MarksFile,
        *,
        watermark: float,
        evict_interval_seconds: float,
        wall_ns: Callable[[], int] = time.time_ns,
        retention_log: RetentionLog | None = None,
        retain_bytes: int = 0,
    ) -> None:
        self.store = store
        self._ssd = ssd
        self._index = index
        self.marks_file = marks_file
        self._wall_ns = wall_ns
        self.admission = Admission(store)
        self.indexer = Indexer(store, index, wall_ns)
        self.usage = Usage(store)
        self.reporters: list[Callable[[Stats], None]] = [self.usage.report, self.indexer.report]
        """Other services add what they know to the stats here."""
        rewriting = SharedCall(lambda: self._clearer.rewrite_files())
        self.indexer.on_rebuilt = rewriting.request
        self._services: list[Service] = [self.indexer.run, rewriting.run]
        self.health: SsdHealth | None = None
        self.saver: Saver | None = None
        self.loader: Loader | None = None
        self.flusher: Flusher | None = None
        self.retention: Retention | None = None
        if ssd:
            health = self.health = SsdHealth(ssd)
            shelf = Shelf(store, self.admission, self.indexer)
            self.saver = Saver(store, health)
            self.loader = Loader(store, self.admission, health, shelf)
            self.flusher = Flusher(store, health, self.saver, self.indexer)
            outages = Outages(store, health, shelf, self.saver, rewriting.request)
            self._services += [ssd.run, health.run, self.saver.run, self.loader.run, outages.run]
            self.reporters += [health.report, outages.report]
            if retention_log:
                self.retention = shelf.keeper = Retention(
                    store, health, self.flusher, retention_log, retain_bytes, wall_ns
                )
                self._services.append(self.retention.run)
                self.reporters.append(self.retention.report)
        self._clearer: Clearer = Clearer(
            store, marks_file, self.indexer, self.health, self.saver, self.retention
        )
        self.evictor = Evictor(store, self.saver, watermark, evict_interval_seconds)
        self.reader = Reader(store, self.loader, self.evictor)
        self.admission.on_growth = self.evictor.notice_growth

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Reconcile the index, the files and the limits, then move blocks until cancelled.

        The evictor's loop is not among these tasks: the caller runs or steps it.
        """
        self.marks_file.load_into(self.store.marks)
        with collector_paused(), self.retention.restoring() if self.retention else nullcontext():
            sources = self._ssd, self._index
            await restore(self.store, self.admission, *sources, self.indexer, self._wall_ns())
        async with AsyncExitStack() as stack:
            for service in self._services:
                await stack.enter_async_context(running(service))
            if self.saver:
                await self.saver.trim()
            task_status.started()
            try:
                await trio.sleep_forever()
            finally:
                with trio.move_on_after(_DRAIN_SECONDS, shield=True):
                    await self._drain()

    def stamp(self) -> int:
        """The first-put time for a put that starts now."""
        return self.store.marks.stamp(self._wall_ns())

    async def flush(self, stall_seconds: float, model: str | None = None) -> int:
        """Save and sync the blocks that RAM holds now, and count them; or raise `FlushError`."""
        if self.flusher:
            return await self.flusher.flush(stall_seconds, model)
        held = self.store.catalog.scopes.blocks_by_model
        if blocks := self.store.ram_blocks if model is None else held.get(model, 0):
            raise FlushError(f"{blocks} blocks were not saved: kv.ssd_gib is 0", blocks)
        return 0

    async def clear(self, model: str | None, stall_seconds: float) -> int:
        """Remove a model's blocks, or all, for good. Returns how many there were."""
        return await self.enforce({model: self.stamp()}, stall_seconds)

    async def enforce(self, marks: Mapping[str | None, int], stall_seconds: float) -> int:
        """`clear`, as of the times given."""
        return await self._clearer.enforce(marks, stall_seconds)

    def stats(self) -> Stats:
        store, counters = self.store, self.store.counters
        stats = Stats(
            **attrs.asdict(counters),
            ram_used_bytes=store.arena.used_bytes,
            ram_cap_bytes=store.arena.capacity_bytes,
            ssd_used_bytes=store.ssd_bytes,
            ssd_cap_bytes=store.limits.ssd_bytes,
            hot_blocks=store.gpu_blocks,
            warm_blocks=store.ram_blocks,
            cold_blocks=store.ssd_blocks,
            evictions=counters.ram_evictions + counters.ssd_evictions + counters.expired,
            fallbacks=list(self._ssd.fallbacks) if self._ssd else [],
        )
        if self.loader:
            stats.ssd_read_bytes_per_sec = self.loader.meter.bytes_a_second(trio.current_time())
        for report in self.reporters:
            report(stats)
        return stats

    async def _drain(self) -> None:
        """Let the writes in flight end, so that the next start has nothing to repair."""
        while self.saver and self.saver.is_writing and self.saver.is_usable:
            await self.saver.progress.wait()
        with suppress(OSError):  # The next start repairs it.
            await self.indexer.sync()
        if self.saver:
            await self.saver.await_deletions(_DRAIN_SECONDS)
