"""Release 0.3.1's peer protocol, in both directions: one block of one layer on each stream."""

import time
from collections import Counter

import trio

from kvcached.abc.storage import Lease
from kvcached.abc.transport import BlockHost, BlockSink
from kvcached.address import Address
from kvcached.block import BlockMeta, checksum
from kvcached.errors import FormatError, PeerError
from kvcached.transports.engine import Stream
from kvcached.transports.quota import Quota
from kvcached.wire.legacy import (
    HEADER_BYTES,
    LEGACY_SCOPE,
    MAX_BODY_BYTES,
    Header,
    Op,
    decode,
    encode,
)

_INLINE_COPY_BYTES = 1 << 20


def can_carry(meta: BlockMeta) -> bool:
    """A block is never cut into layers: the first would come back, and pass for all of it."""
    return meta.layers == 1 and meta.size <= MAX_BODY_BYTES


async def pull(stream: Stream, address: Address, sink: BlockSink, traffic: Counter[str]) -> None:
    await stream.send([encode(Header(Op.PULL, address))], finish=True)
    reply = await _receive_header(stream)
    if reply.op is not Op.PUSH or (reply.body_bytes and reply.address != address):
        raise PeerError("sent a block that was not requested")
    if reply.body_bytes:
        await _receive_block(stream, reply, sink, traffic)


async def push(stream: Stream, lease: Lease, traffic: Counter[str]) -> None:
    address, body = lease.meta.address, lease.data[: lease.meta.size]
    await stream.send([encode(Header(Op.PUSH, address, len(body))), body], finish=True)
    if (await _receive_header(stream)).op is not Op.ACK:
        raise PeerError("did not acknowledge a push")
    traffic["legacy_bytes_sent"] += len(body)


async def respond(stream: Stream, host: BlockHost, quota: Quota, traffic: Counter[str]) -> None:
    request = await _receive_header(stream)
    address, peer = request.address, stream.remote.host
    if request.op is Op.PULL:
        async with quota.claim(peer, MAX_BODY_BYTES) as claim, host.lend([address]) as (lease,):
            claim.resize(0 if lease is None else lease.meta.size)
            body = lease.data[: lease.meta.size] if lease and can_carry(lease.meta) else b""
            await stream.send([encode(Header(Op.PUSH, address, len(body))), body], finish=True)
        traffic["legacy_bytes_sent"] += len(body)
        return
    if request.op is not Op.PUSH or not request.body_bytes:
        raise FormatError("a request that is neither a pull nor a push of a block")
    await stream.confirm()
    async with quota.claim(peer, request.body_bytes):
        held = await _receive_block(stream, request, host, traffic)
        if not held:
            async with host.lend([address]) as (lease,):
                held = lease is not None
    # That release has no way to say no, except a stream that ends without its ack.
    if not held:
        raise PeerError("no room for its block")
    await stream.send([encode(Header(Op.ACK, address))], finish=True)


async def _receive_header(stream: Stream) -> Header:
    raw = memoryview(bytearray(HEADER_BYTES))
    await stream.receive_into([raw])
    return decode(raw)


async def _receive_block(
    stream: Stream, header: Header, sink: BlockSink, traffic: Counter[str]
) -> bool:
    # Room is reserved by metadata, and the checksum in that is known only after the last byte.
    body = memoryview(bytearray(header.body_bytes))
    await stream.receive_into([body])
    traffic["legacy_bytes_received"] += len(body)
    meta = BlockMeta(
        header.address, 1, len(body), checksum(body), None, LEGACY_SCOPE, time.time_ns()
    )
    lease = sink.reserve(meta)
    if lease is None:
        return False
    try:
        for start in range(0, len(body), _INLINE_COPY_BYTES):
            part = slice(start, start + _INLINE_COPY_BYTES)
            lease.data[part] = body[part]
            await trio.lowlevel.checkpoint()
    except BaseException:
        sink.abort(lease)
        raise
    return await sink.commit(lease)
