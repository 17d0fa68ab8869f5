"""When records reach the index."""

import pytest
import trio

from kvcached.services.tiers.disk import indexer
from tests.disk.rig import BLOCK_BYTES, started


@pytest.fixture(autouse=True)
def small_bursts(monkeypatch):
    monkeypatch.setattr(indexer, "_BURST_BYTES_PER_SECOND", 20 * BLOCK_BYTES)


def records(rig):
    return len(list(rig.index.scan()))


async def spill_for(rig, seconds):
    for _ in range(10 * seconds):
        rig.put(f"at {trio.current_time()}")
        await trio.sleep(0.1)


async def test_records_wait_for_a_burst_to_end(autojump_clock):
    async with started() as rig:
        await spill_for(rig, 10)
        assert rig.store.ssd_blocks > 600 and not records(rig)
        await trio.sleep(2)
        assert records(rig) == rig.store.ssd_blocks


async def test_but_not_for_ever(autojump_clock):
    async with started() as rig:
        await spill_for(rig, 35)
        assert records(rig) > 0.8 * rig.store.ssd_blocks


async def test_nor_when_a_flush_needs_them(autojump_clock):
    async with started() as rig:
        await spill_for(rig, 5)
        with trio.fail_after(0.01):
            await rig.tiers.flush(5)
        assert records(rig) == rig.store.ssd_blocks
