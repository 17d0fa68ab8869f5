"""The other nodes as a `LowerTier`."""

from collections.abc import Sequence

import trio

from kvcached.abc import Transport
from kvcached.address import Address, Scope
from kvcached.cluster.peers import Holder, Peer, Peers
from kvcached.cluster.records import Records
from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.services.tiers.lower import Copy, End, Finder, Flight
from kvcached.services.tiers.peers.fetcher import Fetcher
from kvcached.services.tiers.peers.receiver import Receiver
from kvcached.wire.directory import fingerprint


class PeerTier:
    """Finds blocks in the peers' listings and fetches them. `PeerService` keeps `peers` current.

    A copy's key is the address of its first layer.
    """

    is_remote = True

    def __init__(
        self, store: Store, admission: Admission, transport: Transport, stall_seconds: float
    ) -> None:
        self.transport = transport
        self.peers = Peers(store.marks.refuses, store.catalog.announce_peers)
        self.receiver = Receiver(store, admission)
        self.fetcher = Fetcher(store, self.receiver, transport, self.peers, stall_seconds)

    def locate(self, address: Address) -> Holder | None:
        """A peer from which a read could take the block now."""
        if not self.peers.by_endpoint:
            return None
        now = trio.current_time()
        return self.peers.holder(address, self.peers.usable(now), now)

    def holds(self, address: Address) -> bool:
        return self.locate(address) is not None

    def finder(self) -> Finder:
        now = trio.current_time()
        among = self.peers.usable(now) if self.fetcher.is_running else []
        self.peers.choose_afresh()

        # The blocks of one put have the same record but for its fingerprint. So after the first,
        # finding that record is all there is to do.
        last: tuple[Copy, Peer, int, Records, bytes] | None = None

        def find(address: Address, block: int) -> Copy | None:
            nonlocal last
            if last:
                copy, peer, layer, records, fields = last
                if address.layer == layer and fingerprint(address.digest) + fields in records:
                    return Copy(self, address, copy.size, copy.tokens, copy.meter, (address, peer))
            last = None
            if not (among and (holder := self.peers.holder(address, among, now))):
                return None
            kind, peer = holder.entry.kind, holder.peer
            start = Address(address.digest, kind.layer)
            tokens = Scope.unpack(kind.packed_scope).block_size
            copy = Copy(self, start, kind.size, tokens, peer.meter, (start, peer))
            fields = peer.listing.fields_of(fingerprint(address.digest), holder.entry)
            last = copy, peer, kind.layer, peer.listing.records, fields
            return copy

        return find

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        self.fetcher.ask_holders(flights, end)

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        self.fetcher.note_timeout(flight, seconds)
