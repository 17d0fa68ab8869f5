"""Nodes that run Cognitora 0.3.1 as a `LowerTier`, for as long as they are being replaced."""

from collections.abc import Sequence

import attrs
import trio

from kvcached.address import Address
from kvcached.cluster.peers import Contact, Peers
from kvcached.core.marks import ClearMarks
from kvcached.services.tiers.lower import NOT_KNOWN_YET, Copy, End, Finder, Flight
from kvcached.services.tiers.peers.fetcher import Fetcher


@attrs.frozen(eq=False)
class CognitoraTier:
    """They list nothing, so whether they hold a block is not known until all have been asked."""

    _peers: Peers
    _marks: ClearMarks
    _fetcher: Fetcher
    is_remote = True

    def finder(self) -> Finder:
        nodes = self._peers.usable(trio.current_time(), Contact.NO_DIRECTORY)
        # Their blocks have no model and no age, so any of them might be cleared or expired.
        may_ask = nodes and self._marks.is_empty and self._fetcher.is_running

        def find(address: Address, block: int) -> Copy | None:
            if not may_ask:
                return None
            return Copy(self, (self, address), NOT_KNOWN_YET, 0, None, (address, nodes))

        return find

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        for flight in flights:
            address, nodes = flight.copy.place
            self._fetcher.ask_all(flight, address, nodes, end)

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        self._fetcher.note_timeout(flight, seconds)
