"""Keeps strangers away from a transport plugin that does not check its callers."""

import logging
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

import trio

from kvcached.abc import BlockHost, Gate, Lease, Transport
from kvcached.address import Address
from kvcached.block import BlockMeta
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.errors import FormatError
from kvcached.services.tiers.peers.socket_filter import filter_port

log = logging.getLogger(__name__)

_BACKLOG_SECONDS = 0.1
_REMEDY = (
    'upgrade the plugin, use mTLS, or admit everybody with security.allow = ["0.0.0.0/0", "::/0"]'
)


class GuardedHost:
    """A `BlockHost` that gives and takes nothing unless strangers are known to be kept out."""

    def __init__(self, host: BlockHost, transport: Transport, gate: Gate) -> None:
        self.commit, self.abort = host.commit, host.abort
        self._host = host
        self._transport = transport
        self._gate = gate
        self._is_open = False

    async def serve(
        self, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        networks: Sequence[IpNetwork] = ()
        changed = trio.Event()

        def note(admitted: Sequence[IpNetwork]) -> None:
            nonlocal networks
            networks = admitted
            changed.set()

        self._gate.watch(note)
        async with trio.open_nursery() as nursery:
            bound = await nursery.start(self._transport.serve, self)
            assert isinstance(bound, Endpoint)
            task_status.started(bound)
            self._is_open = bound.is_loopback
            while not bound.is_loopback:
                changed = trio.Event()
                await self._filter(bound, networks)
                await changed.wait()

    async def _filter(self, bound: Endpoint, networks: Sequence[IpNetwork]) -> None:
        port = bound.port
        try:
            filter_port(port, networks)
            # A connection that was waiting to be accepted had no descriptor to filter.
            await trio.sleep(_BACKLOG_SECONDS)
            filter_port(port, networks)
        except OSError as error:
            served = {4, 6} if ":" in bound.host else {4}
            self._is_open = served <= {each.version for each in networks if each.prefixlen == 0}
            if not self._is_open:
                log.error(
                    "no peer is served, because the transport %r does not check its callers and "
                    "cannot be shielded from strangers (%s): %s",
                    self._transport.engine,
                    error,
                    _REMEDY,
                )
        else:
            self._is_open = True

    def reserve(self, meta: BlockMeta) -> Lease | None:
        return self._host.reserve(meta) if self._is_open else None

    def lend(
        self, addresses: Sequence[Address]
    ) -> AbstractAsyncContextManager[Sequence[Lease | None]]:
        if self._is_open:
            return self._host.lend(addresses)
        return nullcontext([None] * len(addresses))

    async def answer(self, message: bytes) -> bytes:
        if not self._is_open:
            raise FormatError(f"this node's transport cannot tell who calls: {_REMEDY}")
        return await self._host.answer(message)
