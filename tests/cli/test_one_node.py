import json

import pytest

from kvcached import Tier
from tests.cluster.helpers import chain
from tests.support import Daemon, wait_until

NASTY = "[bold]m\x1b[2J\n:smile:"


@pytest.fixture(scope="module")
def node():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def cache(node):
    with node.client(timeout=60) as client:
        client.clear()
        yield client


def scope_options(model, **fields):
    more = [f"--field={name}={value}" for name, value in fields.items()]
    return ["--model", model, "--dtype", "float16", "--block-size", 4, *more]


def ids(tokens):
    return "--tokens=" + ",".join(map(str, tokens))


def test_lookup_finds_a_digest_and_counts_nothing(cli, node, cache):
    blocks = chain("m").put(cache)
    cache.flush()
    cache.report_gpu(blocks.digests[:1])
    before, digest = cache.stats(), blocks.digests[0].hex()
    [first] = cli(node, "lookup", digest, "--json").data["places"]
    assert (first["tiers"], first["layers"]) == (["gpu", "ram", "ssd"], 4)
    assert first["scope"] == blocks.scope.fields
    assert "GPU+RAM+SSD" in cli(node, "lookup", f"{digest}:3").out
    assert cli(node, "lookup", f"{digest}04000000", "--json").data["places"] == []
    assert "32 of 32 tokens" in cli(node, "lookup", "--model", "m", ids(blocks.tokens)).out
    [second] = cli(node, "lookup", digest, "--json").data["places"]
    assert second["idle_seconds"] > first["idle_seconds"]
    wait_until(lambda: cache.stats() == before, "the same counters")


def test_lookup_names_the_field_that_explains_a_miss(cli, node, cache):
    for salt in range(40):
        other = chain("m", revision="new", salt=salt)
        cache.put(other.scope, other.scope.digests([9] * 4), [b"x"])
    blocks = chain("m", revision="old", rank=0, layout="a").put(cache, 6)
    asked = "lookup", *scope_options("m", revision="new", layout="a"), ids(blocks.tokens)
    found = cli(node, *asked, "--json").data
    [other] = found["others"]
    assert (found["asked"]["cached_tokens"], other["cached_tokens"]) == (0, 24)
    assert other["differences"] == {
        "rank": {"asked": None, "held": "0"},
        "revision": {"asked": "new", "held": "old"},
    }
    assert "revision: 'old' there, 'new' in yours" in cli(node, *asked).out
    assert "model: 'm' there, 'M' in yours" in cli(node, "lookup", "--model=M", asked[-1]).out
    chain("fuller", revision="new", layout="a").put(cache)
    assert cli(node, *asked, "--json").data["others"][0] == other


def test_lookup_follows_a_long_chain_to_its_gap(cli, node, cache, tmp_path):
    blocks = chain("m", count=1100, size=4).put(cache, 1050)
    cache.put(blocks.scope, blocks.digests[1090:], blocks.blocks[1090:])
    cache.report_gpu(blocks.digests[1050:1051])
    (file := tmp_path / "prompt").write_text(json.dumps(blocks.tokens))
    asked = cli(node, "lookup", *scope_options("m"), "--tokens-file", file, "--json").data["asked"]
    assert (asked["tiers"], list(asked["nodes"].values())) == ({"ram": 1050}, [1051])
    assert asked["first_missing"] == blocks.digests[1050].hex()
    assert (asked["stranded_blocks"], asked["is_missing_on_gpu"]) == (10, True)
    assert "one takes 4 tokens" in cli(node, "lookup", *scope_options("m"), "--tokens=1").out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("lookup abc", "64 hex digits"),
        ('lookup --tokens {"count":3}', "/tokenize"),
        ('lookup --tokens {"input_ids":[[1],[2]]}', "2 prompts"),
        ('lookup --tokens {"tokens":["Hello"]}', "no token id"),
        ('lookup --tokens {"error":{"message":"overloaded"}}', "overloaded"),
        ("requests --cause bored", "never_seen"),
        ("lookup --model m --tokens hello", "no token id"),
        ("lookup --model m --tokens 4294967296", "no token id"),
        ("lookup --model m --field block_size=x --tokens 1", "block_size"),
        ("lookup --model m --tokens-file absent/file", "cannot read"),
        ("clear", "--all"),
        ("clear --all --cluster", "require_mtls"),
        ("bench --peer nobody", "kvcached peers"),
        ("top --interval nan", "seconds"),
    ],
)
def test_bad_input_names_its_cause_and_loses_nothing(cli, node, cache, command, cause):
    chain("m").put(cache)
    status, out, err = cli(node, *command.split())
    assert status and not out and cause in err
    assert cache.stats().warm_blocks == 8


def test_flush_and_clear_by_model_and_whole(cli, node, cache):
    one, two = chain("one").put(cache), chain("two", count=3).put(cache)
    assert cli(node, "flush", "--model", "two", "--json").data["flushed"] == 3
    assert cache.stats().cold_blocks == 3
    assert "11 blocks" in cli(node, "flush").out
    assert cache.stats().cold_blocks == 11
    assert "holds: one, two" in cli(node, "clear", "--model", "On").out
    assert cli(node, "clear", "--model", "one", "--json").data["cleared"] == 8
    assert (cache.match(one.digests), cache.match(two.digests)) == (0, 3)
    assert "Cleared 3 blocks" in cli(node, "clear", "--all").out


def test_a_clients_text_stays_text(cli, node, cache):
    blocks = chain(NASTY).put(cache)
    for command in (
        ["top", "-n", "0.01"],
        ["lookup", blocks.digests[0].hex()],
        ["lookup", "--model=m", ids(blocks.tokens)],
        ["clear", "--model=m"],
    ):
        out = cli(node, *command).out
        assert "\x1b" not in out and r"[bold]m\x1b[2J\n:smile:" in out


def test_bench_measures_and_leaves_no_trace(cli, node, cache):
    blocks = chain("m").put(cache)
    before, marks = cache.stats(), (node.ssd_dir / "clear-marks.json").read_bytes()
    result = cli(node, "bench", "--seconds", "0.01", "--json")
    *local, peer = result.data["levels"]
    assert [level["target_seconds"] for level in local] == [30e-6, 200e-6, 5e-3]
    for level in local:
        assert level["samples"] >= 100 and 0 < level["p50_seconds"] <= level["p99_seconds"]
    assert result.status == (not all(level["is_met"] for level in local))
    assert peer["is_met"] is None and "8.0 MiB" in result.err
    rates = {rate["name"]: rate for rate in result.data["rates"]}
    for rate in (rates["SSD write"], rates["SSD read"]):
        assert rate["bytes_per_sec"] > 0
        assert bool(rate["limit_bytes_per_sec"]) == ("buffered" not in before.fallbacks)
    after = cache.stats()
    assert after.promotions - before.promotions >= local[2]["samples"]
    for name in ("hits", "misses", "match_hits", "evictions", "hot_blocks", "warm_blocks"):
        assert getattr(after, name) == getattr(before, name), name
    assert cache.locate(blocks.digests) == [Tier.RAM] * 8
    assert not list(node.ssd_dir.glob("*.kvb"))
    assert (node.ssd_dir / "clear-marks.json").read_bytes() == marks
