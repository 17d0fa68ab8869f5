"""The `BlockHost`: what this node does for the peers that call it."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import trio

from kvcached.abc import Lease
from kvcached.address import Address
from kvcached.block import PAGE_BYTES
from kvcached.core.guests import FIRST_TO_GO
from kvcached.core.store import Store
from kvcached.services.reader import Pin, Reader
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.peers.receiver import Receiver, Sink

_PART_BYTES = 16 << 20


class Host(Sink):
    """Lends blocks to peers, and takes those that they push."""

    def __init__(
        self,
        store: Store,
        reader: Reader,
        receiver: Receiver,
        answer: Callable[[bytes], Awaitable[bytes]],
        stall_seconds: float,
    ) -> None:
        super().__init__(receiver)
        self._store = store
        self._reader = reader
        self._answer = answer
        # A slow disk must show as a miss before the caller takes this node for frozen.
        self._patience_seconds = 0.75 * stall_seconds
        self._lent_bytes = 0
        self._returned = Pulse()
        self._offered: Counter[Address] = Counter()

    @contextmanager
    def offering(self, addresses: Iterable[Address]) -> Iterator[None]:
        """Meanwhile a fetch of these blocks is this node's own doing, and so no use of them."""
        offered = Counter(addresses)
        self._offered.update(offered)
        try:
            yield
        finally:
            self._offered -= offered

    async def answer(self, message: bytes) -> bytes:
        return await self._answer(message)

    @asynccontextmanager
    async def lend(self, addresses: Sequence[Address]) -> AsyncIterator[Sequence[Lease | None]]:
        capacity = self._store.arena.capacity_bytes
        deadline = trio.current_time() + self._patience_seconds
        # Slow peers keep their blocks pinned for a while, and must leave room for local puts.
        while self._lent_bytes > capacity // 2:
            if not await self._returned.within(max(deadline - trio.current_time(), 0)):
                yield [None] * len(addresses)
                return
        pins = await self._reader.pin(
            addresses,
            deadline=deadline,
            max_bytes=min(_PART_BYTES, capacity // 8),
            past_misses=True,
            ask_peers=False,
        )
        size = sum(pin.size for pin in pins if pin)
        self._lent_bytes += size
        try:
            yield self._leases(pins, is_use=not self._offered.keys() & addresses[:1])
        finally:
            self._reader.unpin(pins)
            self._lent_bytes -= size
            self._returned.fire()

    def _leases(self, pins: Sequence[Pin | None], *, is_use: bool) -> list[Lease | None]:
        store, catalog = self._store, self._store.catalog
        # A clear may have taken one while a later block was being read from the SSD.
        current = [pin if pin and catalog.resolve(pin.token) else None for pin in pins]
        if is_use:
            blocks = [pin.block for pin in current if pin]
            store.recency.touch(blocks, trio.current_time())
            if store.guests.bytes:  # The peer keeps them from now on, and may offer them again.
                store.guests.date(blocks, FIRST_TO_GO)
        return [
            Lease(catalog.meta(pin.block), store.arena.view(pin.slot), pin.slot * PAGE_BYTES)
            if pin
            else None
            for pin in current
        ]
