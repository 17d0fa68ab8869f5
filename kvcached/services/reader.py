"""Serving reads: RAM, then the SSD, then peers, and only then a miss."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import trio

from kvcached.address import Address
from kvcached.block import padded
from kvcached.core.delivery import Source
from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.services.expiry import Expiry
from kvcached.services.tiers.disk import read_ahead
from kvcached.services.tiers.disk.loader import Loader
from kvcached.services.tiers.disk.read_ahead import ReadAhead
from kvcached.wire.table import IN_RAM

_PIN_BYTES = 64 << 20
# With this much pinned the caller gets it at once, and copies it while the rest is read.
_PIECE_BYTES = 8 << 20
# How long a read waits for a spill before it drops a block to make its room.
_ROOM_SECONDS = 0.5
# And how long in all, if pins leave it no room.
_PINNED_SECONDS = 3.0
_RETRY_SECONDS = 0.002


class Peers(Protocol):
    """The rest of the cluster, as far as reads need it."""

    def holds(self, address: Address) -> bool:
        """Whether a peer is known to hold it. It must be quick."""

    def source(self, address: Address) -> Source | None:
        """The peer that a read would ask, if one holds it. It must be quick."""

    async def fetch(self, addresses: Sequence[Address]) -> int:
        """Try to bring a leading part of `addresses` into RAM; return its length, at least 1.

        It raises nothing, and may be cancelled.
        """


class Pin(NamedTuple):
    """A block in RAM whose slot is pinned until `Arena.unpin`."""

    block: int
    slot: int
    layer: int
    layers: int
    size: int


class Reader:
    def __init__(
        self, store: Store, loader: Loader | None, evictor: Evictor, expiry: Expiry
    ) -> None:
        self._expiry = expiry
        self._store = store
        self._loader = loader
        self._evictor = evictor
        self._ahead_bytes = min(read_ahead.MAX_BYTES, store.arena.capacity_bytes // 4)
        self.peers: Peers | None = None

    def match(self, addresses: Sequence[Address]) -> list[int]:
        """The leading blocks that could be read, with 0 for one that only a peer holds."""
        run = []
        for address in addresses:
            block = self._store.catalog.find(*address)
            if not block and not (self.peers and self.peers.holds(address)):
                break
            run.append(block)
        return run

    def sources(self, addresses: Sequence[Address]) -> Iterator[Source]:
        """Where each of the leading blocks that could be read would come from."""
        catalog = self._store.catalog
        for address in addresses:
            if block := catalog.find(*address):
                meter = (
                    self._loader.meter
                    if self._loader and not catalog.tiers[block] & IN_RAM
                    else None
                )
                yield Source(meter, catalog.sizes[block], catalog.scope(block).block_size)
            elif self.peers and (source := self.peers.source(address)):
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
        catalog = self._store.catalog
        pins: list[Pin | None] = []
        pinned_bytes = asked = 0
        ahead = self._loader and ReadAhead(catalog, self._loader, addresses, self._ahead_bytes)
        try:
            if ahead and self._store.ssd_blocks:
                ahead.slide_to(0)
            while (position := len(pins)) < len(addresses):
                address = addresses[position]
                block = catalog.find(*address)
                if not block and ask_peers and self.peers and position >= asked:
                    if pinned_bytes >= _PIECE_BYTES:
                        break
                    with trio.move_on_at(deadline):
                        asked = position + await self.peers.fetch(addresses[position:])
                    block = catalog.find(*address)
                pin = None
                if block:
                    if pinned_bytes and pinned_bytes + catalog.sizes[block] > max_bytes:
                        break
                    if catalog.tiers[block] & IN_RAM:
                        pin = self._pin(block)
                    elif pinned_bytes >= _PIECE_BYTES:
                        break
                    else:
                        assert ahead, "a block that is not in RAM is on the SSD"
                        if pinned_bytes and not self._is_on_its_way(block, ahead, position):
                            break  # The caller's own pins may be what fills RAM.
                        with trio.move_on_at(deadline):
                            pin = await self._promote(address, ahead, position)
                        if not (pin or catalog.find(*address)):
                            continue  # The SSD failed it, so it is the peers' turn.
                pins.append(pin)
                if pin:
                    pinned_bytes += pin.size
                elif not past_misses:
                    return pins
            if ahead and self._store.ssd_blocks:
                ahead.slide_to(len(pins))  # The disk works on while the caller copies.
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

    def _pin(self, block: int) -> Pin:
        catalog = self._store.catalog
        slot = catalog.pages[block]
        self._store.arena.pin(slot)
        layer, layers = catalog.first_layers[block], catalog.layer_counts[block]
        return Pin(block, slot, layer, layers, catalog.sizes[block])

    def _is_on_its_way(self, block: int, ahead: ReadAhead, position: int) -> bool:
        assert self._loader
        ahead.slide_to(position)
        if block not in self._loader.loads:
            ahead.start_over(position)
        return block in self._loader.loads

    async def _promote(self, address: Address, ahead: ReadAhead, position: int) -> Pin | None:
        """Pin a block that is on the SSD, once it has been read."""
        assert self._loader
        loader, catalog, arena = self._loader, self._store.catalog, self._store.arena
        has_waited, give_up_at = False, math.inf
        while block := catalog.find(*address):
            if catalog.tiers[block] & IN_RAM:
                return self._pin(block)
            if has_waited:
                loader.start([block], keep=(), may_drop=True)
            if self._is_on_its_way(block, ahead, position):
                slot, done = loader.loads[block]
                # Pinned before it lands, so that nobody can evict it before this task runs again.
                arena.pin(slot)
                try:
                    await done.wait()
                finally:
                    arena.unpin(slot)
            elif not catalog.find(*address):
                break  # It has just been set aside.
            elif catalog.sizes[block] > arena.capacity_bytes or trio.current_time() > give_up_at:
                return None
            elif has_waited or not loader.has_capacity:
                # Other reads fill RAM for the moment.
                await trio.sleep(_RETRY_SECONDS)
            else:
                has_waited, give_up_at = True, trio.current_time() + _PINNED_SECONDS
                with trio.move_on_after(_ROOM_SECONDS):
                    await self._evictor.make_room(padded(catalog.sizes[block]))
        return None
