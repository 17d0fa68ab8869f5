"""The router and health services, through grpcio's stock client."""

import grpc
import pytest

from kvcached.connectors._shared.identity import fingerprint
from kvcached.proto import router_pb2 as pb
from kvcached.proto.health_pb2 import HealthCheckRequest, HealthCheckResponse
from tests.cluster.helpers import chain, join, service
from tests.support import wait_until

ROUTER = "kvcached.v1.Router"


def prefixes(router, **request):
    matches = router.MatchPrefix(pb.MatchPrefixRequest(**request)).matches
    return [(m.node_id, m.blocks, m.ram_blocks, m.gpu_blocks, m.tokens) for m in matches]


def test_one_call_gives_each_nodes_prefix_by_tier(nodes, caches):
    a, b, c = caches
    router = service(nodes[2], ROUTER, remote=True)
    data = chain("routed", count=300, size=4).put(a).put(b, 5).put(c, 2)
    b.report_gpu(data.digests[:3])
    expected = [("a", 300, 300, 0, 1200), ("b", 5, 5, 3, 20), ("c", 2, 2, 0, 8)]
    wait_until(lambda: prefixes(router, model="routed", token_ids=[*data.tokens, 7]) == expected)
    assert prefixes(router, digests=data.digests) == [(*match[:4], 0) for match in expected]
    assert prefixes(router, digests=data.digests, layer=4) == []
    assert prefixes(router, model="routed", token_ids=[9, *data.tokens]) == []
    assert prefixes(router, model="unknown", token_ids=data.tokens) == []


def test_scopes_are_listed_across_the_cluster_and_narrowed_by_fields(nodes, caches):
    router = service(nodes[0], ROUTER)
    here = chain("scoped", adapter="x").put(caches[0], 3)
    there = chain("scoped", adapter="y").put(caches[1]).seen_by(caches[0])
    scopes = router.ListScopes(pb.ListScopesRequest(model="scoped")).scopes
    assert [(scope.root, dict(scope.fields)) for scope in scopes] == [
        (data.scope.root, dict(data.scope.fields)) for data in (here, there)
    ]
    request = {"model": "scoped", "token_ids": here.tokens}
    assert prefixes(router, **request) == []
    assert prefixes(router, **request, fields={"adapter": "x"}) == [("a", 3, 3, 0, 12)]
    assert prefixes(router, **request, fields={"adapter": "y"}) == [("b", 8, 8, 0, 32)]


def test_a_request_matches_only_what_its_raw_salt_and_adapter_could_use(nodes, caches):
    lora = {"adapter": "0f" * 16, "adapter_name": "sql"}
    chain("owned").put(caches[0], 1)
    chain("owned", salt="by hand").put(caches[0], 2)
    chain("owned", salt=fingerprint("tenant-1")).put(caches[1], 3)
    chain("owned", **lora).put(caches[1], 4)
    data = chain("owned", salt=fingerprint("tenant-1"), **lora).put(caches[1]).seen_by(caches[2])
    router = service(nodes[2], ROUTER)

    def blocks(**fields):
        found = prefixes(router, model="owned", token_ids=data.tokens, fields=fields)
        return [match[:2] for match in found]

    wait_until(lambda: blocks(salt="by hand") == [("a", 2)])
    assert blocks() == blocks(salt="", adapter="") == [("a", 1)]
    assert blocks(salt="tenant-1") == blocks(salt=fingerprint("tenant-1")) == [("b", 3)]
    assert blocks(adapter="sql") == blocks(adapter="0f" * 16) == [("b", 4)]
    assert blocks(salt="tenant-1", adapter="sql") == [("b", 8)]
    assert blocks(salt="tenant-2") == blocks(salt="x" * 5000) == blocks(adapter="other") == []


def test_the_number_of_salts_does_not_matter(make_daemon):
    daemons = [make_daemon(start=False, cluster={"node_id": name}) for name in "ab"]
    holder, other = join(daemons)
    for user in range(140):
        for rank in range(8):
            data = chain("busy", count=1, size=4, salt=fingerprint(f"user-{user}"), rank=rank)
            data.put(holder)
    data.seen_by(other)
    assert other.get(data.digests) == data.blocks
    for daemon in daemons:
        router = service(daemon, ROUTER)
        for salt in ("user-0", "user-138"):
            found = prefixes(router, model="busy", token_ids=data.tokens, fields={"salt": salt})
            assert found == [("a", 1, 1, 0, 4)] * 8
        assert prefixes(router, model="busy", token_ids=data.tokens) == []
        scopes = router.ListScopes(pb.ListScopesRequest(model="busy")).scopes
        assert [scope.fields["salt"] for scope in scopes] == ["*"] * 8


@pytest.mark.parametrize(
    "request_",
    [{"digests": [b"short"]}, {"token_ids": [1]}, {"digests": [bytes(32)], "model": "m"}],
)
def test_a_wrong_request_is_refused(nodes, request_):
    with pytest.raises(grpc.RpcError) as failure:
        prefixes(service(nodes[0], ROUTER), **request_)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_watch_gives_a_snapshot_and_then_changes(make_daemon):
    daemon = make_daemon(cluster={"node_id": "w"})
    cache = daemon.client(timeout=60)
    data = chain("watched", count=2).put(cache, 1)
    stream = service(daemon, ROUTER).Watch(pb.WatchRequest(), timeout=60)
    snapshot = next(stream)
    assert (snapshot.node_id, snapshot.resync, snapshot.snapshot_done) == ("w", True, True)
    assert [event.digest for event in snapshot.events] == data.digests[:1]
    data.put(cache)
    cache.flush()
    cache.clear()
    events = (e for message in stream for e in message.events if e.digest == data.digests[1])
    assert next(events) == pb.BlockEvent(
        type="TYPE_STORED",
        digest=data.digests[1],
        tiers=["TIER_RAM"],
        layers=4,
        size_bytes=16384,
        parent=data.digests[0],
        model="watched",
        scope_root=data.scope.root,
    )
    assert [(event.type, list(event.tiers)) for event in (next(events) for _ in range(3))] == [
        (pb.BlockEvent.TYPE_MOVED, [pb.TIER_RAM, pb.TIER_SSD]),
        (pb.BlockEvent.TYPE_MOVED, [pb.TIER_SSD]),
        (pb.BlockEvent.TYPE_REMOVED, []),
    ]
    assert daemon.stop() == 0


def test_health(nodes):
    health = service(nodes[0], "grpc.health.v1.Health", remote=True)
    for name in ("", "cognitora.v1.Kv", ROUTER):
        assert health.Check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError) as failure:
        health.Check(HealthCheckRequest(service="other"))
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    stream = health.Watch(HealthCheckRequest(), timeout=60)
    assert next(stream).status == HealthCheckResponse.SERVING
    stream.cancel()
