"""What each request on the block socket does."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from kvcached.abc import Use
from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, Tier, padded, padded_sum
from kvcached.errors import InvalidRequest, Unavailable
from kvcached.services.api.local.addresses import addresses_at
from kvcached.services.api.local.changes import ChangeLog
from kvcached.services.api.local.session import Purpose, Session, Ticket
from kvcached.services.api.local.share import MAX_PREFETCHES, Share
from kvcached.services.api.local.window import Window
from kvcached.services.api.status import Status
from kvcached.services.cache import Cache, Pin, Put
from kvcached.wire import local
from kvcached.wire.local import HELD

Handler = Callable[[Session, Any], Awaitable[local.Message | None]]

ROOM_FRACTION = 0.02
"""Of RAM, for all that clients hold in advance of their puts."""
_MAX_PIN_BYTES = 64 << 20
_MAX_READ_SECONDS = 60.0
_MIN_STALL_SECONDS = 2.0
# Prefetching is a hint: past these bounds, requests for it are ignored or cut short.
_PREFETCH_QUEUE = 2 * MAX_PREFETCHES
_PREFETCH_TASKS = 4
_PREFETCH_SECONDS = 10.0


class Ingest:
    """A handler for each kind of request, which translates it for the cache."""

    def __init__(self, cache: Cache, window: Window, status: Status) -> None:
        self._status = status
        self._cache = cache
        self._window = window
        self._changes = ChangeLog(cache)
        self._to_prefetch, self._prefetches = trio.open_memory_channel[tuple[Share, list[Address]]](
            _PREFETCH_QUEUE
        )
        self.handlers: dict[type[local.Message], Handler] = {
            local.Ping: self._ping,
            local.Reserve: self._reserve,
            local.Commit: self._commit,
            local.HoldRoom: self._hold_room,
            local.PutInRoom: self._put_in_room,
            local.Release: self._release,
            local.Pin: self._pin,
            local.Match: self._match,
            local.Locate: self._locate,
            local.Prefetch: self._prefetch,
            local.Uses: self._uses,
            local.GpuReport: self._gpu_report,
            local.Flush: self._flush,
            local.Clear: self._clear,
            local.ClearByField: self._clear,
            local.GetStats: self._stats,
            local.GetStatus: self._snapshot,
            local.Retain: self._retain,
            local.EndRetention: self._end_retention,
            local.Weigh: self._weigh,
            local.GetChanges: self._changes.since,
            local.GetTiers: self._changes.tiers,
        }

    async def run(self) -> None:
        async def prefetch() -> None:
            async for share, addresses in self._prefetches:
                share.prefetches -= 1
                deadline = trio.current_time() + _PREFETCH_SECONDS
                await self._cache.prefetch(addresses, deadline)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._changes.run)
            for _ in range(_PREFETCH_TASKS):
                nursery.start_soon(prefetch)

    async def _ping(self, session: Session, request: local.Ping) -> local.Done:
        return local.Done()

    async def _reserve(self, session: Session, request: local.Reserve) -> local.Reserved:
        session.share.check_tickets()
        earlier = session.open_put(request.follows) if request.follows else None
        put = self._put_of(session, request)
        slots = self._cache.reserve(put, earlier, session.share.ram_room)
        size = padded_sum(
            [size for size, slot in zip(put.sizes, slots, strict=False) if slot != HELD]
        )
        ticket = session.issue(Ticket(Purpose.PUT, slots, size, put))
        offsets = [HELD if slot == HELD else slot * PAGE_BYTES for slot in slots]
        return local.Reserved(ticket, offsets)

    async def _commit(self, session: Session, request: local.Commit) -> local.Done:
        ticket = session.redeem(request.ticket)
        try:
            if not ticket.put or len(request.checksums) != len(ticket.slots):
                raise InvalidRequest("a commit needs a reservation and a checksum for each block")
            if not self._window.is_direct:
                for slot in ticket.slots:
                    if slot != HELD:
                        await self._window.collect(slot)
            now = trio.current_time()
            held = self._cache.publish(ticket.put, ticket.slots, request.checksums, now)
            return local.Done(held)
        finally:
            session.end(ticket)

    async def _hold_room(self, session: Session, request: local.HoldRoom) -> local.Room:
        cache, size, length = self._cache, request.size, padded(request.size)
        if not self._window.is_direct:
            return local.Room([])
        session.share.check_tickets()
        own_limit = min(local.MAX_ROOM_BYTES, local.MAX_ROOM_SLOTS * length)
        max_bytes = min(
            own_limit - session.held_bytes[Purpose.ROOM],
            int(cache.ram_bytes * ROOM_FRACTION) - self._window.room_bytes,
            session.share.ram_room,
        )
        slots, issued_ns = cache.hold_room(size, max_bytes, request.node), cache.stamp()
        room = []
        for at, slot in enumerate(slots):
            # A ticket each, so that a block is pinned and leased no longer than its own put.
            ticket = Ticket(Purpose.ROOM, [slot], length, room_for=size, issued_ns=issued_ns)
            try:
                room.append((session.issue(ticket), slot * PAGE_BYTES))
            except Unavailable:  # The ledger is full.
                cache.end_lease(slots[at + 1 :], ())
                break
        return local.Room(room)

    async def _put_in_room(self, session: Session, request: local.PutInRoom) -> local.Done:
        ticket = session.redeem(request.ticket)
        try:
            if ticket.purpose is not Purpose.ROOM or request.block.sizes != [ticket.room_for]:
                raise InvalidRequest("a put in held room needs one block of that room's size")
            put, times = self._put_of(session, request.block), (ticket.issued_ns, request.began_at)
            return local.Done(
                self._cache.put_in_room(put, ticket.slots[0], request.checksum, *times)
            )
        finally:
            session.end(ticket)

    def _put_of(self, session: Session, request: local.Reserve) -> Put:
        shape = request.layer, request.layers, request.parent
        put = Put(Scope.unpack(request.scope), request.digests, request.sizes, 0, *shape)
        put.any_size, put.node = request.any_size, request.node
        put.caller = hash(session.share.caller) & 0xFFFFFFFF
        self._cache.explainer.unnamed.note_scope(session.caller, put.scope)
        return put

    async def _release(self, session: Session, request: local.Release) -> None:
        session.release(request.ticket)

    async def _pin(self, session: Session, request: local.Pin) -> local.Pinned:
        share = session.share
        share.check_tickets()
        max_bytes = min(_MAX_PIN_BYTES, self._cache.ram_bytes // 4)
        max_bytes = min(max_bytes, session.view_room if request.lasting else share.ram_room)
        if not request.lasting:
            share.check_reads()
        deadline = trio.current_time() + min(request.seconds, _MAX_READ_SECONDS)
        pins = await self._cache.pin(
            session.long_read.addresses(request.digests, request.layer),
            deadline=deadline,
            max_bytes=max_bytes,
            past_misses=request.past_misses,
        )
        if len(pins) == len(request.digests) or not (request.past_misses or pins[-1]):
            session.long_read.end()
        size = padded_sum([pin.size for pin in pins if pin])
        if request.lasting and not session.may_view(size):
            self._cache.unpin(pins)
            return local.Pinned(0, [], is_late=False)
        slots = [pin.slot for pin in pins if pin]
        purpose = Purpose.VIEW if request.lasting else Purpose.COPY
        ticket = session.issue(Ticket(purpose, slots, size)) if slots else 0
        if not self._window.is_direct:
            for slot in slots:
                await self._window.show(slot)
        places = [_place(pin, request) for pin in pins]
        return local.Pinned(ticket, places, is_late=trio.current_time() >= deadline)

    async def _match(self, session: Session, request: local.Match) -> local.Numbers:
        return local.Numbers(self._cache.match(addresses_at(request.digests, request.layer)))

    async def _locate(self, session: Session, request: local.Locate) -> local.Numbers:
        def tier(address: Address) -> int:
            if place := self._cache.locate(address):
                return place[0]
            return Tier.REMOTE if request.with_peers and self._cache.match([address]) else 0

        return local.Numbers(list(map(tier, addresses_at(request.digests, request.layer))))

    async def _prefetch(self, session: Session, request: local.Prefetch) -> None:
        share, queued = session.share, self._to_prefetch.statistics().current_buffer_used
        if queued < _PREFETCH_QUEUE and share.prefetches < MAX_PREFETCHES:
            share.prefetches += 1
            self._to_prefetch.send_nowait((share, addresses_at(request.digests, request.layer)))

    async def _uses(self, session: Session, request: local.Uses) -> None:
        caller = session.caller
        for use, blocks, missing, layer, seconds in request.runs:
            is_counted = self._cache.record_use(caller, Use(use), blocks, missing, layer, seconds)
            if is_counted and use == local.GET:
                session.hits += len(blocks)
                session.misses += missing

    async def _gpu_report(self, session: Session, request: local.GpuReport) -> local.Done:
        if not request.held:
            session.remove_from_gpu(request.digests, request.layer)
            return local.Done(len(request.digests))
        now = trio.current_time()
        return local.Done(session.add_to_gpu(request.digests, request.layer, request.size, now))

    async def _flush(self, session: Session, request: local.Flush) -> local.Done:
        await self._cache.flush(max(request.seconds, _MIN_STALL_SECONDS))
        return local.Done()

    async def _clear(
        self, session: Session, request: local.Clear | local.ClearByField
    ) -> local.Done:
        stall_seconds = max(request.seconds, _MIN_STALL_SECONDS)
        selector = local.selector_of(request)
        return local.Done(await self._cache.clear(selector, stall_seconds, session.who))

    async def _retain(self, session: Session, request: local.Retain) -> local.Done:
        addresses = addresses_at(request.digests, request.layer)
        stall_seconds = max(request.seconds, _MIN_STALL_SECONDS)
        return local.Done(await self._cache.retain(addresses, request.keep_seconds, stall_seconds))

    async def _end_retention(self, session: Session, request: local.EndRetention) -> local.Done:
        return local.Done(
            await self._cache.end_retention(addresses_at(request.digests, request.layer))
        )

    async def _weigh(self, session: Session, request: local.Weigh) -> local.Savings:
        addresses = addresses_at(request.digests, request.layer)
        return local.Savings(self._cache.weigh(addresses, request.tokens_a_second))

    async def _stats(self, session: Session, request: local.GetStats) -> local.StatsReply:
        return local.StatsReply(attrs.asdict(self._cache.stats()))

    async def _snapshot(self, session: Session, request: local.GetStatus) -> local.StatsReply:
        return local.StatsReply(self._status.snapshot())


def _place(pin: Pin | None, request: local.Pin) -> tuple[int, int, int]:
    if pin is None or (request.whole and pin.layer != request.layer):
        return 0, 0, 0
    size = pin.size if request.whole else pin.size // pin.layers
    return pin.block, pin.slot * PAGE_BYTES + (request.layer - pin.layer) * size, size
