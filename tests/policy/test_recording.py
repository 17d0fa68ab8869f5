"""`kv.trace_path` gives a trace on which the simulator agrees with the daemon."""

import json

import pytest

from bench import workloads
from bench.replay import daemon_settings, play
from kvcached import Scope
from kvcached.simulator.replay import Cache, replay
from kvcached.simulator.sizing import policy_factory
from kvcached.simulator.trace import read_trace
from tests.support import wait_until
from tests.support.daemon import DaemonFailed

SCOPE = Scope(model="private-model", dtype="float16", block_size=16)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def shape(trace):
    return [request.blocks for request in trace.requests]


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_a_replay_is_recorded_as_it_was_and_hits_as_simulated(make_daemon, tmp_path, policy):
    path, trace = tmp_path / "new" / "trace.jsonl", workloads.zipf(600, 400)
    daemon = make_daemon(trace_path=path, **daemon_settings(policy, 400, 0))
    live, _ = play(daemon.client(timeout=60), trace, speed=1e9)
    assert daemon.stop() == 0
    recorded = read_trace(str(path))
    assert recorded.total_blocks >= 0.98 * trace.total_blocks
    assert recorded.unique_blocks == pytest.approx(trace.unique_blocks, rel=0.02)
    simulated = replay(recorded, policy_factory(policy, recorded), Cache.of_blocks(400))
    assert live == pytest.approx(simulated.ratio, abs=0.04)


def test_a_line_names_its_tenant(make_daemon, tmp_path):
    daemon = make_daemon(trace_path=(path := tmp_path / "trace.jsonl"))
    cache = daemon.client(timeout=60)
    for scope in (SCOPE, Scope(**SCOPE.fields, tenant='a "b"')):
        cache.put(scope, scope.digests(range(32)), [b"x"] * 2)
    daemon.stop()
    assert [request.tenant for request in read_trace(str(path)).requests] == [None, 'a "b"']


def test_interleaved_pieces_become_whole_requests(make_daemon, tmp_path):
    path = tmp_path / "trace.jsonl"
    daemon = make_daemon(trace_path=path)
    cache = daemon.client(timeout=60)
    system = list(range(32))
    prompts = [SCOPE.digests(system + [n] * 64) for n in (1001, 1002, 1003)]
    cache.put(SCOPE, prompts[0], [b"x" * 100] * 6)
    for digests in prompts[1:] + prompts[2:]:
        assert cache.match(digests) == 2
    for start in (2, 4):
        for digests in prompts[1:]:
            cache.put(
                SCOPE, digests[start : start + 2], [b"x" * 100] * 2, parent=digests[start - 1]
            )
    cache.match(prompts[1])
    for start in (0, 3):
        cache.get(prompts[1][start : start + 3])
    wait_until(lambda: path.read_text().count("\n") >= 4, "the requests to be written")
    daemon.stop()

    expected = [
        [1, 2, 3, 4, 5, 6],
        [1, 2, 7, 8, 9, 10],
        [1, 2, 11, 12, 13, 14],
        [1, 2, 7, 8, 9, 10],
    ]
    assert [list(blocks) for blocks in shape(read_trace(str(path)))] == expected
    first = lines(path)[0]
    assert (first["input_length"], first["block_size"], first["block_bytes"]) == (96, 16, 100)
    assert "private" not in path.read_text()

    # The same prompt gets other ids after a restart, so ids cannot be worked out from tokens.
    daemon.start().client(timeout=60).put(SCOPE, prompts[0], [b"x" * 100] * 6)
    daemon.stop()
    assert len(lines(path)) == 5
    assert not set(lines(path)[4]["hash_ids"]) & set(first["hash_ids"])


def test_recording_stops_at_the_cap_and_the_cache_goes_on(make_daemon, tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n" * (2**20 - 1000))
    daemon = make_daemon(trace_path=path, trace_max_mib=1)
    cache = daemon.client(timeout=60)
    for number in range(30):
        cache.put(SCOPE, SCOPE.digests([number] * 16), [b"x"])
    wait_until(lambda: "kv.trace_max_mib" in daemon.log, "the cap to be reached")
    assert cache.put(SCOPE, SCOPE.digests([99] * 16), [b"x"]) == 1
    assert daemon.stop() == 0
    assert path.stat().st_size <= 2**20
    assert 3 < len(read_trace(str(path)).requests) < 30

    with pytest.raises(DaemonFailed, match=r"cannot write kv\.trace_path"):
        daemon.restart(trace_path=tmp_path)
