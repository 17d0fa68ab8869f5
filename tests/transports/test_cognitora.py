import random

import pytest
import trio

from kvcached.abc import Address, Endpoint, checksum
from kvcached.abc.transport import NoExchange
from kvcached.block import UNKNOWN_SCOPE
from tests.support import free_port
from tests.transports.old_peer import ACK, PULL, PUSH, OldPeer, old_frame, parse
from tests.transports.rigs import QUIC, on

DIGEST = b"d" * 32
BODY = random.Random(1).randbytes(300_001)


@pytest.fixture
def old():
    with OldPeer() as peer:
        yield peer


async def listening(old, mtls, port=None):
    endpoint = Endpoint("127.0.0.1", port or free_port())
    await old.listen(endpoint.port, mtls)
    return endpoint


@on(*QUIC)
async def test_an_old_node_pulls_and_pushes(rig, old):
    async with rig.node() as node:
        block = node.host.add(1, 5000, layer=5)
        digest = block.meta.address.digest
        reply = await old.request(node.endpoint, old_frame(PULL, digest, 5))
        assert parse(reply) == (PUSH, digest, 5, bytes(block.data))
        reply = await old.request(node.endpoint, old_frame(PULL, digest, 7))
        assert parse(reply) == (PUSH, digest, 7, b"")
        # One layer of this would come back to other nodes as if it were the whole block.
        digest = node.host.add(2, 3 * 5000, layers=3).meta.address.digest
        reply = await old.request(node.endpoint, old_frame(PULL, digest, 0))
        assert parse(reply) == (PUSH, digest, 0, b"")

        for _ in range(2):
            reply = await old.request(node.endpoint, old_frame(PUSH, DIGEST, 2, BODY))
            assert parse(reply) == (ACK, DIGEST, 2, b"")
        stored = node.host.blocks[Address(DIGEST, 2)]
        assert bytes(stored.data) == BODY
        assert (stored.meta.scope, stored.meta.checksum) == (UNKNOWN_SCOPE, checksum(BODY))


@on(*QUIC)
async def test_we_pull_from_and_push_to_an_old_node(rig, old, mtls):
    endpoint = await listening(old, mtls)
    old.blocks[DIGEST, 3] = BODY
    async with rig.node() as node:
        await node.transport.fetch(endpoint, [Address(DIGEST, 9), Address(DIGEST, 3)], node.host)
        assert {key: bytes(held.data) for key, held in node.host.blocks.items()} == {
            (DIGEST, 3): BODY
        }

        node.transport.streams.disconnect(endpoint)
        layered, too_long = node.host.add(1, 2000, layers=2), node.host.add(2, (16 << 20) + 1)
        single = node.host.add(3, 2000)
        taken = await node.transport.push(endpoint, [single, layered, too_long])
        assert taken == [True, False, False]
        assert old.blocks == {(DIGEST, 3): BODY, single.meta.address: bytes(single.data)}

        with pytest.raises(NoExchange):
            await node.transport.exchange(endpoint, b"hello")


@on(*QUIC)
async def test_many_readers_and_polls_get_all_that_an_old_node_holds(rig, old, mtls):
    endpoint = await listening(old, mtls)
    old.blocks = {(bytes([number]) * 32, 0): BODY[number:][:5000] for number in range(160)}
    async with rig.node() as node:

        async def read(keys):
            for key in keys:
                await node.transport.fetch(endpoint, [Address(*key)], node.host)
                with pytest.raises(NoExchange):
                    await node.transport.exchange(endpoint, b"poll")

        async with trio.open_nursery() as nursery:
            for first in range(8):
                nursery.start_soon(read, list(old.blocks)[first::8])
        assert {key: bytes(held.data) for key, held in node.host.blocks.items()} == old.blocks
    assert old.connections_closed == 0


@on(*QUIC)
async def test_a_read_that_is_given_up_fails_no_other(rig, old, mtls):
    endpoint = await listening(old, mtls)
    old.blocks = {(bytes([number]) * 32, 0): BODY[number:][:5000] for number in range(8)}
    old.stuck = {DIGEST}
    async with rig.node() as node:
        async with trio.open_nursery() as others, trio.open_nursery() as impatient:
            impatient.start_soon(node.transport.fetch, endpoint, [Address(DIGEST)], node.host)
            await rig.eventually(lambda: old.is_stuck, "the first request arrives")
            for key in old.blocks:
                others.start_soon(node.transport.fetch, endpoint, [Address(*key)], node.host)
            await trio.sleep(0.02)
            impatient.cancel_scope.cancel()
        assert node.host.blocks.keys() == old.blocks.keys()
    assert old.connections_closed


@on(*QUIC)
async def test_a_node_that_is_rolled_back_is_still_read(rig, old, mtls):
    async with rig.node() as node:
        async with rig.node(port=free_port()) as far:
            assert await node.fetch(far, far.host.add(1, 10))
        old.blocks[DIGEST, 0] = BODY
        endpoint = await listening(old, mtls, far.endpoint.port)
        # This goes out as early data, in a protocol that the peer no longer speaks.
        node.transport.streams.disconnect(endpoint)
        await node.transport.fetch(endpoint, [Address(DIGEST)], node.host)
        assert bytes(node.host.blocks[Address(DIGEST)].data) == BODY


@on(*QUIC)
async def test_bad_old_frames_store_nothing(rig, old, mtls):
    push = old_frame(PUSH, DIGEST, 0, BODY[:1000])
    oversized = push[:44] + ((16 << 20) + 1).to_bytes(8, "little")
    endpoint = await listening(old, mtls)
    async with rig.node() as node:
        for raw in (push[:-1], push[:20], oversized, b"\xff" * 52, old_frame(ACK, DIGEST, 0)):
            assert await old.request(node.endpoint, raw) == b""
        for old.reply_instead in (push[:-1], oversized, old_frame(PUSH, DIGEST, 1, b"other")):
            fetch = node.transport.fetch(endpoint, [Address(DIGEST)], node.host)
            await rig.fails(fetch, "a bad reply")
        assert not node.host.blocks


@on(*QUIC)
async def test_mtls_turns_the_old_protocol_off(rig, old, mtls):
    # The old server even has a certificate that we trust.
    endpoint = await listening(old, mtls)
    old.blocks[DIGEST, 0] = BODY
    async with rig.node(mtls=mtls) as node:
        digest = node.host.add(1, 10).meta.address.digest
        assert await old.request(node.endpoint, old_frame(PULL, digest, 0)) == b""
        await rig.fails(node.transport.fetch(endpoint, [Address(DIGEST)], node.host), "0.3.1")
