"""`flush`: making what RAM holds safe on the SSD."""

from array import array
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from kvcached.address import Scope
from kvcached.core.eviction.spilling import BATCH_BLOCKS
from kvcached.core.store import Store
from kvcached.errors import FlushError
from kvcached.services.sweep import sweep
from kvcached.services.tiers.disk.drives import Drives
from kvcached.services.tiers.disk.indexer import Indexer
from kvcached.services.tiers.disk.saver import Saver
from kvcached.stats import SsdState
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

# The index may be on another disk, whose probes say nothing about it.
_MIN_INDEX_SECONDS = 10.0


class Snapshot:
    """A set of blocks to save, which stays meaningful when their numbers are reused."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tokens = array("Q")
        self._first_puts = array("q")
        # By number, because the collector would walk a list with an item for each block.
        self._scope_numbers = array("I")
        self._scopes: dict[Scope, int] = {}

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, block: int) -> None:
        catalog, scopes = self._store.catalog, self._scopes
        self._tokens.append(catalog.tokens[block])
        self._first_puts.append(catalog.first_puts[block])
        self._scope_numbers.append(scopes.setdefault(catalog.scope(block), len(scopes)))

    def __iter__(self) -> Iterator[tuple[int, int | None]]:
        """Each block with the tiers that hold it now, or with None if it was cleared or expired."""
        catalog, marks = self._store.catalog, self._store.marks
        scopes = list(self._scopes)
        for token, first_put, scope in zip(
            self._tokens, self._first_puts, self._scope_numbers, strict=True
        ):
            block = catalog.resolve(token)
            is_cleared = marks.refuses(scopes[scope], first_put)
            yield block, None if is_cleared else catalog.tiers[block] & STORED


class Flusher:
    """Writes a set of blocks, syncs the disk and the index, and counts what is not safe."""

    def __init__(
        self, store: Store, drives: Drives, saver: Saver, indexer: Indexer, scan_batch: int
    ) -> None:
        self._scan_batch = scan_batch
        self._store = store
        self._drives = drives
        self._saver = saver
        self._indexer = indexer

    async def flush(self, stall_seconds: float, model: str | None) -> int:
        # Before any wait, or the evictor would drop for a past fault what this is to save.
        with self._flushing():
            snapshot = await self._snapshot_of_ram(model)
            await self._save(snapshot, stall_seconds)
        return len(snapshot)

    async def _snapshot_of_ram(self, model: str | None) -> Snapshot:
        await self._drives.listed()
        if model is None:  # One model's blocks have to be counted first.
            self.require_service(self._store.ram_blocks)
        catalog, snapshot = self._store.catalog, Snapshot(self._store)

        def add_if_wanted(run: list[int]) -> None:
            for block in run:
                is_wanted = model is None or catalog.scope(block).model == model
                if is_wanted and not self._store.guests.is_foreign(block):
                    snapshot.add(block)

        await sweep(catalog, IN_RAM, add_if_wanted, self._scan_batch)
        return snapshot

    def require_service(self, blocks: int) -> None:
        if not self._drives.readable:
            raise _unsafe(blocks, self._drives.complaint)

    async def await_service(self, blocks: int, stall_seconds: float) -> None:
        """Probe the drives, and wait until their blocks are listed. Raises `FlushError`."""
        drives = self._drives
        try:
            await self._patiently(drives.check, stall_seconds)
            await drives.settled()
        except trio.TooSlowError:
            raise _unsafe(blocks, _stalled(stall_seconds)) from None
        self.require_service(blocks)

    async def save(self, snapshot: Snapshot, stall_seconds: float) -> None:
        """Return once every block would survive a power cut, or raise `FlushError`."""
        with self._flushing():
            await self._save(snapshot, stall_seconds)

    @contextmanager
    def _flushing(self) -> Iterator[None]:
        self._store.catalog.flushes += 1
        self._saver.space.lift_caps()
        try:
            yield
        finally:
            self._store.catalog.flushes -= 1

    async def _save(self, snapshot: Snapshot, stall_seconds: float) -> None:
        drives = self._drives
        await self.await_service(len(snapshot), stall_seconds)
        with drives.until_out():
            try:
                if await self._write(snapshot, stall_seconds):
                    await self._write(snapshot, stall_seconds)
            except trio.TooSlowError:
                raise _unsafe(len(snapshot), _stalled(stall_seconds)) from None
            await self._sync(len(snapshot), stall_seconds)
            # The folder may have been made anew meanwhile, and a sync of that proves nothing.
            await self.await_service(len(snapshot), stall_seconds)
            if not (unsaved := await self._count_unsaved(snapshot)):
                return
            cause = "writes failed, kv.ssd_gib is too small, or puts dropped them first"
            if drives.state is not SsdState.OK:
                cause = drives.complaint
            elif self._store.ssd_cap_bytes < self._store.limits.ssd_bytes:
                cause = "the SSD is full, because its file system has less room than kv.ssd_gib"
            elif self._store.tenants.limited:
                cause = f"a tenant's limit is too low, {cause}"
            raise FlushError(
                f"{unsaved} of {len(snapshot)} blocks were not saved: {cause}", unsaved
            )
        raise _unsafe(max(len(snapshot), self._saver.unsynced_blocks), drives.complaint)

    async def _write(self, snapshot: Snapshot, stall_seconds: float) -> bool:
        """Returns whether it relied on earlier writes, which a past fault may have failed."""
        saver, sizes = self._saver, self._store.catalog.sizes
        blocks = iter(snapshot)
        is_exhausted = has_relied = False
        while not is_exhausted:
            while not saver.has_capacity:
                await self._await_progress(stall_seconds)
            batch: list[int] = []
            batch_bytes, is_exhausted = 0, True
            for count, (block, tiers) in enumerate(blocks, 1):
                if tiers == IN_RAM and self._store.is_writing(block):
                    has_relied = True
                elif tiers == IN_RAM:
                    batch.append(block)
                    batch_bytes += sizes[block]
                is_full = len(batch) == BATCH_BLOCKS or batch_bytes > saver.batch_bytes
                if is_full or count == self._scan_batch:
                    is_exhausted = False
                    break
            if batch:
                saver.save(batch)
            await trio.lowlevel.checkpoint()
        for count, (block, tiers) in enumerate(snapshot, 1):
            while tiers == IN_RAM and self._store.is_writing(block):
                await self._await_progress(stall_seconds)
            if count % self._scan_batch == 0:
                await trio.lowlevel.checkpoint()
        return has_relied

    async def _await_progress(self, stall_seconds: float) -> None:
        with trio.fail_after(stall_seconds):
            await self._saver.progress.wait()

    async def _sync(self, blocks: int, stall_seconds: float) -> None:
        blocks, indexer = max(blocks, self._saver.unsynced_blocks), self._indexer
        index_seconds = max(stall_seconds, _MIN_INDEX_SECONDS)
        cause = _stalled(stall_seconds)
        try:
            await self._patiently(self._drives.sync, stall_seconds)
            self.require_service(blocks)
            cause = f"the index made no progress for {index_seconds:g} s"
            await _while_progressing(indexer.sync, lambda: indexer.progress_at, index_seconds)
        except trio.TooSlowError:
            raise _unsafe(blocks, cause) from None
        except OSError as error:
            self.require_service(blocks)
            raise _unsafe(blocks, f"the index cannot be synced ({error})") from None

    async def _count_unsaved(self, snapshot: Snapshot) -> int:
        unsaved, recency = 0, self._store.recency
        for count, (block, tiers) in enumerate(snapshot, 1):
            if tiers and tiers & IN_SSD:
                # Its first write failed, and the evictor's came after the sync.
                unsaved += self._saver.is_unsynced(block)
            elif tiers is not None:
                # A block past its time to live is not owed a place on the SSD.
                unsaved += not (tiers and recency.is_expired(block, trio.current_time()))
            if count % self._scan_batch == 0:
                await trio.lowlevel.checkpoint()
        return unsaved

    async def _patiently(self, call: Callable[[], Awaitable[None]], seconds: float) -> None:
        """A sync reports no progress, but the probes meanwhile show whether the disk answers."""
        await _while_progressing(call, lambda: self._drives.answered_at, seconds)


async def _while_progressing(
    call: Callable[[], Awaitable[None]], progress_at: Callable[[], float], seconds: float
) -> None:
    """Await `call`, or raise `TooSlowError` once `progress_at` has stood still for `seconds`."""
    began = trio.current_time()
    failure: Exception | None = trio.TooSlowError()

    async def work() -> None:
        nonlocal failure
        try:
            await call()
            failure = None
        except OSError as error:
            failure = error
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        while (deadline := max(began, progress_at()) + seconds) > trio.current_time():
            await trio.sleep_until(deadline)
        nursery.cancel_scope.cancel()
    if failure:
        raise failure


def _stalled(seconds: float) -> str:
    return f"the SSD made no progress for {seconds:g} s"


def _unsafe(blocks: int, cause: str) -> FlushError:
    return FlushError(f"{blocks} blocks may be unsafe: {cause}" if blocks else cause, blocks)
