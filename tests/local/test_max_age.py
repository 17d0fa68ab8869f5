"""Blocks may go early, so only their absence after the limit is checked against the clock."""

import signal
import time
from contextlib import suppress
from functools import partial

import pytest
import trio

from kvcached import Unavailable
from kvcached.address import Address
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.proto import kv_pb2
from kvcached.services.expiry import Expiry
from tests.cluster.helpers import PATIENT_MS, chain, join, service
from tests.support import wait_until

AGE = 6


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def test_no_tier_serves_an_old_block_however_it_is_used(make_daemon, tmp_path):
    daemon = make_daemon(max_age_secs=AGE, ram_path=tmp_path / "arena")
    cache = daemon.client(timeout=30)
    retained, used = chain("retained").put(cache), chain("used").put(cache)
    limit = time.monotonic() + AGE
    assert cache.retain(retained.digests, 1000) == 8
    time.sleep(0.5)
    assert cache.get(used.put(cache).digests) == used.blocks
    sleep_until(limit)
    assert cache.get(used.digests + retained.digests) == [None] * 16
    assert not service(daemon).BatchLookup(kv_pb2.HashList(values=used.digests)).entries
    stats = cache.stats()
    assert (stats.expired, stats.ram_used_bytes, stats.retained_bytes) == (16, 0, 0)
    wait_until(lambda: not list(daemon.ssd_dir.glob("*.kvb")), "the deletions")
    wait_until(lambda: not any((tmp_path / "arena").read_bytes()[: 1 << 20]), "the wipe")
    assert cache.get(used.put(cache).digests) == used.blocks


def test_a_frozen_daemons_table_is_not_trusted_past_the_limit(make_daemon):
    # The block expires less than a second into the freeze, before silence alone would show it.
    daemon = make_daemon(max_age_secs=1)
    hasty, patient, blocks = daemon.client(timeout=0.3), daemon.client(timeout=30), chain("m", 1)
    wait_until(lambda: patient.put(blocks.scope, blocks.digests, blocks.blocks), "a put")
    limit = time.monotonic() + 1
    hasty._link.timeout = 30
    hasty.stats()
    time.sleep(0.3)
    daemon.freeze()
    hasty._link.timeout = 0.3
    sleep_until(limit)
    with suppress(Unavailable):
        assert hasty.get_into(blocks.digests, [bytearray(16384)]) == 0
    daemon.thaw()
    assert patient.get(blocks.digests) == [None]


def test_it_reloads_and_holds_for_peers_and_restarts(make_daemon, tmp_path):
    make = partial(make_daemon, start=False, peer_timeout_ms=PATIENT_MS)
    nodes = make(ram_path=tmp_path / "arena"), make(ram_path=tmp_path / "other"), make()
    down, limited, unlimited = join(nodes)
    on_disk = chain("on disk").put(down)
    down.flush()
    in_ram, theirs, ours = (
        chain("in RAM").put(down),
        chain("theirs").put(unlimited).seen_by(limited),
        chain("ours").put(limited).seen_by(unlimited),
    )
    limit = time.monotonic() + 2
    nodes[0].kill()
    nodes[1].configure(max_age_secs=2)
    nodes[1].process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded: kv.max_age_secs" in nodes[1].log, "the reload")
    sleep_until(limit)
    assert limited.match(theirs.digests) == 0
    assert limited.get(theirs.digests) == unlimited.get(ours.digests) == [None] * 8
    nodes[0].restart(max_age_secs=2)
    assert down.get(on_disk.digests + in_ram.digests) == [None] * 16

    nodes[1].configure(max_age_secs=0)
    nodes[1].process.send_signal(signal.SIGHUP)
    assert limited.get(theirs.seen_by(limited).digests) == theirs.blocks


@pytest.mark.parametrize("skew_seconds", [0, -3600, 3600])
async def test_a_wrong_clock_lengthens_no_life(autojump_clock, nursery, skew_seconds):
    store, blocks = Store(Limits(3000 * PAGE_BYTES), LruPolicy), chain("m", 2500, 1)
    start_ns, set_back_ns = 10**18, 0
    expiry = Expiry(store, lambda: start_ns + int(trio.current_time() * 1e9) + set_back_ns)
    expiry.configure(100)
    await nursery.start(expiry.run)
    admission = Admission(store)
    put = Put(blocks.scope, blocks.digests, [1] * 2500, start_ns + max(skew_seconds, 0) * 10**9)
    assert admission.commit(put, admission.reserve(put, 0), [0] * 2500, 0) == 2500
    await trio.sleep(1)
    set_back_ns = min(skew_seconds, 0) * 10**9
    await trio.sleep(96)
    assert store.ram_blocks == 2500
    autojump_clock.jump(4)  # As after a freeze: no round has run.
    await expiry.caught_up()
    assert store.ram_blocks == 0 and not store.locate(Address(blocks.digests[0]))
