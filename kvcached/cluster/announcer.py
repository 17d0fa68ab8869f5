"""Keeps this node's listing in step with its store, and answers the polls of other nodes."""

from collections.abc import Callable

import trio

from kvcached.block import Tier
from kvcached.cluster.publisher import Publisher
from kvcached.core.store import Store
from kvcached.wire.directory import GONE, Kind, Poll, pack_update
from kvcached.wire.table import IN_GPU, IN_RAM, IN_SSD, STORED

_ENTRIES_PER_STEP = 256

_Note = Callable[[bytes, Kind, int, int], None]


class Announcer:
    """The listing is built at the first poll, so a node on its own spends nothing on it."""

    def __init__(self, store: Store, publisher: Publisher, longest_wait_seconds: float) -> None:
        self._store = store
        self._publisher = publisher
        self._longest_wait_seconds = longest_wait_seconds
        self._is_followed = trio.Event()
        self._news = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        await self._is_followed.wait()
        catalog = self._store.catalog
        self._store.listeners.append(self._hear)
        entry = 0
        while (entry := entry + 1) < catalog.end:
            self._list(self._publisher.preload, entry, 0, catalog.tiers[entry])
            if not entry % _ENTRIES_PER_STEP:
                await trio.lowlevel.checkpoint()
        self._publisher.complete = True
        self._news.unpark_all()

    async def answer(self, poll: Poll) -> bytes:
        if poll.cluster == self._publisher.cluster:
            self._is_followed.set()
            with trio.move_on_after(min(poll.wait_ms / 1000, self._longest_wait_seconds)):
                while not self._publisher.has_news(poll):
                    await self._news.park()
        return pack_update(self._publisher.update(poll))

    def _hear(self, entry: int, before: int, after: int) -> None:
        self._list(self._publisher.note, entry, before, after)
        if self._news:
            self._news.unpark_all()

    def _list(self, note: _Note, entry: int, before: int, after: int) -> None:
        catalog = self._store.catalog
        layer = catalog.first_layers[entry]
        if (before ^ after) & IN_GPU:
            gpu_tier = Tier.GPU if after & IN_GPU else GONE
            note(catalog.digest(entry), Kind(layer, 1, 0, "", b""), gpu_tier, 0)
        if (before ^ after) & STORED and not before & after & IN_RAM:
            scope = catalog.scope(entry)
            shape = layer, catalog.layer_counts[entry], catalog.sizes[entry]
            tier = Tier.RAM if after & IN_RAM else Tier.SSD if after & IN_SSD else GONE
            kind = Kind(*shape, scope.model, scope.pack())
            note(catalog.digest(entry), kind, tier, catalog.first_puts[entry])
