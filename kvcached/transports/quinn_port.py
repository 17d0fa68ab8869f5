"""One UDP socket of the native QUIC engine, and its streams. Packets stay in Rust."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable, Sequence

import trio

from kvcached import accel
from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.errors import PeerError
from kvcached.transports import sockets
from kvcached.transports.engine import ALPN, SERVER_NAME, Buffer, EngineSettings, Retry, Stream
from kvcached.transports.native_stream import TICK_SECONDS, NativeStream, for_rustls
from kvcached.transports.waits import Waits

log = logging.getLogger(__name__)

# A call that completes at once lets other tasks run only this often: a turn costs more than it.
_CALLS_PER_YIELD = 8


class Port:
    """A native endpoint with its thread, and the tasks that wait for its news."""

    def __init__(
        self,
        sock: socket.socket,
        settings: EngineSettings,
        ours: Credentials,
        *,
        serving: bool,
        sibling: Port | None = None,
    ) -> None:
        """`sibling` listens on the same port, and shares its caps and its tickets."""
        sockets.enlarge_buffers(sock)
        self.stall_seconds = settings.stall_seconds
        self._sibling = sibling.native if sibling else None
        self.native: accel.native.QuicEndpoint = accel.native.QuicEndpoint(
            sock.fileno(),
            for_rustls(ours),
            limits=settings.limits,
            alpns=settings.alpns,
            early_alpn=ALPN,
            server_name=SERVER_NAME,
            stall_seconds=settings.stall_seconds,
            reset_key=settings.reset_key if serving else os.urandom(32),
            serving=serving,
            sibling=self._sibling,
        )
        self.waits = Waits()
        self.bulk_streams = 0
        """How many that this node opened here are carrying blocks."""
        if serving and settings.gate:
            settings.gate.watch(self._admit)

    def renew(self, ours: Credentials) -> None:
        """Renew its sibling first."""
        self.native.renew(for_rustls(ours), self._sibling)

    def _admit(self, networks: Sequence[IpNetwork]) -> None:
        self.native.admit([(str(each.network_address), each.prefixlen) for each in networks])

    async def pump(self, arrivals: trio.MemorySendChannel[Stream]) -> None:
        descriptor = self.native.fileno()
        while True:
            await trio.lowlevel.wait_readable(descriptor)
            woken, accepted, reports = self.native.collect()
            for token in woken:
                self.waits.wake(token)
            for link, token, alpn, host, port, early in accepted:
                remote = Endpoint(host, port)
                arrivals.send_nowait(QuinnStream(self, link, token, alpn, remote, early=early))
            for report in reports:
                log.warning("%s", report)

    def stalled(self, link: int) -> PeerError:
        # A peer that has restarted stays silent on its old connections.
        if self.native.silent_seconds(link) > self.stall_seconds / 2:
            self.native.retire(link)
        return PeerError(f"no progress for {self.stall_seconds:g} s")


class QuinnStream(NativeStream):
    def __init__(
        self,
        port: Port,
        link: int,
        token: int,
        alpn: str,
        remote: Endpoint,
        *,
        early: bool,
        bulk: bool = False,
    ) -> None:
        self._port, self._link, self._token = port, link, token
        self.alpn, self.remote, self.early = alpn, remote, early
        self._calls = 0
        self._ended = False
        self._is_bulk = bulk
        port.bulk_streams += bulk

    async def send(self, buffers: Sequence[Buffer], *, finish: bool = False) -> None:
        await self._transfer(None, self._port.native.send, buffers, finish)

    async def feed(
        self, inflow: accel.native.Inflow, tick: Callable[[], None] | None = None
    ) -> None:
        await self._transfer(tick, self._port.native.receive, inflow)

    async def confirm(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            while not self._port.native.established(self._link):
                if not await self._port.waits.wait(self._link, self._port.stall_seconds):
                    raise self._port.stalled(self._link)
        except ConnectionError as error:
            raise PeerError(str(error)) from None

    def close(self) -> None:
        self._end(abort=False)

    def abort(self) -> None:
        self._end(abort=True)

    def _end(self, *, abort: bool) -> None:
        if not self._ended:
            self._ended = True
            self._port.bulk_streams -= self._is_bulk
            self._port.native.end(self._link, self._token, abort)

    async def _transfer(
        self, tick: Callable[[], None] | None, start: Callable[..., bool], *arguments: object
    ) -> None:
        self._calls += 1
        if self._calls % _CALLS_PER_YIELD:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        try:
            if not start(self._link, self._token, *arguments):
                await self._complete(tick)
        except ConnectionResetError as error:
            raise Retry(str(error)) from None
        except ConnectionError as error:
            raise PeerError(str(error)) from None

    async def _complete(self, tick: Callable[[], None] | None) -> None:
        port, native, left = self._port, self._port.native, self._port.stall_seconds
        try:
            while True:
                await port.waits.wait(self._token, min(left, TICK_SECONDS) if tick else left)
                if native.finished(self._link, self._token):
                    return
                if tick:
                    tick()
                left = port.stall_seconds - native.stalled_seconds(self._link, self._token)
                if left <= 0:
                    raise port.stalled(self._link)
        except BaseException:
            # This takes the buffers back from the native thread, under its lock.
            self.abort()
            raise
