"""Reads into a dma-buf: straight from a peer where the NIC can, else staged through the arena."""

import contextlib
import fcntl
import mmap
import operator
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from kvcached.block import MAX_BLOCK_BYTES
from kvcached.client import reading
from kvcached.client.connection import Broken, Connection
from kvcached.client.leases import take_back
from kvcached.client.session import Session
from kvcached.errors import BufferInUse, InvalidRequest
from kvcached.wire import local

Copy = Callable[[int, memoryview], object]

# The daemon stops the NIC this far into the client's timeout.
_DEADLINE_SHARE = 0.5
_PIECE_BYTES = 64 << 20
_DMA_BUF_IOCTL_SYNC = 0x40086200
_START_WRITING, _END_WRITING = struct.pack("Q", 2), struct.pack("Q", 2 | 4)


def checked_offsets(fd: int, offsets: Iterable[int], size: int, count: int) -> list[int]:
    try:
        length = os.fstat(fd).st_size
        listed = [operator.index(offset) for offset in offsets]
        operator.index(size)
    except (OSError, TypeError) as error:
        raise InvalidRequest(
            f"expected a dma-buf's descriptor, and integers for offsets and size: {error}"
        ) from None
    if len(listed) != count:
        raise InvalidRequest(f"{count} digests came with {len(listed)} offsets")
    if not 0 < size <= MAX_BLOCK_BYTES:
        raise InvalidRequest(f"size must be from 1 to {MAX_BLOCK_BYTES} bytes, not {size}")
    if any(end - start < size for start, end in pairwise([-size, *sorted(listed), length])):
        raise InvalidRequest(
            f"blocks of {size} bytes at these offsets overlap, or do not fit in the buffer's "
            f"{length} bytes"
        )
    return listed


def read(
    session: Session,
    digests: list[bytes],
    layer: int,
    fd: int,
    offsets: list[int],
    size: int,
    copy: Copy | None,
) -> int:
    """Fill the places of the leading blocks, and return how many."""
    with contextlib.nullcontext(copy) if copy else _mapped(fd) as write:
        for start in range(0, len(digests), local.MAX_BATCH):
            part = slice(start, start + local.MAX_BATCH)
            seconds = session.timeout * _DEADLINE_SHARE
            request = local.Land(digests[part], layer, offsets[part], size, seconds)
            landed = [0] * len(request.digests)
            if session.mapping.has_peers():
                landed = _Handover(session).land(request, fd)
            done = _stage(session, request, landed, write)
            if done < len(request.digests):
                return start + done
    return len(digests)


def _stage(session: Session, request: local.Land, landed: list[int], write: Copy) -> int:
    """Copy the blocks that did not land, up to the first miss. Returns that one's position."""
    lacking = [position for position, is_there in enumerate(landed) if not is_there]
    step = max(1, min(_PIECE_BYTES, session.welcome.arena_bytes // 8) // request.size)
    for start in range(0, len(lacking), step):
        positions = lacking[start : start + step]
        views: list[memoryview] = []
        try:
            digests = [request.digests[position] for position in positions]
            reading.view(session, digests, request.layer, True, views)
            for position, view in zip(positions, views, strict=False):
                if len(view) != request.size:
                    raise InvalidRequest(
                        f"size is {request.size} bytes, but the stored block has {len(view)}"
                    )
                write(request.offsets[position], view)
            if len(views) < len(positions):
                return positions[len(views)]
        finally:
            take_back(views)
    return len(landed)


@contextlib.contextmanager
def _mapped(fd: int) -> Iterator[Copy]:
    try:
        memory = mmap.mmap(fd, os.fstat(fd).st_size)
    except (OSError, ValueError) as error:
        raise InvalidRequest(
            f"this buffer cannot be mapped ({error}): pass copy=, a function that writes to it"
        ) from None

    def sync(flags: bytes) -> None:
        # Plain shared memory has no such call, and needs none.
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, _DMA_BUF_IOCTL_SYNC, flags)

    def write(offset: int, block: memoryview) -> None:
        sync(_START_WRITING)
        memory[offset : offset + len(block)] = block
        sync(_END_WRITING)

    with memory:
        yield write


class _Handover(Connection):
    """One `Land`, on a connection of its own. The daemon's `Landing` describes the exchange."""

    def __init__(self, session: Session) -> None:
        self._deadline = time.monotonic() + session.timeout
        self._process: int | None = None
        super().__init__(session.path, self._deadline)

    def land(self, request: local.Land, fd: int) -> list[int]:
        """For each block, whether it is now verified in its place."""
        try:
            self.send(local.pack(request), self._deadline)
            self._hand_over(fd)
            landed = self.receive(local.Numbers, self._deadline, self._left()).values
        except Broken as error:
            if self._process is not None and not self._wait(self._left()):
                raise BufferInUse(
                    f"{error}, and its NIC may still write to the buffer: leave these places "
                    "alone until this error's wait() returns True",
                    self._wait,
                ) from None
            self.close()
            raise
        self.close()
        return landed

    def close(self) -> None:
        super().close()
        process, self._process = self._process, None
        if process is not None:
            os.close(process)

    __del__ = close

    def _hand_over(self, fd: int) -> None:
        try:
            self._poll(select.POLLIN, self._deadline)
            data, fds, _, _ = socket.recv_fds(self._socket, 65536, 1)
        except OSError as error:
            raise self._broken(error) from None
        self._parser.feed(data)
        if fds:
            self._process = fds[0]
            # A daemon that has given up meanwhile has left its answer.
            with contextlib.suppress(OSError):
                self._socket.sendmsg(
                    [b"\0"],
                    [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))],
                    socket.MSG_NOSIGNAL,
                )

    def _wait(self, seconds: float) -> bool:
        """Whether the daemon has let go. A dying one closes its sockets before its NIC stops."""
        if self._process is None:
            return True
        self._deadline = time.monotonic() + seconds
        try:
            self.receive(local.Numbers, self._deadline + 1e-3, seconds)
        except Broken:
            exited = select.poll()
            exited.register(self._process, select.POLLIN)
            if not exited.poll(1000 * self._left()):
                return False
        self.close()
        return True

    def _left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())
