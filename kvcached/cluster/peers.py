"""The known peers: whether each is worth asking, how fast it delivers, and what it holds."""

import enum
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from kvcached.address import Address, Scope
from kvcached.backoff import BackOff
from kvcached.block import Tier
from kvcached.cluster.directory import Entry, Listing
from kvcached.core.delivery import Meter
from kvcached.endpoint import Endpoint
from kvcached.wire.directory import fingerprint


class Contact(enum.Enum):
    """How the last poll of a peer's directory went."""

    NONE = "not polled yet"
    FOLLOWED = "followed"
    NO_DIRECTORY = "has no directory"
    SILENT = "not answering"
    REFUSING = "does not admit this node"
    FOREIGN = "in another cluster"
    DUPLICATE = "this node, or one that is followed at another address"


class Peer:
    """Times are seconds on the event loop's clock."""

    def __init__(self, endpoint: Endpoint, node_id: str) -> None:
        self.endpoint = endpoint
        self.node_id = node_id
        self.listing = Listing()
        self.contact = Contact.NONE
        self.problem = ""
        """Why it is not followed."""
        self.meter = Meter()
        self.round_trip_seconds: float | None = None
        self.timed_at = 0.0
        self._pauses = BackOff(first_seconds=1, longest_seconds=30)
        self._backed_off_until = 0.0

    def is_backed_off(self, now: float) -> bool:
        return now < self._backed_off_until

    def back_off(self, now: float) -> bool:
        """Twice as long as last time. False if it already is: one fault fails many fetches."""
        if self.is_backed_off(now):
            return False
        self._backed_off_until = now + self._pauses.next_pause(now)
        return True

    def forgive(self) -> None:
        self._pauses.reset()
        self._backed_off_until = 0.0

    def start_afresh(self) -> None:
        """It is back after a restart or an outage, so how it fared before says little."""
        self.forgive()
        self.meter = Meter()


class Holder(NamedTuple):
    peer: Peer
    entry: Entry


class Peers:
    def __init__(
        self, is_cleared: Callable[[Scope, int], bool], announce: Callable[[bool], None]
    ) -> None:
        """`is_cleared` says whether this node refuses a block of that scope and first put.

        `announce` is told whether there are any peers.
        """
        self._announce = announce
        self.by_endpoint: dict[Endpoint, Peer] = {}
        self._is_cleared = is_cleared
        self._last_holder: Peer | None = None

    def __iter__(self) -> Iterator[Peer]:
        return iter(self.by_endpoint.values())

    def add(self, peer: Peer) -> None:
        self.by_endpoint[peer.endpoint] = peer
        self._announce(True)

    def remove(self, peer: Peer) -> None:
        del self.by_endpoint[peer.endpoint]
        self._announce(bool(self.by_endpoint))

    def answering(self) -> list[Peer]:
        return [peer for peer in self if peer.contact is Contact.FOLLOWED]

    def named(self, node_id: str) -> Peer | None:
        """A node that moved has two entries for a while: the one that answers comes first."""
        matches = [peer for peer in self if peer.node_id == node_id]
        matches = [peer for peer in matches if peer.contact is not Contact.FOREIGN]
        return min(matches, key=lambda peer: peer.contact is not Contact.FOLLOWED, default=None)

    def usable(self, now: float, contact: Contact = Contact.FOLLOWED) -> list[Peer]:
        return [peer for peer in self if peer.contact is contact and not peer.is_backed_off(now)]

    def holder(self, address: Address, among: list[Peer], now: float) -> Holder | None:
        """One of `among` from which this node could take the block.

        A chain tends to lie on one node, so the last holder is tried first. That spares a search
        of every listing for each block, and makes a run one batch.
        """
        wanted, last = fingerprint(address.digest), self._last_holder
        if last and last in among and (holder := self._ask(last, wanted, address.layer)):
            return holder
        asked = (self._ask(peer, wanted, address.layer) for peer in among if peer is not last)
        holder = min(filter(None, asked), key=partial(_slowness, now), default=None)
        if holder:
            self._last_holder = holder.peer
        return holder

    def holders_like(self, peer: Peer, first: Address, last: Address, now: float) -> list[Peer]:
        """`peer`, and the usable others that hold both ends of a run in as near a tier."""
        others = [other for other in self.usable(now) if other is not peer]
        for digest, layer in (last, first) if others else ():
            wanted = fingerprint(digest)
            own = self._ask(peer, wanted, layer)
            found = filter(None, (self._ask(other, wanted, layer) for other in others))
            others = [each.peer for each in found if own and each.entry.tier <= own.entry.tier]
        return [peer, *others]

    def choose_afresh(self) -> None:
        """Make the next `holder` the best one: RAM before SSD, and then the fastest."""
        self._last_holder = None

    def _ask(self, peer: Peer, wanted: bytes, layer: int) -> Holder | None:
        for entry in peer.listing.find(wanted, layer):
            has_bytes = entry.tier != Tier.GPU and entry.kind.packed_scope
            if has_bytes and not self._is_cleared(
                Scope.unpack(entry.kind.packed_scope), entry.first_put_ns
            ):
                return Holder(peer, entry)
        return None


def _slowness(now: float, holder: Holder) -> tuple[int, float]:
    return holder.entry.tier, holder.peer.meter.seconds_per_byte(now)
