"""Peers that break the protocol, played on a bare engine."""

import random
import socket
import struct
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

from kvcached.abc import PeerError, TransportSettings
from kvcached.endpoint import Endpoint
from kvcached.testing.memory_host import MemoryHost
from kvcached.transports import peer, responder
from kvcached.transports.engine import Limits
from kvcached.wire import frame
from kvcached.wire.frame import Blocks, End, Fetch, Message, Push, encode
from tests.transports.rigs import QUIC, TCP, on

ENGINES = (*TCP, *QUIC)


def prefix(op, header_bytes, body_bytes=0):
    return b"KV\1" + struct.pack("<BIQ", op, header_bytes, body_bytes)


def blocks_frame(lease):
    return encode(Blocks([lease.meta])) + bytes(lease.data)


async def read(stream, size=1):
    buffer = bytearray(size)
    await stream.receive_into([memoryview(buffer)])
    return bytes(buffer)


@asynccontextmanager
async def scripted_server(rig, replies):
    """Answers each fetch of one address with the next of `replies`."""
    settings = TransportSettings(Endpoint(rig.host, 0), memoryview(b""), None, 20, rig.options)
    engine = rig.factory(settings).streams

    async def answer():
        for reply in replies:
            stream = await engine.accept()
            await read(stream, frame.PREFIX_BYTES + 36)
            await stream.send([reply], finish=True)
            # TCP has no other way to end a stream.
            stream.abort() if engine.name == "tcp" else stream.close()

    async with trio.open_nursery() as nursery:
        endpoint = await nursery.start(engine.run)
        nursery.start_soon(answer)
        yield endpoint
        nursery.cancel_scope.cancel()


@on(*ENGINES)
async def test_a_bad_request_ends_only_its_stream(rig, caplog):
    async with rig.pair() as (near, far):
        push = encode(Push()) + blocks_frame(near.host.add(1, 5000))
        far.host.unwanted.update(near.host.blocks)
        bystander = await near.transport.streams.open(far.endpoint)
        hello = encode(Message(b"aa"))
        await bystander.send([hello[:-1]])
        for request in (
            random.Random(0).randbytes(100),
            b"KV\2" + hello[3:],
            prefix(99, 0),
            prefix(frame.Op.FETCH, 2**32 - 1),
            prefix(frame.Op.FETCH, 35) + bytes(35),
            encode(End()),
            encode(Push()) + prefix(frame.Op.BLOCKS, 10, 2**63),
            encode(Push()) + prefix(frame.Op.BLOCKS, 10, 10) + bytes(10),
            push + hello,
        ):
            stream = await near.transport.streams.open(far.endpoint)
            await stream.send([request])
            await rig.fails(read(stream), f"the request {request[:20]}")
            stream.abort()
        await bystander.send([hello[-1:]], finish=True)
        assert await read(bystander, len(hello)) == hello
        bystander.close()
        assert not far.host.blocks
        assert "Traceback" not in caplog.text


@on(*ENGINES)
@pytest.mark.parametrize("ending", ["abort", "silence"])
async def test_a_cut_push_gives_its_room_back(rig, ending):
    async with rig.node() as near, rig.node(impatient=ending == "silence") as far:
        stream = await near.transport.streams.open(far.endpoint)
        await stream.send([encode(Push()) + blocks_frame(near.host.add(1, 5000))[:-1]])
        if ending == "abort":
            await rig.eventually(lambda: far.host.reserved, "room is reserved")
        else:
            await rig.fails(read(stream), "a push that stalled")
        stream.abort()
        await rig.eventually(lambda: not far.host.reserved, "the room is given back")
        assert not far.host.blocks


@on(*ENGINES)
async def test_a_bad_reply_stores_nothing(rig):
    source = MemoryHost()
    wanted, other = source.add(1, 5000, layer=4), source.add(2, 5000)
    next_layer = attrs.evolve(wanted.meta, address=wanted.meta.address._replace(layer=5))
    end = encode(End())
    replies = {
        "not requested": blocks_frame(other) + end,
        ":5, which was not requested": encode(Blocks([next_layer])) + bytes(wanted.data) + end,
        "ended|closed|reset": blocks_frame(wanted)[:-1],
        "too long": prefix(frame.Op.BLOCKS, 200, 1 << 40),
        "not a kvcached frame": bytes(100),
        "answered a fetch with Message": encode(Message(b"")),
        "refused: 'busy'": encode(frame.Refusal("busy")),
    }
    twice = blocks_frame(wanted) * 2 + end
    async with rig.node() as node, scripted_server(rig, [*replies.values(), twice]) as server:
        for message in replies:
            with pytest.raises(PeerError, match=message):
                await node.transport.fetch(server, [wanted.meta.address], node.host)
            assert not node.host.blocks
        with pytest.raises(PeerError, match="not requested"):
            await node.transport.fetch(server, [wanted.meta.address], node.host)


@on(*ENGINES)
async def test_noise_on_the_port_disturbs_nobody(rig):
    generator = random.Random(0)
    async with rig.pair() as (near, far):
        assert await near.fetch(far, far.host.add(1, 10))
        kind = socket.SOCK_STREAM if far.transport.engine == "tcp" else socket.SOCK_DGRAM
        initial = b"\xc0\0\0\0\1\x08"
        for size in (0, 1, 20, 50, 1199, 1200, 9000) * 12:
            tail = generator.randbytes(8) + b"\0\0\x44\x00" + generator.randbytes(size)
            for noise in (generator.randbytes(size), initial + tail):
                with trio.socket.socket(type=kind) as sock:
                    await sock.connect(far.endpoint)
                    await sock.send(noise)
        assert await near.fetch(far, far.host.add(2, 10))
        near.transport.streams.disconnect(far.endpoint)
        assert await near.fetch(far, far.host.add(3, 10))


@on(*ENGINES)
async def test_a_bug_in_the_host_fails_one_call(rig, caplog):
    async with rig.pair() as (near, far):
        far.host.answer = None
        await rig.fails(near.transport.exchange(far.endpoint, b""), "a host that raises")
        assert "TypeError" in caplog.text
        assert await near.fetch(far, far.host.add(1, 10))


@on(*ENGINES)
async def test_connections_are_capped_for_each_peer(rig, monkeypatch):
    monkeypatch.setattr(peer, "Limits", lambda **more: Limits(connections_per_peer=1, **more))
    async with rig.pair() as (first, server), rig.node(impatient=True) as second:
        block = server.host.add(1, 10)
        assert await first.fetch(server, block)
        await rig.fails(second.fetch(server, block), "a second connection from one address")
        first.transport.streams.disconnect(server.endpoint)
        await rig.until_it_works(lambda: second.fetch(server, block), "there is room")


@on(*ENGINES)
async def test_streams_are_capped_for_each_peer(rig, monkeypatch):
    monkeypatch.setattr(responder, "STREAMS_PER_PEER", 3)
    async with rig.pair() as (near, far), trio.open_nursery() as nursery:
        block = far.host.add(1, 10)
        far.host.frozen = True
        for _ in range(3):
            nursery.start_soon(near.fetch, far, block)
        await rig.eventually(lambda: far.host.lent == 3, "three requests are under way")
        await rig.fails(near.fetch(far, block), "a fourth stream")
        far.host.frozen = False


@on(*ENGINES)
async def test_a_peer_that_never_reads_pins_only_its_quota(rig, monkeypatch):
    monkeypatch.setattr(responder, "BYTES_PER_PEER", 100 << 20)
    async with rig.pair() as (near, far):
        block = far.host.add(1, 50 << 20)
        streams = []
        for count in (1, 2, 2, 2):
            streams.append(await near.transport.streams.open(far.endpoint))
            await streams[-1].send([encode(Fetch([block.meta.address]))], finish=True)
            await rig.eventually(lambda count=count: far.host.lent >= count, "it is being sent")
        await near.transport.exchange(far.endpoint, b"")
        # Two still send, so no buffer has swallowed them, and the others wait their turn.
        assert far.host.lent == 2
        for stream in streams:
            stream.abort()
        await rig.eventually(lambda: not far.host.lent, "the pins are released")
