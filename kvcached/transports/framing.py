"""Frames and blocks on a stream. Block bytes go straight between the stream and the leases."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

from kvcached import accel
from kvcached.abc.storage import Lease
from kvcached.abc.transport import BlockSink, HashedLease, NotAdmitted, PreparedSink
from kvcached.address import ADDRESS_BYTES, Address
from kvcached.block import BlockMeta
from kvcached.errors import PeerError
from kvcached.logs import printable
from kvcached.transports.engine import Buffer, Stream
from kvcached.transports.native_stream import NativeStream
from kvcached.wire import frame
from kvcached.wire.frame import Frame
from kvcached.wire.meta import unpack_meta

_END = frame.End()
END = frame.encode(_END)
# Unwanted bytes of every stream land here, and are never read.
_DISCARD = memoryview(bytearray(1 << 20))


class FrameStream:
    """Raises `PeerError` or `FormatError` for the peer's faults."""

    def __init__(self, stream: Stream, traffic: Counter[str], memory: Buffer = b"") -> None:
        """`memory` is the RAM tier's buffer, which only `request_blocks` needs."""
        self._memory = memory
        self._stream = stream
        self._traffic = traffic
        self._prefix = memoryview(bytearray(frame.PREFIX_BYTES))
        self._has_prefix = False

    async def receive(self) -> Frame:
        """The next frame. After `Blocks`, call `receive_blocks`."""
        if not self._has_prefix:
            await self._stream.receive_into([self._prefix])
        self._has_prefix = False
        prefix = frame.decode_prefix(self._prefix)
        header = bytearray(prefix.header_bytes)
        if header:
            await self._stream.receive_into([memoryview(header)])
        return _unless_refusal(frame.decode_header(prefix, bytes(header)))

    async def request_blocks(
        self, addresses: Sequence[Address], sink: BlockSink, moved: Callable[[], None]
    ) -> tuple[Frame, list[Address]]:
        """Send a `Fetch`, and let a native thread put the reply's blocks in the sink's places.

        Returns the first frame that cannot go that way, which is usually `End`, and the addresses
        of the blocks before it. `moved` is called as they come.
        """
        stream, request = self._stream, frame.encode(frame.Fetch(addresses))
        await stream.send([request], finish=True)
        if not (isinstance(stream, NativeStream) and isinstance(sink, PreparedSink)):
            return await self.receive(), []
        offsets, sizes = sink.places(addresses)
        packed = request[-ADDRESS_BYTES * len(addresses) :]
        inflow = accel.native.Inflow.landing(
            frame.HEADER_LIMITS, self._memory, packed, offsets, sizes
        )
        landed: list[Address] = []

        def commit() -> None:
            for start, packed_meta, checksums in inflow.take_landed():
                first = unpack_meta(packed_meta)
                run = addresses[start : start + max(len(checksums), 1)]
                self._traffic["bytes_received"] += first.size * len(run)
                landed.extend(run)
                sink.commit_run(run, first, checksums)
                moved()

        try:
            await stream.feed(inflow, commit)
            head = inflow.head()
        except PeerError:
            commit()
            raise
        finally:
            inflow.close()
        commit()
        return _END if head == END else _unless_refusal(frame.decode(head)), landed

    async def receive_short(self, most_bytes: int) -> Frame | None:
        """The next frame, or None if its header is longer than that, and stays unread."""
        await self._stream.receive_into([self._prefix])
        self._has_prefix = True
        is_short = frame.decode_prefix(self._prefix).header_bytes <= most_bytes
        return await self.receive() if is_short else None

    async def receive_blocks(self, metas: Sequence[BlockMeta], sink: BlockSink) -> list[bool]:
        """Put a frame's body into `sink`. For each block, whether it was kept."""
        leases: deque[Lease | None] = deque()
        try:
            buffers: list[memoryview] = []
            positions = []
            for meta in metas:
                lease = sink.reserve(meta)
                leases.append(lease)
                positions.append(len(buffers))
                buffers += _discard(meta.size) if lease is None else [lease.data]
            # Another frame always follows, and reading its prefix now saves a wait.
            buffers.append(self._prefix)
            if isinstance(self._stream, NativeStream):
                sums = await self._stream.receive_hashed(buffers)
                leases = deque(
                    each and HashedLease(each.meta, each.pages, each.offset, checksum=sums[at])
                    for each, at in zip(leases, positions, strict=True)
                )
            else:
                await self._stream.receive_into(buffers)
            self._has_prefix = True
            self._traffic["bytes_received"] += sum(meta.size for meta in metas)
            kept = []
            while leases:
                lease = leases.popleft()
                kept.append(lease is not None and await sink.commit(lease))
            return kept
        finally:
            for lease in leases:
                if lease is not None:
                    sink.abort(lease)

    async def send_last(self, last: Frame) -> None:
        await self._stream.send([frame.encode(last)], finish=True)

    async def send_blocks(
        self, leases: Sequence[Lease], *, first: Frame | None = None, end: bool
    ) -> None:
        """Send `leases`, after `first` if it is given. With `end`, `End` finishes the stream."""
        buffers: list[Buffer] = [] if first is None else [frame.encode(first)]
        for part in frame.batches((lease.meta.size for lease in leases), self._stream.frame_blocks):
            buffers.append(frame.encode(frame.Blocks(lease.meta for lease in leases[part])))
            buffers += [lease.data for lease in leases[part]]
        if end:
            buffers.append(END)
        if buffers:
            await self._stream.send(buffers, finish=end)
        self._traffic["bytes_sent"] += sum(lease.meta.size for lease in leases)


def _unless_refusal(received: Frame) -> Frame:
    if isinstance(received, frame.Refusal):
        if received.reason.startswith(NotAdmitted.PREFIX):
            raise NotAdmitted(printable(received.reason))
        raise PeerError(f"refused: {received.reason!r}")
    return received


def _discard(size: int) -> list[memoryview]:
    return [_DISCARD[: size - start] for start in range(0, size, len(_DISCARD))]
