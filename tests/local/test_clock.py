"""A daemon whose wall clock steps, while it runs or while it is down."""

import shutil
import tempfile
import time
from pathlib import Path

import pytest

from tests.cluster.helpers import PATIENT_MS, join
from tests.local.blocks import chain
from tests.support import clock, wait_until

DAY, YEAR = 86400, 365 * 86400


@pytest.fixture
def daemon(make_daemon):
    folder = Path(tempfile.mkdtemp(prefix="kvc-", dir="/dev/shm"))
    yield make_daemon(command=clock.COMMAND, ram_path=folder / "arena", evict_interval_ms=10)
    shutil.rmtree(folder)


def store(cache, name):
    """One chain on the SSD too, and one only in RAM. Returns all their digests and blocks."""
    saved, warm = chain(name, 2), chain(name, 2, first_token=9)
    assert cache.put(*saved) == 2
    cache.flush()
    assert cache.put(*warm) == 2
    return saved[1] + warm[1], saved[2] + warm[2]


def test_a_step_forward_ends_no_time_to_live_and_no_retention(daemon):
    cache = daemon.client(timeout=30)
    digests, blocks = store(cache, "m")
    cache.retain(digests[:1], DAY)
    retained_bytes = cache.stats().retained_bytes
    clock.set_clock(daemon, YEAR)
    time.sleep(1.5)  # Many rounds of the evictor, and one of retention.
    stats = cache.stats()
    assert (stats.expired, stats.cold_blocks, stats.retained_bytes) == (0, 2, retained_bytes)
    assert cache.get(digests) == blocks


def test_only_time_that_passes_while_the_daemon_is_down_is_wall_time(daemon):
    cache = daemon.client(timeout=30)
    store(cache, "m")
    daemon.stop()
    clock.set_clock(daemon, -YEAR)
    assert daemon.start().client().stats().cold_blocks == 2
    daemon.stop()
    clock.set_clock(daemon, YEAR)
    daemon.start()
    wait_until(lambda: cache.stats().expired == 2, "the blocks on the SSD to expire")


def test_a_step_back_does_not_put_off_expiry(make_daemon):
    daemon = make_daemon(command=clock.COMMAND, ssd_ttl_secs=2, evict_interval_ms=10)
    cache = daemon.client(timeout=30)
    store(cache, "m")
    clock.set_clock(daemon, -YEAR)
    wait_until(lambda: cache.stats().cold_blocks == 0, "the blocks to expire")


@pytest.mark.parametrize("restarts_first", [False, True])
def test_a_clear_divides_before_from_after_whichever_way_the_clock_steps(daemon, restarts_first):
    cache = daemon.client(timeout=30)
    clock.set_clock(daemon, YEAR)
    old, _ = store(cache, "old")
    files = {path: path.read_bytes() for path in daemon.ssd_dir.glob("*.kvb")}
    clock.set_clock(daemon, -YEAR)
    if restarts_first:
        daemon.restart(kill=True, ssd_ttl_secs=0)
    assert cache.clear() == 4
    new, blocks = store(cache, "new")
    daemon.kill()
    for path, content in files.items():
        path.write_bytes(content)  # As if their deletion had been lost.
    clock.set_clock(daemon, -2 * YEAR)
    daemon.start()
    assert cache.get(old + new) == [None] * 4 + blocks
    assert cache.put(*chain("old", 2)) == 2


def test_nodes_whose_clocks_differ_share_blocks_and_a_clear_covers_what_was_fetched(make_daemon):
    common = {"command": clock.COMMAND, "transport": "tcp", "peer_timeout_ms": PATIENT_MS}
    daemons = [make_daemon(start=False, **common) for _ in range(2)]
    clock.set_clock(daemons[0], DAY)
    ahead, behind = join(daemons)
    for holder, reader, name in ((behind, ahead, "early"), (ahead, behind, "late")):
        scope, digests, blocks = chain(name, 2)
        holder.put(scope, digests, blocks)
        wait_until(lambda r=reader, d=digests, b=blocks: r.get(d) == b, "a read from the peer")
        assert reader.clear(name) == 2
        assert reader.get(digests) == [None, None]
