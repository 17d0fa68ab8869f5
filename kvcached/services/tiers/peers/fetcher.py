"""Fetching blocks from their holders. Everyone who wants a block shares its one fetch."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence

import attrs
import trio

from kvcached.abc import Transport
from kvcached.address import Address
from kvcached.block import BlockMeta, padded
from kvcached.cluster.peers import Holder, Peer, Peers
from kvcached.core.store import Store
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.services.evictor import Evictor
from kvcached.services.tiers.peers.receiver import Outcome, Receiver, Sink

log = logging.getLogger(__name__)

_MAX_BLOCKS_IN_FLIGHT = 1 << 16
_MAX_HOLDERS_TRIED = 4
_SLOWEST_BYTES_PER_SECOND = 256 << 10


@attrs.define(eq=False)
class Flight:
    """The fetch of one block, which is `done` when it is in RAM or nobody is left to ask."""

    peer: Peer
    """The one that is being asked."""
    done: trio.Event = attrs.field(factory=trio.Event)
    on_done: list[Callable[[Address], None]] = attrs.field(factory=list)
    """Called before any other task can run, and so before any can evict the block."""


class Fetcher:
    """Fetches run in this service's nursery, so a caller that leaves takes none with it."""

    def __init__(
        self,
        store: Store,
        evictor: Evictor,
        receiver: Receiver,
        transport: Transport,
        peers: Peers,
        stall_seconds: float,
    ) -> None:
        self.flights: dict[Address, Flight] = {}
        self.outcomes: Counter[str] = Counter()
        """Blocks asked of a peer, by "hit", "miss" and "error"."""
        self._store = store
        self._evictor = evictor
        self._receiver = receiver
        self._transport = transport
        self._peers = peers
        self._stall_seconds = stall_seconds
        self._nursery: trio.Nursery | None = None

    @property
    def has_capacity(self) -> bool:
        return self._nursery is not None and len(self.flights) < _MAX_BLOCKS_IN_FLIGHT

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def start(self, wanted: Mapping[Address, Holder], keep: Container[bytes]) -> None:
        """Fetch those not in flight already. No block with a digest in `keep` gives way."""
        assert self._nursery
        fresh = {a: holder for a, holder in wanted.items() if a not in self.flights}
        if fresh:
            flights = {address: Flight(holder.peer) for address, holder in fresh.items()}
            self.flights.update(flights)
            self._nursery.start_soon(self._bring, fresh, flights, keep)

    def start_probe(self, address: Address, peers: Sequence[Peer]) -> None:
        """Ask all of `peers` at once, unless the block is in flight already."""
        assert self._nursery
        if address not in self.flights:
            self.flights[address] = flight = Flight(peers[0])
            self._nursery.start_soon(self._probe, address, flight, peers)

    async def pull(
        self,
        transport: Transport,
        peer: Endpoint,
        addresses: Sequence[Address],
        keep: Container[bytes] = (),
    ) -> list[Outcome]:
        """Ask one peer, and return the outcome of each block that it sent. Raises `PeerError`."""
        outcomes: list[Outcome] = []

        def report(meta: BlockMeta, outcome: Outcome) -> None:
            outcomes.append(outcome)
            if outcome is Outcome.STORED:
                self._store.counters.bytes_pulled += meta.size
                self.outcomes["hit"] += 1
            if outcome is not Outcome.DAMAGED:
                self._end(meta.address)

        lacking = "error"
        try:
            await transport.fetch(peer, addresses, Sink(self._receiver, report, keep))
            lacking = "error" if Outcome.DAMAGED in outcomes else "miss"
        finally:
            self.outcomes[lacking] += len(addresses) - outcomes.count(Outcome.STORED)
        return outcomes

    async def _bring(
        self, wanted: dict[Address, Holder], flights: dict[Address, Flight], keep: Container[bytes]
    ) -> None:
        """Ask each block's holder, and then other holders for what did not come."""
        await self._make_room(sum(padded(holder.entry.kind.size) for holder in wanted.values()))
        passed_over: set[Peer] = set()
        for _ in range(_MAX_HOLDERS_TRIED):
            batches: dict[Peer, dict[Address, int]] = {}
            for address, (peer, entry) in wanted.items():
                batches.setdefault(peer, {})[address] = entry.kind.size
            await self._ask_each(batches, keep)
            missing = [address for address in wanted if not flights[address].done.is_set()]
            if not missing:
                return
            passed_over.update(wanted[address].peer for address in missing)
            now = trio.current_time()
            among = [peer for peer in self._peers.usable(now) if peer not in passed_over]
            wanted = {}
            for address in missing:
                if holder := self._peers.holder(address, among, now):
                    wanted[address], flights[address].peer = holder, holder.peer
                else:
                    self._end(address)
            if not wanted:
                return
        for address in wanted:
            self._end(address)

    async def _probe(self, address: Address, flight: Flight, peers: Sequence[Peer]) -> None:
        await self._ask_each({peer: {address: 0} for peer in peers}, ())
        if not flight.done.is_set():
            self._end(address)

    async def _make_room(self, size: int) -> None:
        arena = self._store.arena
        size += sum(peer.meter.queued_bytes for peer in self._peers)
        if self._store.limits.ssd_bytes and size > arena.free_bytes:
            await self._evictor.make_room(min(size, arena.capacity_bytes // 2))

    async def _ask_each(
        self, batches: dict[Peer, dict[Address, int]], keep: Container[bytes]
    ) -> None:
        if len(batches) == 1:
            # The usual case, to which a task of its own would add two turns of the loop.
            return await self._ask(*next(iter(batches.items())), keep)
        async with trio.open_nursery() as nursery:
            for peer, sizes in batches.items():
                nursery.start_soon(self._ask, peer, sizes, keep)

    async def _ask(self, peer: Peer, sizes: dict[Address, int], keep: Container[bytes]) -> None:
        """One batch from one peer, which is backed off if it fails, crawls or sends damage."""
        meter, size, delivered = peer.meter, sum(sizes.values()), 0
        meter.begin(size, trio.current_time())
        allowed_seconds = self._stall_seconds + meter.queued_bytes / _SLOWEST_BYTES_PER_SECOND
        try:
            with trio.fail_after(allowed_seconds):
                outcomes = await self.pull(self._transport, peer.endpoint, list(sizes), keep)
        except PeerError as error:
            back_off(peer, str(error))
        except trio.TooSlowError:
            back_off(peer, f"took over {allowed_seconds:.1f} s for {size} bytes")
        else:
            delivered = size * len(outcomes) // len(sizes)
            if Outcome.DAMAGED in outcomes:
                back_off(peer, "sent a damaged block")
            else:
                peer.forgive()
        finally:
            meter.end(size, trio.current_time(), delivered=delivered)

    def _end(self, address: Address) -> None:
        if flight := self.flights.pop(address, None):
            flight.done.set()
            for call in flight.on_done:
                call(address)


def back_off(peer: Peer, problem: str) -> None:
    if peer.back_off(trio.current_time()):
        log.warning("backing off from peer %s: %s", peer.node_id, problem)
