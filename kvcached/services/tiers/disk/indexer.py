"""Keeping the index in step with the SSD, off the request path, and rebuilding it if it fails."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse

import attrs
import trio

from kvcached.abc import Index
from kvcached.address import ADDRESS_BYTES, DIGEST_BYTES
from kvcached.backoff import BackOff
from kvcached.core.flat import BlockQueue
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.stats import Stats
from kvcached.wire.record import PURGE_KEY, pack_head, pack_purge_note
from kvcached.wire.table import IN_SSD

logger = logging.getLogger(__name__)

# About half a millisecond of the event loop.
_BATCH = 128
_SCAN_BATCH = 1024
# Changes within this time share their writes.
_GATHER_SECONDS = 0.05
# An index syncs now and then, and some disks stop for that until every block in their cache is
# safe. So records wait for a burst of writes to end, which costs a crash only their headers' reads.
_BURST_BYTES_PER_SECOND = 100e6
_BURST_CHECK_SECONDS, _MAX_BURST_CHECKS = 1.0, 30
# Past this, records outlive their files, which is harmless, until a purge.
_MAX_REMOVALS = 1 << 18
# A purge writes every record again, so the pause after one grows with their number.
_PURGE_DELAY_SECONDS, _PURGE_PAUSE_SECONDS, _PURGE_PAUSE_SECONDS_PER_BLOCK = 2.0, 60.0, 0.001


@attrs.define(eq=False)
class _SyncRequest:
    done: trio.Event = attrs.field(factory=trio.Event)
    error: OSError | None = None


class Indexer:
    """Only its own task calls the index, so that no caller is stuck if the index is."""

    def __init__(
        self,
        store: Store,
        index: Index,
        drive_tags: Sequence[int],
        wall_ns: Callable[[], int],
        on_rebuilt: Callable[[], None],
    ) -> None:
        self._store = store
        self._drive_tags = drive_tags
        self._index = index
        self._wall_ns = wall_ns
        self._outdated = BlockQueue(store.catalog.capacity)
        self._outdated_count = 0
        """At least as many as `_outdated` holds."""
        self._removed: deque[bytes] = deque(maxlen=_MAX_REMOVALS)
        self._requests: list[_SyncRequest] = []
        self._changed, self._requested = Pulse(), Pulse()
        self._trouble = ""
        self._rebuilds = self._written_bytes = 0
        self._overlooks_arrivals = self._overlooks_departures = False
        self._purge_at, self._next_purge_from = math.inf, -math.inf
        self.progress_at = -math.inf
        self._on_rebuilt = on_rebuilt
        self.purge_note = b""
        """The record under `PURGE_KEY`, if start-up found one."""
        self._may_write = trio.Event()
        store.ssd_listeners.append(self._notice_change)
        store.recency.on_record_outdated = self.rewrite

    def begin(self) -> None:
        """Start-up has read the index to its end, so that it may be written from now on."""
        marks = self._store.marks
        is_purged = not marks.marks or self.purge_note == pack_purge_note(marks.marks.values())
        if not is_purged or marks.expired_ns is not None:
            self.request_purge(soon=False)  # The last daemon may have died before it could.
        self._may_write.set()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        await self._may_write.wait()
        back_off = BackOff(first_seconds=1, longest_seconds=60, forget_seconds=600)
        while True:
            while not self._has_work:
                with trio.move_on_at(self._purge_at):
                    await self._changed.wait()
            if self._trouble and not self._requests:
                await self._requested.within(back_off.next_pause(trio.current_time()))
            else:
                await self._gather()
            requests, self._requests = self._requests, []
            was_sound = not self._trouble
            error = await self._update(sync=bool(requests))
            if error and requests and was_sound:
                error = await self._update(sync=True)
            for request in requests:
                request.error = error
                request.done.set()

    async def sync(self) -> None:
        """Make every change so far durable, or raise `OSError`. It can be cancelled at once."""
        self._requests.append(request := _SyncRequest())
        self._changed.fire()
        self._requested.fire()
        try:
            await request.done.wait()
        finally:
            if request in self._requests:
                self._requests.remove(request)
        if request.error:
            raise request.error

    def request_purge(self, *, soon: bool = True) -> None:
        """Have the index made anew, since its logs and tables keep records that were deleted."""
        delay = _PURGE_DELAY_SECONDS if soon else _PURGE_PAUSE_SECONDS
        if (due := max(trio.current_time() + delay, self._next_purge_from)) < self._purge_at:
            self._purge_at = due
            self._changed.fire()

    def rewrite(self, block: int) -> None:
        if block not in self._outdated:
            self._outdated.append(block)
            self._outdated_count += 1
            self._changed.fire()

    def remove(self, *keys: bytes) -> None:
        """Delete the record of each address, unless the SSD holds its block by then."""
        if len(self._removed) + len(keys) > _MAX_REMOVALS:
            self.request_purge(soon=False)
        self._removed += keys
        self._changed.fire()

    @contextmanager
    def overlooking(self, *, arrivals: bool = False, departures: bool = False) -> Iterator[None]:
        """For blocks that enter or leave the store while their files and records stay."""
        self._overlooks_arrivals, self._overlooks_departures = arrivals, departures
        try:
            yield
        finally:
            self._overlooks_arrivals = self._overlooks_departures = False

    def note_failure(self, error: OSError) -> None:
        if not self._trouble:
            logger.warning("the index failed, and will be rebuilt as soon as it can: %s", error)
        self._trouble = str(error) or type(error).__name__

    def report(self, stats: Stats) -> None:
        stats.index_trouble, stats.index_rebuilds = self._trouble, self._rebuilds

    @property
    def _has_work(self) -> bool:
        waiting = self._outdated.first or self._removed or self._requests or self._trouble
        return bool(waiting) or trio.current_time() >= self._purge_at

    def _notice_change(self, run: Sequence[int], has_arrived: bool) -> None:
        catalog = self._store.catalog
        if not has_arrived:
            gone = filter(self._outdated.__contains__, run) if self._overlooks_departures else run
            self.remove(*map(catalog.packed_address, gone))
        elif run and not self._overlooks_arrivals:
            self._written_bytes += catalog.bytes_of(run)
            self._outdated.extend(filterfalse(self._outdated.__contains__, run))
            self._outdated_count += len(run)
            self._changed.fire()

    async def _gather(self) -> None:
        """Wait for more changes, unless a sync is wanted."""
        for seconds in (_GATHER_SECONDS, *[_BURST_CHECK_SECONDS] * _MAX_BURST_CHECKS):
            if self._requests:
                return
            before = self._written_bytes
            await self._requested.within(seconds)
            if self._written_bytes - before < seconds * _BURST_BYTES_PER_SECOND:
                return

    async def _update(self, *, sync: bool) -> OSError | None:
        try:
            # A flush does not wait for a purge to begin.
            is_purge_due = trio.current_time() >= self._purge_at and not sync
            if is_afresh := bool(self._trouble) or is_purge_due:
                await self._start_afresh()
            await self._catch_up()
            if sync:
                await self._index.sync()
        except OSError as error:
            self.note_failure(error)
            return error
        if self._trouble:
            logger.info("rebuilt the index, with %d blocks", self._store.ssd_blocks)
            self._trouble = ""
            self._rebuilds += 1
        if is_afresh:
            self._on_rebuilt()
        return None

    async def _start_afresh(self) -> None:
        # A record that missed a change could make start-up discard a newer file, so none may stay.
        self._removed.clear()
        pause = _PURGE_PAUSE_SECONDS + self._store.ssd_blocks * _PURGE_PAUSE_SECONDS_PER_BLOCK
        self._purge_at, self._next_purge_from = math.inf, trio.current_time() + pause
        await self._index.reset()
        if marks := self._store.marks.marks:
            await self._apply([(PURGE_KEY, pack_purge_note(marks.values()))])
        tiers = self._store.catalog.tiers
        for start in range(0, self._store.catalog.end, _SCAN_BATCH):
            for block, held in enumerate(tiers[start : start + _SCAN_BATCH], start):
                if held & IN_SSD:
                    self.rewrite(block)
            self.progress_at = trio.current_time()
            await trio.lowlevel.checkpoint()

    async def _catch_up(self) -> None:
        """Write the changes made so far, but not all that keep coming."""
        for left in range(len(self._removed), 0, -_BATCH):
            keys = [self._removed.popleft() for _ in range(min(left, _BATCH))]
            await self._apply([(key, None) for key in keys if not is_on_ssd(self._store, key)])
        count, self._outdated_count = self._outdated_count, 0
        for left in range(count, 0, -_BATCH):
            await self._apply(self._take_records(min(left, _BATCH)))

    def _take_records(self, count: int) -> list[tuple[bytes, bytes | None]]:
        catalog, marks, tags = self._store.catalog, self._store.marks, self._drive_tags
        now, wall_ns, tiers = trio.current_time(), self._wall_ns(), catalog.tiers
        run = [block for block in self._outdated.take(count) if tiers[block] & IN_SSD]
        if marks.marks:  # A clear under way has yet to reach some, and the purge note covers it.
            run = [b for b in run if not marks.refuses(catalog.scope(b), catalog.first_puts[b])]
        touches, locations, drives = catalog.touches, catalog.locations, catalog.drives
        changes: list[tuple[bytes, bytes | None]] = []
        for block, meta in zip(run, catalog.packed_metas(run), strict=True):
            used_ns = wall_ns - int(max(0.0, now - touches[block]) * 1e9)
            head = pack_head(IN_SSD, locations[block], used_ns, tags[drives[block]])
            changes.append((meta[:ADDRESS_BYTES], head + meta))
        return changes

    async def _apply(self, changes: list[tuple[bytes, bytes | None]]) -> None:
        if changes:
            await self._index.apply(changes)
        self.progress_at = trio.current_time()
        await trio.lowlevel.checkpoint()


def is_on_ssd(store: Store, key: bytes) -> bool:
    """Whether the SSD holds a block whose first layer has this packed address."""
    digest, layer = key[:DIGEST_BYTES], int.from_bytes(key[DIGEST_BYTES:], "little")
    block = store.catalog.find(digest, layer)
    return bool(store.catalog.tiers[block] & IN_SSD) and store.catalog.first_layers[block] == layer
