"""Healthy clusters of real daemons."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvcached import Tier
from kvcached.address import Address
from kvcached.client.finding import find
from kvcached.proto.kv_pb2 import BlockInfo, Hash, PullSpec, PushSpec, StatsRequest, Status
from tests.cluster.helpers import PATIENT_MS, chain, join, service
from tests.support import clock, free_port, wait_until


def test_match_and_lookup_see_a_peers_blocks_without_copying_them(nodes, caches):
    a, b, _ = caches
    before = b.stats()
    data = chain("match").put(a).seen_by(b)
    info = service(nodes[1]).Lookup(Hash(value=Address(data.digests[2], 3).pack()))
    assert (info.tier, info.owner_node, info.size_bytes) == (BlockInfo.TIER_REMOTE, "a", 16384)
    assert b.match(data.digests, layer=4) == 0
    assert (b.stats().bytes_pulled, b.stats().warm_blocks) == (
        before.bytes_pulled,
        before.warm_blocks,
    )


def test_every_kind_of_read_goes_on_to_the_peers(caches):
    a, b, _ = caches
    whole, into, viewed, layered = (chain(f"read{n}").put(a).seen_by(b) for n in range(4))
    before = b.stats()
    assert b.get(whole.digests) == whole.blocks
    buffers = [bytearray(16384) for _ in into.digests]
    assert b.get_into(into.digests, buffers) == 8
    assert buffers == into.blocks
    with b.view(viewed.digests) as views:
        assert [bytes(view) for view in views] == viewed.blocks
    assert b.get(layered.digests, layer=2) == [block[8192:12288] for block in layered.blocks]
    after = b.stats()
    assert after.bytes_pulled - before.bytes_pulled == 32 * 16384
    assert after.transport in ("aioquic", "quinn")


def test_a_run_may_lie_on_several_nodes_and_have_holes(caches):
    a, b, c = caches
    data = chain("spread")
    for position, cache in enumerate([a, a, c, b, c, None, a, c]):
        if cache:
            cache.put(data.scope, [data.digests[position]], [data.blocks[position]], layers=4)
    wait_until(lambda: (b.match(data.digests), b.match(data.digests[6:])) == (5, 2))
    assert b.get(data.digests) == [*data.blocks[:5], None, *data.blocks[6:]]


def test_find_sees_past_holes_and_on_peers(caches):
    a, b, _ = caches
    data = chain("scattered", count=3)
    for position, cache in [(1, a), (2, b)]:
        cache.put(data.scope, [data.digests[position]], [data.blocks[position]], layers=4)
    wait_until(lambda: find(b, data.digests) == [None, Tier.REMOTE, Tier.RAM])
    assert b.locate(data.digests) == [None, None, Tier.RAM]


def test_concurrent_reads_share_one_fetch(nodes, caches):
    a, b, _ = caches
    data = chain("shared", size=256 << 10).put(a).seen_by(b)
    before = b.stats().bytes_pulled
    readers = [nodes[1].client(timeout=60) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        layers = list(threads.map(lambda n: readers[n].get(data.digests, layer=n), range(4)))
    assert [b"".join(parts) for parts in zip(*layers, strict=True)] == data.blocks
    assert b.stats().bytes_pulled - before == 8 * (256 << 10)


def test_what_was_cleared_here_is_not_fetched_back(nodes, caches):
    a, b, c = caches
    read, unread = (chain("cleared", salt=n).put(a).seen_by(b) for n in range(2))
    assert b.get(read.digests) == read.blocks
    b.clear(model="cleared")
    for data in (read, unread):
        assert (b.match(data.digests), b.get(data.digests)) == (0, [None] * 8)
    pull = PullSpec(prefix_hash=read.digests[0], source_node_id="a")
    assert service(nodes[1]).Pull(pull).code == Status.NOT_FOUND
    push = PushSpec(prefix_hash=read.digests[0], target_node_id="b")
    assert service(nodes[0]).Push(push).code == Status.FAILED_PRECONDITION
    later = chain("cleared", salt="later").put(a).seen_by(b)
    assert b.get(later.digests) == later.blocks
    assert c.get(unread.seen_by(c).digests) == unread.blocks


def test_a_peers_removals_reach_the_directory(caches):
    a, b, _ = caches
    data = chain("removed").put(a).seen_by(b)
    a.clear(model="removed")
    wait_until(lambda: not any(b.match([digest]) for digest in data.digests))


def test_a_fetch_is_never_forwarded(nodes, caches):
    a, b, _ = caches
    data = chain("forward").put(a).seen_by(b)
    before = b.stats().bytes_pulled
    pull = PullSpec(prefix_hash=data.digests[0], source_node_id="b")
    assert service(nodes[2]).Pull(pull).code == Status.NOT_FOUND
    assert b.stats().bytes_pulled == before


def test_push_and_pull_by_node_id_or_a_members_endpoint(nodes, caches):
    first, second = (service(node, remote=True) for node in nodes[:2])
    data = chain("transfer").put(caches[0])
    pushed = first.Stats(StatsRequest()).bytes_pushed
    pulled = second.Stats(StatsRequest()).bytes_pulled
    one, two, three, four = data.digests[:4]
    replies = [
        first.Push(PushSpec(prefix_hash=one, target_node_id="b")),
        first.Push(PushSpec(prefix_hash=one, target_node_id="b")),
        first.Push(PushSpec(prefix_hash=two, target_endpoint=nodes[1].quic_listen)),
        second.Pull(PullSpec(prefix_hash=three, source_node_id="a")),
        second.Pull(PullSpec(prefix_hash=three, source_node_id="a")),
        second.Pull(PullSpec(prefix_hash=four, source_endpoint=nodes[0].quic_listen)),
    ]
    assert [reply.code for reply in replies] == [Status.OK] * 6
    assert caches[1].get(data.digests[:4]) == data.blocks[:4]
    assert first.Stats(StatsRequest()).bytes_pushed - pushed == 3 * 16384
    assert second.Stats(StatsRequest()).bytes_pulled - pulled == 2 * 16384


@pytest.mark.parametrize(
    ("target", "code"),
    [
        ({}, Status.INVALID_ARGUMENT),
        ({"target_endpoint": "no port"}, Status.INVALID_ARGUMENT),
        ({"target_node_id": "nobody"}, Status.NOT_FOUND),
        ({"target_node_id": "b", "prefix_hash": bytes(32)}, Status.NOT_FOUND),
    ],
)
def test_a_wrong_push_says_why(nodes, caches, target, code):
    spec = {"prefix_hash": chain("wrong").put(caches[0]).digests[0], **target}
    reply = service(nodes[0]).Push(PushSpec(**spec))
    assert reply.code == code
    assert reply.message


def test_a_hash_of_another_length_fails_the_call(nodes):
    with pytest.raises(grpc.RpcError) as failure:
        service(nodes[0]).Pull(PullSpec(prefix_hash=b"short", source_node_id="b"))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_only_a_trusted_caller_reaches_a_node_outside_the_cluster(nodes, caches, make_daemon):
    alone = make_daemon(peer_timeout_ms=PATIENT_MS)
    data = chain("alone").put(caches[0])
    pull = PullSpec(prefix_hash=data.digests[0], source_endpoint=nodes[0].quic_listen)
    push = PushSpec(prefix_hash=data.digests[1], target_endpoint=alone.quic_listen)
    assert service(alone, remote=True).Pull(pull).code == Status.PERMISSION_DENIED
    assert service(nodes[0], remote=True).Push(push).code == Status.PERMISSION_DENIED
    assert alone.client().match(data.digests) == 0
    assert service(alone).Pull(pull).code == service(nodes[0]).Push(push).code == Status.OK
    assert alone.client().get(data.digests[:3]) == [*data.blocks[:2], None]


def test_a_read_longer_than_ram_comes_from_a_restarted_peers_ssd(make_daemon):
    common = {"transport": "tcp", "peer_timeout_ms": PATIENT_MS, "start": False}
    holder = make_daemon(**common)
    a, b = join([holder, make_daemon(ram_gib=4 / 1024, ssd_gib=0, **common)])
    saved = chain("saved", count=64, size=256 << 10).put(a)
    a.flush()
    lost = chain("lost").put(a).seen_by(b)
    holder.restart(kill=True, ram_gib=4 / 1024)
    wait_until(lambda: (b.match(saved.digests), b.match(lost.digests)) == (64, 0))
    assert b.get(saved.digests) == saved.blocks
    assert b.stats().transport == "tcp"


def test_static_peers_meet_in_any_order_and_only_within_their_cluster(make_daemon):
    nobody = f"127.0.0.1:{free_port()}"
    first, late, stranger = daemons = [make_daemon(start=False) for _ in range(3)]
    peers = [nobody, *(daemon.quic_listen for daemon in daemons)]
    for daemon, name in zip(daemons, ["one", "one", "two"], strict=True):
        daemon.configure(cluster={"name": name, "peers": peers})
    ours = chain("ours").put(first.start().client(timeout=60))
    theirs = chain("theirs").put(stranger.start().client(timeout=60))
    cache = late.start().client(timeout=60)
    ours.seen_by(cache)
    wait_until(lambda: "in another cluster ('two')" in late.log)
    assert (cache.match(theirs.digests), cache.stats().peers) == (0, 1)
    assert service(late).Lookup(Hash(value=ours.digests[0])).owner_node == first.quic_listen
    assert [daemon.stop() for daemon in daemons] == [0, 0, 0]


def test_no_block_moves_between_clusters(nodes, caches, make_daemon):
    other = make_daemon(peer_timeout_ms=PATIENT_MS, cluster={"name": "other"})
    ours, theirs = chain("ours").put(caches[0]), chain("theirs").put(other.client())
    push = PushSpec(prefix_hash=ours.digests[0], target_endpoint=other.quic_listen)
    pull = PullSpec(prefix_hash=theirs.digests[0], source_endpoint=other.quic_listen)
    for reply in service(nodes[0]).Push(push), service(nodes[0]).Pull(pull):
        assert reply.code == Status.PERMISSION_DENIED
        assert "another cluster, 'other'" in reply.message
    assert other.client().match(ours.digests) == caches[0].match(theirs.digests) == 0


def test_a_clear_covers_the_blocks_of_a_peer_whose_clock_is_ahead(make_daemon):
    common = {"peer_timeout_ms": PATIENT_MS, "start": False}
    ahead = make_daemon(command=clock.COMMAND, **common)
    clock.set_clock(ahead, 3600)
    a, b = join([ahead, make_daemon(**common)])
    before = chain("skewed").put(a).seen_by(b)
    b.clear()
    assert (b.match(before.digests), b.get(before.digests)) == (0, [None] * 8)
    after = chain("skewed", salt="later").put(a).seen_by(b)
    assert b.get(after.digests) == after.blocks


def test_a_peer_whose_clock_is_far_ahead_expires_nothing_here(make_daemon):
    common = {"peer_timeout_ms": PATIENT_MS, "start": False}
    ahead = make_daemon(command=clock.COMMAND, **common)
    clock.set_clock(ahead, 7200)
    a, b = join([ahead, make_daemon(max_age_secs=3600, **common)])
    own, theirs = chain("own").put(b), chain("skewed").put(a).seen_by(b)
    assert b.get(theirs.digests) == [None] * 8
    b.clear(model="another model")
    time.sleep(1.5)  # three rounds of expiry
    assert b.get(own.digests) == own.blocks
