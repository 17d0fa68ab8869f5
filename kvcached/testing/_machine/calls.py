"""A client's puts and reads on the machine's node, and what each must achieve."""

import math
from collections.abc import Iterable
from itertools import compress

import attrs
import trio

from kvcached.abc import Use, checksum
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.admission import Put
from kvcached.stats import Loss
from kvcached.testing._machine.blocks import LAYERS, Block
from kvcached.testing._machine.ledger import Departure, Hold, Ledger
from kvcached.testing._machine.node import Node
from kvcached.wire.local import HELD
from kvcached.wire.table import IN_RAM, IN_SSD

PATIENCE_SECONDS = 4


@attrs.frozen
class Reservation:
    put: Put
    run: list[Block]
    slots: list[int]
    holds: list[Hold]
    clears: int


@attrs.frozen
class Calls:
    _node: Node
    _ledger: Ledger

    def put(self, run: list[Block]) -> None:
        ledger = self._ledger
        largest, counters = self._largest_unpinned(), self._node.store.counters
        is_hopeless, evictions = largest < min(b.size for b in run), counters.ram_evictions
        largest = self._largest_unpinned(also=ledger.needed_by_pins())
        is_owed_room = run[0].parent is None and largest >= padded(run[0].size)
        is_owed_room = is_owed_room and self._has_claim_to_room(run[0])
        was_unpinned, dropped = not self._node.store.arena.pinned_bytes, counters.dropped
        own = [block for block in run if block in ledger.tiers]
        for ancestor in run[0].lineage()[1:]:
            if ancestor not in ledger.tiers:
                break
            own.append(ancestor)
        # With no `await` here, neither the evictor nor the disk can have had a turn.
        reservation = self.reserve(run)
        if was_unpinned and counters.dropped > dropped:
            self._check_room_was_used(reservation)
        stored = self.commit(reservation)
        assert stored or not is_owed_room, "a put stored nothing, although it could take room"
        assert not is_hopeless or counters.ram_evictions == evictions, "a put evicted in vain"
        assert all(block in ledger.tiers for block in own), "a put dropped its own chain"

    def reserve(self, run: list[Block]) -> Reservation:
        node, ledger, first = self._node, self._ledger, run[0]
        put = Put(
            first.scope,
            [block.address.digest for block in run],
            [block.size for block in run],
            node.tiers.stamp(),
            layers=LAYERS,
            parent=first.parent.address.digest if first.parent else None,
        )
        ledger.note_possible_use(run, trio.current_time())
        ledger.in_use = set(run[-1].lineage())
        reserved = {b for b in ledger.shares.reserved_in_ram() if not ledger.orphan_above(b)}
        room = node.store.tenants.named_by(first.scope).ram.room
        earlier = len(ledger.departures)
        slots = node.tiers.admission.reserve(put, trio.current_time())
        self._check_shares(first, ledger.departures[earlier:], reserved, room)
        clears = ledger.clears[first.scope.model]
        holds = [
            Hold(block, slot, clears, is_reservation=True)
            for block, slot in zip(run, slots, strict=False)
            if slot != HELD
        ]
        for hold in holds:
            node.store.arena.view(hold.slot)[: hold.block.size] = ledger.payload(hold.block)
        ledger.holds += holds
        return Reservation(put, run, slots, holds, clears)

    def forget(self, reservation: Reservation) -> None:
        for hold in reservation.holds:
            self._ledger.holds.remove(hold)

    def commit(self, reservation: Reservation) -> int:
        ledger, run, now = self._ledger, reservation.run, trio.current_time()
        self.forget(reservation)
        sums = [checksum(block.payload(reservation.clears)) for block in run]
        ledger.note_possible_use(run, now)
        stored = self._node.tiers.admission.commit(reservation.put, reservation.slots, sums, now)
        assert all(block in ledger.tiers for block in run[:stored]), "a put claimed too many blocks"
        ledger.note_use(run[:stored], now)
        return stored

    async def read(self, run: list[Block], keep_pin: bool) -> None:
        store, reader, ledger = self._node.store, self._node.tiers.reader, self._ledger
        was_free = self.is_quick() and not ledger.holds
        deadline = trio.current_time() + PATIENCE_SECONDS
        ledger.note_possible_use(run, math.inf)
        ledger.in_use = set(run[-1].lineage())
        pins = await reader.pin([block.address for block in run], deadline=deadline)
        now = trio.current_time()
        assert now <= deadline + 0.001, "a read outlasted its deadline"
        hits = [(block, pin) for block, pin in zip(run, pins, strict=False) if pin]
        for block, pin in hits:
            found = bytes(store.arena.view(pin.slot)[: pin.size])
            assert found == ledger.payload(block), f"a read gave the wrong bytes for {block}"
        if pins[-1] is None and (missed := run[len(pins) - 1]) in ledger.tiers:
            assert not was_free, f"a read missed {missed}, which is stored"
        store.record_use(Use.GET, [pin.block for _, pin in hits], len(run) - len(hits), now)
        ledger.note_use([block for block, _ in hits], now)
        ledger.note_possible_use(run, now)
        if keep_pin and hits:
            block, pin = hits.pop()
            ledger.holds.append(Hold(block, pin.slot, ledger.clears[block.scope.model]))
        reader.unpin([pin for _, pin in hits])

    def is_quick(self) -> bool:
        return self._node.disk.is_healthy and self._node.is_at_rest and not self._node.is_ssd_away

    def _has_claim_to_room(self, block: Block) -> bool:
        """Whether no tenant's share can be in the way of a put."""
        tenants, ledger = self._node.store.tenants, self._ledger
        own, size = tenants.named_by(block.scope).ram, padded(block.size)
        if not any(tenant.ram.reserved for tenant in tenants.by_name.values()):
            return own.room >= size
        is_unpinned = not self._node.store.arena.pinned_bytes and self._node.is_at_rest
        above_ssd = {ledger.tiers.get(b.parent) for b in ledger.held_in(IN_SSD) if b.parent}
        return is_unpinned and IN_RAM not in above_ssd and own.held + size <= own.reserved

    def _check_shares(
        self, first: Block, departures: list[Departure], reserved: set[Block], room: float
    ) -> None:
        """After a reservation for a put, given `reserved_in_ram` and its tenant's room before."""
        ledger, shares = self._ledger, self._ledger.shares
        tenant = self._node.store.tenants.named_by(first.scope)
        assert tenant.ram.room >= min(0, room), "a put took its tenant over its limit"
        for gone in departures:
            if gone.tier == IN_RAM and gone.block.tenant != first.tenant:
                assert gone.block not in reserved, f"a put took {gone.block}, which was reserved"
            if gone.cause in (Loss.RAM_FULL, Loss.SSD_TOO_SLOW) and not gone.was_guest:
                guests = shares.evictable_guests(ledger.in_use)
                assert not guests, f"a put dropped {gone.block}, and kept the guests {guests}"

    def _check_room_was_used(self, reservation: Reservation) -> None:
        """What is left over is less than the largest victim, with the blocks that needed it."""
        assert reservation.holds, "a put dropped blocks, and took no room"
        gone = [each for each in self._ledger.departures if each.tier == IN_RAM]
        sizes = [padded(each.block.size) for each in gone]
        is_dependant = [each.cause in (None, Loss.BROKEN_CHAIN) for each in gone]
        allowed = max(sizes) + sum(compress(sizes, is_dependant))
        if len(reservation.run) == 1:  # The first slots of a longer one may split the room.
            store = self._node.store
            room = store.tenants.named_by(reservation.put.scope).ram.room
            assert min(store.arena.free_bytes, room) < allowed, "a put dropped more than it took"

    def _largest_unpinned(self, also: Iterable[Block] = ()) -> int:
        arena, catalog = self._node.store.arena, self._node.store.catalog
        fixed = {catalog.pages[catalog.find(*block.address)] for block in also}
        largest = start = 0
        for page in range(arena.capacity_bytes // PAGE_BYTES):
            if arena.is_pinned(page) or page in fixed:
                start = page * PAGE_BYTES + len(arena.view(page))
            largest = max(largest, (page + 1) * PAGE_BYTES - start)
        return largest
