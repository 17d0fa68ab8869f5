"""The fetches in flight from all lower tiers: sharing them, and the RAM that they land in."""

import math
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from itertools import groupby
from operator import attrgetter

import attrs
import trio

from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.services.tiers.lower import Flight, LowerTier
from kvcached.tuning import Tuning

MAX_BLOCKS_IN_FLIGHT = 2048
"""From one tier."""
_RECOUNT_SECONDS = 0.5
_TIER_AND_SIZE = attrgetter("copy.tier", "copy.size")


@attrs.frozen
class _Either:
    first: Container[int]
    second: Container[int]

    def __contains__(self, block: object) -> bool:
        return block in self.first or block in self.second


class Fetches:
    """Starts at most one fetch of each copy, however many reads want it, and reserves its slot."""

    def __init__(
        self, store: Store, admission: Admission, evictor: Evictor, tuning: Tuning
    ) -> None:
        self.tuning = tuning
        self._arena = store.arena
        self._admission = admission
        self.make_room = evictor.make_room
        self.expected = store.expected
        self.flights: dict[Hashable, Flight] = {}
        """By the keys of their copies."""
        self.waiting_reads = 0
        self.ram_bytes = store.arena.capacity_bytes
        self.max_bytes = self.ram_bytes // 4
        """In flight from one tier. A stalled tier keeps its slots, so it gets only part of RAM."""
        self._bytes: Counter[LowerTier] = Counter()
        self._blocks: Counter[LowerTier] = Counter()
        self._written_off: dict[Flight, int] = {}
        """Flights that no longer count against their tier, with their sizes. Up to `max_bytes`."""
        self._recount_at = -math.inf

    def capacity(self, tier: LowerTier, size: int) -> int:
        """How many more fetches of this size the tier may have in flight."""
        if self._bytes[tier] >= self.max_bytes or self._blocks[tier] >= MAX_BLOCKS_IN_FLIGHT:
            self._write_off()
        by_bytes = -((self._bytes[tier] - self.max_bytes) // max(size, 1))
        return max(0, min(by_bytes, MAX_BLOCKS_IN_FLIGHT - self._blocks[tier]))

    def start(
        self, flights: Sequence[Flight], *, may_drop: bool = False, is_last_resort: bool = False
    ) -> int:
        """Start the leading flights that find room, and count them. None is in flight already.

        Unless `may_drop`, their room costs no block its last copy. As a last resort, it may be
        that of expected blocks.
        """
        now, started = trio.current_time(), 0
        self.expected.age(now)
        keep: Container[int] = () if is_last_resort else self.expected
        if may_drop:  # A block that is dropped takes those on the SSD that need it along.
            keep = _Either(keep, {flight.copy.block for flight in flights})
        for (tier, size), group in groupby(flights, _TIER_AND_SIZE):
            wanted = list(group)
            run = wanted[: self.capacity(tier, size)]
            if size and run:
                slots = self._admission.take_room(size, len(run), now, keep, may_drop=may_drop)
                del run[len(slots) :]
                for flight, slot in zip(run, slots, strict=True):
                    flight.slot = slot
            for flight in run:
                flight.started_at, self.flights[flight.copy.key] = now, flight
            self._bytes[tier] += size * len(run)
            self._blocks[tier] += len(run)
            started += len(run)
            if run:
                tier.fetch(run, self._end)
            if len(run) < len(wanted):
                break
        return started

    async def wait(self, flight: Flight) -> None:
        """Return when it is done. Its block, if it came, is in RAM until the caller next awaits."""
        slots = [] if flight.slot is None else [flight.slot]
        for slot in slots:
            self._arena.pin(slot)
        self.waiting_reads += 1
        try:
            await flight.wait()
        finally:
            self.waiting_reads -= 1
            self._arena.unpin_all(slots)

    def _write_off(self) -> None:
        """Keep a drive that hangs for good from using up the share of the others."""
        if (now := trio.current_time()) < self._recount_at:
            return
        self._recount_at, total = now + _RECOUNT_SECONDS, sum(self._written_off.values())
        for flight in self.flights.values():
            if flight.is_written_off and flight not in self._written_off and total < self.max_bytes:
                total += self._written_off.setdefault(flight, flight.copy.size)
                self._bytes[flight.copy.tier] -= flight.copy.size
                self._blocks[flight.copy.tier] -= 1

    def _end(self, flights: Sequence[Flight]) -> None:
        tier, counted = flights[0].copy.tier, flights
        if self._written_off:
            counted = [each for each in flights if self._written_off.pop(each, None) is None]
        self._bytes[tier] -= sum([flight.copy.size for flight in counted])
        self._blocks[tier] -= len(counted)
        self.expected.add([flight.block for flight in flights if flight.block], trio.current_time())
        self._admission.abort([flight.slot for flight in flights if flight.slot is not None])
        for flight in flights:
            del self.flights[flight.copy.key]
            flight.finish()
