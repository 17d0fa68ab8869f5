"""Serving reads: RAM, then the SSD, then peers, and only then a miss."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import trio

from kvcached.address import Address
from kvcached.core.delivery import Source
from kvcached.core.store import Store
from kvcached.services.expiry import Expiry
from kvcached.services.tiers.lower import LowerTier
from kvcached.wire.table import IN_RAM

_PIN_BYTES = 64 << 20
# With this much pinned the caller gets it at once, and copies it while the rest is read.
_PIECE_BYTES = 8 << 20


class Pin(NamedTuple):
    """A block in RAM whose slot is pinned until `Arena.unpin`."""

    block: int
    slot: int
    layer: int
    layers: int
    size: int
    token: int


class Reader:
    """Pins blocks for reads, fetching from the first of `lower_tiers` that has each."""

    def __init__(self, store: Store, lower_tiers: Sequence[LowerTier], expiry: Expiry) -> None:
        self._store = store
        self._tiers = lower_tiers
        self._local_tiers = [tier for tier in lower_tiers if not tier.is_remote]
        self._expiry = expiry

    def match(self, addresses: Sequence[Address]) -> list[int]:
        """The leading blocks that could be read, with 0 for one that only a peer holds."""
        run = []
        for address in addresses:
            block = self._store.catalog.find(*address)
            if not block and not any(tier.holds(address, 0) for tier in self._tiers):
                break
            run.append(block)
        return run

    def sources(self, addresses: Sequence[Address]) -> Iterator[Source]:
        """Where each of the leading blocks that could be read would come from."""
        catalog = self._store.catalog
        for address in addresses:
            block = catalog.find(*address)
            if catalog.tiers[block] & IN_RAM:
                yield Source(None, catalog.sizes[block], catalog.scope(block).block_size)
            elif source := next(
                filter(None, (t.source(address, block) for t in self._tiers)), None
            ):
                yield source
            else:
                return

    async def pin(
        self,
        addresses: Sequence[Address],
        *,
        deadline: float,
        max_bytes: int = _PIN_BYTES,
        past_misses: bool = False,
        ask_peers: bool = True,
    ) -> list[Pin | None]:
        """Pin the blocks that cover a leading part of `addresses`, with None for a miss.

        The part has at least one entry, and exceeds `max_bytes` only if its first block does. It
        ends at the first miss unless `past_misses`. What has not arrived by `deadline` is a miss.
        """
        if self._expiry.max_age_seconds:
            with trio.move_on_at(deadline) as waiting:
                await self._expiry.caught_up()
            if waiting.cancelled_caught:
                return [None] * min(1, len(addresses))
        catalog, arena = self._store.catalog, self._store.arena
        pins: list[Pin | None] = []
        pinned_bytes = 0
        reads = [t.open_read(addresses) for t in (self._tiers if ask_peers else self._local_tiers)]
        try:
            for read in reads:
                read.read_ahead(0)
            while (position := len(pins)) < len(addresses):
                block = catalog.find(*addresses[position])
                size = catalog.sizes[block]
                if block and pinned_bytes and pinned_bytes + size > max_bytes:
                    break
                if catalog.tiers[block] & IN_RAM:
                    arena.pin(slot := catalog.pages[block])
                    layer, layers = catalog.first_layers[block], catalog.layer_counts[block]
                    pins.append(Pin(block, slot, layer, layers, size, catalog.tokens[block]))
                    pinned_bytes += size
                elif holder := next((r for r in reads if r.may_have(position, block)), None):
                    if pinned_bytes >= _PIECE_BYTES:
                        break
                    if pinned_bytes and not holder.has_room(position, block):
                        break
                    with trio.move_on_at(deadline):
                        await holder.fetch(position)
                else:
                    pins.append(None)
                    if not past_misses:
                        return pins
            for read in reads:
                read.read_ahead(len(pins))  # The tier works on while the caller copies.
        except BaseException:
            self.unpin(pins)
            raise
        return pins

    def unpin(self, pins: Sequence[Pin | None]) -> None:
        self._store.arena.unpin_all(pin.slot for pin in pins if pin)

    async def prefetch(self, addresses: Sequence[Address], deadline: float) -> int:
        """Bring leading blocks into RAM, up to half of it. Returns how many are there."""
        done, room = 0, self._store.arena.capacity_bytes // 2
        while done < len(addresses) and (room > 0 or not done):
            pins = await self.pin(addresses[done:], deadline=deadline)
            self.unpin(pins)
            found = [pin for pin in pins if pin]
            done, room = done + len(found), room - sum(pin.size for pin in found)
            if len(found) < len(pins):
                break
            await trio.lowlevel.checkpoint()
        return done
