"""Fetches into a RAM that is full of blocks which the SSD lacks: each block is read once."""

from contextlib import asynccontextmanager

import pytest
import trio

from kvcached import plugins
from tests.disk.rig import started

RAM_BLOCKS = 1024
POLICIES = pytest.mark.parametrize("policy", ["lru", "learned"])


@asynccontextmanager
async def full_node(policy, blocks_per_rank):
    policy = plugins.load_plugin(plugins.POLICY, policy)
    async with started(ram_blocks=RAM_BLOCKS, policy=policy, watermark=0.9) as rig:
        ranks = [await rig.put_cold(f"rank {rank}", blocks_per_rank) for rank in range(8)]
        for number in range(14):
            await trio.sleep(0.2)
            rig.put(f"other {number}", 64)
        rig.disk.bytes_per_second = 16 << 20
        yield rig, ranks


async def for_each(call, ranks, *args):
    async with trio.open_nursery() as nursery:
        for addresses in ranks:
            nursery.start_soon(call, addresses, *args)


@POLICIES
@pytest.mark.parametrize("blocks_per_rank", [60, 100])
async def test_prefetches_do_not_evict_each_other(policy, blocks_per_rank, autojump_clock):
    """The larger prompt is more than prefetches may hold, and the reads bring the rest."""
    async with full_node(policy, blocks_per_rank) as (rig, ranks):
        await for_each(rig.tiers.reader.prefetch, ranks, trio.current_time() + 10)
        await trio.sleep(2)
        prefetched = rig.stats().promotions
        assert min(8 * blocks_per_rank, RAM_BLOCKS // 2) <= prefetched <= RAM_BLOCKS * 0.8
        await for_each(rig.read, ranks)
        assert (rig.stats().promotions, rig.stats().dropped) == (8 * blocks_per_rank, 0)


@POLICIES
async def test_reads_do_not_evict_what_others_have_read_ahead(policy, autojump_clock):
    async with full_node(policy, 200) as (rig, ranks):
        await for_each(rig.read, ranks)
        assert (rig.stats().promotions, rig.stats().dropped) == (8 * 200, 0)


async def test_a_prefetch_that_nobody_reads_gives_way_in_time(autojump_clock):
    async with full_node("lru", 400) as (rig, ranks):

        async def prefetch(rank):
            return await rig.tiers.reader.prefetch(ranks[rank], trio.current_time() + 10)

        assert await prefetch(0) == 400
        await prefetch(1)
        assert await prefetch(2) == 0
        await trio.sleep(20)
        assert await prefetch(2) == 400
