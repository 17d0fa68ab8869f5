"""Serving reads: RAM, the SSD, peers, the object store, and only then a miss."""

from collections import deque
from collections.abc import Iterator, Sequence

import trio
from msgspec import Struct

from kvcached.address import Address
from kvcached.core.delivery import Source
from kvcached.core.store import Store
from kvcached.services.expiry import Expiry
from kvcached.services.fetches import Fetches
from kvcached.services.read_ahead import ReadAhead
from kvcached.services.tiers.lower import NOT_KNOWN_YET, Copy, Finder, LowerTier
from kvcached.wire.table import IN_RAM

_PIN_BYTES = 64 << 20
# A read that has left with a piece keeps its window, if it is back for the next one this soon.
_PAUSE_SECONDS = 1.0
_MAX_PAUSED_READS = 64
_MISSES_PER_STEP = 128


class Pin(Struct, frozen=True, gc=False):
    """A block in RAM whose slot is pinned until `Arena.unpin`."""

    block: int
    slot: int
    layer: int
    layers: int
    size: int
    token: int


class Reader:
    """Pins blocks for reads, fetching from the first of `lower_tiers` that has each."""

    def __init__(
        self, store: Store, lower_tiers: Sequence[LowerTier], fetches: Fetches, expiry: Expiry
    ) -> None:
        self._store = store
        self._tiers = lower_tiers
        self._local_tiers = [tier for tier in lower_tiers if not tier.is_remote]
        self.fetches = fetches
        self._expiry = expiry
        self._paused: deque[ReadAhead] = deque(maxlen=_MAX_PAUSED_READS)

    def match(self, addresses: Sequence[Address]) -> list[int]:
        """The leading blocks that could be read, with 0 for one that only a remote tier holds."""
        find, find_below, run = self._store.catalog.find, self._finder(), []
        for address in addresses:
            block = find(*address)
            if not block and not find_below(address, 0):
                break
            run.append(block)
        return run

    def sources(self, addresses: Sequence[Address]) -> Iterator[Source]:
        """Where each of the leading blocks that could be read would come from."""
        catalog, find_below = self._store.catalog, self._finder()
        for address in addresses:
            block = catalog.find(*address)
            if catalog.tiers[block] & IN_RAM:
                yield Source(None, catalog.sizes[block], catalog.scope(block).block_size)
            elif copy := find_below(address, block):
                yield Source(copy.meter, copy.size, copy.tokens)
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
        read = self._begin(addresses, past_misses, self._tiers if ask_peers else self._local_tiers)
        try:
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
                elif trio.current_time() >= deadline or not (copy := read.find(position, block)):
                    pins.append(None)
                    if not past_misses:
                        break
                    if len(pins) % _MISSES_PER_STEP == 0:
                        await read.let_others_run()
                elif pinned_bytes >= self.fetches.tuning.piece_bytes:
                    break
                elif flight := read.flight_of(position, copy):
                    with trio.move_on_at(deadline):
                        await read.wait(flight)
                elif pinned_bytes:
                    break  # This read's own pins may be what takes the room.
                else:
                    with trio.move_on_at(deadline):
                        await read.wait_for_room(position, copy)
            if len(pins) < len(addresses) and (past_misses or pins[-1]):
                read.pause(len(pins))
                self._paused.append(read)
            else:
                read.finish(len(pins))
        except BaseException:
            self.unpin(pins)
            raise
        return pins

    def unpin(self, pins: Sequence[Pin | None]) -> None:
        self._store.arena.unpin_all([pin.slot for pin in pins if pin])

    async def prefetch(self, addresses: Sequence[Address], deadline: float) -> int:
        """Bring leading blocks into RAM, and count them. All prefetches share half of RAM."""
        done, expected = 0, self.fetches.expected
        expected.age(trio.current_time())
        while done < len(addresses) and expected.size_bytes < self.fetches.ram_bytes // 2:
            pins = await self.pin(addresses[done:], deadline=deadline)
            found = [pin.block for pin in pins if pin]
            expected.add(found, trio.current_time())
            self.unpin(pins)
            done += len(found)
            if len(found) < len(pins):
                break
            await trio.lowlevel.checkpoint()
        return done

    def _finder(self) -> Finder:
        """Finds the nearest copy that is known to exist."""
        finders = [find for tier in self._tiers if (find := tier.finder())]

        def find_below(address: Address, block: int) -> Copy | None:
            for find in finders:
                if (copy := find(address, block)) and copy.size != NOT_KNOWN_YET:
                    return copy
            return None

        return find_below

    def _begin(
        self, addresses: Sequence[Address], past_misses: bool, tiers: Sequence[LowerTier]
    ) -> ReadAhead:
        """The paused read that these addresses continue, or else a new one."""
        while self._paused and self._paused[0].since < trio.current_time() - _PAUSE_SECONDS:
            self._paused.popleft()
        for read in self._paused if addresses else ():
            if read.resume(tiers, addresses, past_misses):
                self._paused.remove(read)
                return read
        return ReadAhead(self._store.catalog, self.fetches, tiers, addresses, past_misses)
