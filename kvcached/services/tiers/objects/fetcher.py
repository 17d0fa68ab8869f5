"""The bucket as a `LowerTier`: finding blocks in the index, and reading ranges of packs."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

import trio

from kvcached.address import Address
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Store
from kvcached.errors import InvalidRequest
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.lower import Copy, End, Finder, Flight
from kvcached.services.tiers.objects.bucket import BucketError, Missing
from kvcached.services.tiers.objects.copying import land
from kvcached.services.tiers.objects.index import Index, Place
from kvcached.services.tiers.objects.link import Link
from kvcached.services.tiers.objects.rules import Rules
from kvcached.wire.table import STORED

logger = logging.getLogger(__name__)

_MAX_READS = 32
_COPY_THREADS = 4
# Unwanted bytes between two blocks cost less than a second request, up to here.
_MAX_GAP_BYTES = 1 << 20
_STALL_SECONDS = 1.0
_DAMAGE_LOG_SECONDS = 300.0


class Fetcher:
    """A copy's key is its pack's name and its position there, and its batch is its stripe."""

    is_remote = True

    def __init__(
        self, store: Store, admission: Admission, link: Link, index: Index, rules: Rules
    ) -> None:
        self._store = store
        self._admission = admission
        self._link = link
        self._index = index
        self._rules = rules
        self.bytes_read = 0
        self._waiting: dict[tuple[Hashable, End], list[Flight]] = {}
        """By stripe, in the order in which they were asked for. `Fetches` bounds them."""
        self._wanted = Pulse()
        self._reads = trio.Semaphore(_MAX_READS)
        self._threads = trio.CapacityLimiter(_COPY_THREADS)
        self._delivered_at = self._damage_logged_at = -math.inf

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            task_status.started()
            while True:
                # A turn after `fetch`, by when a stripe's blocks of every size have been asked for.
                while not self._waiting:
                    await self._wanted.wait()
                _, end = key = next(iter(self._waiting))
                for flights in _ranges(self._waiting.pop(key)):
                    await self._reads.acquire()
                    nursery.start_soon(self._bring, flights, end)

    def finder(self) -> Finder | None:
        if self._link.read_trouble or not self._index.packs:
            return None
        find_place, meter = self._rules.finder(self._index), self._link.meter
        tiers = self._store.catalog.tiers

        def find(address: Address, block: int) -> Copy | None:
            # The copy on the SSD stands, and no other could take its place in RAM.
            if tiers[block] & STORED or not (place := find_place(address)):
                return None
            pack, position, row = place
            key, stripe = (pack.name, position), (pack.name, pack.stripe_of(position))
            return Copy(self, key, row.size, pack.scope.block_size, meter, place, stripe)

        return find

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        now = trio.current_time()
        for flight in flights:
            self._link.meter.begin(flight.copy.size, now)
            self._waiting.setdefault((flight.copy.batch, end), []).append(flight)
        self._wanted.fire()

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        if seconds > _STALL_SECONDS and self._delivered_at < trio.current_time() - seconds:
            self._link.fail(f"it delivered nothing for {seconds:.1f} s")

    async def _bring(self, flights: list[Flight], end: End) -> None:
        is_delivered = False
        try:
            if checksums := await self._read(flights):
                is_delivered, self._delivered_at = True, trio.current_time()
                self._publish(flights, checksums)
        finally:
            self._reads.release()
            now = trio.current_time()
            for flight in flights:
                self._link.meter.end(flight.copy.size, now, delivered=None if is_delivered else 0)
            end(flights)

    async def _read(self, flights: list[Flight]) -> list[int] | None:
        """Fill the slots, and return the checksums of what came."""
        places: list[Place] = [flight.copy.place for flight in flights]
        pack = places[0].pack
        if self._link.read_trouble or not pack.number:
            return None
        start, stop = pack.offsets[places[0].position], pack.offsets[places[-1].position + 1]
        try:
            data = await self._link.read(pack.name, start, stop)
        except Missing:
            self._index.remove(pack.name)
            return None
        except BucketError:
            return None
        self.bytes_read += len(data)
        if len(data) != stop - start:
            self._note_damage(places)
            return None
        blocks = [data[pack.offsets[at] - start :][: row.size] for _, at, row in places]
        offsets = [(flight.slot or 0) * PAGE_BYTES for flight in flights]
        # Never abandoned: the slots are given back when this returns.
        return await trio.to_thread.run_sync(
            land, self._store.arena.memory, offsets, blocks, limiter=self._threads
        )

    def _publish(self, flights: list[Flight], checksums: list[int]) -> None:
        intact, damaged = [], []
        for flight, checksum in zip(flights, checksums, strict=True):
            if _is_intact(flight.copy.place, checksum):
                intact.append(flight)
            else:
                damaged.append(flight.copy.place)
        if damaged:
            self._note_damage(damaged)
        if self._rules.is_fit(flights[0].copy.place.pack):
            for run in _runs(intact):
                self._admit(run)

    def _admit(self, run: list[Flight]) -> None:
        pack, _, first = run[0].copy.place
        rows = [flight.copy.place.row for flight in run]
        digests, sizes = [row.digest for row in rows], [row.size for row in rows]
        parent = first.parent if first.has_parent else None
        put = Put(pack.scope, digests, sizes, first.first_put_ns, first.layer, first.layers, parent)
        slots, checksums = [flight.slot or 0 for flight in run], [row.checksum for row in rows]
        try:
            held = self._admission.publish(
                put, slots, checksums, trio.current_time(), from_peer=True
            )
        except InvalidRequest:
            # One that is held here in another shape must not cost the others their place.
            for flight in run if len(run) > 1 else ():
                self._admit([flight])
            return
        for flight, digest in zip(run[:held], digests, strict=False):
            flight.block = self._store.catalog.find(digest, first.layer)

    def _note_damage(self, places: list[Place]) -> None:
        """Once the index lacks them, the next node that has these blocks writes them again."""
        for place in places:
            self._index.forget(place)
        self._store.counters.checksum_failures += len(places)
        self._link.errors += 1
        if (now := trio.current_time()) - self._damage_logged_at > _DAMAGE_LOG_SECONDS:
            self._damage_logged_at = now
            logger.warning("%s is damaged in the object store", places[0].pack.name)


def _is_intact(place: Place, checksum: int) -> bool:
    return checksum == place.row.checksum


def _ranges(flights: list[Flight]) -> Iterator[list[Flight]]:
    """Cut one stripe's flights where the gap between two is too wide."""
    flights.sort(key=lambda flight: flight.copy.place.position)
    offsets, first = flights[0].copy.place.pack.offsets, 0
    for at in range(1, len(flights)):
        before, position = flights[at - 1].copy.place.position, flights[at].copy.place.position
        if offsets[position] - offsets[before + 1] > _MAX_GAP_BYTES:
            yield flights[first:at]
            first = at
    yield flights[first:]


def _runs(flights: list[Flight]) -> Iterator[list[Flight]]:
    """Cut flights into chains that were put together."""

    def shared(flight: Flight) -> tuple[int, int, int]:
        row = flight.copy.place.row
        return row.layer, row.layers, row.first_put_ns

    for _, alike in groupby(flights, shared):
        run: list[Flight] = []
        for flight in alike:
            row = flight.copy.place.row
            if run and not (row.has_parent and row.parent == run[-1].copy.place.row.digest):
                yield run
                run = []
            run.append(flight)
        yield run
