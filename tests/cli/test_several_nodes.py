from contextlib import ExitStack, closing

import pytest

from kvcached.abc import TransportSettings
from kvcached.endpoint import Endpoint
from kvcached.errors import FormatError, NewerFormat, PeerError
from kvcached.transports import tcp
from kvcached.transports.pki import init_pki
from kvcached.wire import commands
from tests.cluster.helpers import PATIENT_MS, chain, join, meet
from tests.support import Daemon, wait_until


def security(folder):
    files = init_pki(folder)
    return {
        "require_mtls": True,
        "ca_file": files.ca,
        "cert_file": files.cert,
        "key_file": files.key,
    }


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    settings = {"security": security(tmp_path_factory.mktemp("pki")), "peer_timeout_ms": PATIENT_MS}
    with ExitStack() as stack:
        made = [
            stack.enter_context(closing(Daemon(cluster={"node_id": n}, **settings))) for n in "abc"
        ]
        join(made)
        yield made


def test_peers_and_lookup_see_the_others(cli, nodes):
    a, b, _ = meet(nodes)
    blocks = chain("seen").put(b).seen_by(a)
    peers = cli(nodes[0], "peers", "--json").data["peers"]
    assert [(peer["node_id"], peer["state"]) for peer in peers] == [(n, "followed") for n in "bc"]
    assert all(peer["latency_seconds"] > 0 for peer in peers)
    assert nodes[2].quic_listen in cli(nodes[0], "peers").out
    [place] = cli(nodes[0], "lookup", blocks.digests[0].hex(), "--json").data["places"]
    assert (place["node_id"], place["tiers"], place["is_local"]) == ("b", ["ram"], False)
    asked = cli(nodes[0], "lookup", "--model=seen", "--tokens=0 1 2 3", "--json").data["asked"]
    assert (asked["tiers"], asked["nodes"]) == ({"remote": 1}, {"b": 1})
    assert a.locate(blocks.digests[:1]) == [None]


def test_bench_reads_from_a_peer_and_cleans_up_there(cli, nodes):
    a, _, c = meet(nodes)
    held, before = c.stats().warm_blocks, a.stats()
    result = cli(nodes[0], "bench", "--seconds=0.01", "--peer=c", "--json").data
    level, rate = result["levels"][3], result["rates"][-1]
    assert (rate["name"], rate["note"]) == ("peer read", "from c; lo reports no line rate")
    assert rate["bytes_per_sec"] > 0
    assert a.stats().bytes_pulled - before.bytes_pulled >= level["samples"] << 20 > 0
    assert (c.stats().warm_blocks, a.stats().warm_blocks) == (held, before.warm_blocks)
    assert a.stats().hits == before.hits


def test_a_missed_node_is_named_and_catches_up_from_any_other(cli, nodes):
    a, b, c = meet(nodes)
    for count, cache in enumerate((a, b, c), 1):
        chain("gone", count).put(cache)
    kept, gone = chain("kept").put(c), chain("gone", 3)
    c.flush()
    a.clear("kept")
    nodes[2].stop()
    wait_until(lambda: a.stats().silent_peers == 1, "the stop to show")

    result = cli(nodes[0], "clear", "--model=gone", "--cluster", "--json")
    assert (result.status, result.data["missed"]) == (1, ["c"])
    assert [node["cleared"] for node in result.data["nodes"]] == [1, 2, None]
    assert b.match(gone.digests) == 0
    later = chain("gone", revision=2).put(b)
    b.flush()

    nodes[0].stop()
    nodes[1].restart(kill=True)
    nodes[2].start()
    wait_until(lambda: c.locate(gone.digests) == [None] * 3, "the node to catch up")
    assert c.get(kept.digests) == kept.blocks
    assert b.get(later.digests) == later.blocks

    wait_until(lambda: c.stats().peers == 1, "the nodes to meet")
    result = cli(nodes[2], "clear", "--all", "--cluster")
    assert "blocks on b." in result.out and "MISSED" in result.out
    assert b.stats().cold_blocks == c.stats().cold_blocks == 0
    nodes[0].start()


async def test_a_node_without_mtls_takes_no_order_to_clear(make_daemon, nursery):
    daemon = make_daemon(transport="tcp")
    blocks = chain("m").put(cache := daemon.client())
    caller = tcp.create(TransportSettings(Endpoint("127.0.0.1", 0), memoryview(b""), None, 30))
    await nursery.start(caller.serve, None)
    peer = Endpoint.parse(daemon.quic_listen)
    with pytest.raises(PeerError, match="mTLS"):
        await caller.exchange(
            peer, commands.pack(commands.ShareMarks("cognitora", [(None, 1 << 61)]))
        )
    await caller.exchange(
        peer, commands.pack(commands.DropBenchBlocks("cognitora", blocks.digests))
    )
    assert cache.get(blocks.digests) == blocks.blocks


def test_a_cut_or_newer_command_is_refused():
    message = commands.ShareMarks("c", [(None, 1), ("m", 2)])
    raw = commands.pack(message)
    assert commands.unpack(raw, commands.Message) == message
    for end in range(len(raw)):
        with pytest.raises(FormatError):
            commands.unpack(raw[:end], commands.Message)
    with pytest.raises(NewerFormat):
        commands.unpack(commands.MAGIC + b"\2" + raw[5:], commands.Message)
