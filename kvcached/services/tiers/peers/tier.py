"""The other nodes as a `LowerTier`."""

from collections.abc import Sequence

import attrs
import trio

from kvcached.abc import Transport
from kvcached.address import Address, Scope
from kvcached.cluster.peers import Contact, Holder, Peers
from kvcached.core.admission import Admission
from kvcached.core.delivery import Source
from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.services.tiers.peers.fetcher import Fetcher, back_off
from kvcached.services.tiers.peers.receiver import Receiver
from kvcached.wire.table import IN_RAM

# One batch asks for a window. The reader goes on once a piece of it is here, while the rest comes.
_WINDOW_BYTES = 64 << 20
_WINDOW_BLOCKS = 1024
_PIECE_BYTES = 8 << 20


class PeerTier:
    """Finds blocks in the peers' listings and fetches them. `PeerService` keeps `peers` current."""

    is_remote = True

    def __init__(
        self,
        store: Store,
        admission: Admission,
        evictor: Evictor,
        transport: Transport,
        stall_seconds: float,
    ) -> None:
        self._store = store
        self.transport = transport
        self.peers = Peers(store.marks.refuses, store.catalog.announce_peers)
        self.receiver = Receiver(store, admission)
        self.fetcher = Fetcher(store, evictor, self.receiver, transport, self.peers, stall_seconds)
        self._stall_seconds = stall_seconds
        self._window_bytes = min(_WINDOW_BYTES, store.arena.capacity_bytes // 4)

    def locate(self, address: Address) -> Holder | None:
        """A peer from which a read could take the block now."""
        if not self.peers.by_endpoint:
            return None
        now = trio.current_time()
        return self.peers.holder(address, self.peers.usable(now), now)

    def holds(self, address: Address, block: int = 0) -> bool:
        return self.locate(address) is not None

    def source(self, address: Address, block: int) -> Source | None:
        if holder := self.locate(address):
            kind = holder.entry.kind
            return Source(holder.peer.meter, kind.size, Scope.unpack(kind.packed_scope).block_size)
        return None

    def open_read(self, addresses: Sequence[Address]) -> "_PeerRead":
        return _PeerRead(self, addresses)

    async def fetch(self, addresses: Sequence[Address]) -> int:
        """Try to bring a leading part of `addresses` into RAM; return its length, at least 1."""
        if not (self.peers.by_endpoint and self.fetcher.has_capacity):
            return len(addresses)
        piece = self._start_window(addresses[:_WINDOW_BLOCKS]) or self._start_probe(addresses[0])
        await self._await_piece(piece)
        return len(piece)

    def _start_window(self, addresses: Sequence[Address]) -> list[Address]:
        """Fetch up to a block that nobody holds. Returns the first piece, by first layers."""
        catalog, now = self._store.catalog, trio.current_time()
        among = self.peers.usable(now)
        self.peers.choose_afresh()
        wanted: dict[Address, Holder] = {}
        piece, digests, window_bytes = [], set(), 0
        for address in addresses:
            if block := catalog.find(*address):
                start, size = address, catalog.sizes[block]
            elif holder := self.peers.holder(address, among, now):
                kind = holder.entry.kind
                start, size = Address(address.digest, kind.layer), kind.size
                wanted[start] = holder
            else:
                break
            digests.add(address.digest)
            if window_bytes < _PIECE_BYTES:
                piece.append(start)
            if (window_bytes := window_bytes + size) >= self._window_bytes:
                break
        self.fetcher.start(wanted, keep=digests)
        return piece

    def _start_probe(self, address: Address) -> list[Address]:
        """Release 0.3.1 lists nothing, so its nodes are asked for each block in turn."""
        legacy = self.peers.usable(trio.current_time(), Contact.NO_DIRECTORY)
        # Their blocks have no model and no age, so any of them might be cleared or expired.
        if legacy and self._store.marks.is_empty:
            self.fetcher.start_probe(address, legacy)
        return [address]

    async def _await_piece(self, piece: Sequence[Address]) -> None:
        """Keep the blocks that have come pinned until the last has: they are the tier's leaves."""
        catalog, arena = self._store.catalog, self._store.arena
        slots: list[int] = []

        def pin(address: Address) -> None:
            if (block := catalog.find(*address)) and catalog.tiers[block] & IN_RAM:
                slots.append(catalog.pages[block])
                arena.pin(slots[-1])

        flights, began = [], trio.current_time()
        for address in piece:
            if flight := self.fetcher.flights.get(address):
                flight.on_done.append(pin)
                flights.append(flight)
            else:
                pin(address)
        try:
            if not flights:
                await trio.lowlevel.checkpoint()
            for flight in flights:
                if not flight.done.is_set():
                    await flight.done.wait()
        finally:
            waited = trio.current_time() - began
            for flight in flights:
                flight.on_done.remove(pin)
                if waited > self._stall_seconds and not flight.done.is_set():
                    back_off(flight.peer, f"a read gave up on it after {waited:.1f} s")
            for slot in slots:
                arena.unpin(slot)


@attrs.define
class _PeerRead:
    """A `TierRead`. Peers are asked only on a miss, and then for a window of blocks at once."""

    _tier: PeerTier
    _addresses: Sequence[Address]
    _asked: int = 0

    def read_ahead(self, position: int) -> None:
        pass

    def may_have(self, position: int, block: int) -> bool:
        return not block and position >= self._asked

    def has_room(self, position: int, block: int) -> bool:
        return True

    async def fetch(self, position: int) -> None:
        self._asked = position + 1  # In case it is cancelled.
        self._asked = position + await self._tier.fetch(self._addresses[position:])
