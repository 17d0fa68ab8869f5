"""What a peer that breaks the rules can reach."""

import attrs
import pytest
import trio

from kvcached.abc import PeerError, TlsFiles
from kvcached.transports import pki
from kvcached.transports.rdma import acceptor
from kvcached.transports.rdma.device import VerbsError
from kvcached.transports.rdma.pair import Pair
from kvcached.wire import frame, rdma
from tests.rdma.nodes import (
    KIB,
    MIB,
    STALL_SECONDS,
    addresses,
    borrow,
    raw_pair,
    read,
    start_node,
    until,
)

SIZE = 5000


def refused():
    return pytest.raises(VerbsError, match=r"(?i)remote (access|invalid\w* request) error")


@pytest.fixture
def block(far):
    return [far.host.add(seed, SIZE) for seed in range(3)][1]


@pytest.mark.parametrize("shift, length", [(-1, 1), (SIZE, 1), (0, SIZE + 1), (8 * KIB, SIZE)])
async def test_a_key_reads_its_block_and_not_a_byte_more(near, far, block, shift, length):
    if far.transport.devices[0].port.device.startswith("rxe"):
        pytest.skip("Soft-RoCE checks a window's key, but not its bounds")
    async with raw_pair(near, far) as pair:
        address, key = await borrow(pair, block.meta.address)
        assert await read(near, pair, address, SIZE, key) == bytes(block.data)
        near.host.memory[:SIZE] = bytes(SIZE)
        with refused():
            await read(near, pair, address + shift, length, key)
    assert not any(near.host.memory[: 2 * SIZE])
    await until(lambda: far.host.lent == 0)


async def test_a_window_is_bound_to_exactly_the_blocks_that_touch(near, far, monkeypatch):
    blocks = [far.host.add(seed, size) for seed, size in enumerate([4 * KIB, SIZE, SIZE, 1])]
    device, reaches = far.transport.devices[0], []
    reach = device.verbs.MWBindInfo

    def spy(region, address, length, access):
        reaches.append((address, length, access))
        return reach(region, address, length, access)

    monkeypatch.setattr(device.verbs, "MWBindInfo", spy)
    await near.fetch(far, [*blocks[:2], blocks[3]])
    read_only = device.verbs.IBV_ACCESS_REMOTE_READ
    assert reaches == [
        (device.locate(blocks[0]), 4 * KIB + SIZE, read_only),
        (device.locate(blocks[3]), 1, read_only),
    ]


@pytest.mark.parametrize("whole_arena", [False, True])
async def test_no_key_writes(near, far, block, whole_arena):
    before = bytes(block.data)
    async with raw_pair(near, far, claims_to_lend=whole_arena) as pair:
        if whole_arena:
            device = far.transport.devices[0]
            address, key = device.locate(block), device.arena.remote_key
        else:
            address, key = await borrow(pair, block.meta.address)
        arena = near.transport.devices[0].arena
        pair._aim(arena, arena.address, 16)
        pair._request.set_wr_rdma(key, address)
        pair._post(99, pair.device.verbs.IBV_WR_RDMA_WRITE)
        with refused():
            while True:
                await pair.wait()
    assert bytes(block.data) == before


@pytest.mark.parametrize("lending", [False, True])
async def test_the_arenas_own_key_reads_nothing(near, far, block, lending):
    device = far.transport.devices[0]
    async with raw_pair(near, far, claims_to_lend=lending) as pair:
        with refused():
            await read(near, pair, device.locate(block), 16, device.arena.remote_key)


async def test_a_key_works_on_no_other_pair(near, far, block):
    async with (
        raw_pair(near, far) as pair,
        raw_pair(near, far) as other,
    ):
        address, key = await borrow(pair, block.meta.address)
        with refused():
            await read(near, other, address, SIZE, key)


async def test_a_block_is_pinned_for_as_long_as_its_key_works(near, far, block):
    async with raw_pair(near, far) as pair:
        address, key = await borrow(pair, block.meta.address)
        assert await read(near, pair, address, SIZE, key) == bytes(block.data)
        assert far.host.lent == 1
        await pair.send(rdma.encode(frame.Taken([True])))
        await until(lambda: far.host.lent == 0)
        with refused():
            await read(near, pair, address, SIZE, key)


async def test_a_silent_reader_loses_its_pin(near, far, block, monkeypatch):
    monkeypatch.setattr(acceptor, "Pair", lambda *args, lending, patience: hasty(*args, lending))
    async with raw_pair(near, far) as pair:
        await borrow(pair, block.meta.address)
        await until(lambda: far.host.lent == far.count("pairs") == 0)
    assert (far.count("regions"), far.count("windows")) == (1, 0)


def hasty(device, lending):
    return Pair(device, lending=lending, patience=5)


@pytest.mark.parametrize(
    "replies",
    [[frame.Taken(())] * 2, [frame.Taken([True, True])], [frame.End()]],
    ids=["endless progress", "too many flags", "wrong frame"],
)
async def test_a_reader_that_talks_nonsense_is_dropped_at_once(near, far, block, replies):
    async with raw_pair(near, far) as pair:
        await borrow(pair, block.meta.address)
        for reply in replies:
            await pair.send(rdma.encode(reply))
        with trio.fail_after(STALL_SECONDS / 2):
            await until(lambda: far.host.lent == far.count("pairs") == 0)


@pytest.mark.parametrize("fault", ["offset", "length", "key", "no grant", "huge"])
async def test_a_push_with_a_false_grant_changes_nothing(near, far, block, fault):
    offered = near.host.add(9, SIZE)
    before = bytes(far.host.memory[: 24 * KIB])
    async with raw_pair(near, far, lending=True) as pair:
        address = near.transport.devices[0].locate(offered)
        key = await pair.lend(address, SIZE)
        meta = attrs.evolve(offered.meta, size={"length": MIB, "huge": 2**40}.get(fault, SIZE))
        # Past the arena's end, since Soft-RoCE does not check a window's bounds.
        beyond = address + len(near.host.memory) - {"offset": 1, "length": SIZE}.get(fault, 0)
        grant = rdma.Grant(
            beyond if fault in ("offset", "length") else address, key ^ (fault == "key")
        )
        await pair.send(rdma.encode(frame.Push()))
        await pair.send(rdma.encode(frame.Blocks([meta]), [] if fault == "no grant" else [grant]))
        await until(lambda: far.count("pairs") == 0)
    assert meta.address not in far.host.blocks
    assert bytes(far.host.memory[: 24 * KIB]) == before
    far.host.check_leases()


async def test_a_block_that_was_not_requested_is_refused(near, far, block, monkeypatch):
    find, other = far.host._find, far.host.add(7, SIZE)
    answers = iter([other])
    monkeypatch.setattr(far.host, "_find", lambda address: next(answers, None) or find(address))
    await near.fetch(far, [block])
    assert list(near.host.blocks) == addresses([block])
    assert (near.count("pair_failures"), near.count("bytes_received")) == (1, 0)


async def test_mtls_decides_who_gets_a_pair(nursery, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for folder in (ours, theirs):
        pki.init_pki(folder)

    def files(own):
        return TlsFiles(ours / "ca.crt", own / "leaf.crt", own / "leaf.key")

    far, member = [await start_node(nursery, mtls=files(ours)) for _ in range(2)]
    block = far.host.add(1, SIZE)
    (theirs / "both.crt").write_text(
        (ours / "ca.crt").read_text() + (theirs / "ca.crt").read_text()
    )
    for mtls in (None, attrs.evolve(files(theirs), ca=theirs / "both.crt")):
        stranger = await start_node(nursery, mtls=mtls)
        with pytest.raises(PeerError):
            await stranger.fetch(far, [block])
        assert far.count("pairs") == stranger.count("pairs_dialed") == 0
    await member.fetch(far, [block])
    assert member.count("bytes_received") == SIZE
