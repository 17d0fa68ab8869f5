"""Letting blocks from peers into RAM."""

import enum
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise, takewhile

import attrs
import trio

from kvcached.abc import HashedLease, Lease, PreparedSink
from kvcached.address import Address
from kvcached.block import PAGE_BYTES, BlockMeta
from kvcached.core.admission import Admission, Put, Run
from kvcached.core.store import Store
from kvcached.errors import InvalidRequest
from kvcached.services.checksums import verify

# Later stamps are derived from the latest one seen, and must still fit in 63 bits.
_LATEST_FIRST_PUT_NS = 1 << 62


class Outcome(enum.Enum):
    """What became of a block that a peer sent."""

    STORED = "is in RAM"
    DAMAGED = "did not match its checksum"
    CLEARED = "was cleared on this node, or is older than its kv.max_age_secs"
    EARLY = "was put in this node's future, so kv.max_age_secs cannot hold: set the clocks right"
    CONFLICT = "is held here with another size or other layers"
    NO_ROOM = "found no room in RAM"


class Receiver:
    """Reserves room for blocks that peers send, and verifies and commits them."""

    def __init__(self, store: Store, admission: Admission) -> None:
        self._store = store
        self._admission = admission
        self._reserved_bytes = 0

    def reserve(self, meta: BlockMeta, slot: int | None = None) -> Lease | Outcome:
        """Room for a block that is admitted: `slot`, if a fetch has reserved one for it."""
        store, admission, now = self._store, self._admission, trio.current_time()
        if fault := self._check_stamp(meta):
            return fault
        try:
            held = admission.admit(Run.of(meta), now)
        except InvalidRequest:
            return Outcome.CONFLICT
        if held is None:
            return Outcome.CLEARED
        if slot is not None:
            store.arena.pin(slot)
        # Stalled senders keep their room for a while, and must leave some for local puts.
        elif self._reserved_bytes <= store.arena.capacity_bytes // 2 and (
            slots := admission.take_room(meta.size, 1, now, (), may_drop=not held.get(0))
        ):
            slot = slots[0]
        else:
            return Outcome.NO_ROOM
        self._reserved_bytes += meta.size
        return Lease(meta, store.arena.view(slot), slot * PAGE_BYTES)

    async def commit(self, lease: Lease, last_use: float | None = None) -> Outcome:
        try:
            if isinstance(lease, HashedLease):
                is_intact = lease.checksum == lease.meta.checksum
            else:
                (is_intact,) = await verify([lease])
        except BaseException:
            self.abort(lease)
            raise
        if not is_intact:
            self._store.counters.checksum_failures += 1
            self.abort(lease)
            return Outcome.DAMAGED
        meta, slots, now = lease.meta, [lease.offset // PAGE_BYTES], trio.current_time()
        self._reserved_bytes -= meta.size
        try:
            put = attrs.evolve(Put.of(meta), last_use=last_use)
            held = self._admission.commit(put, slots, [meta.checksum], now, from_peer=True)
        except InvalidRequest:
            return Outcome.CONFLICT
        return Outcome.STORED if held else Outcome.CLEARED

    def abort(self, lease: Lease) -> None:
        self._reserved_bytes -= lease.meta.size
        self._admission.abort([lease.offset // PAGE_BYTES])

    def commit_run(
        self,
        first: BlockMeta,
        digests: list[bytes],
        slots: list[int],
        checksums: Sequence[int],
        last_use: float | None = None,
    ) -> list[Outcome]:
        """`PreparedSink.commit_run`, for blocks in slots that stay pinned by their fetch."""
        if not checksums:
            self._store.counters.checksum_failures += 1
            return [Outcome.DAMAGED]
        if fault := self._check_stamp(first):
            return [fault] * len(digests)
        put = Put.of(first)
        put.last_use = last_use
        put.digests, put.sizes = digests, [first.size] * len(digests)
        try:
            now = trio.current_time()
            held = self._admission.publish(put, slots, checksums, now, from_peer=True)
        except InvalidRequest:
            if len(digests) == 1:
                return [Outcome.CONFLICT]
            # One conflict must not cost the others their place.
            outcomes: list[Outcome] = []
            for digest, slot, checksum in zip(digests, slots, checksums, strict=True):
                outcomes += self.commit_run(first, [digest], [slot], [checksum], last_use)
                first = attrs.evolve(first, parent=digest)
            return outcomes
        return [Outcome.STORED] * held + [Outcome.CLEARED] * (len(digests) - held)

    def _check_stamp(self, meta: BlockMeta) -> Outcome | None:
        if not 0 <= meta.first_put_ns < _LATEST_FIRST_PUT_NS:
            return Outcome.DAMAGED
        if meta.first_put_ns > (self._store.marks.plausible_ns or _LATEST_FIRST_PUT_NS):
            return Outcome.EARLY
        return None


Report = Callable[[Sequence[Address], int, Sequence[Outcome]], None]
"""Takes the addresses of blocks of one size, that size, and the outcome of each."""


@attrs.define
class Sink(PreparedSink):
    """A `BlockSink` that tells `report` what became of each block that was not aborted."""

    receiver: Receiver
    report: Report = lambda addresses, size, outcomes: None
    slots: dict[Address, tuple[int, int]] = attrs.field(factory=dict)
    """Those that were reserved ahead, each with its size. One is taken out when its block comes."""
    last_uses: Mapping[Address, float] = attrs.field(factory=dict)
    """Of the blocks that are not to count as used now."""

    def places(self, addresses: Sequence[Address]) -> tuple[list[int], list[int]]:
        rooms = [self.slots[each] for each in takewhile(self.slots.__contains__, addresses)]
        return [slot * PAGE_BYTES for slot, _ in rooms], [size for _, size in rooms]

    def commit_run(
        self, addresses: Sequence[Address], first: BlockMeta, checksums: Sequence[int]
    ) -> None:
        if self.last_uses and len(set(map(self.last_uses.get, addresses))) > 1:
            lengths = (len(list(alike)) for _, alike in groupby(addresses, self.last_uses.get))
            for start, end in pairwise(accumulate(lengths, initial=0)):
                self.commit_run(addresses[start:end], first, checksums[start:end])
                first = attrs.evolve(first, parent=addresses[end - 1].digest)
            return
        digests = [digest for digest, _ in addresses]
        slots = [self.slots.pop(address)[0] for address in addresses]
        last_use = self.last_uses.get(addresses[0])
        outcomes = self.receiver.commit_run(first, digests, slots, checksums, last_use)
        self.report(addresses, first.size, outcomes)

    def reserve(self, meta: BlockMeta) -> Lease | None:
        slot, size = self.slots.pop(meta.address, (None, 0))
        room = self.receiver.reserve(meta, slot if size == meta.size else None)
        if isinstance(room, Lease):
            return room
        self.report([meta.address], meta.size, [room])
        return None

    async def commit(self, lease: Lease) -> bool:
        outcome = await self.receiver.commit(lease, self.last_uses.get(lease.meta.address))
        self.report([lease.meta.address], lease.meta.size, [outcome])
        return outcome is Outcome.STORED

    def abort(self, lease: Lease) -> None:
        self.receiver.abort(lease)
