"""The clear marks in the bucket, which bind every node that uses it."""

import logging
import secrets
from collections.abc import Iterable

import trio

from kvcached.core.marks import MAX_MARKS, ClearMarks
from kvcached.errors import FormatError, NewerFormat
from kvcached.services.tiers.objects.bucket import BucketError, Missing
from kvcached.services.tiers.objects.link import Link
from kvcached.wire.marks import pack_marks, unpack_marks
from kvcached.wire.objects import MARKS, MarksName, parse_marks_name
from kvcached.wire.selector import EVERYTHING, Selector

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 64 << 20
_MAX_FILES = 4096
_MAX_LISTINGS = 8
_MARKS_PER_STEP = 1024


class SharedMarks:
    """A writer adds a file with all the marks that it knows, and then deletes those that it read.

    So writers need no lock, and a listing that misses a deleted file comes to its successor.
    """

    def __init__(self, link: Link, own: ClearMarks) -> None:
        self._link = link
        self._own = own
        self.known = ClearMarks()
        """They judge only what is in the bucket or on its way there."""
        self._files: dict[str, MarksName] = {}
        """Those whose marks are in `known`."""
        self._has_lost_files = False

    async def refresh(self) -> None:
        """Learn every mark that was published before the call. Raises `BucketError`."""
        for _ in range(_MAX_LISTINGS):
            earlier, listed = list(self._files), await self._list()
            try:
                for name, (parsed, size) in listed.items():
                    if name not in self._files:
                        await self._learn(await self._read(name, parsed, size))
                        self._files[name] = parsed
            except Missing:
                continue
            for name in earlier:
                if name not in listed:
                    self._files.pop(name, None)
            self._has_lost_files = bool(self.known.marks) and not self._files
            return
        self._link.fail(trouble := "its clear marks keep changing")
        raise BucketError(trouble)

    @property
    def is_behind(self) -> bool:
        """Whether the bucket lacks a mark that this node has."""
        return self._has_lost_files or any(
            _is_news(self.known, *mark) for mark in self._own.marks.items()
        )

    async def publish(self) -> None:
        """Add this node's marks to those in the bucket. Raises `BucketError`."""
        await self.refresh()
        if not self.is_behind:
            return
        replaced, merged = dict(self._files), ClearMarks()
        await _merge(merged, [*self.known.marks.items(), *self._own.marks.items()])
        generation = max((each.generation for each in replaced.values()), default=0) + 1
        name = MarksName(generation, secrets.randbits(64), max(0, *merged.marks.values()))
        await self._link.write(str(name), memoryview(pack_marks(merged.marks)))
        await self._learn(merged.marks.items())
        self._files[str(name)], self._has_lost_files = name, False
        await self._link.delete(list(replaced))

    async def _list(self) -> dict[str, tuple[MarksName, int]]:
        listed, after = {}, ""
        while True:
            page = await self._link.list(MARKS, after)
            for after, size, _ in page.objects:
                if parsed := parse_marks_name(after):
                    listed[after] = parsed, size
            if len(listed) > _MAX_FILES:
                self._link.fail(trouble := f"it has over {_MAX_FILES} files of clear marks")
                raise BucketError(trouble)
            if page.is_last:
                return listed

    async def _read(self, name: str, parsed: MarksName, size: int) -> list[tuple[Selector, int]]:
        # Twice, because taking a file for damaged is dear.
        for _ in range(2 if 0 < size <= _MAX_FILE_BYTES else 0):
            try:
                return unpack_marks(bytes(await self._link.read(name, 0, size)))
            except NewerFormat:
                self._link.fail(trouble := "a later release wrote its clear marks: upgrade")
                raise BucketError(trouble) from None
            except FormatError:
                pass
        logger.warning("%s is damaged in the object store, so it counts as a clear of all", name)
        return [(EVERYTHING, parsed.latest_ns)]

    async def _learn(self, marks: Iterable[tuple[Selector, int]]) -> None:
        await _merge(self.known, list(marks))


async def _merge(into: ClearMarks, marks: list[tuple[Selector, int]]) -> None:
    for count, (selector, mark_ns) in enumerate(marks, 1):
        if _is_news(into, selector, mark_ns):
            if selector not in into.marks and len(into.marks) >= MAX_MARKS - 1:
                # No mark may be forgotten, so one on everything stands for them all.
                selector, mark_ns = EVERYTHING, max(mark_ns, into.latest_ns)
            into.add(selector, mark_ns)
        if count % _MARKS_PER_STEP == 0:
            await trio.lowlevel.checkpoint()


def _is_news(known: ClearMarks, selector: Selector, mark_ns: int) -> bool:
    return mark_ns > max(known.marks.get(EVERYTHING, -1), known.marks.get(selector, -1))
