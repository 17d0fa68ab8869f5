"""What a full cache keeps, on a disk with a rate and a mock clock."""

import random
from collections import Counter
from itertools import accumulate

import pytest
import trio

from kvcached import FlushError, Scope
from kvcached.abc import Address, Use, checksum
from kvcached.core.admission import Put
from kvcached.plugins import POLICY, load_plugin
from kvcached.services.tiers.lower import Flight
from kvcached.testing import FaultyDisk
from kvcached.wire.local import HELD
from kvcached.wire.table import IN_SSD
from tests.disk.rig import BLOCK_BYTES, started

SCOPE = Scope(model="m", dtype="uint8", block_size=1)
CHECKSUMS = {size: checksum(bytes(size)) for size in (BLOCK_BYTES, 128 * BLOCK_BYTES)}


@pytest.fixture(params=["lru", "learned"])
def policy(request):
    return load_plugin(POLICY, request.param)


def put(rig, digests, parent=None, *, scope=SCOPE, size=BLOCK_BYTES, caller=0):
    """Blocks of zeros, which is all that the arena ever holds here."""
    now, admission = trio.current_time(), rig.tiers.admission
    piece = Put(scope, digests, [size] * len(digests), rig.tiers.stamp(), parent=parent)
    piece.caller = caller
    slots = admission.reserve(piece, now)
    return admission.commit(piece, slots, [0 if s == HELD else CHECKSUMS[size] for s in slots], now)


def put_in_pieces(rig, digests, starts, length):
    for start in starts:
        put(rig, digests[start : start + length], digests[start - 1] if start else None)


def matched(rig, digests):
    return rig.match([Address(digest) for digest in digests])


def losses(rig):
    return {cause: size // BLOCK_BYTES for cause, size in rig.stats().lost_bytes.items() if size}


def started_with(ram_blocks, ssd_blocks, **options):
    return started(
        ram_blocks=ram_blocks, ssd_bytes=ssd_blocks * BLOCK_BYTES, watermark=0.9, **options
    )


@pytest.mark.parametrize("starts", [(0, 128, 256), (256, 128, 0), (128, 256, 0)])
async def test_bursts_at_half_the_disks_rate_lose_nothing(autojump_clock, policy, starts):
    prompts = [SCOPE.digests([number] * 384) for number in range(8)]
    async with started_with(1280, 4608, policy=policy) as rig:
        rig.disk.bytes_per_second = 512 * BLOCK_BYTES
        for prompt in prompts:
            put_in_pieces(rig, prompt, starts, 128)
            await trio.sleep(1.5)
        assert [matched(rig, prompt) for prompt in prompts] == [384] * 8
        assert losses(rig) == {}


@pytest.mark.parametrize("ssd_blocks", [500, 4000])
@pytest.mark.parametrize("overload", [2, 20])
async def test_an_overloaded_disk_is_kept_busy_and_all_that_is_held_is_usable(
    autojump_clock, policy, overload, ssd_blocks
):
    prompts = [SCOPE.digests([number] * 96) for number in range(40)]
    async with started_with(400, ssd_blocks, policy=policy) as rig:
        rig.disk.bytes_per_second = 96 * BLOCK_BYTES / overload
        for number, prompt in enumerate(prompts):
            if number == 10:
                written_before = rig.stats().bytes_written
            for start in range(0, 96, 32):
                put_in_pieces(rig, prompt, [start], 32)
                await trio.sleep(1 / 3)
        stats, usable = rig.stats(), sum(matched(rig, prompt) for prompt in prompts)
        assert usable * BLOCK_BYTES == stats.usable_bytes >= 0.97 * stats.held_bytes
        assert stats.held_bytes + sum(stats.lost_bytes.values()) == stats.bytes_put
        if stats.ssd_used_bytes < 0.9 * stats.ssd_cap_bytes:
            assert stats.bytes_written - written_before > 0.8 * 30 * rig.disk.bytes_per_second
            assert losses(rig)["ssd_too_slow"]


async def test_what_was_used_again_outlasts_an_overload(autojump_clock, policy):
    used = SCOPE.digests([0] * 50)
    async with started_with(400, 4000, policy=policy) as rig:
        rig.disk.bytes_per_second = 25 * BLOCK_BYTES
        put(rig, used)
        await trio.sleep(1)
        await rig.read([Address(digest) for digest in used])
        for number in range(1, 60):
            await trio.sleep(0.5)
            put(rig, SCOPE.digests([number] * 50))
        assert matched(rig, used) == 50 and losses(rig)["ssd_too_slow"] > 1000


class FileRate(FaultyDisk):
    """It makes 400 files a second, whatever their size."""

    lock = None

    async def write(self, leases):
        self.lock = self.lock or trio.StrictFIFOLock()
        async with self.lock:
            await trio.sleep(len(leases) / 400)
        return await super().write(leases)


async def test_small_blocks_do_not_use_up_the_spill(autojump_clock, policy):
    large = [SCOPE.digests([number] * 2) for number in range(30)]
    async with started_with(2048, 1 << 16, policy=policy, disk=FileRate) as rig:
        for number, prompt in enumerate(large):
            put(rig, prompt, size=128 * BLOCK_BYTES, caller=1)
            for part in range(8):
                put(rig, SCOPE.digests([1000 + 8 * number + part] * 32), caller=2)
                await trio.sleep(1 / 32)
        assert sum(matched(rig, prompt) for prompt in large) == 60
        assert losses(rig)["ssd_too_slow"] > 1000


async def test_old_gives_way_to_new_when_the_file_system_fills_first(autojump_clock, policy):
    prompts = [SCOPE.digests([number] * 20) for number in range(40)]
    async with started_with(100, 1000, policy=policy) as rig:
        rig.disk.space_bytes = 200 * BLOCK_BYTES
        for prompt in prompts:
            put(rig, prompt)
            await trio.sleep(1)
        assert [matched(rig, prompt) for prompt in prompts[-10:]] == [20] * 10
        assert matched(rig, prompts[0]) == 0


async def test_the_ssd_has_the_head_of_all_that_it_holds_at_any_moment(autojump_clock, policy):
    async with started_with(200, 4000, policy=policy) as rig:
        rig.disk.bytes_per_second = 40 * BLOCK_BYTES
        catalog = rig.store.catalog
        for number in range(1, 40):
            put(rig, SCOPE.digests([0] * 10 + [number] * 30))
            await trio.sleep(0.5)
            saved = {entry for entry in range(catalog.end) if catalog.tiers[entry] & IN_SSD}
            assert {catalog.parents[block] for block in saved} <= {0, *saved}
        assert len(saved) > 500


async def test_nothing_is_written_while_ram_has_room_and_nothing_twice(autojump_clock, policy):
    prompts = [SCOPE.digests([number] * 20) for number in range(20)]
    async with started_with(200, 4000, policy=policy) as rig:
        for number, prompt in enumerate(prompts):
            put(rig, prompt)
            await trio.sleep(5)
            assert bool(rig.stats().bytes_written) == (number >= 5)
        for prompt in prompts * 3:
            assert await rig.read([Address(digest) for digest in prompt]) == [b"\0"] * 20
            await trio.sleep(1)
        stats = rig.stats()
        assert stats.bytes_written == rig.disk.used_bytes and not stats.ssd_evictions
        assert stats.promotions > stats.puts >= stats.spills and losses(rig) == {}


async def test_a_flush_repeats_a_write_ahead_that_fails_under_it(autojump_clock):
    async with started_with(100, 1000) as rig:
        rig.disk.bytes_per_second, rig.disk.failing_writes = 20 * BLOCK_BYTES, 1
        put(rig, SCOPE.digests(range(60)))
        await trio.sleep(0.01)
        assert rig.store.writing_bytes
        assert await rig.tiers.flush(5) == rig.stats().cold_blocks == 60
        assert rig.stats().write_failures == 1


async def test_a_flush_loses_no_block_to_the_failure_of_an_earlier_write(autojump_clock, policy):
    async with started_with(100, 1000, policy=policy) as rig:
        rig.disk.failing_writes = 1000
        put(rig, SCOPE.digests([0] * 40))
        with pytest.raises(FlushError):
            await rig.tiers.flush(5)
        rig.disk.failing_writes = 0
        put(rig, SCOPE.digests([1] * 58))  # Over the watermark, so the evictor wants victims.
        assert await rig.tiers.flush(5) == rig.stats().cold_blocks == 98


@pytest.mark.parametrize("ssd_blocks", [150, 1000])
async def test_a_window_is_no_orphan_and_does_not_outlive_its_prefix(
    autojump_clock, policy, ssd_blocks
):
    windows = Scope(model="m", dtype="uint8", block_size=1, group="1")
    prompts = [(SCOPE.digests([n] * 16), windows.digests([n] * 16)[:-5:-1]) for n in range(70)]
    async with started_with(100, ssd_blocks, policy=policy) as rig:
        rig.disk.bytes_per_second = 30 * BLOCK_BYTES
        for number, (full, window) in enumerate(prompts):
            put(rig, full)
            put(rig, window, full[-1], scope=windows)
            await trio.sleep(1)
            for full, window in prompts[max(0, number - 3) : number + 1]:
                assert (matched(rig, full), matched(rig, window)) == (16, 4)
        held = Counter((matched(rig, full), matched(rig, window)) for full, window in prompts)
        assert held[0, 0] and all(full == 16 for full, window in held if window)


async def hit_ratio(ranks, policy):
    """Of 40 conversations, whose ranks put in any order, in RAM that holds a third of them."""
    scopes = [Scope(model="m", dtype="uint8", block_size=1, rank=f"{n}/8") for n in range(ranks)]
    dice, hits = random.Random(0), 0
    turns = [(dice.randrange(40), dice.randrange(1, 5)) for _ in range(250)]
    totals = {n: accumulate([new for talk, new in turns if talk == n]) for n in range(40)}
    lengths = [next(totals[talk]) for talk, _ in turns]
    async with started_with(130 * ranks, 60 * ranks, policy=policy) as rig:
        for (talk, _), length in zip(turns, lengths, strict=True):
            chains = {scope: scope.digests([talk] * length) for scope in scopes}
            hits += (hit := min(matched(rig, chain) for chain in chains.values()))
            for scope in dice.sample(scopes, ranks):
                addresses = [Address(digest) for digest in chains[scope]]
                found = rig.tiers.reader.match(addresses)
                rig.store.record_use(Use.MATCH, found, length - len(found), trio.current_time())
                await rig.read(addresses[:hit])
                put(rig, chains[scope], scope=scope)
            await trio.sleep(3)
    return hits / sum(lengths)


async def test_ranks_stay_or_go_together(autojump_clock):
    policy = load_plugin(POLICY, "lru")
    assert await hit_ratio(4, policy) > await hit_ratio(1, policy) - 0.02 > 0.2


@pytest.mark.parametrize("is_last_resort", [False, True])
async def test_a_fetch_does_not_drop_what_its_own_block_needs(autojump_clock, is_last_resort):
    async with started(ram_blocks=8, watermark=1) as rig:
        wanted, reader = rig.put("wanted", 2), rig.tiers.reader
        _, tail = reader.match(wanted)
        rig.store.add_to_ssd([tail], [0], trio.current_time())
        rig.store.evict([tail], trio.current_time())
        await reader.pin(rig.put("other", 7), deadline=trio.current_time() + 1)
        flight = Flight(reader._finder()(wanted[1], tail))
        assert not reader.fetches.start([flight], may_drop=True, is_last_resort=is_last_resort)
        assert rig.match(wanted) == 2


async def test_a_block_whose_write_has_just_begun_is_not_dropped(autojump_clock):
    """The SSD has room for a broken chain's two blocks, and so for no more once they are begun."""
    ssd_bytes = 1100 * FaultyDisk().footprint(BLOCK_BYTES)
    lost, parent, child = SCOPE.digests(range(3))
    async with started(watermark=0.85, ssd_bytes=ssd_bytes) as rig:

        def put(digest, parent):
            piece = Put(SCOPE, [digest], [BLOCK_BYTES], rig.tiers.stamp(), parent=parent)
            admission, now = rig.tiers.admission, trio.current_time()
            admission.commit(piece, admission.reserve(piece, now), [CHECKSUMS[BLOCK_BYTES]], now)

        for number, count in enumerate([100] * 10 + [76]):
            await rig.put_cold(str(number), count)
        put(child, parent)
        await trio.sleep(12)
        rig.store.broken.note_loss(lost, trio.current_time())
        put(parent, lost)
        burst = rig.put("burst", 254)
        await trio.sleep(1)
        assert rig.match(burst) == 254
