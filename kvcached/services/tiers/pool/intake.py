"""Taking the blocks that a peer offers: finding them room, and fetching them."""

from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import groupby

import attrs
import trio

from kvcached.abc import Lease, Transport
from kvcached.address import Address
from kvcached.block import BlockMeta, padded
from kvcached.cluster.followers import MAX_PEERS
from kvcached.core.eviction.guests import drop_guests
from kvcached.core.guests import FIRST_TO_GO
from kvcached.core.states import RamState
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.receiver import Outcome, Receiver, Sink
from kvcached.services.tiers.pool.space import Space
from kvcached.wire.pool import Offer
from kvcached.wire.table import IN_RAM, STORED

_SLOWEST_BYTES_PER_SECOND = 1 << 20
RESERVED_FRACTION = 0.06
"""Of RAM. One offer reserves so much or one block, and waits while others have that much."""

Slots = dict[Address, tuple[int, int]]


@attrs.define
class _OfferedOnly(Sink):
    """Takes only what has a slot, since finding room for any other could cost a block."""

    def reserve(self, meta: BlockMeta) -> Lease | None:
        has_slot = meta.address in self.slots and self.slots[meta.address][1] == meta.size
        return super().reserve(meta) if has_slot else None


class Intake:
    """Guests get free RAM and that of colder guests. Blocks for good compete by their age."""

    def __init__(
        self,
        tiers: TierManager,
        receiver: Receiver,
        transport: Transport,
        space: Space,
        stall_seconds: float,
    ) -> None:
        self.taken_bytes = self._reserved_bytes = 0
        self._released = Pulse()
        self._offsets: dict[Endpoint, float] = {}
        self._tiers = tiers
        self._store = tiers.store
        self._receiver = receiver
        self._transport = transport
        self._space = space
        self._stall_seconds = stall_seconds

    async def take(self, sender: Endpoint, offer: Offer) -> list[bool]:
        """For each block offered, whether this node holds it afterwards."""
        sent_at = self._on_own_clock(sender, offer.sent_at)
        allowed_bytes = RESERVED_FRACTION * self._store.arena.capacity_bytes
        while self._reserved_bytes >= allowed_bytes:
            await self._released.wait()
        store, space, now = self._store, self._space, trio.current_time()
        as_guests = not offer.is_for_good or space.only_lends
        addresses = [Address(block.digest, block.layer) for block in offer.blocks]
        sizes = {at: block.size for at, block in zip(addresses, offer.blocks, strict=True)}
        last_uses = {
            at: round(sent_at - b.age, 6) for at, b in zip(addresses, offer.blocks, strict=True)
        }
        store.guests.date([store.catalog.find(*each) for each in offer.taken_back], FIRST_TO_GO)
        self._renew(last_uses, as_guests, now)
        slots: Slots = {}
        try:
            lacking = [address for address in sizes if not store.catalog.find(*address)]
            for (size, last_use), alike in groupby(lacking, lambda a: (sizes[a], last_uses[a])):
                run = list(alike)
                count = min(len(run), max(not slots, int(allowed_bytes // padded(size))))
                if as_guests:
                    found = self._room_for_guests(size, count, last_use)
                else:
                    found = await self._room_for_good(size, count, last_use)
                allowed_bytes -= padded(size) * len(found)
                self._count(padded(size) * len(found), as_guests)
                slots |= {at: (slot, size) for at, slot in zip(run, found, strict=False)}
                if len(found) < len(run):
                    break  # Those that follow may need the one that has no room.
            if slots:
                await self._fetch(sender, slots, last_uses, as_guests)
        finally:
            self._count(-sum(padded(size) for _, size in slots.values()), as_guests)
            self._tiers.admission.abort([slot for slot, _ in slots.values()])
            self._released.fire()
        return [bool(store.catalog.find(*address)) for address in addresses]

    def _on_own_clock(self, sender: Endpoint, sent_at: float) -> float:
        """Goes by the quickest offer so far.

        With its own delay, a chain's later piece would look warmer, and could displace the earlier.
        """
        offset = trio.current_time() - sent_at
        known = self._offsets.pop(sender, offset)
        self._offsets[sender] = known if known < offset < known + self._stall_seconds else offset
        if len(self._offsets) > MAX_PEERS:
            del self._offsets[next(iter(self._offsets))]
        return sent_at + self._offsets[sender]

    def _count(self, size: int, as_guests: bool) -> None:
        self._reserved_bytes += size
        self._store.guests.arriving_bytes += size * as_guests

    def _renew(self, last_uses: dict[Address, float], as_guests: bool, now: float) -> None:
        """The sender counts on the copies that are here already."""
        store, held = self._store, []
        for address, last_use in last_uses.items():
            if block := store.catalog.find(*address):
                held.append(block)
                store.guests.date([block], last_use)
                if block in store.guests or not as_guests:
                    store.recency.touch([block], last_use)
        if not as_guests:
            store.adopt(held, now)

    def _room_for_guests(self, size: int, count: int, last_use: float) -> list[int]:
        store, arena, space = self._store, self._store.arena, self._space
        if not space.has_spare_ram or padded(size) > space.until_lodging_bytes:
            return []

        def short_bytes() -> int:
            return count * padded(size) - space.free_for_guests_bytes

        now, keep = trio.current_time(), store.guests.unplaced
        with closing(drop_guests(store, now, short_bytes, keep, before=last_use)) as drops:
            sum(drops)
        count = min(count, space.free_for_guests_bytes // padded(size))
        slots = store.take_free(size, count)
        if len(slots) < count and store.free_ram_entries and arena.compact(size):
            slots += store.take_free(size, count - len(slots))
        return slots

    async def _room_for_good(self, size: int, count: int, last_use: float) -> list[int]:
        store, space, now = self._store, self._space, trio.current_time()
        if last_use <= space.horizon(now):
            count = min(count, space.room_for_good(now).free_bytes // padded(size))
        if not count or size > store.arena.capacity_bytes // 2:
            return []
        # The evictor makes way, coldest first, so that nothing is lost that the SSD could take.
        await self._tiers.evictor.make_room(count * padded(size))
        return self._tiers.admission.take_room(size, count, trio.current_time(), (), may_drop=False)

    async def _fetch(
        self, sender: Endpoint, slots: Slots, last_uses: dict[Address, float], as_guests: bool
    ) -> None:
        store, catalog, arrived_bytes = self._store, self._store.catalog, 0

        def is_new(block: int, address: Address) -> bool:
            """A put or a read may have brought the block meanwhile, into a slot of its own."""
            is_plain = store.ram_states[block] == RamState.RESIDENT
            is_in_ram_only = catalog.tiers[block] & STORED == IN_RAM
            return is_plain and is_in_ram_only and catalog.pages[block] == slots[address][0]

        def report(addresses: Sequence[Address], size: int, outcomes: Sequence[Outcome]) -> None:
            nonlocal arrived_bytes
            stored = [a for a, o in zip(addresses, outcomes, strict=True) if o is Outcome.STORED]
            self.taken_bytes += size * len(stored)
            for last_use, alike in groupby(stored if as_guests else (), last_uses.__getitem__):
                run = [block for at in alike if is_new(block := catalog.find(*at), at)]
                store.make_guests(run, last_use, trio.current_time())
                store.guests.mark_foreign(run)
                arrived_bytes += catalog.bytes_of(run)
                store.guests.arriving_bytes -= catalog.bytes_of(run)

        sink = _OfferedOnly(self._receiver, report, dict(slots), last_uses)
        size = sum(size for _, size in slots.values())
        seconds = self._stall_seconds + size / _SLOWEST_BYTES_PER_SECOND
        # The reply says what did not come.
        try:
            with trio.move_on_after(seconds), suppress(PeerError):
                await self._transport.fetch(sender, list(slots), sink)
        finally:
            store.guests.arriving_bytes += arrived_bytes  # The caller takes off all the slots.
