"""The side of the peer protocol that answers."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import trio

from kvcached.abc.transport import BlockHost, Gate, NotAdmitted
from kvcached.address import Address
from kvcached.errors import FormatError, PeerError
from kvcached.transports.engine import Limits, Stream
from kvcached.transports.framing import FrameStream
from kvcached.transports.quota import Quota
from kvcached.wire import frame

log = logging.getLogger(__name__)

STREAMS_PER_PEER = 128
# More than one node's own cap on transfers lets it ask for, so that it is never kept waiting.
BYTES_PER_PEER = 256 << 20
_SPARE_TASKS = 4
_STRANGER_HEADER_BYTES = 4096
_ADDRESSES_PER_LEND = 256
# What a `lend` is charged until its blocks' sizes are known.
_LEND_ESTIMATE_BYTES = 16 << 20


class Responder:
    """Serves the streams that peers open, within a cap on each peer's streams and bytes."""

    def __init__(
        self, host: BlockHost, traffic: Counter[str], stall_seconds: float, gate: Gate | None = None
    ) -> None:
        self._host = host
        self._gate = gate
        self._traffic = traffic
        self._streams: Counter[str] = Counter()
        self._bytes = Quota("bytes in flight", BYTES_PER_PEER, stall_seconds)

    async def serve(self, accept: Callable[[], Awaitable[Stream]]) -> None:
        """Give each stream a task. Spare ones stand by, since starting one would delay a reply."""
        spare = 0

        async def work() -> None:
            nonlocal spare
            while True:
                stream = await accept()
                spare -= 1
                if not spare:
                    spare += 1
                    nursery.start_soon(work)
                await self.respond(stream)
                if spare >= _SPARE_TASKS:
                    return
                spare += 1

        async with trio.open_nursery() as nursery:
            spare += 1
            nursery.start_soon(work)

    async def respond(self, stream: Stream) -> None:
        """Serve one request. Whatever goes wrong ends only this stream."""
        peer = stream.remote.host
        self._streams[peer] += 1
        try:
            if self._streams[peer] > STREAMS_PER_PEER:
                raise PeerError(f"over the cap of {STREAMS_PER_PEER} streams")
            if self._gate and stream.early:
                # Until the handshake ends, the address is only a datagram's claim.
                await stream.confirm()
            await self._respond(stream)
            stream.close()
        except (PeerError, FormatError) as error:
            self._traffic["requests_failed"] += 1
            log.debug("a request from %s failed: %s", stream.remote, error)
        except Exception:
            self._traffic["requests_failed"] += 1
            log.exception("a request from %s failed", stream.remote)
        finally:
            stream.abort()
            self._streams[peer] -= 1
            if not self._streams[peer]:
                del self._streams[peer]

    async def _respond(self, stream: Stream) -> None:
        frames = FrameStream(stream, self._traffic)
        request = None
        if self._gate and not self._gate.admits(stream.remote.host):
            try:
                request = await _screen(frames, self._gate, stream.remote.host)
            except NotAdmitted as error:
                await frames.send_last(frame.Refusal(str(error)))
                return
        if request is None:
            request = await frames.receive()
        if isinstance(request, frame.Fetch):
            self._traffic["early_fetches_served"] += stream.early
            await self._send(frames, request.addresses, stream.remote.host)
            return
        # Early data can be replayed, so only a read may be served from it.
        await stream.confirm()
        if isinstance(request, frame.Push):
            await self._take(frames, stream.remote.host)
        elif isinstance(request, frame.Message):
            try:
                reply: frame.Frame = frame.Message(await self._host.answer(request.payload))
            except FormatError as error:
                reply = frame.Refusal(str(error))
            await frames.send_last(reply)
        else:
            raise FormatError(f"a request cannot start with {type(request).__name__}")

    async def _send(self, frames: FrameStream, addresses: Sequence[Address], peer: str) -> None:
        if not addresses:
            await frames.send_last(frame.End())
        sent: set[Address] = set()
        done = 0
        while done < len(addresses):
            async with (
                self._bytes.claim(peer, _LEND_ESTIMATE_BYTES) as claim,
                self._host.lend(addresses[done : done + _ADDRESSES_PER_LEND]) as lent,
            ):
                if not lent:
                    raise RuntimeError("BlockHost.lend returned no entry")
                done += len(lent)
                # Several addresses may be layers of one block.
                fresh = {
                    lease.meta.address: lease
                    for lease in lent
                    if lease is not None and lease.meta.address not in sent
                }
                sent.update(fresh)
                claim.resize(sum(lease.meta.size for lease in fresh.values()))
                await frames.send_blocks(list(fresh.values()), end=done >= len(addresses))

    async def _take(self, frames: FrameStream, peer: str) -> None:
        kept: list[bool] = []
        while isinstance(received := await frames.receive(), frame.Blocks):
            if len(kept) + len(received.metas) > frame.MAX_REQUEST_BLOCKS:
                raise FormatError(f"a push of over {frame.MAX_REQUEST_BLOCKS} blocks")
            async with self._bytes.claim(peer, sum(meta.size for meta in received.metas)):
                kept += await frames.receive_blocks(received.metas, self._host)
        if not isinstance(received, frame.End):
            raise FormatError(f"{type(received).__name__} in the middle of a push")
        await frames.send_last(frame.Taken(kept))


async def _screen(frames: FrameStream, gate: Gate, host: str) -> frame.Frame | None:
    """A stranger's request, if it is short enough to be read first. Raises `NotAdmitted`."""
    with trio.move_on_after(Limits().stranger_seconds) as waiting:
        request = await frames.receive_short(_STRANGER_HEADER_BYTES)
    if waiting.cancelled_caught:
        raise PeerError("sent its request too slowly")
    await gate.check(host, request.payload if isinstance(request, frame.Message) else b"")
    return request
