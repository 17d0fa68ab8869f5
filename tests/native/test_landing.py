"""Blocks that native threads put straight into prepared places, over QUIC and over TCP."""

from contextlib import asynccontextmanager

import attrs
import pytest
import trio
from cryptography.hazmat.primitives.asymmetric import ec

from kvcached import accel
from kvcached.abc import HashedLease, PeerError, PreparedSink, StartupError, checksum
from kvcached.block import padded
from kvcached.errors import ConfigError
from kvcached.transports import tcp
from kvcached.wire import frame
from tests.native.test_quinn import SETTINGS, Party
from tests.transports.rigs import RIGS, on

pytestmark = pytest.mark.skipif(not accel.ENABLED, reason="the native extension is not built")
native = on("tcp", "quinn", "tcp-openssl", "quinn-aioquic")
SIZE = 50_001
BASE = 32 << 20


class Places(PreparedSink):
    """Has a place for each of `leases`, and leaves other blocks to the node's host."""

    def __init__(self, node, leases):
        self.reserve, self.commit, self.abort = node.host.reserve, node.host.commit, node.host.abort
        self.memory, self.runs, self.rooms, offset = node.host.memory, [], {}, BASE
        for lease in leases:
            self.rooms[lease.meta.address] = offset, lease.meta.size
            offset += padded(lease.meta.size)

    def places(self, addresses):
        return tuple(zip(*map(self.rooms.get, addresses), strict=True))

    def commit_run(self, addresses, first, checksums):
        self.runs.append((list(addresses), first, list(checksums)))

    @property
    def landed(self):
        return [address for addresses, _, sums in self.runs if sums for address in addresses]

    def bytes_of(self, lease):
        offset, size = self.rooms[lease.meta.address]
        return bytes(self.memory[offset : offset + size])


def change(host, lease, **fields):
    """Alter the metadata under which the host lends a block."""
    altered = attrs.evolve(lease, meta=attrs.evolve(lease.meta, **fields))
    host._by_digest[lease.meta.address.digest] = [altered]
    return altered


def chain(host, count, size=SIZE):
    leases, parent = [], None
    for seed in range(count):
        leases.append(change(host, host.add(seed, size), parent=parent, first_put_ns=7))
        parent = leases[-1].meta.address.digest
    return leases


def addresses(leases):
    return [lease.meta.address for lease in leases]


@native
@pytest.mark.parametrize("size", [1, 8192, SIZE])
async def test_a_chain_lands_in_runs_and_nothing_else_is_written(rig, size):
    async with rig.pair() as (near, far):
        leases = chain(far.host, 5, size)
        sink = Places(near, leases)
        await near.transport.fetch(far.endpoint, addresses(leases), sink)
        assert sink.landed == addresses(leases) and not near.host.blocks
        by_address = {lease.meta.address: lease.meta for lease in leases}
        for run, first, checksums in sink.runs:
            assert first == by_address[run[0]]
            assert checksums == [by_address[address].checksum for address in run]
        expected = b"".join(bytes(lease.pages) for lease in leases)
        assert sink.memory[BASE - 64 :][: len(expected) + 128] == bytes(64) + expected + bytes(64)


@on("tcp", "quinn")
@pytest.mark.parametrize("field", [{"parent": None}, {"first_put_ns": 8}, {"layers": 3}])
async def test_a_block_that_is_unlike_its_neighbour_starts_a_run(rig, field):
    async with rig.pair() as (near, far):
        leases = chain(far.host, 3, 300)
        leases[2] = change(far.host, leases[2], **field)
        sink = Places(near, leases)
        await near.transport.fetch(far.endpoint, addresses(leases), sink)
        assert [(len(run), first) for run, first, _ in sink.runs] == [
            (2, leases[0].meta),
            (1, leases[2].meta),
        ]


@on("tcp", "quinn")
async def test_a_damaged_block_and_a_miss_cost_only_themselves(rig):
    async with rig.pair() as (near, far):
        leases = chain(far.host, 5)
        leases[1].data[SIZE - 1] ^= 1
        del far.host._by_digest[leases[3].meta.address.digest]
        sink = Places(near, leases)
        await near.transport.fetch(far.endpoint, addresses(leases), sink)
        assert sink.landed == addresses(leases[::2])
        assert (addresses(leases[1:2]), leases[1].meta, []) in sink.runs
        assert not any(sink.bytes_of(leases[3]))


@on("tcp", "quinn")
async def test_a_block_of_another_size_is_reserved_and_its_place_left_alone(rig):
    async with rig.pair() as (near, far):
        leases = chain(far.host, frame.MAX_FRAME_BLOCKS, 100)
        sink = Places(near, leases)
        offset, _ = sink.rooms[leases[-1].meta.address]
        sink.rooms[leases[-1].meta.address] = offset, 99
        await near.transport.fetch(far.endpoint, addresses(leases), sink)
        assert sink.landed and [*sink.landed, *near.host.blocks] == addresses(leases)
        assert near.host.holds(leases[-1]) and not any(sink.bytes_of(leases[-1]))


@on("tcp", "quinn")
async def test_a_block_cannot_land_twice(rig):
    async with rig.pair() as (near, far):
        (lease,) = chain(far.host, 1)
        sink = Places(near, [lease])

        async def send_twice(frames, wanted, peer):
            await frames.send_blocks([lease], end=False)
            await frames.send_blocks([attrs.evolve(lease, pages=memoryview(bytes(SIZE)))], end=True)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(PeerError, match="not requested"):
            patch.setattr(far.transport.responder_class, "_send", staticmethod(send_twice))
            await near.transport.fetch(far.endpoint, addresses([lease]), sink)
        assert sink.landed == addresses([lease]) and sink.bytes_of(lease) == lease.data


@on("tcp", "quinn")
async def test_blocks_are_committed_as_they_come_and_none_lands_after_a_cancel(rig):
    async with rig.pair() as (near, far):
        leases, lend, resume = chain(far.host, 2), far.host.lend, trio.Event()

        @asynccontextmanager
        async def one_at_a_time(wanted):
            if len(wanted) == 1:
                await resume.wait()
            async with lend(wanted[:1]) as lent:
                yield lent

        far.host.lend, sink = one_at_a_time, Places(near, leases)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(near.transport.fetch, far.endpoint, addresses(leases), sink)
            await rig.eventually(lambda: sink.landed, "the first block is committed")
            nursery.cancel_scope.cancel()
        resume.set()
        await near.transport.exchange(far.endpoint, b"")
        await trio.sleep(0.05)
        assert sink.landed == addresses(leases[:1]) and not any(sink.bytes_of(leases[1]))


@on("tcp", "quinn")
async def test_pushed_blocks_come_with_the_checksum_of_what_was_stored(rig):
    async with rig.pair() as (near, far):
        leases, commit, seen = chain(near.host, 3, (1 << 20) + 5), far.host.commit, []
        leases[2].data[9] ^= 1
        far.host.unwanted.add(leases[0].meta.address)

        async def spy(lease):
            assert isinstance(lease, HashedLease)
            seen.append(lease.checksum)
            return await commit(lease)

        far.host.commit = spy
        assert await near.transport.push(far.endpoint, leases) == [False, True, False]
        assert seen == [checksum(lease.data) for lease in leases[1:]]


async def test_overlapping_quic_fetches_spread_over_connections():
    rig = attrs.evolve(RIGS["quinn"], options={"engine": "native", "threads": 3})
    async with rig.pair() as (near, far):
        leases, callers = chain(far.host, 3), set()
        respond = far.transport.responder_class.respond

        async def spy(responder, stream):
            callers.add(stream.remote.port)
            await respond(responder, stream)

        with pytest.MonkeyPatch.context() as patch, trio.fail_after(rig.patience_seconds):
            patch.setattr(far.transport.responder_class, "respond", spy)
            for _ in range(3):
                await near.transport.fetch(far.endpoint, addresses(leases), Places(near, leases))
            assert len(callers) == 1
            while len(callers) < 3:
                async with trio.open_nursery() as nursery:
                    for _ in range(6):
                        sink = Places(near, leases)
                        nursery.start_soon(
                            near.transport.fetch, far.endpoint, addresses(leases), sink
                        )
        assert len(callers) == near.transport.parallel_fetches == 3


async def test_a_peer_with_room_for_one_quic_connection_serves_overlapping_fetches():
    rig = attrs.evolve(RIGS["quinn"], options={"threads": 4, "max_connections": 1})
    async with rig.pair() as (near, far):
        leases = chain(far.host, 3)
        for _ in range(5):
            sinks = [Places(near, leases) for _ in range(4)]
            async with trio.open_nursery() as nursery:
                for sink in sinks:
                    nursery.start_soon(near.transport.fetch, far.endpoint, addresses(leases), sink)
            assert all(sink.landed == addresses(leases) for sink in sinks)


async def test_a_second_node_cannot_share_a_quic_port():
    rig = attrs.evolve(RIGS["quinn"], options={"threads": 2})
    async with rig.node() as first:
        with pytest.raises(StartupError, match="cannot listen"):
            async with rig.node(port=first.endpoint.port):
                pass


@pytest.mark.parametrize("threads", [0, 13, "2", True])
async def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises(ConfigError, match="from 1 to 12"):
        async with attrs.evolve(RIGS["tcp"], options={"threads": threads}).node():
            pass


def test_tcp_leaves_a_key_that_rustls_lacks_to_openssl(caplog):
    odd = Party("leaf", key=ec.generate_private_key(ec.SECP521R1())).credentials(ca=None)
    settings = attrs.evolve(SETTINGS, threads=4)
    assert tcp.TcpEngine(settings).threads == 4
    assert tcp.TcpEngine(attrs.evolve(settings, credentials=odd)).threads == 1
    assert "stay on one core" in caplog.text
    with pytest.raises(StartupError, match="P-256"):
        tcp.TcpEngine(attrs.evolve(settings, credentials=odd), "native")
