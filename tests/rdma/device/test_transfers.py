import ctypes
import gc
import os
import random
import re
import sys
import time
from pathlib import Path

import attrs
import pytest
import trio

from kvcached.abc import Address, checksum
from kvcached.address import Scope
from kvcached.block import MAX_BLOCK_BYTES
from kvcached.testing.memory_host import MemoryHost
from kvcached.transports.rdma import acceptor, dialer
from kvcached.transports.rdma.device import Device
from kvcached.transports.rdma.pair import MAX_READS
from tests.rdma.nodes import KIB, MIB, addresses, raw_pair, start_node, until

SIZES = [1, 4 * KIB - 1, 4 * KIB, 4 * KIB, 64 * KIB, MIB - 1, MIB, MIB + 1, 5 * MIB + 7]


@pytest.mark.parametrize("pushing", [False, True])
async def test_blocks_of_every_size_move_by_rdma_alone(near, far, pushing):
    blocks = [far.host.add(seed, size) for seed, size in enumerate(SIZES)]
    if pushing:
        assert await far.transport.push(near.endpoint, blocks) == [True] * len(blocks)
    else:
        await near.fetch(far, blocks)
    assert near.holds(blocks)
    await until(lambda: far.count("bytes_sent") == sum(SIZES))
    assert near.count("bytes_received") == sum(SIZES)
    assert near.count("fallbacks") == far.count("fallbacks") == 0


async def test_a_block_at_the_size_limit(nursery):
    near, far = [await start_node(nursery, MemoryHost(MAX_BLOCK_BYTES)) for _ in range(2)]
    address = Address(b"\1" * 32)
    meta = attrs.evolve(MemoryHost(MIB).add(0, 1).meta, address=address, size=MAX_BLOCK_BYTES)
    room = far.host.reserve(meta)
    generator = random.Random(0)
    for start in range(0, MAX_BLOCK_BYTES, MIB // 2):
        room.data[start : start + 64] = generator.randbytes(64)
    block = attrs.evolve(room, meta=attrs.evolve(meta, checksum=checksum(room.data)))
    assert await far.host.commit(block)

    await near.fetch(far, [block])
    assert near.host.blocks[address].meta == block.meta
    assert checksum(near.host.blocks[address].data) == block.meta.checksum
    assert near.count("bytes_received") == MAX_BLOCK_BYTES


async def test_headers_longer_than_a_message_are_split(near, far):
    scope = Scope(model="m" * 3000, dtype="float16", block_size=16)
    blocks = [far.host.add(seed, 100) for seed in range(40)]
    blocks = [attrs.evolve(each, meta=attrs.evolve(each.meta, scope=scope)) for each in blocks]
    assert all(await far.transport.push(near.endpoint, blocks))
    assert near.holds(blocks)
    assert far.count("fallbacks") == 0


async def test_more_scattered_blocks_than_a_pair_can_bind_at_once(near, far):
    blocks = [far.host.add(seed, 100) for seed in range(3 * MAX_READS)]
    await near.fetch(far, blocks)
    assert near.holds(blocks) and near.count("fallbacks") == 0
    await until(lambda: far.host.lent == far.count("windows") == 0)


async def test_a_device_without_windows_lends_its_one_key(nursery, near, monkeypatch, caplog):
    monkeypatch.setattr(Device, "_offers_windows", lambda *_: False)
    far = await start_node(nursery)
    blocks = [far.host.add(seed, 5000) for seed in range(4)]
    await near.fetch(far, blocks[:2])
    assert all(await far.transport.push(near.endpoint, blocks[2:]))
    assert near.holds(blocks) and near.count("fallbacks") == far.count("fallbacks") == 0
    assert "reads all of the RAM tier" in caplog.text


async def test_a_damaged_block_is_not_kept(near, far):
    good, bad = far.host.add(1, 64 * KIB), far.host.add(2, 64 * KIB)
    bad.data[-1] ^= 1
    await near.fetch(far, [bad, good])
    assert list(near.host.blocks) == addresses([good])
    assert await far.transport.push(near.endpoint, [bad]) == [False]
    near.host.check_leases()


async def test_declining_rdma_uses_none(near, far):
    block = far.host.add(1, 8 * KIB)
    await near.transport.route(rdma=False).fetch(far.endpoint, addresses([block]), near.host)
    assert near.holds([block])
    assert near.count("pairs_dialed") == near.count("fallbacks") == 0


async def test_more_calls_than_pairs(near, far):
    blocks = [far.host.add(seed, 32 * KIB) for seed in range(3 * dialer.CALLS_PER_PEER)]
    async with trio.open_nursery() as calls:
        for block in blocks:
            calls.start_soon(near.fetch, far, [block])
    assert near.holds(blocks)
    assert near.count("pairs") <= dialer.CALLS_PER_PEER
    assert near.count("fallbacks") == 0


async def test_waiting_takes_no_processor_time(near, far):
    block = far.host.add(1, KIB)
    parked = trio.Event()

    async def park():
        parked.set()
        await trio.sleep_forever()

    far.host._thaw = park
    async with trio.open_nursery() as calls:
        calls.start_soon(near.fetch, far, [block])
        await parked.wait()
        before = time.thread_time()
        await trio.sleep(2)
        assert time.thread_time() - before < 1
        calls.cancel_scope.cancel()


async def test_old_pairs_are_closed_on_both_sides(nursery, far, monkeypatch):
    monkeypatch.setattr(dialer, "LIFE_SECONDS", 0.3)
    near = await start_node(nursery)
    await near.fetch(far, [far.host.add(1, KIB)])
    assert near.count("pairs_dialed") == 1
    await until(lambda: near.count("pairs") == far.count("pairs") == 0)
    assert near.count("regions") == far.count("regions") == 1


async def test_a_caller_cannot_keep_a_pair_for_ever(near, far, monkeypatch):
    monkeypatch.setattr(acceptor, "LIFE_SECONDS", 0.3)
    async with raw_pair(near, far):
        await until(lambda: far.count("pairs") == 0)


class ForgetfulHost(MemoryHost):
    """Verifies each block that it receives, and gives the next one the same room."""

    verified = 0

    async def commit(self, lease):
        del self.reserved[lease.offset]
        self.verified += checksum(lease.data) == lease.meta.checksum
        lease.data[:8] = bytes(8)
        if not self.reserved:
            self._end = 0
        return True


class HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo2`. pyverbs' requests live on that heap."""

    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("allocated", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def footprint():
    gc.collect()
    pinned = int(re.search(r"VmPin:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapUse
    return pinned, len(os.listdir("/proc/self/fd")), mallinfo().allocated, sys.getallocatedblocks()


async def test_thousands_of_transfers_leave_nothing_behind(nursery, far, monkeypatch):
    monkeypatch.setattr(dialer, "LIFE_SECONDS", 3600)
    monkeypatch.setattr(acceptor, "LIFE_SECONDS", 3600)
    # trio keeps up to a thousand spent deadlines, which would hide a leak of that size.
    monkeypatch.setattr("trio._core._run.DEADLINE_HEAP_MIN_PRUNE_THRESHOLD", 10)
    near = await start_node(nursery, ForgetfulHost(MIB))
    blocks = [far.host.add(seed, 1000) for seed in range(4)]  # Each needs a window of its own.

    async def transfer(rounds):
        for _ in range(rounds):
            await near.fetch(far, blocks)
            await far.transport.push(near.endpoint, blocks)
        await until(lambda: far.host.lent == 0)
        return [node.count(name) for node in (near, far) for name in ("pairs", "regions")]

    counts, (pinned, descriptors, heap, objects) = await transfer(20), footprint()
    registered = near.count("registrations"), far.count("registrations")
    assert await transfer(300) == counts == [2, 3, 2, 3]
    assert (near.count("registrations"), far.count("registrations")) == registered
    after = footprint()
    assert near.host.verified == 320 * 8
    assert near.count("fallbacks") == far.count("fallbacks") == 0
    assert after[0] <= pinned and after[1] <= descriptors
    assert after[2] - heap < 64 * KIB
    assert after[3] - objects < 500
