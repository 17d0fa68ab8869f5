"""Keeping the index current, and the bucket within its rules. Every node does all of it."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

import trio

from kvcached.backoff import BackOff
from kvcached.errors import FormatError, NewerFormat
from kvcached.services.runtime.shared_call import SharedCall
from kvcached.services.tiers.objects.bucket import BucketError, Listed, Missing
from kvcached.services.tiers.objects.index import Index, Pack
from kvcached.services.tiers.objects.link import Link
from kvcached.services.tiers.objects.marks import SharedMarks
from kvcached.services.tiers.objects.rules import MAX_PACKS, Rules
from kvcached.services.tiers.objects.victims import over_cap
from kvcached.wire.objects import PACKS, PackName, parse_pack_name, unpack_table

logger = logging.getLogger(__name__)

_PERIOD_SECONDS_PER_PACK = 0.001
_TABLE_READERS = 16
# So many packs may be unreadable, in an archive or under a lost key, before the store is blamed.
_MAX_UNREADABLE = 8
# With many writers the bucket can be over its cap. Past this, the oldest packs go unread.
_MAX_INDEXED_CAPS = 2
_MAX_LISTED = 4 * MAX_PACKS
_PER_STEP = 1024

_Listing = dict[str, tuple[PackName, Listed]]


class Survey:
    """Lists the packs, reads the tables of new ones, and deletes those that must go."""

    def __init__(
        self,
        link: Link,
        index: Index,
        marks: SharedMarks,
        rules: Rules,
        on_change: Callable[[], None],
        period_seconds: float,
    ) -> None:
        self._period_seconds = period_seconds
        self._link = link
        self._index = index
        self._marks = marks
        self._rules = rules
        self._on_change = on_change
        self.take = SharedCall(self._take)
        """Awaits a whole survey that begins after the call. Raises `BucketError`."""
        self.listed_at = -math.inf
        """The index has all that was in the bucket at this time."""
        self.latest_ns = 0
        """The latest stamp in the packs that it has read."""
        self.written = self.counted = 0
        """The weight of this node's uploads that have ended, and of those held to the cap since."""
        self._has_logged_damage = False

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        pauses = BackOff(first_seconds=1, longest_seconds=30, forget_seconds=120)
        async with trio.open_nursery() as nursery:
            await nursery.start(self.take.run)
            task_status.started()
            while True:
                with suppress(BucketError):
                    await self.take()
                if not self._link.read_trouble:
                    more_seconds = len(self._index.packs) * _PERIOD_SECONDS_PER_PACK
                    await self._link.changed.within(self._period_seconds + more_seconds)
                if self._link.read_trouble:
                    self._on_change()
                    await trio.sleep(pauses.next_pause(trio.current_time()))

    async def _take(self) -> None:
        # Failures that leave the tier of use, though no clear is complete with them.
        failures: list[BucketError] = []
        if self._marks.is_behind:
            try:
                await self._marks.publish()
            except BucketError as error:
                if self._link.read_trouble:
                    raise
                failures.append(error)  # A node that may not write can still read.
        written = self.written
        while not await self._go_through(failures):
            pass
        self.counted = written
        if failures:
            raise failures[0]

    async def _go_through(self, failures: list[BucketError]) -> bool:
        """False if there were too many packs for one pass."""
        index, rules, began = self._index, self._rules, trio.current_time()
        indexed = list(index.packs)
        listed = await self._list()
        # After the packs: a clear whose mark this misses will find and delete all of them.
        await self._marks.refresh()
        if (mark_ns := self._marks.known.latest_ns) <= rules.plausible_ns:
            rules.own_marks.observe(mark_ns)  # Or a slow clock would keep new blocks out.
        await self._forget([name for name in indexed if name not in listed])
        doomed, unread = await self._sort_out(listed)
        await self._forget(doomed)
        doomed += await self._read_tables(unread, failures)
        for count, pack in enumerate(list(index.packs.values()), 1):
            if rules.condemns(pack):
                doomed.append(pack.name)
            if count % _PER_STEP == 0:
                await trio.lowlevel.checkpoint()
        await self._forget(doomed)
        await self._forget(excess := await over_cap(index, rules))
        self.listed_at = began
        self._link.recover()
        self._on_change()
        await self._link.delete(doomed + excess)
        return len(listed) < _MAX_LISTED or not (doomed or excess)

    async def _list(self) -> _Listing:
        listed: _Listing = {}
        after = ""
        while len(listed) < _MAX_LISTED:
            page = await self._link.list(PACKS, after)
            for each in page.objects:
                if parsed := parse_pack_name(after := each.name):
                    listed[each.name] = parsed, each
            if page.is_last:
                break
        return listed

    async def _sort_out(self, listed: _Listing) -> tuple[list[str], list[tuple[PackName, Listed]]]:
        """The packs that their listing condemns, and those to read, the latest first."""
        rules, doomed, unread = self._rules, [], []
        room, expired_ns = _MAX_INDEXED_CAPS * rules.cap_bytes, rules.expired_ns
        latest_first = sorted(listed.values(), key=lambda pair: pair[1].written_ns, reverse=True)
        for count, (parsed, each) in enumerate(latest_first, 1):
            if each.size != parsed.size:
                self._note_damage(each.name, "it does not have the size that its name states")
                doomed.append(each.name)
            elif (
                each.written_ns <= expired_ns
                or (room := room - rules.weight(parsed.size, parsed.blocks)) < 0
            ):
                doomed.append(each.name)
            elif pack := self._index.packs.get(each.name):
                pack.written_ns = each.written_ns
            else:
                unread.append((parsed, each))
            if count % _PER_STEP == 0:
                await trio.lowlevel.checkpoint()
        return doomed, unread

    async def _read_tables(
        self, unread: list[tuple[PackName, Listed]], failures: list[BucketError]
    ) -> list[str]:
        """Index these packs, and return the names of those that are damaged."""
        queue, damaged = iter(unread), []
        # Replies come in bursts. One a turn keeps the loop responsive.
        turnstile = trio.StrictFIFOLock()

        async def read() -> None:
            for parsed, each in queue:
                try:
                    raw = await self._link.read(each.name, 0, parsed.table_bytes)
                    async with turnstile:
                        self._enter(parsed, each, bytes(raw))
                except (Missing, NewerFormat):
                    pass
                except FormatError as error:
                    self._note_damage(each.name, str(error))
                    damaged.append(each.name)
                except BucketError as error:
                    failures.append(error)
                    if len(failures) > _MAX_UNREADABLE:
                        nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for _ in unread[:_TABLE_READERS]:
                nursery.start_soon(read)
        if len(failures) > _MAX_UNREADABLE:
            raise failures[0]
        return damaged

    def _enter(self, parsed: PackName, listed: Listed, raw: bytes) -> None:
        pack = Pack(listed.name, unpack_table(raw), len(raw), listed.written_ns)
        if (pack.blocks, pack.size) != (parsed.blocks, parsed.size):
            raise FormatError("its table does not match its name")
        self.latest_ns = max(self.latest_ns, pack.latest_ns)
        self._index.add(pack)
        self._on_change()

    async def _forget(self, names: list[str]) -> None:
        for name in names:
            if name in self._index.packs:
                self._index.remove(name)
                await trio.lowlevel.checkpoint()

    def _note_damage(self, name: str, problem: str) -> None:
        self._link.errors += 1
        level = logging.DEBUG if self._has_logged_damage else logging.WARNING
        logger.log(level, "deleting %s from the object store: %s", name, problem)
        self._has_logged_damage = True
