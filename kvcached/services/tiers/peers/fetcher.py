"""Asking peers for blocks, and backing off from those that fail."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

import trio

from kvcached.abc import Transport
from kvcached.address import Address
from kvcached.cluster.peers import Peer, Peers
from kvcached.core.store import Store
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.services.tiers.lower import End, Flight
from kvcached.services.tiers.peers import stripes
from kvcached.services.tiers.peers.receiver import Outcome, Receiver, Sink

log = logging.getLogger(__name__)

_MAX_HOLDERS_TRIED = 4
_SLOWEST_BYTES_PER_SECOND = 256 << 10

_Batch = dict[Address, Flight]
_Batches = dict[Peer, _Batch]
_Settle = Callable[[Sequence[Address]], None]


class Fetcher:
    """Fetches run in this service's nursery, so a caller that leaves takes none with it."""

    def __init__(
        self,
        store: Store,
        receiver: Receiver,
        transport: Transport,
        peers: Peers,
        stall_seconds: float,
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        """Blocks asked of a peer, by "hit", "miss" and "error"."""
        self._store = store
        self._receiver = receiver
        self._transport = transport
        self._peers = peers
        self._stall_seconds = stall_seconds
        self._asked: dict[Flight, Peer] = {}
        """The flights that have not ended, and the peer that each is waiting for."""
        self._under_way = 0
        """How many stripes are being fetched."""
        self._nursery: trio.Nursery | None = None

    @property
    def is_running(self) -> bool:
        return self._nursery is not None

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def ask_holders(self, flights: Sequence[Flight], end: End) -> None:
        """Ask each block's holder, and then other holders for what did not come.

        The copies have one size, and the `place` of each is its address and its first holder.
        """
        batches: _Batches = {}
        for flight in flights:
            address, peer = flight.copy.place
            batches.setdefault(peer, {})[address] = flight
        for peer, batch in batches.items():
            for holder, stripe in self._cut(peer, batch, flights[0].copy.size):
                self._start({holder: stripe}, end, _MAX_HOLDERS_TRIED)

    def ask_all(self, flight: Flight, address: Address, peers: Sequence[Peer], end: End) -> None:
        """Ask all of `peers` at once, for a flight that has no slot."""
        self._start({peer: {address: flight} for peer in peers}, end, 1)

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        if seconds > self._stall_seconds and flight in self._asked:
            _back_off(self._asked[flight], f"a read gave up on it after {seconds:.1f} s")

    async def pull(
        self,
        transport: Transport,
        peer: Endpoint,
        addresses: Sequence[Address],
        slots: dict[Address, tuple[int, int]] | None = None,
        settled: _Settle = lambda addresses: None,
    ) -> list[Outcome]:
        """Ask one peer, and return the outcome of each block that it sent. Raises `PeerError`.

        `slots` are as for `Sink`. `settled` hears of the blocks that no other holder need send.
        """
        outcomes: list[Outcome] = []

        def report(arrived: Sequence[Address], size: int, theirs: Sequence[Outcome]) -> None:
            outcomes.extend(theirs)
            stored = theirs.count(Outcome.STORED)
            self._store.counters.bytes_pulled += stored * size
            self.outcomes["hit"] += stored
            # A damaged block comes alone, or in a run of which all are damaged.
            if theirs[0] is not Outcome.DAMAGED:
                settled(arrived)

        lacking = "error"
        try:
            await transport.fetch(peer, addresses, Sink(self._receiver, report, slots or {}))
            lacking = "error" if Outcome.DAMAGED in outcomes else "miss"
        finally:
            self.outcomes[lacking] += len(addresses) - outcomes.count(Outcome.STORED)
        return outcomes

    def _cut(self, peer: Peer, batch: _Batch, size: int) -> list[tuple[Peer, _Batch]]:
        """The stripes of a batch that `peer` holds, each with the holder to ask."""
        if len(batch) < 2 or len(batch) * size < 2 * stripes.MIN_STRIPE_BYTES:
            return [(peer, batch)]
        now, entries = trio.current_time(), list(batch.items())
        holders = self._peers.holders_like(peer, entries[0][0], entries[-1][0], now)
        free_lanes = self._transport.parallel_fetches - self._under_way
        planned = stripes.plan(len(entries), size, holders, free_lanes, now)
        return [(holder, dict(entries[part])) for holder, part in planned]

    def _start(self, batches: _Batches, end: End, tries: int) -> None:
        assert self._nursery
        self._asked.update({f: peer for peer, batch in batches.items() for f in batch.values()})
        self._under_way += 1
        self._nursery.start_soon(self._bring, batches, end, tries)

    async def _bring(self, batches: _Batches, end: End, tries: int) -> None:
        flights = {address: f for batch in batches.values() for address, f in batch.items()}

        def settle(addresses: Sequence[Address]) -> None:
            find, ended = self._store.catalog.find, []
            for address in addresses:
                if flight := flights.pop(address, None):
                    del self._asked[flight]
                    flight.block = find(*address)
                    ended.append(flight)
            if ended:
                end(ended)

        passed_over: set[Peer] = set()
        try:
            while batches:
                await self._ask_each(batches, settle)
                if not (flights and (tries := tries - 1)):
                    return
                passed_over.update(self._asked[flight] for flight in flights.values())
                now, batches = trio.current_time(), {}
                among = [peer for peer in self._peers.usable(now) if peer not in passed_over]
                for address, flight in list(flights.items()):
                    if holder := self._peers.holder(address, among, now):
                        self._asked[flight] = holder.peer
                        batches.setdefault(holder.peer, {})[address] = flight
                    else:
                        settle([address])
        finally:
            self._under_way -= 1
            settle(list(flights))

    async def _ask_each(self, batches: _Batches, settle: _Settle) -> None:
        if len(batches) == 1:
            # The usual case, to which a task of its own would add two turns of the loop.
            return await self._ask(*next(iter(batches.items())), settle)
        async with trio.open_nursery() as nursery:
            for peer, batch in batches.items():
                nursery.start_soon(self._ask, peer, batch, settle)

    async def _ask(self, peer: Peer, batch: _Batch, settle: _Settle) -> None:
        """One batch from one peer, which is backed off if it fails, crawls or sends damage."""
        slots = {at: (f.slot, f.copy.size) for at, f in batch.items() if f.slot is not None}
        meter, size, delivered = peer.meter, sum(f.copy.size for f in batch.values()), 0
        meter.begin(size, trio.current_time())
        allowed_seconds = self._stall_seconds + meter.queued_bytes / _SLOWEST_BYTES_PER_SECOND

        def settle_own(addresses: Sequence[Address]) -> None:
            # A peer has no say in the flights that others were asked for.
            settle([address for address in addresses if address in batch])

        try:
            with trio.fail_after(allowed_seconds):
                outcomes = await self.pull(
                    self._transport, peer.endpoint, list(batch), slots, settle_own
                )
        except PeerError as error:
            _back_off(peer, str(error))
        except trio.TooSlowError:
            _back_off(peer, f"took over {allowed_seconds:.1f} s for {size} bytes")
        else:
            delivered = size * len(outcomes) // len(batch)
            if Outcome.DAMAGED in outcomes:
                _back_off(peer, "sent a damaged block")
            else:
                peer.forgive()
        finally:
            meter.end(size, trio.current_time(), delivered=delivered)


def _back_off(peer: Peer, problem: str) -> None:
    if peer.back_off(trio.current_time()):
        log.warning("backing off from peer %s: %s", peer.node_id, problem)
