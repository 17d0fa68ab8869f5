"""Serving while start-up still lists the SSD, and what it lists."""

import errno
import math

import pytest
import trio

from kvcached.abc import Listing, StoredBlock
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.testing import FaultyDisk
from kvcached.tuning import Tuning
from kvcached.wire.selector import EVERYTHING, Selector
from tests.disk.rig import FaultyIndex, started

EARLY = Tuning(listed_blocks=8, listed_before_serving=0)
CHAINS, LENGTH = 16, 32


class SlowListing(Listing):
    """Each call takes a second, and does to the disk what any other would."""

    def __init__(self, disk):
        self.disk, self.unconfirmed = disk, dict(disk.copies)

    async def confirm(self, addresses, sizes, locations):
        await self._take_time()
        copies = zip(addresses, locations, strict=True)
        return [self.unconfirmed.pop(copy, None) is not None for copy in copies]

    async def find_more(self):
        await self._take_time()
        found = [self.unconfirmed.popitem() for _ in range(min(64, len(self.unconfirmed)))]
        return [StoredBlock(meta, at, meta.first_put_ns) for (_, at), meta in found] or None

    async def _take_time(self):
        await trio.sleep(1)
        await self.disk.probe()


class SlowDisk(FaultyDisk):
    def listing(self):
        return SlowListing(self)


async def filled(count=1, **options):
    """What a daemon left, as the arguments for the next, and its chains from the oldest."""
    async with started(disks=[SlowDisk() for _ in range(count)], **options) as rig:
        chains = []
        for number in range(CHAINS):
            chains.append(await rig.put_cold(str(number), LENGTH))
            await trio.sleep(1)
    return {"disks": rig.disks, "index": rig.index, "tuning": EARLY, **options}, chains


def wall_ns():
    return 10**18 + int(trio.current_time() * 1e9)


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("count", [1, 2])
async def test_ram_is_served_meanwhile_and_nothing_is_lost(autojump_clock, count, has_index):
    left, chains = await filled(count, wall_ns=wall_ns)
    async with started(**left | ({} if has_index else {"index": None})) as rig:
        assert rig.stats().ssd_state == "listing"
        assert await rig.read(rig.put("new")) == [b"x"] * 8
        again = rig.put("3", LENGTH)
        assert rig.stats().ssd_state == "listing"
        await rig.tiers.flush(5)
        stats = rig.stats()
        assert (stats.ssd_state, stats.cold_blocks) == ("ok", CHAINS * LENGTH + 8)
        assert stats.spills == 8 and again == chains[3], "no block is written twice"
        await trio.sleep(2)
        assert rig.stats().usable_bytes == stats.held_bytes
        assert len(list(rig.index.scan())) == stats.cold_blocks
        oldest = next(rig.store.ssd_victims.choices(trio.current_time(), lambda _: False))
        assert rig.store.catalog.address(oldest) == chains[0][-1]


async def test_a_chain_that_lost_a_file_is_broken_once_all_is_listed(autojump_clock):
    left, chains = await filled()
    disk = left["disks"][0]
    await disk.delete([copy for copy in disk.copies if copy[0] == chains[5][LENGTH - 4]])
    async with started(**left) as rig:
        await rig.await_state("ok", within=60)
        await trio.sleep(2)
        assert rig.stats().held_bytes - rig.stats().usable_bytes == 3 * 4096


@pytest.mark.parametrize("clock_change_ns", [0, -(10**15)])
async def test_a_clear_covers_what_is_yet_to_be_listed(autojump_clock, clock_change_ns):
    left, chains = await filled(wall_ns=wall_ns)
    left["wall_ns"] = lambda: wall_ns() + clock_change_ns
    async with started(**left) as rig:
        assert rig.stats().ssd_state == "listing"
        assert await rig.tiers.clear(EVERYTHING, 5, "a test") == CHAINS * LENGTH
        assert not rig.disk.copies and not any(map(rig.match, chains))


async def test_a_drive_that_fails_meanwhile_is_listed_when_it_returns(autojump_clock):
    left, chains = await filled(2)
    async with started(**left) as rig:
        rig.disk.error = OSError(errno.EIO, "Input/output error")
        await rig.await_state("degraded", within=60)
        assert rig.stats().cold_blocks == CHAINS * LENGTH // 2
        rig.disk.mend()
        await rig.await_state("ok", within=120)
        assert list(map(rig.match, chains)) == [LENGTH] * CHAINS


async def test_an_index_that_fails_halfway_is_rebuilt(autojump_clock, monkeypatch):
    left, chains = await filled()
    records = list(left["index"].scan())

    def scan(index):
        monkeypatch.undo()
        yield from records[:100]
        raise OSError(errno.EIO, "damaged")

    monkeypatch.setattr(FaultyIndex, "scan", scan)
    async with started(**left) as rig:
        await rig.await_state("ok", within=60)
        await rig.tiers.flush(5)
        assert list(map(rig.match, chains)) == [LENGTH] * CHAINS
        assert rig.stats().index_rebuilds == 1 and len(list(rig.index.scan())) == len(records)


@pytest.mark.parametrize(("lifetime_seconds", "purges"), [(0, 1), (10, 0)])
async def test_a_start_purges_the_index_only_if_a_clear_had_not(
    autojump_clock, monkeypatch, lifetime_seconds, purges
):
    async with started() as first:
        await first.put_cold("kept")
        await first.put_cold("secret")
        await first.tiers.clear(Selector("secret"), 5, "a test")
        await trio.sleep(lifetime_seconds)
    resets, reset = [], FaultyIndex.reset
    monkeypatch.setattr(FaultyIndex, "reset", lambda index: resets.append(1) or reset(index))
    for _ in range(2):
        async with started(disks=first.disks, index=first.index, marks=first.store.marks.marks):
            await trio.sleep(600)
    assert len(resets) == purges


def test_a_tier_has_room_for_30_tib_of_blocks():
    limits = Limits(512 << 30, 30 << 40)
    assert limits.ssd_blocks == (30 << 40) // (64 << 10)
    assert limits.layout.capacity < 2**32
    assert math.ceil((30 << 40) / (256 << 10) / limits.layout.buckets) <= 2, "blocks a bucket"
    assert Store(Limits(1 << 20, 30 << 40), LruPolicy).catalog.capacity > limits.ssd_blocks
