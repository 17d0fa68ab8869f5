"""`cognitora.v1.Kv` on a real daemon, through grpcio's client."""

import time

import grpc
import pytest

from kvcached import Address, Scope
from kvcached.proto import kv_pb2 as pb
from kvcached.transports.pki import init_pki
from tests.support import wait_until
from tests.support.grpc_client import channel, stub

SCOPE = Scope(model="m", dtype="float16", block_size=4)
DIGESTS = SCOPE.digests(range(12))
BLOCKS = [bytes([number]) * 8192 for number in range(3)]
ABSENT = bytes(32)
Tier, Status = pb.BlockInfo, pb.Status


@pytest.fixture
def kv(daemon):
    with channel(daemon.listen) as opened:
        yield stub(opened)


def test_lookups_and_their_counters(daemon, kv):
    before_ms = time.time() * 1000
    daemon.client().put(SCOPE, DIGESTS, BLOCKS, layers=2)
    hit = kv.Lookup(pb.Hash(value=DIGESTS[0]))
    assert (hit.prefix_hash, hit.tier, hit.size_bytes) == (DIGESTS[0], Tier.TIER_RAM, 8192)
    assert not hit.owner_node
    assert before_ms - 1000 <= hit.last_access_unix_ms <= time.time() * 1000
    assert kv.Lookup(pb.Hash(value=ABSENT)) == pb.BlockInfo(prefix_hash=ABSENT)

    inside, beyond = (Address(DIGESTS[1], layer).pack() for layer in (1, 2))
    asked = [DIGESTS[2], b"short", ABSENT, inside, beyond, b"", DIGESTS[0]]
    entries = kv.BatchLookup(pb.HashList(values=asked)).entries
    assert [entry.prefix_hash for entry in entries] == [DIGESTS[2], inside, DIGESTS[0]]

    expected = pb.StatsResponse(
        ram_used_bytes=3 * 8192,
        ram_cap_bytes=64 << 20,
        ssd_cap_bytes=256 << 20,
        warm_blocks=3,
        hits=4,
        misses=3,
    )
    with channel(f"unix:{daemon.uds}") as local:
        assert kv.Stats(pb.StatsRequest()) == stub(local).Stats(pb.StatsRequest()) == expected

    daemon.client().get([*DIGESTS[:2], ABSENT])
    wait_until(lambda: ((now := kv.Stats(pb.StatsRequest())).hits, now.misses) == (6, 4))


def test_gpu_entries_last_as_long_as_their_engine(daemon, kv):
    def tier():
        return kv.Lookup(pb.Hash(value=DIGESTS[0])).tier

    with daemon.client() as engine:
        engine.put(SCOPE, DIGESTS[:1], BLOCKS[:1])
        engine.report_gpu(DIGESTS)
        wait_until(lambda: tier() == Tier.TIER_GPU)
        assert kv.Stats(pb.StatsRequest()).hot_blocks == 3
        assert kv.Promote(pb.Hash(value=DIGESTS[1])).code == Status.NOT_FOUND
    wait_until(lambda: tier() == Tier.TIER_RAM)


def test_promote(daemon):
    with daemon.client(timeout=60) as cache:
        cache.put(SCOPE, DIGESTS, BLOCKS)
        cache.flush()
    with channel(daemon.listen) as opened:
        stats = stub(opened).Stats(pb.StatsRequest())
        assert (stats.spills, stats.cold_blocks) == (3, 3)
    daemon.restart()
    [damaged] = daemon.ssd_dir.glob(f"{DIGESTS[2].hex()[:16]}-0.kvb")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")

    with channel(daemon.listen) as opened:
        kv, first = stub(opened), pb.Hash(value=DIGESTS[0])
        assert kv.Lookup(first).tier == Tier.TIER_SSD
        assert [kv.Promote(first).code for _ in range(2)] == [Status.OK, Status.OK]
        assert kv.Lookup(first).tier == Tier.TIER_RAM
        for lost in (ABSENT, DIGESTS[2]):
            assert kv.Promote(pb.Hash(value=lost)).code == Status.NOT_FOUND
    assert daemon.client().get(DIGESTS) == [*BLOCKS[:2], None]


def test_a_hash_of_another_length_fails_the_call(kv):
    for value in (b"", bytes(31), bytes(33), bytes(37)):
        for method, request in (
            (kv.Lookup, pb.Hash(value=value)),
            (kv.Promote, pb.Hash(value=value)),
            (kv.Push, pb.PushSpec(prefix_hash=value)),
            (kv.Pull, pb.PullSpec(prefix_hash=value)),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                method(request)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert f"not {len(value)}" in caught.value.details()


def test_with_mtls_no_method_answers_without_a_certificate(make_daemon, tmp_path):
    files = init_pki(tmp_path)
    paths = {"ca_file": files.ca, "cert_file": files.cert, "key_file": files.key}
    daemon = make_daemon(security={"require_mtls": True, **paths})
    ca, cert, key = (path.read_bytes() for path in paths.values())
    for tls in ({}, {"ca": ca}):
        with channel(daemon.listen, **tls) as opened:
            for method in pb.DESCRIPTOR.services_by_name["Kv"].methods:
                with pytest.raises(grpc.RpcError) as caught:
                    opened.unary_unary(f"/cognitora.v1.Kv/{method.name}")(b"", timeout=60)
                assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    with channel(daemon.listen, ca=ca, cert=cert, key=key) as opened:
        assert stub(opened).Stats(pb.StatsRequest()).ram_cap_bytes == 64 << 20
    assert "Traceback" not in daemon.log
