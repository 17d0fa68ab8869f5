"""Spills, promotion, the SSD's limits, `flush`, `clear` and restarts, through a real daemon."""

import random
import shutil
import threading

import pytest

from kvcached import FlushError, Tier
from tests.local.blocks import KIB, MIB, chain, is_under_watermark, put_gently
from tests.support import DaemonFailed, wait_until

SMALL = {"ram_gib": 4 / 1024, "evict_interval_ms": 50}


def files_of(daemon):
    return list(daemon.ssd_dir.glob("*.kvb"))


def test_a_chain_several_times_the_size_of_ram_is_spilled_and_read_back(make_daemon):
    # The interval is an hour, so it is the watermark that wakes the evictor.
    daemon = make_daemon(ram_gib=4 / 1024, evict_interval_ms=3_600_000)
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("m", 160, 100 * KIB)
    put_gently(cache, scope, digests, blocks, step=2)
    stats = cache.stats()
    assert 0.8 * 4 * MIB < stats.ram_used_bytes <= 0.9 * 4 * MIB
    assert stats.spills >= 120
    assert cache.match(digests) == 160
    buffers = [bytearray(100 * KIB) for _ in digests]
    assert cache.get_into(digests, buffers) == 160
    assert buffers == blocks == cache.get(digests)
    with cache.view(digests) as views:
        assert views == blocks[:20]
    assert cache.stats().dropped == 0


def test_conversations_of_different_sizes_get_their_own_bytes(make_daemon):
    cache = make_daemon(**SMALL).client(timeout=30)
    sizes = random.Random(1).choices([1000, 16 * KIB, 70 * KIB, 300 * KIB], k=24)
    talks = [chain(f"model{size}", 6, size, 10 * number) for number, size in enumerate(sizes)]
    for talk in talks:
        put_gently(cache, *talk)
    cache.flush()
    results = {}

    def read(number):
        results[number] = cache.get(talks[number][1])

    readers = [threading.Thread(target=read, args=[number]) for number in range(24)]
    for step in (threading.Thread.start, threading.Thread.join):
        for reader in readers:
            step(reader)
    assert results == {number: blocks for number, (_, _, blocks) in enumerate(talks)}
    assert cache.stats().dropped == 0


def test_a_block_larger_than_the_headroom_is_promoted_without_a_drop(make_daemon):
    daemon = make_daemon(**SMALL)
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("big", 1, 3 * MIB)
    cache.put(scope, digests, blocks)
    cache.flush()
    put_gently(cache, *chain("small", 40, 100 * KIB))
    assert cache.locate(digests) == [Tier.SSD]
    assert cache.get(digests) == blocks
    assert cache.stats().dropped == 0


@pytest.mark.parametrize("index", ["rocksdb", "memory"])
def test_what_flush_acknowledged_survives_a_kill(make_daemon, index):
    daemon = make_daemon(index=index)
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("m", 100, 8 * KIB)
    cache.put(scope, digests, blocks, layers=4)
    cache.flush()
    assert cache.locate(digests) == [Tier.RAM] * 100
    daemon.restart(kill=True)
    assert cache.locate(digests) == [Tier.SSD] * 100
    cache.prefetch(digests[:50])
    wait_until(lambda: cache.locate(digests[:50]) == [Tier.RAM] * 50, "the prefetch")
    assert cache.get(digests, layer=2) == [block[4 * KIB : 6 * KIB] for block in blocks]
    assert cache.stats().promotions == 100


def test_flush_says_how_many_blocks_it_could_not_save(make_daemon):
    daemon = make_daemon(ssd_gib=1 / 1024)
    cache = daemon.client(timeout=30)
    cache.put(*chain("m", 30, 60 * KIB))
    with pytest.raises(FlushError, match="of 30 blocks were not saved") as failure:
        cache.flush()
    assert failure.value.unsaved == 30 - cache.stats().cold_blocks >= 14
    daemon.restart(ssd_gib=0)
    cache.flush()
    cache.put(*chain("m", 3))
    with pytest.raises(FlushError, match=r"3 blocks were not saved: kv\.ssd_gib is 0"):
        cache.flush()


def test_without_an_ssd_the_coldest_blocks_are_dropped_and_counted(make_daemon):
    cache = make_daemon(ssd_gib=0, **SMALL).client(timeout=30)
    talks = [chain("m", 8, 64 * KIB, 10 * number) for number in range(12)]
    for talk in talks:
        assert cache.put(*talk) == 8
        assert cache.match(talks[0][1]) == 8
    wait_until(lambda: is_under_watermark(cache))
    assert [cache.match(talk[1]) for talk in (talks[0], talks[1], talks[-1])] == [8, 0, 8]
    stats = cache.stats()
    assert stats.warm_blocks + stats.dropped == 96


def test_unused_blocks_expire_and_a_used_block_keeps_its_ancestors(make_daemon):
    daemon = make_daemon(ssd_ttl_secs=4, evict_interval_ms=50)
    cache = daemon.client(timeout=30)
    idle, busy = chain("idle", 5), chain("busy", 5)
    cache.put(*idle)
    cache.put(*busy)
    cache.flush()
    wait_until(lambda: cache.get(busy[1][-1:])[0] and cache.stats().expired, "the expiry")
    wait_until(lambda: cache.get(busy[1][-1:])[0] and len(files_of(daemon)) == 5, "the deletion")
    daemon.restart(ssd_ttl_secs=0)
    assert (cache.match(idle[1]), cache.get(busy[1])) == (0, busy[2])


def test_a_lower_cap_at_start_up_keeps_the_heads_of_chains(daemon):
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("m", 64, 60 * KIB)
    cache.put(scope, digests, blocks)
    cache.flush()
    daemon.restart(ssd_gib=1 / 1024)
    kept = cache.match(digests)
    assert kept == cache.stats().cold_blocks in (15, 16)
    assert cache.get(digests[:kept]) == blocks[:kept]
    wait_until(lambda: len(files_of(daemon)) == kept, "the deletions")


def test_cleared_blocks_never_come_back(make_daemon, tmp_path):
    daemon = make_daemon(**SMALL)
    cache = daemon.client(timeout=30)
    kept, old = chain("kept", 4), chain("old", 30, 100 * KIB)
    cache.put(*kept)
    cache.put(*old)
    cache.flush()
    shutil.copytree(daemon.ssd_dir, tmp_path / "backup")
    spilling, pending = chain("old", 8, 100 * KIB, 100), chain("old", 1, first_token=200)
    with cache.reserve(pending[0], pending[1], [4 * KIB]) as room:
        cache.put(*spilling)
        assert cache.clear(model="old") >= 30
        assert room.commit() == 0
    fresh = [block[::-1] for block in old[2][:2]]
    assert cache.put(old[0], old[1][:2], fresh) == 2
    cache.flush()
    daemon.kill()
    # As if the deletions had never reached the disk, and the index were lost as well.
    for file in (tmp_path / "backup").glob("*.kvb"):
        if not (daemon.ssd_dir / file.name).exists():
            shutil.copy(file, daemon.ssd_dir)
    shutil.rmtree(daemon.index_dir)
    daemon.start()
    assert cache.get(old[1] + spilling[1] + pending[1]) == fresh + [None] * 37
    assert cache.get(kept[1]) == kept[2]
    assert cache.clear() == 6
    wait_until(lambda: not files_of(daemon), "the deletions")


def test_a_clear_while_the_ssd_tier_is_off_still_covers_its_files(daemon):
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("m", 2)
    cache.put(scope, digests, blocks)
    cache.flush()
    daemon.restart(ssd_gib=0, index="memory")
    cache.clear(model="m")
    daemon.restart(ssd_gib=1)
    assert cache.match(digests) == 0


def test_unreadable_marks_stop_the_start_and_destroy_nothing(make_daemon):
    daemon = make_daemon(index="memory", start=False)
    daemon.ssd_dir.mkdir()
    for text, complaint in (("{", "which blocks were cleared"), ('{"version":3}', "upgrade")):
        (daemon.ssd_dir / "clear-marks.json").write_text(text)
        with pytest.raises(DaemonFailed, match=complaint):
            daemon.start()
        assert (daemon.ssd_dir / "clear-marks.json").read_text() == text
