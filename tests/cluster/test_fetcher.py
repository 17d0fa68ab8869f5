from types import SimpleNamespace

import trio

from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, Tier
from kvcached.cluster.directory import Directory
from kvcached.cluster.peers import Contact, Peer
from kvcached.cluster.publisher import Publisher
from kvcached.core.store import Limits, Store
from kvcached.endpoint import Endpoint
from kvcached.policies.lru import LruPolicy
from kvcached.services.tiers.peers.tier import PeerTier
from kvcached.wire.directory import Cursor, Kind, Poll

ADDRESS = Address(bytes(32))
KIND = Kind(0, 1, 1 << 20, "m", Scope(model="m", dtype="d", block_size=1).pack())


def holder(port, tier):
    peer, publisher = Peer(Endpoint("127.0.0.1", port), str(port)), Publisher("c", str(port))
    publisher.complete, peer.contact = True, Contact.FOLLOWED
    publisher.note(ADDRESS.digest, KIND, tier, 0)
    list(Directory(1 << 20).apply(peer.listing, publisher.update(Poll("c", Cursor()))))
    return peer


async def test_a_read_that_gives_up_blames_the_peer_that_it_waited_for(nursery, autojump_clock):
    forgetful, crawling = holder(1, Tier.RAM), holder(2, Tier.SSD)

    async def fetch(endpoint, addresses, sink):
        await trio.sleep(0 if endpoint == forgetful.endpoint else 100)

    store = Store(Limits(1024 * PAGE_BYTES, gpu_blocks=1), LruPolicy)
    tier = PeerTier(store, None, None, SimpleNamespace(fetch=fetch), stall_seconds=1)
    for peer in (forgetful, crawling):
        tier.peers.add(peer)
    await nursery.start(tier.fetcher.run)
    with trio.move_on_after(2):
        await tier.fetch([ADDRESS])
    assert tier.peers.usable(trio.current_time()) == [forgetful]
