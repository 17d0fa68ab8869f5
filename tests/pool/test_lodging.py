"""Pooled RAM, between real daemons."""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.pool.helpers import BLOCK, chains, gib
from tests.support import run_cli, wait_until

SLOW_DISK = """
import runpy, trio
from kvcached.services.tiers.disk.health import SsdHealth
real = SsdHealth.{call}
async def slowly(*args):
    await trio.sleep({seconds})
    return await real(*args)
SsdHealth.{call} = slowly
runpy.run_module("kvcached", run_name="__main__")
"""


def slow_disk(call, seconds):
    script = SLOW_DISK.format(call=call, seconds=seconds)
    return {"ssd_gib": gib(8192), "command": [sys.executable, "-c", script, "serve"]}


@pytest.mark.parametrize(("policy", "transport"), [("lru", "quic"), ("learned", "tcp")])
def test_what_a_node_would_lose_goes_to_nodes_with_no_engines(start, policy, transport):
    a, b, c = start(*[{"policy": policy, "transport": transport}] * 3)
    data = a.lodge(chains("pooled", 70))
    wait_until(lambda: all(a.cache.match(each.digests) == 8 for each in data), "every match")
    assert a.cache.stats().dropped == 0
    assert a.cache.stats().bytes_lodged >= (560 - 218) * BLOCK
    for host in b, c:
        stats = host.cache.stats()
        assert stats.guest_bytes == stats.ram_used_bytes == stats.bytes_hosted > 100 * BLOCK
        assert stats.usable_bytes == stats.held_bytes
    assert a.reads(data[:10])


def test_the_coldest_guests_make_way_for_warmer_ones(start):
    a, b = start({}, {})
    data = a.lodge(chains("turnover", 100))
    wait_until(lambda: not any(a.cache.match(each.digests) for each in data[:30]), "old ones to go")
    wait_until(lambda: all(a.cache.match(each.digests) == 8 for each in data[-45:]), "new ones")
    assert b.cache.stats().ram_used_bytes <= 0.975 * 256 * BLOCK


def test_a_guest_never_displaces_the_hosts_own_and_never_travels_on(start):
    a, b = start({}, {"ssd_gib": gib(4096)})
    own = b.put(chains("own", 8))
    a.lodge(chains("guest", 60))
    wait_until(lambda: b.cache.stats().guest_bytes > 150 * BLOCK, "guests")
    stats = b.cache.stats()
    assert stats.ram_evictions == stats.lost_bytes["guest"] // BLOCK
    own += b.put(chains("more", 12))
    b.cache.flush()
    stats = b.cache.stats()
    assert (stats.spills, stats.dropped, stats.bytes_lodged) == (160, 0, 0)
    assert stats.warm_blocks - stats.guest_bytes // BLOCK == 160
    assert b.holds(own)


def test_a_guest_that_the_host_uses_becomes_its_own(start):
    a, b = start({}, {})
    data = a.lodge(chains("adopted", 40))
    wait_until(lambda: b.holds(data[:1]))
    assert b.reads(data[:1])
    wait_until(lambda: b.own_blocks() == 8, "the use to be reported")
    a.lodge(chains("later", 60))
    assert b.holds(data[:1])
    assert not b.holds(data[1:2])


def test_a_full_cluster_passes_nothing_around(start):
    nodes = start({}, {})

    def load_evenly(name):
        for turn in range(40):
            for node in nodes:
                node.put(chains(f"{name}{node.daemon.pid}-{turn}-", 2))
        return [node.cache.stats() for node in nodes]

    for before, after in zip(load_evenly("fill"), load_evenly("turn"), strict=True):
        assert after.dropped - before.dropped > 500
        assert (after.bytes_hosted, after.guest_bytes) == (before.bytes_hosted, 0)


def test_a_node_that_does_not_lend_gets_no_guests(start):
    a, b, c = start({}, {"cluster": {"lend_ram": False}}, {})
    a.lodge(chains("unlent", 50))
    assert b.cache.stats().ram_used_bytes == 0
    assert c.cache.stats().guest_bytes > 0


def test_a_frozen_host_makes_no_put_wait(start):
    a, b = start({}, {})
    a.lodge(chains("before", 30))
    b.daemon.freeze()
    # The offers in flight wait a minute for it, which is longer than this client would.
    hasty = a._replace(cache=a.daemon.client(timeout=10))
    data = hasty.put(chains("during", 100))
    assert hasty.holds(data[-20:])
    assert a.cache.stats().dropped > 0


def test_a_clear_on_the_owner_refuses_what_it_had_lodged(start):
    a, _ = start({}, {})
    data = a.lodge(chains("cleared", 40))
    assert run_cli("clear", "--all", "--config", a.daemon.config_path).returncode == 0
    assert [a.cache.get(each.digests) for each in data] == [[None] * 8] * 40


def test_a_warm_restart_does_not_turn_guests_into_the_hosts_own(start):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        a, b = start({}, {"ram_path": Path(folder) / "arena"})
        data = a.lodge(chains("warm", 45))
        wait_until(lambda: b.holds(data[:1]))
        assert b.reads(data[:1])
        wait_until(lambda: b.own_blocks() == 8, "the use to be reported")
        a.daemon.stop()
        b.daemon.restart(kill=True)
        again = b._replace(cache=b.daemon.client())
        assert again.cache.stats().warm_blocks == 8
        assert again.reads(data[:1])


def test_a_small_full_ssd_and_a_peers_ram_add_up(start):
    a, b = start({"ssd_gib": gib(80)}, {})
    data = []

    def put_one_more():
        data.extend(a.lodge(chains(f"sum{len(data)}-", 1), own_limit=231))
        return a.cache.stats().ssd_evictions and b.cache.stats().guest_bytes > 200 * BLOCK

    wait_until(put_one_more, "the SSD and the peer to fill")
    # RAM holds 230 and the SSD 64, some of them the same.
    wait_until(lambda: sum(a.cache.match(each.digests) for each in data) > 230 + 64 + 100)


def test_a_peer_takes_what_the_ssd_has_no_time_to_write(start):
    a, _ = start(slow_disk("write", 3600), {})
    data = a.lodge(chains("behind", 45))
    wait_until(lambda: all(a.cache.match(each.digests) == 8 for each in data), "every match")
    assert (a.cache.stats().dropped, a.cache.stats().spills) == (0, 0)
    a.daemon.kill()


def test_a_peer_that_is_faster_than_the_ssd_gets_copies_and_serves_them(start):
    a, b = start(slow_disk("read", 2), {"ram_gib": gib(2048)})

    def push_out(name):
        data = []
        for part in range(5):
            data += a.put(chains(f"{name}{part}-", 10))
            a.cache.flush()
        return data

    assert a.reads(push_out("first")[:1])
    assert (a.cache.stats().promotions, b.cache.stats().guest_bytes) == (8, 0)
    names = (f"then{number}-" for number in range(100))
    copied = wait_until(lambda: [e for e in push_out(next(names))[:5] if b.holds([e])], "copies")
    wait_until(lambda: a.cache.stats().directory_entries >= b.cache.stats().warm_blocks)
    assert a.reads(copied[:1])
    assert (a.cache.stats().promotions, a.cache.stats().bytes_pulled) == (8, 8 * BLOCK)
