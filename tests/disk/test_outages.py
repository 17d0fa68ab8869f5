"""When the SSD goes out of service and comes back, to the second, on a mock clock."""

import errno
import os
from contextlib import contextmanager
from itertools import pairwise

import pytest
import trio

from kvcached.address import Address
from kvcached.errors import FlushError
from kvcached.wire.record import PURGE_KEY
from kvcached.wire.selector import Selector
from tests.disk.rig import BLOCK_BYTES, RAM_BLOCKS, started

OUT = "out_of_service"
EIO = OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.fixture
async def rig():
    async with started() as rig:
        yield rig


@contextmanager
def taking(at_most):
    start = trio.current_time()
    yield
    assert trio.current_time() - start <= at_most


def fail(rig):
    rig.disk.error = EIO


def stall(rig):
    rig.disk.stall()


async def go_out(rig):
    fail(rig)
    await rig.await_state(OUT, within=11)


async def come_back(rig):
    rig.disk.mend()
    await rig.await_state("ok", within=31)


@pytest.mark.parametrize(("harm", "why"), [(fail, "Input/output"), (stall, "not answered")])
async def test_a_sick_disk_costs_no_wait_and_returns_with_its_blocks(
    rig, autojump_clock, harm, why, caplog
):
    cold, warm = await rig.put_cold("cold"), rig.put("warm")
    harm(rig)
    with taking(7):
        assert await rig.read(cold, seconds=60) == [None] * 8
    await rig.await_state(OUT, within=0.1)
    with taking(0):
        assert (rig.match(cold), await rig.read(cold)) == (0, [None] * 8)
        assert await rig.read(warm) == [b"x"] * 8
        for call in (rig.tiers.flush(60), rig.tiers.retention.retain(warm, 100, 60)):
            with pytest.raises(FlushError, match=f"8 blocks .* out of service .*{why}"):
                await call
    stats = rig.stats()
    assert (stats.cold_blocks, stats.ssd_blocks_set_aside, len(rig.disk.copies)) == (0, 8, 8)
    await trio.sleep(1000)
    await come_back(rig)
    assert (rig.match(cold), await rig.read(cold)) == (8, [b"x"] * 8)
    await rig.tiers.flush(5)
    stats = rig.stats()
    assert (stats.cold_blocks, stats.ssd_blocks_set_aside, stats.ssd_outages) == (16, 0, 1)
    assert caplog.text.count("out of service") == 1
    assert rig.store.arena.pinned_bytes == 0


async def test_the_evictor_drops_instead_of_waiting_for_a_stalled_disk(rig, autojump_clock):
    rig.disk.stall()
    for number in range(20):
        rig.put(f"before {number}")
    await rig.await_state(OUT, within=7)
    for number in range(20):
        rig.put(f"after {number}")
        await trio.sleep(0.001)
        assert rig.stats().ram_used_bytes <= 0.5 * RAM_BLOCKS * BLOCK_BYTES
    await come_back(rig)
    await rig.tiers.flush(5)
    assert len(rig.disk.copies) == rig.stats().cold_blocks == rig.stats().warm_blocks


async def test_probes_back_off_to_a_bound_and_a_relapse_waits_longer(
    rig, autojump_clock, monkeypatch
):
    await go_out(rig)
    times, probe = [], rig.disk.probe
    monkeypatch.setattr(rig.disk, "probe", lambda: times.append(trio.current_time()) or probe())
    await trio.sleep(125)
    assert [round(b - a) for a, b in pairwise(times)] == [2, 4, 8, 16, 30, 30, 30]
    await come_back(rig)
    await go_out(rig)
    rig.disk.mend()
    await trio.sleep(25)
    assert rig.stats().ssd_state == OUT
    await trio.sleep(1000)
    await go_out(rig)
    with taking(1.1):
        await come_back(rig)


async def test_a_full_disk_is_still_read(rig, autojump_clock):
    cold = await rig.put_cold("cold")
    await rig.tiers.retention.retain(cold, 1000, 5)  # Or they would give way.
    rig.disk.space_bytes = rig.disk.used_bytes
    rig.put("new", 40)
    with pytest.raises(FlushError, match="40 of 40 blocks were not saved: the SSD is full"):
        await rig.tiers.flush(5)
    await trio.sleep(100)
    assert rig.stats().ssd_state == "full" and await rig.read(cold) == [b"x"] * 8
    await come_back(rig)
    await rig.tiers.flush(5)
    assert rig.stats().ssd_outages == 0


@pytest.mark.parametrize(("damaged", "outages"), [(15, 0), (16, 1)])
async def test_repeated_bad_checksums_count_against_a_disk_that_passes_probes(
    rig, autojump_clock, damaged, outages
):
    bad, good = await rig.put_cold("bad", damaged), await rig.put_cold("good")
    for address in bad:
        rig.disk.corrupt(address)
    assert await rig.read(bad) == [None] * damaged
    assert rig.stats().ssd_outages == outages
    await rig.await_state("ok", within=2)
    assert (rig.match(bad), await rig.read(good)) == (0, [b"x"] * 8)
    assert len(rig.disk.copies) == 8


async def test_missing_files_and_a_slow_disk_are_no_outage(rig, autojump_clock):
    lost, slow = await rig.put_cold("lost", 40), await rig.put_cold("slow", 4)
    for address in lost:
        rig.disk.lose(address)
    assert await rig.read(lost) == [None] * 40
    rig.disk.bytes_per_second = BLOCK_BYTES
    assert await rig.read(slow, seconds=60) == [b"x"] * 4
    assert rig.stats().ssd_outages == 0


async def test_a_daemon_that_was_frozen_does_not_blame_its_disk(rig, autojump_clock):
    rig.disk.stall()
    await trio.sleep(11)
    assert rig.disk.calls_waiting
    autojump_clock.jump(3600)
    await trio.sleep(0.1)
    rig.disk.resume()
    await trio.sleep(60)
    assert rig.stats().ssd_outages == 0


@pytest.mark.parametrize(("probes_too", "seconds"), [(True, 2), (False, 31)])
async def test_flush_does_not_wait_long_for_a_stalled_sync(
    rig, autojump_clock, monkeypatch, probes_too, seconds
):
    for number in range(20):
        rig.put(f"spilled {number}")
    await trio.sleep(1)
    for block in range(1, rig.store.catalog.end):
        if rig.store.catalog.tiers[block] and block in rig.store.ram_victims:
            rig.store.evict([block], 0)
    spills, resumed = rig.stats().spills, trio.Event()

    async def sync():
        if probes_too:
            rig.disk.stall()
        await resumed.wait()

    monkeypatch.setattr(rig.disk, "sync", sync)
    with taking(seconds), pytest.raises(FlushError, match=f"{spills} blocks may be unsafe"):
        await rig.tiers.flush(2)
    assert spills and not rig.stats().warm_blocks
    resumed.set()


async def test_what_a_failed_sync_was_to_cover_is_written_again(rig, autojump_clock):
    rig.put("safe")
    await rig.tiers.flush(5)
    rig.put("doubtful")
    rig.disk.failing_syncs = 1
    with pytest.raises(FlushError, match="sync failed"):
        await rig.tiers.flush(5)
    await come_back(rig)
    await rig.tiers.flush(5)
    assert (rig.stats().spills, len(rig.disk.copies)) == (24, 16)


async def test_what_was_cleared_meanwhile_stays_away_and_the_first_put_stands(rig, autojump_clock):
    cleared, replaced, repeated = [await rig.put_cold(name) for name in ("c", "other", "same")]
    await go_out(rig)
    with taking(0):
        await rig.tiers.clear(Selector("c"), 5, "a test")
    rig.put("other", fill=b"y")
    rig.put("same")
    await come_back(rig)
    assert await rig.read(cleared + replaced + repeated) == [None] * 8 + [b"x"] * 16
    assert {address for address, _ in rig.disk.copies} == set(replaced + repeated)
    await rig.tiers.indexer.sync()
    assert {key for key, _ in rig.index.scan()} == {
        address.pack() for address in replaced + repeated
    }


async def test_retention_outlasts_an_outage_and_a_failed_call_retains_nothing(rig, autojump_clock):
    retention, kept, failed = rig.tiers.retention, await rig.put_cold("kept"), rig.put("failed")
    await rig.tiers.flush(5)
    assert await retention.retain(kept, 10_000, 5) == 8
    rig.disk.failing_syncs = 1
    with pytest.raises(FlushError):
        await retention.retain(failed, 10_000, 5)
    with pytest.raises(FlushError, match="nothing was released: the SSD is out of service"):
        await retention.release(kept)
    await come_back(rig)
    assert rig.stats().retained_bytes == 8 * BLOCK_BYTES
    assert await retention.release(kept) == 8


async def test_a_refused_flush_of_one_model_counts_only_its_blocks(rig, autojump_clock):
    rig.put("wanted", 3)
    rig.put("other", 8)
    rig.disk.error = EIO
    await rig.await_state(OUT, within=15)
    for model, blocks in (("wanted", 3), (None, 11)):
        with pytest.raises(FlushError) as refusal:
            await rig.tiers.flush(5, model)
        assert refusal.value.unsaved == blocks


async def test_the_index_keeps_the_records_of_blocks_that_are_set_aside(rig, autojump_clock):
    await rig.put_cold("cold")
    await go_out(rig)
    await rig.tiers.indexer.sync()
    assert len(list(rig.index.scan())) == 8


async def test_a_failed_index_fails_flush_until_it_is_rebuilt(rig, autojump_clock, caplog):
    await rig.put_cold("gone")
    kept = await rig.put_cold("kept")
    rig.index.error = EIO
    await rig.tiers.clear(Selector("gone"), 5, "a test")
    kept += rig.put("new")
    with pytest.raises(FlushError, match="the index cannot be synced"):
        await rig.tiers.flush(5)
    await trio.sleep(1000)
    assert "Input/output" in rig.stats().index_trouble and await rig.read(kept) == [b"x"] * 16
    rig.index.error = None
    await trio.sleep(61)
    assert {key for key, _ in rig.index.scan()} == {PURGE_KEY, *map(Address.pack, kept)}
    assert (rig.stats().index_trouble, rig.stats().index_rebuilds) == ("", 1)
    assert caplog.text.count("the index failed") == 1


async def test_a_stalled_index_fails_flush_in_time(rig, autojump_clock):
    rig.index.stall = trio.Event()
    rig.put("new")
    with taking(10), pytest.raises(FlushError, match="the index made no progress"):
        await rig.tiers.flush(5)
    rig.index.stall.set()
    await rig.tiers.flush(5)


async def test_a_folder_made_anew_during_a_flush_is_not_acknowledged(
    rig, autojump_clock, monkeypatch
):
    answers = [True, False]

    async def probe():
        return answers.pop(0) if answers else True

    monkeypatch.setattr(rig.disk, "probe", probe)
    rig.put("new")
    with pytest.raises(FlushError, match="8 of 8 blocks were not saved"):
        await rig.tiers.flush(5)
    await rig.tiers.flush(5)
