"""The simulator against plain models of LRU and Belady, and `kvcached simulate`."""

import json
import re
from collections import OrderedDict
from functools import partial

import pytest

from bench import workloads
from kvcached import logs, plugins
from kvcached.cli import main
from kvcached.policies.lru import LruPolicy
from kvcached.simulator.sizing import Study
from kvcached.wire.trace import TraceRequest, format_request
from tests.support import run_cli

TRACE = workloads.chat(300)
# Blocks of 16 tokens are then 1 MiB.
SIZED = ("--bytes-per-token", 65536)


def leading(blocks, cache):
    return next((n for n, block in enumerate(blocks) if block not in cache), len(blocks))


def plain_lru(capacity):
    cache, hits = OrderedDict(), 0
    for request in TRACE.requests:
        hits += leading(request.blocks, cache)
        for block in reversed(request.blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits / TRACE.total_blocks


def plain_belady(capacity):
    prompts, cache, hits = [set(request.blocks) for request in TRACE.requests], {}, 0
    for at, request in enumerate(TRACE.requests):
        hits += leading(request.blocks, cache)
        for depth, block in enumerate(request.blocks):
            later = (n for n in range(at + 1, len(prompts)) if block in prompts[n])
            cache[block] = next(later, len(prompts)), depth
        cache = {block: cache[block] for block in sorted(cache, key=cache.get)[:capacity]}
    return hits / TRACE.total_blocks


@pytest.mark.parametrize("capacity", [1, 10, 150, 900])
def test_lru_and_belady_are_what_they_say(capacity):
    study = Study(TRACE)
    assert study.at_blocks("lru", capacity).hit_ratio == plain_lru(capacity)
    assert study.at_blocks("belady", capacity).hit_ratio == plain_belady(capacity)


@pytest.fixture
def simulate(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logs, "set_up", lambda: None)
    path = tmp_path / "trace.jsonl"
    lines = (
        TraceRequest([*r.blocks], 1000 * r.seconds, 16 * len(r.blocks)) for r in TRACE.requests
    )
    path.write_bytes(b"".join(map(format_request, lines)))

    def run(*arguments, status=0):
        try:
            assert main(["simulate", str(path), *map(str, arguments)]) == status
        except SystemExit as exit:
            assert exit.code == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def flooded_trace():
    """A quiet tenant repeats 40 blocks. In between, a flood with the same ids puts 400 new ones."""
    for turn in range(10):
        for prompt in range(4):
            yield TraceRequest([prompt, *range(9)], 1000.0 * turn, block_size=16, tenant="quiet")
        for prompt in range(40 * turn, 40 * turn + 40):
            yield TraceRequest([prompt, *range(9)], 1000.0 * turn, block_size=16, tenant="[flood]")


@pytest.mark.parametrize("policy", ["lru", "learned", "belady"])
@pytest.mark.parametrize("share", ["quiet=0.3:1", "[flood]=0:0.5"])
@pytest.mark.parametrize(
    "size",
    [
        ("--capacity-blocks", 200),
        (*SIZED, "--ram-gib", 0.04, "--ssd-gib", 0.2),
    ],
    ids=["ram", "ssd"],
)
def test_a_share_keeps_a_quiet_tenants_hits(simulate, tmp_path, policy, share, size):
    (tmp_path / "trace.jsonl").write_bytes(b"".join(map(format_request, flooded_trace())))
    assert simulate(*size, "--json")["tenant_hit_ratios"] == {"quiet": 0, "[flood]": 0}
    result = simulate(*size, "--policy", policy, "--tenant", share, "--json")
    assert result["tenant_hit_ratios"] == {"quiet": 0.9, "[flood]": 0}
    assert re.search(r"quiet +\d+ +90.00%", simulate(*size, "--tenant", share))


@pytest.mark.parametrize(
    ("share", "complaint"),
    [("a=0.5", "NAME=RESERVED:LIMIT"), ("a=0.5:0.2", "at most its limit"), ("a=0:1", "no line")],
)
def test_a_wrong_share_is_explained(tmp_path, share, complaint):
    (path := tmp_path / "trace.jsonl").write_bytes(b"".join(map(format_request, flooded_trace())))
    result = run_cli("simulate", path, "--tenant", share)
    assert result.returncode and complaint in result.stderr


def test_one_size_gives_one_hit_ratio(simulate):
    result = simulate("--policy", "lru", "--capacity-blocks", 900, "--json")
    assert (result["hit_ratio"], result["requests"]) == (plain_lru(900), 300)


def test_the_table_and_the_plot(simulate, tmp_path):
    plot = tmp_path / "plot.svg"
    out = simulate("--policy", "lru,belady", "--capacity-blocks", "150,900", "--plot", plot)
    assert [line.split() for line in out.splitlines()[-3:]] == [
        ["blocks", "lru", "belady"],
        *([str(n), f"{plain_lru(n):.2%}", f"{plain_belady(n):.2%}"] for n in (150, 900)),
    ]
    assert "belady" in plot.read_text()


def test_sizes_in_bytes(simulate):
    ram_only = simulate("--ram-gib", 1000 / 1024, *SIZED, "--json")
    assert (ram_only["capacity_blocks"], ram_only["hit_ratio"]) == (900, plain_lru(900))
    both = simulate("--ram-gib", 100 / 1024, "--ssd-gib", 810 / 1024, *SIZED, "--json")
    assert both["hit_ratio"] == pytest.approx(plain_lru(900), abs=0.02)
    assert both["hit_ratio"] - both["ssd_hit_ratio"] == pytest.approx(plain_lru(90), abs=0.01)


def test_packed_blocks_take_less_room(simulate):
    # A packed block of 1 MiB takes 197 pages in place of 256.
    packed = simulate("--ram-gib", 1000 / 1024, *SIZED, "--packed", "--json")
    assert packed["capacity_blocks"] == 900 * 256 // 197
    assert packed["hit_ratio"] == plain_lru(900 * 256 // 197)


def test_the_size_for_a_target(simulate):
    [size] = simulate("--target-hit-ratio", "20%", *SIZED, "--json")["target"]["sizes"]
    blocks = size["capacity_blocks"]
    assert plain_lru(int(blocks / 1.03)) < 0.2 <= plain_lru(blocks) == size["hit_ratio"]
    assert size["ram_bytes"] == pytest.approx(blocks * 2**20 / 0.9, rel=0.001)
    assert "No size reaches a hit ratio of 55%" in simulate("--target-hit-ratio", 0.55)
    assert not simulate("--target-hit-ratio", 0.55, "--json")["target"]["reachable"]


def test_a_plugin_gets_its_options_and_the_real_sizes(simulate, monkeypatch):
    seen = []

    def factory(name, settings):
        seen.append((name, settings.options, settings.ram_bytes, settings.ssd_bytes))
        return LruPolicy(settings)

    monkeypatch.setattr(plugins, "load_plugin", lambda group, name: partial(factory, name))
    sizes = "--ram-gib", 1, "--ssd-gib", 2, "--watermark", 0.5
    simulate("--policy", "mine", "--option", "depth=3", *sizes, *SIZED)
    assert seen == [("mine", {"depth": 3}, 2**29, 2**31)]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--policy", "lfu"], 1, "lru.*also has belady"),
        (["--ram-gib", 1], 1, "add --bytes-per-token"),
        (["--packed"], 1, "needs --bytes-per-token"),
        (["--ssd-gib", 1], 1, "--ram-gib must be given"),
        (["--ram-gib", 1, "--capacity-blocks", 5], 1, "give either"),
        (["--bytes-per-token", 10**9], 1, "over 1 GiB"),
        (["--plot", "out.doc"], 1, "must end in"),
        (["--capacity-blocks", 0], 2, "from 1 up"),
        (["--target-hit-ratio", 55], 2, "0.55 or 55%"),
    ],
)
def test_bad_arguments(simulate, arguments, status, cause):
    assert re.search(cause, simulate(*arguments, status=status))


def test_a_slow_disk_drops_blocks_and_costs_hits(simulate):
    sizes = *SIZED, "--ram-gib", 0.1, "--ssd-gib", 4
    ideal, fast, slow = (
        simulate(*sizes, *rate, "--json")
        for rate in ((), ("--ssd-gb-per-sec", 2), ("--ssd-gb-per-sec", 0.01))
    )
    assert ideal["dropped_share"] == fast["dropped_share"] == 0
    assert ideal["hit_ratio"] == fast["hit_ratio"] > slow["hit_ratio"] + 0.05
    assert slow["dropped_share"] + slow["written_per_byte_put"] == pytest.approx(1, abs=0.1)
    assert "dropped" in simulate(*sizes, "--ssd-gb-per-sec", 0.01)
    assert "needs --ram-gib" in simulate("--ssd-gb-per-sec", 2, status=1)
