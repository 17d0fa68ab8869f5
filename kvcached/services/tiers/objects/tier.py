"""The object tier's parts, assembled."""

import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import trio

from kvcached.address import Address, Scope
from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.errors import KvcachedError
from kvcached.services.reader import Reader
from kvcached.services.runtime.layers import running
from kvcached.services.tiers.objects.backlog import Backlog
from kvcached.services.tiers.objects.bucket import Bucket, BucketError
from kvcached.services.tiers.objects.fetcher import Fetcher
from kvcached.services.tiers.objects.index import Index
from kvcached.services.tiers.objects.link import Link
from kvcached.services.tiers.objects.marks import SharedMarks
from kvcached.services.tiers.objects.rules import Rules
from kvcached.services.tiers.objects.survey import Survey
from kvcached.services.tiers.objects.uploader import Uploader
from kvcached.stats import Stats
from kvcached.tuning import Tuning

# `save` vouches for blocks that it did not write, so it wants a listing this fresh.
_FRESH_SECONDS = 2.0
# `save` has no later chance, so it sits out a spell of trouble that is no older than this.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.1
_MAX_TRIES = 3


class ObjectSettings(NamedTuple):
    bucket: Bucket
    cap_bytes: int
    ttl_seconds: float
    """0 for no limit."""


class ObjectTier:
    """One node's use of a bucket. Reads go through `fetcher`, which is its `LowerTier`."""

    def __init__(
        self,
        store: Store,
        admission: Admission,
        local: Reader,
        settings: ObjectSettings,
        wall_ns: Callable[[], int],
        tuning: Tuning,
    ) -> None:
        """`local` reads from RAM and the SSD only."""
        self._catalog = store.catalog
        link, index = self._link, self._index = Link(settings.bucket), Index()
        marks = SharedMarks(link, store.marks)
        rules = Rules(settings.cap_bytes, settings.ttl_seconds, store.marks, marks.known, wall_ns)
        self._rules = rules
        self._survey = Survey(link, index, marks, rules, self._announce, tuning.survey_seconds)
        self._uploader = Uploader(store, local, link, index, marks, rules, self._survey)
        self._backlog = Backlog(
            store,
            lambda: rules.finder(index),
            lambda: self._is_listed and self._uploader.is_usable,
            self._store,
            tuning.settle_seconds,
        )
        self.fetcher = Fetcher(store, admission, link, index, rules)

    @property
    def latest_ns(self) -> int:
        """The latest stamp that other nodes' packs have, within reason."""
        return min(self._survey.latest_ns, self._rules.plausible_ns)

    @property
    def scopes(self) -> list[Scope]:
        return list(self._index.scopes)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """It has started before the store has answered."""
        async with AsyncExitStack() as stack:
            for service in (self._survey.run, self.fetcher.run, self._backlog.run):
                await stack.enter_async_context(running(service))
            task_status.started()
            await trio.sleep_forever()

    def holds(self, address: Address) -> bool:
        """Whether a read could take the block from here now."""
        place = None if self._link.read_trouble else self._index.find(address)
        return place is not None and self._rules.is_fit(place.pack)

    async def save(self, tokens: Sequence[int]) -> list[int]:
        """Store the blocks that the tier lacks, and return the tokens of those that it now holds.

        Give ancestors first. The store's failures raise nothing, and calls may overlap.
        """
        catalog = self._catalog
        blocks = zip(tokens, map(catalog.resolve, tokens), strict=True)
        addresses = {token: catalog.address(block) for token, block in blocks if block}
        await trio.lowlevel.checkpoint()
        link, uploader = self._link, self._uploader
        for _ in range(_MAX_TRIES):
            give_up_at = link.troubled_since + _PATIENCE_SECONDS
            while not uploader.is_usable and trio.current_time() < give_up_at:
                await trio.sleep(_POLL_SECONDS)
            is_stale = trio.current_time() - self._survey.listed_at > _FRESH_SECONDS
            if is_stale and not link.read_trouble:
                with suppress(BucketError):
                    await self._survey.take()
            if uploader.is_usable:
                await self._store(tokens)
                if uploader.is_usable:
                    break
        if link.read_trouble:
            return []
        find = self._rules.finder(self._index)
        return [token for token, address in addresses.items() if find(address)]

    async def enforce_marks(self) -> None:
        """Publish this node's clear marks, and delete what they cover. Raises `KvcachedError`."""
        await self._uploader.settle()
        try:
            await self._survey.take()
        except BucketError as error:
            raise KvcachedError(
                f"the blocks are gone from this node, but the object store may still hold them "
                f"for others, because {error}; this node keeps trying, so clear again to be sure"
            ) from None

    def report(self, stats: Stats) -> None:
        link = self._link
        if link.read_trouble:
            stats.object_state = "out"
        elif not self._is_listed:
            stats.object_state = "listing"
        else:
            stats.object_state = "read-only" if link.write_trouble else "ok"
        stats.object_trouble = link.read_trouble or link.write_trouble
        stats.object_used_bytes, stats.object_blocks = self._index.size, self._index.blocks
        stats.object_cap_bytes = self._rules.cap_bytes
        stats.object_bytes_read = self.fetcher.bytes_read
        stats.object_bytes_written = self._uploader.bytes_written
        stats.object_requests, stats.object_errors = link.requests, link.errors

    @property
    def _is_listed(self) -> bool:
        return self._survey.listed_at > -math.inf

    async def _store(self, tokens: Sequence[int]) -> None:
        try:
            await self._uploader.store(tokens)
        finally:
            self._announce()

    def _announce(self) -> None:
        self._catalog.announce_objects(bool(self._index.packs) and not self._link.read_trouble)
