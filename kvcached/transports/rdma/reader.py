"""The side of a transfer that wants the blocks. It READs them, so no peer needs a key to write."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, NamedTuple, Protocol, TypeVar

import attrs
import trio

from kvcached import accel
from kvcached.abc import Address, BlockMeta, BlockSink, HashedLease, Lease, checksum
from kvcached.errors import FormatError, PeerError
from kvcached.transports.peer import strike_out
from kvcached.transports.rdma.device import Device, Region
from kvcached.transports.rdma.pair import Pair
from kvcached.wire import frame, rdma

_PROGRESS_SECONDS = 0.1
_PROGRESS = rdma.encode(frame.Taken(()))

_Room = TypeVar("_Room")


class Target(Protocol[_Room]):
    """A `BlockSink` whose room is registered memory of any kind."""

    @property
    def region(self) -> Region: ...

    def reserve(self, meta: BlockMeta) -> _Room | None: ...

    def locate(self, room: _Room, /) -> int: ...

    async def hash(self, rooms: list[_Room], /) -> list[_Room]:
        """Do for several filled rooms at once what `commit` would do for each."""

    async def commit(self, room: _Room, /) -> bool: ...

    def abort(self, room: _Room, /) -> None: ...


class ArenaTarget:
    def __init__(self, device: Device, sink: BlockSink) -> None:
        self.region = device.arena
        self.locate: Callable[[Lease], int] = device.locate
        self.reserve, self.commit, self.abort = sink.reserve, sink.commit, sink.abort
        self._memory = device.memory

    async def hash(self, rooms: list[Lease]) -> list[Lease]:
        def checksums() -> list[int]:
            if not accel.ENABLED:
                return [checksum(room.data) for room in rooms]
            offsets, sizes = [room.offset for room in rooms], [room.meta.size for room in rooms]
            return accel.native.checksums(self._memory, offsets, sizes, -1)

        sums = await trio.to_thread.run_sync(checksums) if rooms else []
        return [
            HashedLease(room.meta, room.pages, room.offset, checksum=each)
            for room, each in zip(rooms, sums, strict=True)
        ]


@attrs.define
class _Arrival(Generic[_Room]):
    meta: BlockMeta
    room: _Room | None


class _Frame(NamedTuple):
    blocks: int
    last_read: int
    """They are here when the pair's `reads_done` reaches this."""


class _Read(NamedTuple):
    address: int
    length: int
    source: int
    key: int


class Reader(Generic[_Room]):
    """One call's blocks. If it fails, it closes the pair before it gives any room back."""

    def __init__(self, target: Target[_Room], traffic: Counter[str]) -> None:
        self.handled: list[BlockMeta] = []
        """The blocks of a fetch that were kept or turned down, and need no second try."""
        self._target = target
        self._traffic = traffic
        self._wanted: dict[bytes, set[int]] | None = None
        self._arrivals: deque[_Arrival[_Room]] = deque()
        self._frames: deque[_Frame] = deque()
        self._reads: deque[_Read] = deque()
        self._offered = 0

    async def fetch(self, addresses: Sequence[Address], pair: Pair) -> None:
        for start in range(0, len(addresses) or 1, rdma.FETCH_ADDRESSES):
            part = addresses[start : start + rdma.FETCH_ADDRESSES]
            self._wanted = {}
            for digest, layer in part:
                self._wanted.setdefault(digest, set()).add(layer)
            await pair.send(rdma.encode(frame.Fetch(part)))
            await self.receive(pair)

    async def receive(self, pair: Pair) -> None:
        """Take blocks until `End`."""
        self._offered = 0
        try:
            await self._receive(pair)
        except BaseException:
            pair.close()
            for arrival in self._arrivals:
                if arrival.room is not None:
                    self._target.abort(arrival.room)
            raise

    async def _receive(self, pair: Pair) -> None:
        arrivals, frames, ended = self._arrivals, self._frames, False
        told_at, told_reads = trio.current_time(), pair.reads_done
        while arrivals or not ended:
            if self._reads and pair.can_read:
                pair.read(self._target.region, *self._reads.popleft())
            elif not ended and (message := pair.take()) is not None:
                ended = self._accept(pair, *rdma.decode(message))
            elif frames and frames[0].last_read <= pair.reads_done:
                await pair.send(rdma.encode(frame.Taken(await self._commit_frame())))
                told_at, told_reads = trio.current_time(), pair.reads_done
            elif pair.reads_done > told_reads and trio.current_time() > told_at + _PROGRESS_SECONDS:
                told_at, told_reads = trio.current_time(), pair.reads_done
                await pair.send(_PROGRESS)
            else:
                await pair.wait()

    def _accept(self, pair: Pair, header: frame.Frame, grants: Sequence[rdma.Grant]) -> bool:
        """Plan the READs for a frame. Whether it was the last."""
        if isinstance(header, frame.End):
            return True
        if isinstance(header, frame.Refusal):
            raise PeerError(f"refused: {header.reason!r}")
        if not isinstance(header, frame.Blocks):
            raise FormatError(f"{type(header).__name__} in the middle of a transfer")
        waiting = sum(arrival.meta.size for arrival in self._arrivals)
        if not rdma.window_is_open(len(self._frames), waiting):
            raise FormatError("offered blocks beyond the window")
        self._offered += len(header.metas)
        if self._offered > frame.MAX_REQUEST_BLOCKS:
            raise FormatError(f"a push of over {frame.MAX_REQUEST_BLOCKS} blocks")
        for meta, grant in zip(header.metas, grants, strict=True):
            if self._wanted is not None:
                strike_out(self._wanted, meta)
            arrival = _Arrival(meta, self._target.reserve(meta))
            self._arrivals.append(arrival)
            if arrival.room is not None:
                address = self._target.locate(arrival.room)
                for done in range(0, meta.size, rdma.READ_BYTES):
                    length = min(rdma.READ_BYTES, meta.size - done)
                    self._reads.append(
                        _Read(address + done, length, grant.address + done, grant.key)
                    )
        self._frames.append(_Frame(len(header.metas), pair.reads_posted + len(self._reads)))
        return False

    async def _commit_frame(self) -> list[bool]:
        """The NIC goes on with later frames meanwhile."""
        count = self._frames.popleft().blocks
        filled = [each for each in islice(self._arrivals, count) if each.room is not None]
        rooms = await self._target.hash([each.room for each in filled if each.room is not None])
        for arrival, room in zip(filled, rooms, strict=True):
            arrival.room = room
        return [await self._commit(self._arrivals.popleft()) for _ in range(count)]

    async def _commit(self, arrival: _Arrival[_Room]) -> bool:
        if self._wanted is not None:
            self.handled.append(arrival.meta)
        if arrival.room is None:
            return False
        self._traffic["bytes_received"] += arrival.meta.size
        return await self._target.commit(arrival.room)
