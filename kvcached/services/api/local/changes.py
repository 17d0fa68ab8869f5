"""A log of the blocks that enter and leave RAM and the SSD, for engines that tell routers."""

import secrets

import trio

from kvcached.services.api.local.session import Session
from kvcached.services.cache import Cache
from kvcached.wire import local
from kvcached.wire.local import CHANGE
from kvcached.wire.table import STORED

LOG_CHANGES = 1 << 18
"""A reader that falls further behind than this may be told of a gap."""
_CHANGES_PER_REPLY = 1 << 13
_UNREAD_SECONDS = 30.0


class ChangeLog:
    """Keeps no state for any reader. It records, at a cost to each put, only while it is read."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._log = bytearray()
        self._start = 0
        self._is_recording = trio.Event()
        self._was_read = False

    async def run(self) -> None:
        """Stop recording whenever the last reader has gone."""
        while True:
            await self._is_recording.wait()
            while self._was_read:
                self._was_read = False
                await trio.sleep(_UNREAD_SECONDS)
            self._cache.unsubscribe(self._record)
            self._log, self._is_recording = bytearray(), trio.Event()

    async def since(self, session: Session, request: local.GetChanges) -> local.Changes:
        self._was_read = True
        if not self._is_recording.is_set():
            self._is_recording.set()
            # At random, so that no cursor into an earlier log, or another daemon's, fits this one.
            self._start = secrets.randbits(62) + 1
            self._cache.subscribe(self._record)
        end = self._start + len(self._log) // CHANGE.size
        if not self._start <= request.cursor <= end:
            return local.Changes(end, b"", has_more=False, has_gap=True)
        cursor = min(end, request.cursor + _CHANGES_PER_REPLY)
        first, last = ((each - self._start) * CHANGE.size for each in (request.cursor, cursor))
        return local.Changes(cursor, bytes(self._log[first:last]), cursor < end, has_gap=False)

    async def tiers(self, session: Session, request: local.GetTiers) -> local.Numbers:
        catalog = self._cache.catalog
        blocks = [catalog.find(digest, 0) for digest in request.digests]
        return local.Numbers([catalog.tiers[block] & STORED for block in blocks])

    def _record(self, entry: int, before: int, after: int) -> None:
        catalog = self._cache.catalog
        if (before ^ after) & STORED and not catalog.first_layers[entry]:
            self._log += CHANGE.pack(catalog.digest(entry), after & STORED)
            if len(self._log) >= 2 * LOG_CHANGES * CHANGE.size:
                del self._log[: LOG_CHANGES * CHANGE.size]
                self._start += LOG_CHANGES
