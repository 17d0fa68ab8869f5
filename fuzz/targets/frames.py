"""Peer frames, new, old and RDMA's: each codec alone, and a request to the real responder."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from ipaddress import IPv6Address

from fuzz.parts import LONG_SCOPE, Choices, digest, payload, round_trip, run, sample_meta
from kvcached.address import Address
from kvcached.block import MAX_BLOCK_BYTES, checksum
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.testing import MemoryHost
from kvcached.transports import responder
from kvcached.transports.cognitora import BilingualResponder
from kvcached.transports.engine import ALPN, Buffer, Stream
from kvcached.wire import cognitora, frame, rdma

_FRAME, _COGNITORA, _RDMA, _SETUP, _REQUEST, _COGNITORA_REQUEST = range(6)


def seeds() -> Iterator[bytes]:
    metas = [sample_meta(2), sample_meta(3, 8, LONG_SCOPE)]
    blocks, held = frame.Blocks(metas), Address(digest(1), 1)
    frames: list[frame.Frame] = [
        *(frame.Fetch([held, Address(digest(9))]), frame.Push(), blocks, frame.End()),
        *(frame.Taken([True, False]), frame.Message(b"hello"), frame.Refusal("no room")),
    ]
    for each in frames:
        grants = [rdma.Grant(1 << 40, 7)] * len(metas) if each is blocks else []
        yield bytes([_FRAME]) + frame.encode(each)
        yield bytes([_REQUEST]) + frame.encode(each)
        yield bytes([_RDMA]) + rdma.encode(each, grants)
    push = frame.encode(frame.Push()) + frame.encode(blocks) + payload(2, 64) + payload(3, 8)
    yield bytes([_REQUEST]) + push + frame.encode(frame.End())
    for op, body in (
        (cognitora.Op.PULL, b""),
        (cognitora.Op.PUSH, b"layer"),
        (cognitora.Op.ACK, b""),
    ):
        header = cognitora.encode(cognitora.Header(op, held, len(body)))
        yield bytes([_COGNITORA]) + header
        yield bytes([_COGNITORA_REQUEST]) + header + body
    pair = rdma.PairAddress(IPv6Address("::1"), 1, False, 3, 16, 77, 1234)
    for message in (rdma.Hello(5, True, pair), rdma.Welcome(pair), rdma.Goodbye(5)):
        yield bytes([_SETUP]) + rdma.encode_setup(message)


def check(data: bytes) -> None:
    choices = Choices(data)
    kind, raw = choices.among(range(6)), choices.rest()
    if kind == _FRAME:
        _check_frame(raw)
    elif kind == _COGNITORA:
        if header := round_trip(cognitora.decode, cognitora.encode, raw):
            assert cognitora.encode(header) == raw
            assert header.body_bytes <= cognitora.MAX_BODY_BYTES
    elif kind == _RDMA:
        round_trip(rdma.decode, lambda message: rdma.encode(*message), raw)
    elif kind == _SETUP:
        round_trip(rdma.decode_setup, rdma.encode_setup, raw)
    else:
        run(partial(_check_request, _Request(raw, ALPN if kind == _REQUEST else cognitora.ALPN)))


def _check_frame(raw: bytes) -> None:
    decoded = round_trip(_decode, frame.encode, raw)
    if isinstance(decoded, frame.Blocks):
        body_bytes = frame.decode_prefix(raw[: frame.PREFIX_BYTES]).body_bytes
        assert 0 < sum(meta.size for meta in decoded.metas) == body_bytes <= MAX_BLOCK_BYTES
        assert all(meta.size and meta.size % meta.layers == 0 for meta in decoded.metas)


def _decode(raw: bytes) -> frame.Frame:
    decoded = frame.decode(raw)
    # A reason's broken characters are replaced, which can make it too long to send on whole.
    return frame.Refusal("") if isinstance(decoded, frame.Refusal) else decoded


class _Request(Stream):
    remote, early = Endpoint("127.0.0.1", 1), False

    def __init__(self, raw: bytes, alpn: str) -> None:
        self.alpn = alpn
        self.reply = b""
        self.is_closed = False
        self._unread = raw

    async def send(self, buffers: Sequence[Buffer], *, finish: bool = False) -> None:
        self.reply += b"".join(buffers)

    async def receive_into(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            if len(buffer) > len(self._unread):
                raise PeerError("the stream ended")
            buffer[:], self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]

    async def confirm(self) -> None:
        pass

    def close(self) -> None:
        self.is_closed = True

    def abort(self) -> None:
        pass


class _Reraise(logging.Handler):
    """The responder logs an error that it did not expect, and goes on."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]):
            raise error


async def _check_request(request: _Request) -> None:
    host = MemoryHost(1 << 16)
    own = host.reserve(sample_meta(1))
    assert own
    own.data[:64] = payload(1, 64)
    await host.commit(own)
    responder.log.addHandler(handler := _Reraise())
    try:
        await BilingualResponder(host, Counter(), stall_seconds=2).respond(request)
    finally:
        responder.log.removeHandler(handler)
    host.check_leases()
    assert not host.lent
    assert all(checksum(lease.data) == lease.meta.checksum for lease in host.blocks.values())
    if request.is_closed:
        _check_reply(request.reply, request.alpn)


def _check_reply(reply: bytes, alpn: str) -> None:
    assert reply, "a request was served with no reply"
    if alpn == cognitora.ALPN:
        header = cognitora.decode(reply[: cognitora.HEADER_BYTES])
        assert len(reply) == cognitora.HEADER_BYTES + header.body_bytes
        return
    while reply:
        prefix = frame.decode_prefix(reply[: frame.PREFIX_BYTES])
        end = frame.PREFIX_BYTES + prefix.header_bytes
        if isinstance(frame.decode(reply[:end]), frame.Blocks):
            assert reply[end : end + prefix.body_bytes] == payload(1, 64)
        reply = reply[end + prefix.body_bytes :]
