"""One read's way through the lower tiers: fetching ahead of it, and waiting for blocks and room."""

import itertools
from collections import deque
from collections.abc import Hashable, Sequence

import trio
from msgspec import Struct

from kvcached.address import Address
from kvcached.block import padded
from kvcached.core.catalog import Catalog
from kvcached.core.delivery import Meter
from kvcached.services.fetches import MAX_BLOCKS_IN_FLIGHT, Fetches
from kvcached.services.tiers.lower import Copy, Finder, Flight, LowerTier
from kvcached.wire.table import IN_RAM

_MAX_WINDOW_BYTES = 128 << 20
# The window is refilled once it is down to this part, so that a tier is asked in batches.
_REFILL_AT = 0.75
# Past one piece, nothing joins a queue that is this long: other reads' next pieces go first.
_MAX_QUEUE_SECONDS = 0.25
# Batches travel side by side, and only many at once hide their source's latency.
_MAX_BATCHED_QUEUE_SECONDS = 1.0
_MAX_BATCHED_WINDOW_BLOCKS = MAX_BLOCKS_IN_FLIGHT // 2
# How long a read waits for one block's room, if pins leave it none.
_PINNED_SECONDS = 3.0
_RETRY_SECONDS = 0.002


class _Entry(Struct):
    """One address in the window: a block in RAM, a flight, or a miss."""

    size: int
    block: int = 0
    flight: Flight | None = None


class ReadAhead:
    """A window that slides along one read's addresses. What enters it is fetched.

    It starts at one piece and quadruples with each that is read, up to an equal share among
    the waiting reads. So an engine's ranks, which can use only what they all have, advance
    together. A `position` is an index into the addresses, and only moves forward.
    """

    def __init__(
        self,
        catalog: Catalog,
        fetches: Fetches,
        tiers: Sequence[LowerTier],
        addresses: Sequence[Address],
        past_misses: bool,
    ) -> None:
        self._catalog = catalog
        self._fetches = fetches
        self._tiers = tiers
        self._addresses = addresses
        self._past_misses = past_misses
        self._finders: list[Finder] = []
        self._window: deque[_Entry] = deque()
        self._first = self._bytes = 0
        """The position of the window's first entry, and the size of them all."""
        self._limit_bytes = min(fetches.tuning.piece_bytes, fetches.max_bytes // 2)
        self._limit_blocks = fetches.tuning.window_blocks
        self._lacking_bytes = 0
        """What found no room at the last refill. There is no other until the window restarts."""
        self._failed: set[Hashable] = set()
        """The copies that have had their try for the present position."""
        self._starved: tuple[int, float] = -1, 0.0
        """The position that has waited for room, and when it gives up."""
        self._resumable: dict[Address, int] = {}
        self.since = trio.current_time()
        """When it was last begun, paused or resumed."""

    def find(self, position: int, block: int) -> Copy | None:
        """The nearest copy of a block that is not in RAM, of those that have not failed."""
        self._slide(position)
        ahead = self._window[0].flight if self._window else None
        if ahead and ahead.is_done and not ahead.block:
            self._failed.add(ahead.copy.key)
        return self._find(self._addresses[position], block)

    def flight_of(self, position: int, copy: Copy) -> Flight | None:
        """The fetch of what `find` returned, started if need be. None if there is no room."""
        fetches = self._fetches
        self._refill(position)
        if copy.key in fetches.flights or not fetches.capacity(copy.tier, copy.size):
            return fetches.flights.get(copy.key)
        # It found no room, or it has been evicted since, or another tier has failed.
        self._restart(position, may_drop=False)
        has_waited = self._starved[0] == position
        if has_waited and copy.key not in fetches.flights:
            self._restart(position, may_drop=True)
        if copy.key not in fetches.flights and (has_waited or not copy.size):
            fetches.start([Flight(copy)], may_drop=True, is_last_resort=True)
        return fetches.flights.get(copy.key)

    async def wait(self, flight: Flight) -> None:
        """Each copy gets one try, so the next `find` goes on to the next tier."""
        self._finders = []
        self._failed.add(flight.copy.key)
        try:
            await self._fetches.wait(flight)
        finally:
            if not flight.is_done:
                seconds = trio.current_time() - max(self.since, flight.started_at)
                flight.copy.tier.note_timeout(flight, seconds)

    async def wait_for_room(self, position: int, copy: Copy) -> None:
        """Give the evictor a moment first. Only after that may `flight_of` drop blocks."""
        self._finders, now = [], trio.current_time()
        starved, give_up_at = self._starved
        if starved == position and now > give_up_at:
            self._failed.add(copy.key)
        elif starved == position or not self._fetches.capacity(copy.tier, copy.size):
            await trio.sleep(_RETRY_SECONDS)  # Other reads fill RAM for the moment.
        else:
            self._starved = position, now + _PINNED_SECONDS
            await self._fetches.make_room(max(self._lacking_bytes, padded(copy.size)))

    async def let_others_run(self) -> None:
        self._finders = []
        await trio.lowlevel.checkpoint()

    def pause(self, position: int) -> None:
        """The caller leaves with a piece. The tiers work on while it copies."""
        self._limit_bytes = min(4 * self._limit_bytes, _MAX_WINDOW_BYTES)
        self._refill(position)
        ahead = self._addresses[position : position + len(self._window) + 1]
        self._resumable = dict(zip(ahead, itertools.count(position)))
        self.since = trio.current_time()

    def resume(self, tiers: Sequence[LowerTier], addresses: Sequence[Address], past: bool) -> bool:
        """Go on with `addresses`, if they are the rest of this read.

        A client copies whatever has arrived by itself, so they may start anywhere in the window.
        """
        position = self._resumable.get(addresses[0])
        if position is None or (tiers, past) != (self._tiers, self._past_misses):
            return False
        ahead = self._addresses[position : self._first + len(self._window)]
        if ahead != addresses[: len(ahead)]:
            return False
        self._slide(position)
        self._addresses, self._first, self._finders = addresses, 0, []
        self._starved, self.since = (-1, 0.0), trio.current_time()
        return True

    def finish(self, position: int) -> None:
        """The read is over, and has used the blocks before `position`."""
        self._slide(position)

    def _find(self, address: Address, block: int) -> Copy | None:
        self._finders = self._finders or [f for tier in self._tiers if (f := tier.finder())]
        for find in self._finders:
            copy = find(address, block)
            if copy and copy.key not in self._failed and copy.size <= self._fetches.ram_bytes:
                return copy
        return None

    def _slide(self, position: int) -> None:
        if position == self._first:
            return
        self._failed.clear()
        count, self._first = min(position - self._first, len(self._window)), position
        if passed := [self._window.popleft() for _ in range(count)]:
            self._bytes -= sum([entry.size for entry in passed])
            self._fetches.expected.discard([(e.flight or e).block for e in passed])

    def _restart(self, position: int, *, may_drop: bool) -> None:
        self._window.clear()
        self._bytes = 0
        self._fill(position, may_drop)

    def _refill(self, position: int) -> None:
        self._slide(position)
        share_bytes = self._fetches.max_bytes // (self._fetches.waiting_reads + 1)
        self._limit_bytes = max(1, min(self._limit_bytes, share_bytes))
        if (
            not self._lacking_bytes
            and self._bytes <= _REFILL_AT * self._limit_bytes
            and len(self._window) <= _REFILL_AT * self._max_blocks
        ):
            self._fill(position, may_drop=False)

    @property
    def _max_blocks(self) -> int:
        share = MAX_BLOCKS_IN_FLIGHT // (self._fetches.waiting_reads + 1)
        return min(self._limit_blocks, share + 1)

    def _fill(self, position: int, may_drop: bool) -> None:
        catalog, fetches, window = self._catalog, self._fetches, self._window
        resident: list[int] = []
        fresh: dict[Hashable, Flight] = {}
        queues: dict[Meter | None, float] = {}
        # The window grows past its limits to the end of a batch, which is then one request.
        batch: Hashable = None
        max_blocks, addresses = self._max_blocks, self._addresses
        for at in range(position + len(window), len(addresses)):
            is_full = self._bytes >= self._limit_bytes or len(window) >= max_blocks
            if is_full and batch is None:
                break
            block = catalog.find(*(address := addresses[at]))
            is_resident = catalog.tiers[block] & IN_RAM
            copy = None if is_resident else self._find(address, block)
            is_in_batch = batch is not None and copy is not None and copy.batch == batch
            if is_full and not is_in_batch:
                break
            if is_resident:
                resident.append(block)
                entry = _Entry(catalog.sizes[block], block)
            elif copy and copy.size:
                flight = fetches.flights.get(copy.key) or fresh.get(copy.key)
                if not flight:
                    is_soon = _joins_queue(copy, queues) or is_in_batch
                    if not is_soon and self._bytes >= fetches.tuning.piece_bytes:
                        self._limit_bytes = self._bytes
                        break
                    if (batch := copy.batch) is not None:
                        self._limit_blocks = _MAX_BATCHED_WINDOW_BLOCKS
                    flight = fresh[copy.key] = Flight(copy)
                entry = _Entry(copy.size, 0, flight)
            elif self._past_misses:
                entry = _Entry(0)
            else:
                break
            window.append(entry)
            self._bytes += entry.size
        fetches.expected.add(resident, trio.current_time())
        wanted = list(fresh.values())
        left = wanted[fetches.start(wanted, may_drop=may_drop) :]
        self._lacking_bytes = sum(padded(flight.copy.size) for flight in left)


def _joins_queue(copy: Copy, room: dict[Meter | None, float]) -> bool:
    """Whether the copy's source would deliver it soon. `room` has the bytes that each has left."""
    if (meter := copy.meter) not in room:
        cost = meter.seconds_per_byte(trio.current_time()) if meter else 0
        seconds = _MAX_QUEUE_SECONDS if copy.batch is None else _MAX_BATCHED_QUEUE_SECONDS
        room[meter] = seconds / cost - meter.queued_bytes if meter and cost else 1e18
    room[meter] -= copy.size
    return room[meter] > 0
