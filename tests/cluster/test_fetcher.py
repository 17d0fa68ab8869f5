"""Reads from peers, through the real reader, over a link that keeps to a mock clock."""

from collections import Counter
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import attrs
import pytest
import trio

from kvcached.abc import HashedLease, IndexSettings
from kvcached.address import Address, Scope
from kvcached.backends.memory_index import MemoryIndex
from kvcached.block import BlockMeta, Tier, checksum
from kvcached.cluster.directory import Directory
from kvcached.cluster.peers import Contact, Peer
from kvcached.cluster.publisher import Publisher
from kvcached.core.store import Limits, Store
from kvcached.endpoint import Endpoint
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers import stripes
from kvcached.wire.directory import Cursor, Kind, Poll

SCOPE = Scope(model="m", dtype="d", block_size=1)
SIZE = 640 << 10
KIND = Kind(0, 1, SIZE, "m", SCOPE.pack())


def chain(name, count):
    return [Address(digest) for digest in SCOPE.digests([name] * count)]


def holder(port, tier, addresses):
    peer, publisher = Peer(Endpoint("127.0.0.1", port), str(port)), Publisher("c", str(port))
    publisher.complete, peer.contact = True, Contact.FOLLOWED
    for address in addresses:
        publisher.note(address.digest, KIND, tier, 0)
    list(Directory(1 << 20).apply(peer.listing, publisher.update(Poll("c", Cursor()))))
    return peer


@cache
def zeros_checksum():
    return checksum(bytes(SIZE))


class Link:
    """Serves one request at a time, to its end, which is as unfair as a transport can be.

    Its blocks are zeros, as the arena is, so that no memory is written.
    """

    def __init__(self, bytes_per_second, parallel_fetches=1):
        self.parallel_fetches = parallel_fetches
        self.asked, self.seconds_by_port, self.requests = [], {}, []
        self._block_seconds, self._turn = SIZE / bytes_per_second, trio.StrictFIFOLock()

    async def fetch(self, endpoint, addresses, sink):
        self.asked += addresses
        self.requests.append((endpoint.port, len(addresses)))
        if endpoint.port in self.seconds_by_port:
            return await trio.sleep(self.seconds_by_port[endpoint.port])
        async with self._turn:
            for address in addresses:
                await trio.sleep(self._block_seconds)
                if lease := sink.reserve(
                    BlockMeta(address, 1, SIZE, zeros_checksum(), None, SCOPE, 1)
                ):
                    # A checksum on a thread would let the mock clock jump to the deadline.
                    hashed = HashedLease(
                        *attrs.astuple(lease, recurse=False), checksum=zeros_checksum()
                    )
                    await sink.commit(hashed)


@asynccontextmanager
async def node(link, *peers, ram_bytes=2 << 30):
    store = Store(Limits(ram_bytes, gpu_blocks=1), LruPolicy)
    index, marks = MemoryIndex(IndexSettings(Path())), MarksFile([])
    tiers = TierManager(
        store, None, index, marks, watermark=1, evict_interval_seconds=1, transport=link
    )
    for peer in peers:
        tiers.remote.peers.add(peer)
    async with running(tiers.remote.fetcher.run):
        yield tiers


async def read(tiers, addresses, seconds, progress):
    """As a client does: in pieces, each with its own deadline."""
    while len(progress) < len(addresses):
        deadline = trio.current_time() + seconds
        pins = await tiers.reader.pin(addresses[len(progress) :], deadline=deadline)
        progress += filter(None, pins)
        await trio.sleep(0.001)
        tiers.reader.unpin(pins)
        if None in pins:
            return


async def test_a_read_that_gives_up_blames_the_peer_that_it_waited_for(autojump_clock):
    link, wanted = Link(1e9), chain(0, 1)
    link.seconds_by_port = {1: 0, 2: 100}
    forgetful, crawling = holder(1, Tier.RAM, wanted), holder(2, Tier.SSD, wanted)
    async with node(link, forgetful, crawling) as tiers:
        assert await tiers.reader.pin(wanted, deadline=trio.current_time() + 2) == [None]
        assert tiers.remote.peers.usable(trio.current_time()) == [forgetful]


@pytest.mark.parametrize("ram_mib", [2048, 96])
async def test_ranks_advance_together(ram_mib, autojump_clock):
    """The whole prompt takes 6 s, and a piece is given 1.6."""
    ranks, link = [chain(rank, 100) for rank in range(8)], Link(80 << 20)
    progress = [[] for _ in ranks]
    everything = [address for rank in ranks for address in rank]
    async with node(link, holder(1, Tier.RAM, everything), ram_bytes=ram_mib << 20) as tiers:
        async with trio.open_nursery() as nursery:
            for addresses, found in zip(ranks, progress, strict=True):
                nursery.start_soon(read, tiers, addresses, 1.6, found)
            await trio.sleep(3)
            halfway = list(map(len, progress))
        assert list(map(len, progress)) == [100] * 8
        assert max(halfway) - min(halfway) <= 30
        assert sorted(link.asked) == sorted(everything)


async def test_reads_of_one_prompt_share_each_fetch(autojump_clock):
    wanted, link, progress = chain(0, 60), Link(1e9), [[] for _ in range(4)]
    async with node(link, holder(1, Tier.RAM, wanted)) as tiers, trio.open_nursery() as nursery:
        for found in progress:
            nursery.start_soon(read, tiers, wanted, 1, found)
    assert list(map(len, progress)) == [60] * 4
    assert sorted(link.asked) == sorted(wanted)


async def test_a_long_read_is_cut_into_as_many_fetches_as_the_transport_runs(autojump_clock):
    wanted, link = chain(0, 13), Link(1e9, parallel_fetches=4)
    async with node(link, holder(1, Tier.RAM, wanted)) as tiers:
        await read(tiers, wanted, 1, found := [])
    assert len(found) == 13
    assert sorted(count for _, count in link.requests) == [3, 3, 3, 4]


async def test_a_long_read_uses_every_holder_that_is_as_near(autojump_clock):
    wanted, link = chain(0, 200), Link(1e9)
    tiers_by_port = {1: Tier.RAM, 2: Tier.RAM, 3: Tier.SSD}
    holders = [holder(port, tier, wanted) for port, tier in tiers_by_port.items()]
    async with node(link, *holders) as tiers:
        await read(tiers, wanted, 1, found := [])
    assert len(found) == 200
    assert sorted(link.asked) == sorted(wanted)
    shares = Counter()
    for port, count in link.requests:
        shares[port] += count
    assert min(shares[1], shares[2]) > 50 and not shares[3]


async def test_a_stripe_that_its_holder_lacks_comes_from_another(autojump_clock):
    wanted, link = chain(0, 12), Link(1e9)
    link.seconds_by_port[2] = 0
    async with node(link, holder(1, Tier.RAM, wanted), holder(2, Tier.RAM, wanted)) as tiers:
        await read(tiers, wanted, 1, found := [])
    assert len(found) == 12
    assert sorted(link.requests) == [(1, 6), (1, 6), (2, 6)]


def test_stripes_follow_the_holders_rates_and_spare_a_slow_link():
    def measured(port, bytes_per_second):
        peer = holder(port, Tier.RAM, [])
        peer.meter.begin(bytes_per_second, 0)
        peer.meter.end(bytes_per_second, 1)
        return peer

    def ports(*holders):
        return [peer.endpoint.port for peer, _ in stripes.plan(64, 1 << 20, holders, 8, 1)]

    assert sorted(ports(measured(1, 10**9), measured(2, 3 * 10**9))) == [1] * 2 + [2] * 6
    assert ports(measured(1, 10**7)) == [1]


async def test_a_node_with_no_directory_is_asked_only_for_the_block_that_is_due(autojump_clock):
    wanted, link, old = chain(0, 5), Link(1e9), holder(1, Tier.RAM, [])
    old.contact = Contact.NO_DIRECTORY
    async with node(link, old) as tiers:
        assert tiers.reader.match(wanted) == []
        await read(tiers, wanted[:3], 1, found := [])
        assert len(found) == 3
        link.seconds_by_port[1] = 0
        await read(tiers, wanted, 1, found)
        assert link.asked == wanted[:4]
