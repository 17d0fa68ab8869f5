"""Cognitora 0.3.1's peer protocol, in both directions: one block of one layer on each stream.

It has no authentication, model or checksum, so it is spoken only without mTLS, while that
release's nodes are being replaced. `services/tiers/cognitora.py` decides when to ask them.

Such a node serves a connection's streams one after the other, and closes the connection when one
is aborted or ends before its request. So every stream gets a request, and transfers take turns:
one that is given up then takes no other with it.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import trio

from kvcached.abc.storage import Lease
from kvcached.abc.transport import BlockHost, BlockSink, NoExchange, TransportSettings
from kvcached.address import DIGEST_BYTES, Address
from kvcached.block import UNKNOWN_SCOPE, BlockMeta, checksum
from kvcached.endpoint import Endpoint
from kvcached.errors import FormatError, PeerError
from kvcached.transports.engine import Engine, EngineSettings, Stream
from kvcached.transports.peer import OtherProtocol, PeerTransport
from kvcached.transports.quota import Quota
from kvcached.transports.responder import Responder
from kvcached.wire.cognitora import ALPN, HEADER_BYTES, MAX_BODY_BYTES, Header, Op, decode, encode

_INLINE_COPY_BYTES = 1 << 20
_NO_OP = encode(Header(Op.ACK, Address(bytes(DIGEST_BYTES))))
_NO_OP_SECONDS = 0.1


class BilingualResponder(Responder):
    """Answers each stream in the protocol that its connection chose."""

    async def _respond(self, stream: Stream) -> None:
        if stream.alpn != ALPN:
            return await super()._respond(stream)
        if self._gate:
            await self._gate.check(stream.remote.host)
        await _respond(stream, self._host, self._bytes, self._traffic)


class BilingualTransport(PeerTransport):
    """Speaks our protocol, and Cognitora's to a peer whose handshake chooses that."""

    alpns_without_mtls = (ALPN,)
    responder_class = BilingualResponder

    def __init__(
        self, settings: TransportSettings, make_engine: Callable[[EngineSettings], Engine]
    ) -> None:
        super().__init__(settings, make_engine)
        self._turns = Quota("transfers", 1, settings.stall_seconds)

    async def fetch(self, peer: Endpoint, addresses: Sequence[Address], sink: BlockSink) -> None:
        try:
            await super().fetch(peer, addresses, sink)
        except OtherProtocol:
            for address in addresses:
                async with self._turns.claim(peer):
                    await self._call(peer, partial(_pull, address, sink, self._traffic), alpn=ALPN)

    async def push(self, peer: Endpoint, leases: Sequence[Lease]) -> list[bool]:
        try:
            return await super().push(peer, leases)
        except OtherProtocol:
            for lease in leases:
                if _can_carry(lease.meta):
                    async with self._turns.claim(peer):
                        await self._call(peer, partial(_push, lease, self._traffic), alpn=ALPN)
            return [_can_carry(lease.meta) for lease in leases]

    async def exchange(self, peer: Endpoint, message: bytes) -> bytes:
        try:
            return await super().exchange(peer, message)
        except OtherProtocol:
            raise NoExchange(f"peer {peer} runs release 0.3.1") from None

    async def _end_unused(self, stream: Stream) -> None:
        # The node reads an ack that answers nothing, and goes on to the next stream.
        with trio.move_on_after(_NO_OP_SECONDS, shield=True):
            await stream.send([_NO_OP], finish=True)
            stream.close()


def _can_carry(meta: BlockMeta) -> bool:
    """A block is never cut into layers: the first would come back, and pass for all of it."""
    return meta.layers == 1 and meta.size <= MAX_BODY_BYTES


async def _pull(address: Address, sink: BlockSink, traffic: Counter[str], stream: Stream) -> None:
    await stream.send([encode(Header(Op.PULL, address))], finish=True)
    reply = await _receive_header(stream)
    if reply.op is not Op.PUSH or (reply.body_bytes and reply.address != address):
        raise PeerError("sent a block that was not requested")
    if reply.body_bytes:
        await _receive_block(stream, reply, sink, traffic)


async def _push(lease: Lease, traffic: Counter[str], stream: Stream) -> None:
    address, body = lease.meta.address, lease.data[: lease.meta.size]
    await stream.send([encode(Header(Op.PUSH, address, len(body))), body], finish=True)
    if (await _receive_header(stream)).op is not Op.ACK:
        raise PeerError("did not acknowledge a push")
    traffic["legacy_bytes_sent"] += len(body)


async def _respond(stream: Stream, host: BlockHost, quota: Quota, traffic: Counter[str]) -> None:
    request = await _receive_header(stream)
    address, peer = request.address, stream.remote.host
    if request.op is Op.PULL:
        async with quota.claim(peer, MAX_BODY_BYTES) as claim, host.lend([address]) as (lease,):
            claim.resize(0 if lease is None else lease.meta.size)
            body = lease.data[: lease.meta.size] if lease and _can_carry(lease.meta) else b""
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
    summed = await trio.to_thread.run_sync(checksum, body)
    meta = BlockMeta(header.address, 1, len(body), summed, None, UNKNOWN_SCOPE, time.time_ns())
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
