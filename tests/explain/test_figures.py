"""Hits count once a request, and only for what the engine lacked."""

import socket

import attrs
import pytest

from kvcached import InvalidRequest, Scope
from kvcached.services.explain.totals import MAX_SERIES, OVERFLOW, Labels, Totals
from kvcached.tools.control import Control
from kvcached.wire import local
from tests.explain.conftest import BLOCK, Engine, prompt, records
from tests.support import wait_until

FIGURES = ("hit_tokens", "miss_tokens", "engine_tokens", "tokens_saved", "prefill_seconds_saved")


def figures(daemon, model):
    with Control([daemon.uds]) as control:
        rows = [row for row in control.status()["engines"] if row["model"] == model]
    return {(row["engine"], row["tenant"]): tuple(row[name] for name in FIGURES) for row in rows}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_figures_do_not_depend_on_the_ranks(node, ranks):
    engine = Engine(node, ranks=ranks, model=f"ranks-{ranks}", tenant="a")
    tokens = prompt(ranks)
    engine.ask(tokens, saves=True)
    engine.ask([*tokens, 1, 2], own=12)
    engine.ask(tokens, own=32, rate=10)  # The rate comes late, and counts for the earlier hit too.
    assert figures(node, f"ranks-{ranks}") == {("engine-0", "a"): (20, 34, 44, 20, 2.0)}


def test_a_program_that_reports_nothing_counts_its_first_rank_once(node):
    cache, tokens = node.client(timeout=30), prompt(3)
    scopes = [Scope(model="plain", dtype="", block_size=4, rank=f"tp{n} pp0") for n in (0, 1)]
    for scope in scopes:
        digests = scope.digests(tokens)
        cache.put(scope, digests[:6], [BLOCK] * 6)
        assert cache.match(digests) == cache.match(digests) == 6
        cache.get(digests[:6])
    cache.stats()
    assert list(figures(node, "plain").values()) == [(24, 8, 0, 24, 0)]
    [record] = records(node, model="plain")
    assert (record["tiers"], record["cause"]) == ({"ram": 24}, "never_seen")


def test_engines_are_counted_by_name_and_reports_outlast_an_outage(daemon):
    engine, worker, watcher = Engine(daemon), Engine(daemon), daemon.client()
    engine.save(prompt(1))
    worker.cache.stats()
    assert watcher.stats().engines == 1
    watcher.get(engine.chains(prompt(1))[0][1])
    stats = watcher.stats()
    assert (stats.engines, stats.hit_tokens) == (2, 32)
    daemon.kill()
    for number in range(1030):
        engine.cache.report_request(
            str(number), engine.chains(prompt(1)), tokens=32, reason="daemon_away"
        )
    daemon.start()
    engine.cache.stats()
    stats = engine.cache.stats()
    assert (stats.miss_causes, stats.miss_tokens) == ({"daemon_away": 1024}, 1024 * 32)
    assert records(daemon, limit=1)[0]["id"] == "1029"
    engine.cache.close()
    wait_until(lambda: watcher.stats().engines == 0, "the engine to go")


def test_a_daemon_that_is_too_old_is_sent_no_report(node):
    engine = Engine(node, model="old-daemon")
    engine.cache.stats()
    engine.cache._link.latest.welcome.revision = 1
    engine.cache.report_request("id", engine.chains([]), tokens=1)
    engine.cache.stats()
    assert not records(node, model="old-daemon")


def test_the_released_greeting_is_still_welcome(node):
    with socket.socket(socket.AF_UNIX) as raw:
        raw.connect(f"{node.uds}{local.SOCKET_SUFFIX}")
        raw.sendall(b"\x06\0\0\0\x94\x01\x01\x00\xa1x")
        (parser := local.Parser(local.REPLIES)).feed(raw.recv(4096))
    assert isinstance(parser.next(), local.Welcome)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": -1}, "tokens"),
        ({"loaded_tokens": "3"}, "loaded_tokens"),
        ({"reason": "bored"}, "not_cacheable"),
        ({"chains": []}, "pairs"),
        ({"chains": [(Scope(model="m", dtype="", block_size=4), [b"short"])]}, "32 bytes"),
        ({"token_ids": ["a"]}, "token_ids"),
        ({"keys": [3]}, "keys"),
        ({"prefill_tokens_per_sec": 0}, "above 0"),
    ],
)
def test_a_bad_report_names_its_fault(node, change, cause):
    engine = Engine(node)
    arguments = {"chains": engine.chains(prompt(1)), "tokens": 32, **change}
    with pytest.raises(InvalidRequest, match=cause):
        engine.cache.report_request("id", **arguments)


def test_labels_are_bounded_and_no_token_is_lost():
    totals = Totals()
    for number in range(MAX_SERIES + 50):
        totals.of(Labels("m", str(number), "e"), now=0).save(1, 0)
    assert len(dict(totals)) == MAX_SERIES + 1 and dict(totals)[OVERFLOW].tokens_saved == 50
    totals.of(newcomer := Labels("m", "new", "e"), now=4000).save(1, 0)
    assert list(dict(totals)) == [newcomer]
    assert attrs.asdict(totals.sum())["tokens_saved"] == MAX_SERIES + 51
