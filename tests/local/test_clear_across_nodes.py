import json

import msgspec

from kvcached.transports.pki import init_pki
from kvcached.wire import commands
from kvcached.wire.selector import Selector
from tests.cluster.helpers import PATIENT_MS, chain, join
from tests.support import wait_until
from tests.support.daemon import run_cli


def test_a_salt_goes_from_every_node_and_from_one_that_was_away(make_daemon, tmp_path):
    pki = init_pki(tmp_path)
    security = {"require_mtls": True, "ca_file": pki.ca, "cert_file": pki.cert, "key_file": pki.key}
    settings = {"start": False, "security": security, "peer_timeout_ms": PATIENT_MS}
    nodes = [make_daemon(cluster={"node_id": name}, **settings) for name in "abc"]
    a, b, c = join(nodes)
    gone = chain("m", salt="team-a").put(b).put(c).seen_by(a)
    kept = chain("m", salt="team-b").put(b).put(c)
    a.clear(salt="team-a")
    assert (a.match(gone.digests), b.match(gone.digests)) == (0, 8)
    assert a.get(gone.digests) == [None] * 8

    chain("old", engine="sglang 0.5").put(b)
    c.flush()
    nodes[2].stop()
    wait_until(lambda: a.stats().silent_peers == 1, "the stop to show")
    result = run_cli("clear", "--salt=team-a", "--cluster", "--json", "-c", nodes[0].config_path)
    rows = json.loads(result.stdout)["nodes"]
    assert (result.returncode, [row["cleared"] for row in rows]) == (1, [0, 8, None])
    assert not rows[0]["problem"] and "hides their salt" in rows[1]["problem"]
    assert "of every model, for peer 'a'" in nodes[1].log

    nodes[0].stop()
    nodes[1].restart(kill=True)
    nodes[2].start()
    wait_until(lambda: c.locate(gone.digests) == [None] * 8, "the node to catch up")
    assert c.get(kept.digests) == kept.blocks
    assert "for peer 'b'" in nodes[2].log
    assert not any("team-a" in node.log for node in nodes)


def test_a_tenant_goes_from_every_node(make_daemon, tmp_path):
    pki = init_pki(tmp_path)
    security = {"require_mtls": True, "ca_file": pki.ca, "cert_file": pki.cert, "key_file": pki.key}
    settings = {"start": False, "security": security, "peer_timeout_ms": PATIENT_MS}
    nodes = [make_daemon(cluster={"node_id": name}, **settings) for name in "ab"]
    a, b = join(nodes)
    gone = chain("m", tenant="x").put(b).seen_by(a).put(a)
    kept = chain("m", tenant="y", salt="x").put(b)
    result = run_cli("clear", "--tenant=x", "--cluster", "--json", "-c", nodes[0].config_path)
    assert [row["cleared"] for row in json.loads(result.stdout)["nodes"]] == [8, 8]
    assert [cache.match(gone.digests) for cache in (a, b)] == [0, 0]
    assert b.get(kept.digests) == kept.blocks


def test_the_first_release_reads_no_mark_by_field_and_its_reply_shows_that():
    class ShareMarks(msgspec.Struct, array_like=True, tag=1):
        cluster: str
        marks: commands.MarkList

    marks = {Selector("m"): 1, Selector.of(None, "salt", "a"): 2, Selector.of("n", "salt", "a"): 3}
    marks[Selector.of(None, "tenant", "a")] = 4
    by_model, by_field = commands.split_marks(marks)
    raw = commands.pack(commands.ShareMarks("c", by_model, commands.REVISION, by_field))
    assert raw.startswith(b"KVOP\1")
    assert msgspec.msgpack.decode(raw[5:], type=ShareMarks).marks == [("m", 1)]
    reply = b"KVOP\1" + msgspec.msgpack.encode([2, "c", [], 9, True, 0, ""])
    assert commands.unpack(reply, commands.MarksTaken).revision == 1
