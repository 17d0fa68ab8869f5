"""`kvcached drain`, between real daemons."""

import tempfile
from pathlib import Path

from kvcached.services.tiers.pool.drain import NO_ROOM, NO_TIME
from tests.pool.helpers import BLOCK, chains, gib
from tests.support import run_cli, wait_until

SSD = {"ssd_gib": gib(4096)}


def test_ram_and_the_ssd_go_to_peers_while_the_node_serves_on(start):
    a, b, c = start(SSD, SSD, SSD)
    data = []
    for part in range(4):
        data += a.put(chains(f"all{part}-", 20))
        a.cache.flush()
    status, report = a.drain()
    assert (status, report["unplaced"]) == (0, {})
    assert report["wanted"] == report["to_peers"] == {"blocks": 640, "bytes": 640 * BLOCK}
    assert a.reads(data[:5])
    a.daemon.kill()
    assert b.cache.stats().bytes_hosted + c.cache.stats().bytes_hosted == 640 * BLOCK
    assert b.cache.stats().guest_bytes == c.cache.stats().guest_bytes == 0
    assert b.reads(data)


def test_the_most_useful_go_first_and_displace_only_colder_blocks(start):
    a, b = start({}, {"ram_gib": gib(128)})
    stale = b.put(chains("stale", 6))
    cold = a.put(chains("cold", 14))
    hot = a.put(chains("hot", 4))
    own = b.put(chains("own", 6))
    assert a.reads(cold[:1])
    wait_until(lambda: a.cache.stats().ram_hits == 8, "the use to be reported")
    status, report = a.drain()
    a.daemon.kill()
    wait_until(lambda: b.own_blocks() <= 0.9 * 128, "the evictor")
    assert b.holds([*own, *hot, cold[0]])
    assert not any(b.holds([each]) for each in [*stale, *cold[1:6]])
    assert status == 1
    assert report["unplaced"][NO_ROOM]["blocks"] > 0
    unplaced = sum(amount["blocks"] for amount in report["unplaced"].values())
    assert report["to_peers"]["blocks"] + unplaced == report["wanted"]["blocks"] == 144


def test_a_retained_prefix_is_retained_where_it_goes(start):
    a, _, c = start(SSD, {}, {"ram_gib": gib(64), "ssd_gib": gib(128)})
    (kept,) = a.put(chains("kept", 1))
    assert a.cache.retain(kept.digests, 3600) == 8
    a.put(chains("other", 3))
    status, report = a.drain()
    assert (status, report["retained_prefixes_kept"], report["to_peers"]["blocks"]) == (0, 1, 32)
    assert c.cache.stats().retained_bytes == a.cache.stats().retained_bytes
    a.daemon.kill()
    for part in range(12):
        c.put(chains(f"flood{part}-", 6))
        c.cache.flush()
    assert c.holds([kept])


def test_it_says_that_a_promise_could_not_be_passed_on(start):
    a, b = start(SSD, {})
    (kept,) = a.put(chains("kept", 1))
    a.cache.retain(kept.digests, 3600)
    result = run_cli("drain", "--config", a.daemon.config_path)
    assert result.returncode == 1
    assert "a peer now retains: 0 of 1" in result.stdout
    assert b.holds([kept])
    assert a.cache.stats().retained_bytes > 0


def test_it_names_the_peers_that_take_nothing(start):
    a, _ = start({}, {"cluster": {"lend_ram": False}})
    a.put(chains("refused", 2))
    result = run_cli("drain", "--config", a.daemon.config_path)
    assert result.returncode == 1
    assert "Not placed: " in result.stdout
    assert "Peer b: its cluster.lend_ram is false" in result.stdout


def test_it_ends_at_its_deadline(start):
    a, b = start({}, {})
    a.put(chains("late", 2))
    b.daemon.freeze()
    status, report = a.drain("--seconds", "0.5")
    assert (status, report["unplaced"]) == (1, {NO_TIME: {"blocks": 16, "bytes": 16 * BLOCK}})


def test_a_drained_node_takes_nothing_back(start):
    a, b = start({}, {})
    a.put(chains("first", 2))
    assert a.drain()[0] == 0
    a.daemon.client().clear()
    status, report = b.drain()
    assert (status, report["problems"]) == (1, {"a": "it is draining or stopping"})


def test_a_node_that_only_lends_stays_free_for_guests(start):
    a, b = start({}, {})
    data = a.put(chains("idle", 10))
    assert a.drain()[0] == 0
    assert b.holds(data)
    assert b.cache.stats().guest_bytes == 80 * BLOCK


def test_for_a_restart_only_what_it_would_lose_goes(start):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        a, b, warm = start(SSD, SSD, {"ram_path": Path(folder) / "arena"})
        warm.put(chains("warm", 2))
        status, report = warm.drain("--restart")
        assert (status, report["wanted"]["blocks"]) == (0, 0)
        saved = a.put(chains("saved", 2))
        a.cache.flush()
        unsaved = a.put(chains("unsaved", 3))
        status, report = a.drain("--restart")
        assert (status, report["to_peers"]["blocks"]) == (0, 24)
        wait_until(lambda: b.holds(unsaved))
        assert not b.holds(saved[:1])
