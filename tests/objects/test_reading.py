"""Finding and fetching blocks, and what the store's faults cost."""

import logging

import pytest
import trio

from kvcached.core.delivery import savings
from kvcached.errors import KvcachedError
from kvcached.services.runtime.layers import running
from kvcached.wire import objects
from kvcached.wire.local import BENCH_MODEL
from kvcached.wire.selector import Selector
from tests.objects.rig import SURVEY_SECONDS, Chain, node

MIB = 1 << 20


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_other_nodes_read_what_one_wrote_across_pages_of_the_listing(autojump_clock, bucket):
    chains = [Chain(start=100 * number) for number in range(10)]
    async with node(bucket) as earlier:
        async with node(bucket) as writer:
            for chain in chains:
                await writer.save(chain)
        await trio.sleep(SURVEY_SECONDS)
        async with node(bucket) as fresh:
            for reader in (fresh, earlier):
                assert [await reader.get(chain) for chain in chains] == [c.blocks for c in chains]
                assert reader.stats().object_blocks == 40


async def test_lookups_and_local_reads_send_no_request(autojump_clock, bucket):
    stored, local, absent = Chain("stored"), Chain("local"), Chain("absent")
    async with node(bucket) as writer:
        await writer.save(stored)
    async with node(bucket) as reader:
        reader.store_chain(local)
        calls, began = bucket.calls.copy(), trio.current_time()
        assert [reader.match(each.addresses) for each in (stored, local, absent)] == [4, 4, 0]
        assert (await reader.get(local), await reader.get(absent)) == (local.blocks, [None] * 4)
        for_a_peer = reader.tiers.reader.pin(stored.addresses, deadline=began + 1, ask_peers=False)
        assert await for_a_peer == [None]
        assert (bucket.calls, trio.current_time()) == (calls, began)


async def test_ranges_of_layers_and_mixed_sizes_are_found_and_come_in_one_request(
    autojump_clock, bucket
):
    chain = Chain(count=6)
    chain.sizes = [64, 4096, 9600, 64, 64, 8192]
    async with node(bucket) as writer:
        await writer.save(chain, layer=0, layers=2)
        await writer.save(chain, layer=4, layers=4)
    async with node(bucket) as reader:
        before = bucket.calls["read"]
        assert await reader.get(chain, layer=6) == chain.blocks
        assert bucket.calls["read"] == before + 1
        assert await reader.get(chain, layer=2) == [None] * 6
        assert await reader.get(chain, layer=1) == chain.blocks


@pytest.mark.parametrize(("block_kib", "seconds"), [(32, 0.05), (2048, 0.05), (2048, 0.6)])
async def test_a_long_prefix_takes_at_most_a_request_for_each_8_mib(
    autojump_clock, bucket, block_kib, seconds
):
    chain = Chain(count=(128 << 10) // block_kib, size=block_kib << 10)
    async with node(bucket, cap_bytes=1 << 40, ram_blocks=40_000) as writer:
        await writer.save(chain)
    async with node(bucket, cap_bytes=1 << 40, ram_blocks=100_000) as reader:
        bucket.seconds["read"], before = seconds, bucket.calls["read"]
        began = trio.current_time()
        assert await reader.tiers.reader.prefetch(chain.addresses, began + 60) == len(chain.sizes)
        requests = bucket.calls["read"] - before
        assert requests <= 128 // 8
        assert trio.current_time() - began < 0.7 * requests * seconds, "they never overlapped"


@pytest.mark.parametrize("watermark", [0.9, 1])
async def test_full_ram_does_not_cut_the_requests_small(autojump_clock, bucket, watermark):
    chain = Chain(count=128, size=MIB)
    async with node(bucket, cap_bytes=1 << 40, ram_blocks=40_000) as writer:
        await writer.save(chain)
    async with (
        node(bucket, cap_bytes=1 << 40, ram_blocks=300 * 256, watermark=watermark) as reader,
        running(reader.tiers.evictor.run),
    ):
        for number in range(30):
            reader.store_chain(Chain(BENCH_MODEL, 10, start=100 * number, size=MIB))
        await trio.sleep(1)
        bucket.seconds["read"], before = 0.05, bucket.calls["read"]
        assert await reader.get(chain) == chain.blocks
        assert bucket.calls["read"] - before <= 128 // 8


async def test_load_or_recompute_weighs_the_measured_latency_and_rate(autojump_clock, bucket):
    first, second = Chain("first", 8, size=MIB // 4), Chain("second", 2, size=MIB // 4)
    async with node(bucket, ram_blocks=1024) as writer:
        await writer.save(first)
        await writer.save(second)
    bucket.seconds = {"read": 0.08, "list": 0.08}
    async with node(bucket, ram_blocks=4096) as reader:

        def cost():
            sources = reader.tiers.reader.sources(second.addresses)
            return [1 - saved for saved in savings(sources, 1, trio.current_time())]

        assert cost() == pytest.approx([0.08, 0])
        await reader.get(first)
        assert cost() == pytest.approx([0.08 + 0.01, 0.01], rel=0.05)


async def test_a_damaged_block_is_a_miss_until_it_is_written_again(autojump_clock, bucket, caplog):
    chain = Chain()
    async with node(bucket) as writer:
        await writer.save(chain)
    bucket.flip(*bucket.packs(), -5000)
    async with node(bucket) as reader:
        assert await reader.get(chain) == [*chain.blocks[:2], None, chain.blocks[3]]
        assert (reader.stats().checksum_failures, reader.match(chain.addresses)) == (1, 2)
        await reader.save(chain)
    async with node(bucket) as reader:
        assert await reader.get(chain) == chain.blocks
    assert len(warnings(caplog)) == 1


async def test_damaged_packs_are_deleted_and_foreign_objects_are_not(autojump_clock, bucket):
    chains = [Chain(name) for name in "abc"]
    async with node(bucket) as writer:
        for chain in chains:
            await writer.save(chain)
    flipped, cut, sound = bucket.packs()
    bucket.flip(flipped, 40)
    bucket.objects[cut] = bucket.objects[cut][:-1]
    newer = objects._sealed(sound[:-16].replace("/v1-", "/v2-"))
    foreign = [f"{objects.PACKS}/notes", f"{objects.MARKS}/0", f"{sound}.bak", newer, "other"]
    for name in foreign:
        bucket.place(name, bucket.objects[sound])
    async with node(bucket, ttl_seconds=100) as reader:
        assert [reader.match(chain.addresses) for chain in chains] == [0, 0, 4]
        assert set(bucket.objects) == {sound, *foreign}
        await trio.sleep(100 + SURVEY_SECONDS)
        assert set(bucket.objects) == set(foreign)


async def test_an_unreadable_pack_costs_only_its_blocks_and_a_clear_says_so(autojump_clock, bucket):
    lost, sound = Chain("lost"), Chain("sound")
    async with node(bucket) as writer:
        await writer.save(lost)
        bucket.failing = set(bucket.packs())
        await writer.save(sound)
    async with node(bucket) as reader:
        assert (await reader.get(lost), await reader.get(sound)) == ([None] * 4, sound.blocks)
        await reader.save(Chain("new"))
        with pytest.raises(KvcachedError, match="access is denied"):
            await reader.tiers.clear(Selector("lost"), 5, "a test")


async def test_an_object_that_has_gone_is_a_miss_and_no_outage(autojump_clock, bucket):
    chain = Chain()
    async with node(bucket) as writer:
        await writer.save(chain)
    async with node(bucket) as reader:
        bucket.objects.clear()
        assert await reader.get(chain) == [None] * 4
        assert (reader.match(chain.addresses), reader.stats().object_state) == (0, "ok")


@pytest.mark.parametrize("failing", [{"read"}, {"read", "list", "write", "delete"}])
async def test_an_outage_costs_misses_and_one_log_line(autojump_clock, bucket, caplog, failing):
    chain = Chain()
    async with node(bucket) as writer:
        await writer.save(chain)
    async with node(bucket) as reader:
        bucket.failing = failing
        for _ in range(600):
            assert await reader.get(chain) == [None] * 4
            await trio.sleep(1)
        assert (reader.stats().object_state, bucket.calls.total() < 120) == ("out", True)
        assert "throttling" in reader.stats().object_trouble
        bucket.failing = set()
        await trio.sleep(31)
        assert await reader.get(chain) == chain.blocks
    assert len(warnings(caplog)) == 1


async def test_a_stalled_store_makes_only_the_first_read_wait(autojump_clock, bucket):
    chain = Chain()
    async with node(bucket) as writer:
        await writer.save(chain)
    async with node(bucket) as reader:
        bucket.seconds, began = {"read": 1e6, "list": 1e6}, trio.current_time()
        for _ in range(3):
            assert await reader.get(chain, seconds=2) == [None] * 4
        assert trio.current_time() - began == pytest.approx(2)
        await trio.sleep(10)
        assert not reader.tiers.reader.fetches.flights
