"""A block that both the SSD and a peer hold."""

import pytest
import trio

from kvcached import Tier
from kvcached.cluster.directory import Directory
from kvcached.cluster.peers import Contact, Peer
from kvcached.cluster.publisher import Publisher
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.services.runtime.layers import running
from kvcached.wire.directory import Cursor, Kind, Poll
from tests.disk.rig import BLOCK_BYTES, started


class Transport:
    parallel_fetches = 1

    def __init__(self, reply):
        self.metas = {}
        self.asked = []
        self._reply = reply

    async def fetch(self, endpoint, addresses, sink):
        self.asked += addresses
        await trio.lowlevel.checkpoint()
        if self._reply is None:
            raise PeerError("it is down")
        for address in addresses:
            lease = sink.reserve(self.metas[address])
            lease.data[:] = self._reply * BLOCK_BYTES
            await sink.commit(lease)


def measure(meter, seconds):
    meter.begin(1 << 30, trio.current_time() - seconds)
    meter.end(1 << 30, trio.current_time())


@pytest.mark.parametrize(
    ("peer_seconds", "tier", "reply", "is_asked", "from_ssd"),
    [
        (1, Tier.RAM, b"x", True, 0),
        (7, Tier.RAM, b"x", False, 8),
        (1, Tier.SSD, b"x", False, 8),
        (1, Tier.RAM, b"y", True, 8),
        (1, Tier.RAM, None, True, 8),
    ],
    ids=["far faster", "a little faster", "on its SSD", "other bytes", "down"],
)
async def test_only_ram_that_is_clearly_faster_is_asked_and_the_ssd_stands_behind_it(
    autojump_clock, no_threads, peer_seconds, tier, reply, is_asked, from_ssd
):
    transport, peer = Transport(reply), Peer(Endpoint("127.0.0.1", 1), "peer")
    async with started(transport=transport) as rig, running(rig.tiers.remote.fetcher.run):
        addresses, catalog = await rig.put_cold("m"), rig.store.catalog
        rig.store.arena.memory[:] = bytes(rig.store.arena.capacity_bytes)
        transport.metas = {each: catalog.meta(catalog.find(*each)) for each in addresses}
        meta = transport.metas[addresses[0]]
        kind = Kind(0, 1, BLOCK_BYTES, "m", meta.scope.pack())
        publisher = Publisher("c", "peer")
        publisher.complete, peer.contact = True, Contact.FOLLOWED
        for address in addresses:
            publisher.note(address.digest, kind, tier, meta.first_put_ns)
        list(Directory(1 << 20).apply(peer.listing, publisher.update(Poll("c", Cursor()))))
        rig.tiers.remote.peers.add(peer)
        measure(next(rig.tiers.reader.sources(addresses)).meter, 10)
        measure(peer.meter, peer_seconds)
        assert await rig.read(addresses) == [b"x"] * 8
        assert (bool(transport.asked), rig.stats().promotions) == (is_asked, from_ssd)
        assert (rig.store.ssd_blocks, rig.store.arena.pinned_bytes) == (8, 0)
