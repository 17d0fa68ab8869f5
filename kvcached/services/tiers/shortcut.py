"""Taking a block that the SSD holds from a peer's RAM, when that is clearly faster."""

from collections.abc import Sequence

import trio

from kvcached.abc import Lease
from kvcached.address import Address
from kvcached.block import PAGE_BYTES, Tier
from kvcached.core.delivery import Meter
from kvcached.core.states import RamState
from kvcached.core.store import Store
from kvcached.services.checksums import verify
from kvcached.services.tiers.lower import Copy, End, Finder, Flight
from kvcached.services.tiers.peers.tier import PeerTier
from kvcached.tuning import Tuning
from kvcached.wire.table import IN_RAM

# Listings round their times.
_SAME_PUT_NS = 10**6


class Shortcut:
    """A `LowerTier` that comes before the SSD, which is still asked if the peer fails.

    A copy's key is its block's token, negated.
    """

    is_remote = True

    def __init__(self, store: Store, disk: Meter, peers: PeerTier, tuning: Tuning) -> None:
        self._speed_up = tuning.peer_speed_up
        self._store = store
        self._disk = disk
        self._peers = peers
        self._asked: dict[int, Copy] = {}
        """By token. A read stays with a fetch that has begun, whatever the meters say by then."""
        self._nursery: trio.Nursery

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def finder(self) -> Finder | None:
        peers = self._peers.peers
        if not (peers.by_endpoint or self._asked):
            return None
        store, catalog, now = self._store, self._store.catalog, trio.current_time()
        most = self._disk.seconds_per_byte(now) / self._speed_up
        usable = peers.usable(now) if most and self._peers.fetcher.is_running else []
        faster = [peer for peer in usable if 0 < peer.meter.seconds_per_byte(now) < most]
        if not (faster or self._asked):
            return None

        def find(address: Address, block: int) -> Copy | None:
            if not block or store.ram_states[block] != RamState.ABSENT:
                return None
            if copy := self._asked.get(token := catalog.tokens[block]):
                return copy
            if not (faster and (holder := peers.holder(address, faster, now))):
                return None
            entry, size, start = holder.entry, catalog.sizes[block], catalog.address(block)
            if (entry.tier, entry.kind.layer, entry.kind.size) != (Tier.RAM, start.layer, size):
                return None
            if abs(entry.first_put_ns - catalog.first_puts[block]) > _SAME_PUT_NS:
                return None  # Another put's bytes may differ.
            tokens, peer = catalog.scope(block).block_size, holder.peer
            return Copy(self, -token, size, tokens, peer.meter, (start, peer), block=block)

        return find

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        def settle(ended: Sequence[Flight]) -> None:
            self._nursery.start_soon(self._promote, ended, end)

        self._asked.update({_token(flight): flight.copy for flight in flights})
        self._peers.fetch(flights, settle)

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        self._peers.note_timeout(flight, seconds)

    async def _promote(self, flights: Sequence[Flight], end: End) -> None:
        """Admission leaves a block that is held alone, so the slots become its RAM copy here."""
        store, catalog = self._store, self._store.catalog
        try:
            leases = {}
            for flight in flights:
                flight.block, slot = 0, flight.slot or 0
                if block := catalog.resolve(_token(flight)):
                    meta = catalog.meta(block)
                    leases[flight] = Lease(meta, store.arena.view(slot), slot * PAGE_BYTES)
            # By this node's own checksums: the peer may have sent nothing, or another put's bytes.
            verdicts = await verify(list(leases.values()))
            run, slots = [], []
            for flight, is_intact in zip(leases, verdicts, strict=True):
                block = catalog.resolve(_token(flight))
                if catalog.tiers[block] & IN_RAM:
                    flight.block = block
                elif block and is_intact and store.ram_states[block] == RamState.ABSENT:
                    flight.block = block
                    run.append(block)
                    slots.append(flight.slot or 0)
            if run:
                now = trio.current_time()
                store.add_to_ram(run, slots)
                store.recency.touch(run, now)
                store.record_fetch(run, Tier.REMOTE)
                store.settle_in_ram(run[::-1], now)
        finally:
            for flight in flights:
                del self._asked[_token(flight)]
            end(flights)


def _token(flight: Flight) -> int:
    assert isinstance(flight.copy.key, int)
    return -flight.copy.key
