"""GPUDirect: blocks that only a peer holds go straight into a client's dma-buf.

A call has a connection of its own. The client sends `Land`. If any block can go that way, the
daemon answers `Working` with a descriptor of its process, and the client sends the buffer's.
`Numbers` ends the call, and promises that the NIC can no longer reach the buffer.
"""

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import trio

from kvcached.abc import Address, BlockMeta, Endpoint
from kvcached.cluster.peers import Peer
from kvcached.errors import InvalidRequest, PeerError
from kvcached.libc import own_process_fd
from kvcached.services.cache import Cache
from kvcached.wire import local

log = logging.getLogger(__name__)

MAX_CALLS = 64
_MAX_SECONDS = 60.0


@runtime_checkable
class _FillsDmaBufs(Protocol):
    async def fetch_into_dmabuf(
        self,
        peer: Endpoint,
        fd: int,
        offsets: Mapping[Address, int],
        size: int,
        admit: Callable[[BlockMeta], bool],
    ) -> Sequence[BlockMeta]: ...


class GpuDirect:
    """Serves `Land` calls."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        transport = cache.cluster.transport
        self._transport = transport if isinstance(transport, _FillsDmaBufs) else None
        self._calls = 0

    async def serve(self, client: socket.socket, request: local.Land) -> None:
        """Its replies are short enough to fit in the socket's buffer, so none has to wait."""
        if len(request.offsets) != len(request.digests) or not request.size:
            raise InvalidRequest("each block needs an offset and a size")
        landed: list[BlockMeta] = []
        self._calls += 1
        try:
            if self._transport and self._calls <= MAX_CALLS and (plan := self._plan(request)):
                with trio.move_on_after(min(request.seconds, _MAX_SECONDS)):
                    fd = await _receive_buffer(client)
                    try:
                        async with trio.open_nursery() as nursery:
                            for peer, offsets in plan.items():
                                nursery.start_soon(self._ask, peer, fd, offsets, request, landed)
                    finally:
                        os.close(fd)
        finally:
            self._calls -= 1
            # A clear may have come while they were on their way.
            good = {meta.address.digest for meta in landed if self._admits(meta)}
            self._cache.counters.hits += len(good)
            self._cache.counters.bytes_pulled += len(good) * request.size
            flags = []
            for digest in request.digests:
                flags.append(int(digest in good))
                good.discard(digest)  # Only a digest's first place was filled.
            with contextlib.suppress(OSError):
                client.send(local.pack(local.Numbers(flags)), socket.MSG_NOSIGNAL)

    def _plan(self, request: local.Land) -> dict[Peer, dict[Address, int]]:
        """Whom to ask for what, up to the first block that nobody holds."""
        plan: dict[Peer, dict[Address, int]] = {}
        seen = set()
        for digest, offset in zip(request.digests, request.offsets, strict=True):
            address = Address(digest, request.layer)
            if address in seen or self._cache.catalog.find(*address):
                continue
            seen.add(address)
            if (holder := self._cache.cluster.reads.locate(address)) is None:
                break
            plan.setdefault(holder.peer, {})[address] = offset
        return plan

    async def _ask(
        self,
        peer: Peer,
        fd: int,
        offsets: Mapping[Address, int],
        request: local.Land,
        landed: list[BlockMeta],
    ) -> None:
        assert self._transport
        try:
            landed += await self._transport.fetch_into_dmabuf(
                peer.endpoint, fd, offsets, request.size, self._admits
            )
        except PeerError as error:
            if peer.back_off(trio.current_time()):
                log.warning("backing off from peer %s: %s", peer.node_id, error)

    def _admits(self, meta: BlockMeta) -> bool:
        return not self._cache.refuses(meta.scope, meta.first_put_ns)


async def _receive_buffer(client: socket.socket) -> int:
    process = own_process_fd()
    try:
        socket.send_fds(client, [local.pack(local.Working())], [process])
    finally:
        os.close(process)
    await trio.lowlevel.wait_readable(client)
    _, fds, _, _ = socket.recv_fds(client, 1, 1)
    # Padding can make room for one more than was asked for.
    for extra in fds[1:]:
        os.close(extra)
    if not fds:
        raise ConnectionResetError
    return fds[0]
