"""`transport = "tcp"`: pooled TLS 1.3 connections, each carrying one stream at a time."""

from __future__ import annotations

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

import attrs
import trio

from kvcached import accel
from kvcached.abc.transport import Transport, TransportSettings
from kvcached.credentials import Credentials, ssl_context
from kvcached.endpoint import Endpoint
from kvcached.errors import ConfigError, PeerError, StartupError
from kvcached.transports import sockets
from kvcached.transports.engine import (
    ALPN,
    Buffer,
    Engine,
    EngineSettings,
    Retry,
    Stream,
)
from kvcached.transports.native_stream import NativeStream
from kvcached.transports.peer import PeerTransport
from kvcached.transports.rustls_socket import RustlsSocket, Workers, rustls_context
from kvcached.transports.tls_socket import TlsSocket

log = logging.getLogger(__name__)

_ACCEPT_PAUSE_SECONDS = 0.1

Connection = TlsSocket | RustlsSocket
_Wrap = Callable[[socket.socket], Connection]
"""Starts TLS on a socket, with one set of credentials. The connection then owns the socket."""


def create(settings: TransportSettings) -> Transport:
    options = dict(settings.options)
    library = options.pop("engine", "auto")
    if library not in ("auto", "native", "openssl"):
        raise ConfigError(
            f'kv.plugins.tcp.engine must be "auto", "native" or "openssl", not {library!r}'
        )
    if library == "native" and not accel.ENABLED:
        raise ConfigError(
            "the native TCP engine is not available: install again with a Rust toolchain "
            'present, or set kv.plugins.tcp.engine = "auto"'
        )
    make_engine = partial(TcpEngine, library=str(library))
    return PeerTransport(attrs.evolve(settings, options=options), make_engine)


class TcpStream(Stream):
    alpn = ALPN
    early = False

    def __init__(
        self,
        connection: Connection,
        remote: Endpoint,
        on_end: Callable[[bool], None],
        *,
        pooled: bool = False,
    ) -> None:
        """`on_end` is told whether the connection can carry another stream."""
        self.remote = remote
        self._connection = connection
        self._on_end: Callable[[bool], None] | None = on_end
        self._may_be_stale = pooled

    async def send(self, buffers: Sequence[Buffer], *, finish: bool = False) -> None:
        try:
            await self._connection.send(buffers)
        except OSError as error:
            raise self._broken(error) from None

    async def receive_into(self, buffers: Sequence[memoryview]) -> None:
        assert isinstance(self._connection, TlsSocket)
        try:
            await self._connection.receive_into(buffers)
        except OSError as error:
            raise self._broken(error) from None
        self._may_be_stale = False

    async def confirm(self) -> None:
        pass

    def close(self) -> None:
        self._end(reusable=True)

    def abort(self) -> None:
        self._end(reusable=False)

    def _end(self, *, reusable: bool) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end(reusable)

    def _broken(self, error: OSError) -> PeerError:
        return (Retry if self._may_be_stale else PeerError)(_describe(error))


class RustlsStream(NativeStream, TcpStream):
    async def feed(
        self, inflow: accel.native.Inflow, tick: Callable[[], None] | None = None
    ) -> None:
        assert isinstance(self._connection, RustlsSocket)
        try:
            await self._connection.feed(inflow, tick)
        except OSError as error:
            self._may_be_stale &= not inflow.has_begun
            raise self._broken(error) from None
        self._may_be_stale = False


class TcpEngine(Engine):
    """On rustls and native threads where it can, and else on OpenSSL and the event loop."""

    name = "tcp"

    def __init__(self, settings: EngineSettings, library: str = "auto") -> None:
        self._settings = settings
        self._library = library
        is_native = accel.ENABLED and library != "openssl"
        self._workers = Workers(settings.threads) if is_native else None
        self._renewals = 0
        self._counts = sockets.ConnectionCounts(settings.limits, settings.gate)
        self._arrivals, self._accepted = trio.open_memory_channel[Stream](
            settings.limits.connections + settings.limits.stranger_connections
        )
        # For each peer, its unused connections and since when, the latest last.
        self._idle: dict[Endpoint, list[tuple[Connection, float]]] = {}
        self._running = False
        self.renew(settings.credentials)

    async def run(
        self, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        listener = await sockets.bind(self._settings.listen, socket.SOCK_STREAM)
        try:
            listener.listen(socket.SOMAXCONN)
            self._running = True
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._close_idle)
                if self._workers:
                    nursery.start_soon(self._workers.run)
                task_status.started(Endpoint(*listener.getsockname()[:2]))
                while True:
                    await self._admit(listener, nursery)
        finally:
            self._running = False
            sockets.close(listener)
            self._disconnect_all()

    async def accept(self) -> Stream:
        return await self._accepted.receive()

    async def open(self, peer: Endpoint, *, early: bool = False, bulk: bool = False) -> Stream:
        await trio.lowlevel.checkpoint_if_cancelled()
        idle = self._idle.get(peer)
        if idle and idle[-1][0].expires <= time.time():
            self.disconnect(peer)
            idle = None
        connection = idle.pop()[0] if idle else None
        pooled, renewals = connection is not None, self._renewals
        connection = connection or await self._dial(peer)
        release = partial(self._release, peer, connection, renewals)
        return _stream_class(connection)(connection, peer, release, pooled=pooled)

    def disconnect(self, peer: Endpoint) -> None:
        for connection, _ in self._idle.pop(peer, ()):
            connection.close()

    def renew(self, credentials: Credentials) -> None:
        wraps = self._rustls(credentials)
        self._as_server, self._as_client = wraps or self._openssl(credentials)
        self.threads = self._settings.threads if wraps else 1
        self._renewals += 1
        self._disconnect_all()

    def _rustls(self, credentials: Credentials) -> tuple[_Wrap, _Wrap] | None:
        if not self._workers:
            return None
        try:
            context = rustls_context(credentials)
        except ValueError as error:
            problem = f"the native TCP engine cannot use these credentials ({error})"
            remedy = (
                "use a current X.509 v3 certificate from the CA, for servers and clients, with a "
                "P-256, P-384, Ed25519 or RSA (2048 to 4096 bits) key"
            )
            if self._library == "native":
                raise StartupError(
                    f'{problem}: {remedy}, or set kv.plugins.tcp.engine = "auto"'
                ) from None
            log.warning("%s, so transfers stay on one core: %s", problem, remedy)
            return None
        wrap = partial(
            RustlsSocket,
            context=context,
            workers=self._workers,
            stall_seconds=self._settings.stall_seconds,
        )
        return partial(wrap, serving=True), partial(wrap, serving=False)

    def _openssl(self, credentials: Credentials) -> tuple[_Wrap, _Wrap]:
        wrap = partial(TlsSocket, stall_seconds=self._settings.stall_seconds)
        return (
            partial(wrap, context=ssl_context(credentials, ALPN, server=True)),
            partial(wrap, context=ssl_context(credentials, ALPN, server=False)),
        )

    def _disconnect_all(self) -> None:
        for peer in list(self._idle):
            self.disconnect(peer)

    def _release(
        self, peer: Endpoint, connection: Connection, renewals: int, reusable: bool
    ) -> None:
        if reusable and self._running and renewals == self._renewals:
            self._idle.setdefault(peer, []).append((connection, trio.current_time()))
            return
        connection.close()
        # If the peer has restarted, the others are dead too.
        self.disconnect(peer)

    async def _close_idle(self) -> None:
        # Half the limit, so that the dialling side closes first and seldom meets a dead one.
        period = self._settings.limits.idle_seconds / 2
        while True:
            await trio.sleep(period)
            oldest = trio.current_time() - period
            for peer, idle in list(self._idle.items()):
                while idle and idle[0][1] <= oldest:
                    idle.pop(0)[0].close()
                if not idle:
                    del self._idle[peer]

    async def _dial(self, peer: Endpoint) -> Connection:
        stall_seconds = self._settings.stall_seconds
        try:
            with trio.move_on_after(stall_seconds):
                connection = self._as_client(await _connect(peer))
                try:
                    await connection.handshake()
                except BaseException:
                    connection.close()
                    raise
                return connection
        except OSError as error:
            raise PeerError(_describe(error)) from None
        raise PeerError(f"no handshake within {stall_seconds:g} s")

    async def _admit(self, listener: socket.socket, nursery: trio.Nursery) -> None:
        await trio.lowlevel.wait_readable(listener)
        try:
            sock, address = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a peer: %s", error)
            await trio.sleep(_ACCEPT_PAUSE_SECONDS)
            return
        remote = Endpoint(*address[:2])
        if self._counts.admit(remote.host):
            nursery.start_soon(self._serve, sock, remote)
            return
        sock.close()
        if (gate := self._settings.gate) and not gate.admits(remote.host):
            gate.refuse(remote.host)
        else:
            log.debug("refused %s: over the cap on connections", remote)

    async def _serve(self, sock: socket.socket, remote: Endpoint) -> None:
        connection, renewals = None, self._renewals
        try:
            sock.setblocking(False)
            connection = self._as_server(sock)
            with trio.fail_after(self._settings.stall_seconds):
                await connection.handshake()
            while await self._serve_stream(connection, remote, renewals):
                if self._counts.is_stranger(remote.host):
                    break
        except (OSError, ValueError, PeerError, trio.TooSlowError) as error:
            log.debug("dropped the connection from %s: %r", remote, error)
        finally:
            if connection:
                connection.close()
            sockets.close(sock)
            self._counts.release(remote.host)

    async def _serve_stream(self, connection: Connection, remote: Endpoint, renewals: int) -> bool:
        limits = self._settings.limits
        is_stranger = self._counts.is_stranger(remote.host)
        with trio.fail_after(limits.stranger_seconds if is_stranger else math.inf):
            if not await connection.wait_for_request(limits.idle_seconds):
                return False
        if renewals != self._renewals or connection.expires <= time.time():
            return False
        report, outcome = trio.open_memory_channel[bool](1)
        self._arrivals.send_nowait(
            _stream_class(connection)(connection, remote, report.send_nowait)
        )
        return await outcome.receive()


def _stream_class(connection: Connection) -> type[TcpStream]:
    return RustlsStream if isinstance(connection, RustlsSocket) else TcpStream


async def _connect(peer: Endpoint) -> socket.socket:
    failure = OSError(f"{peer.host} has no address")
    for family, address in await sockets.resolve(peer):
        sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            try:
                sock.connect(address)
            except BlockingIOError:
                await trio.lowlevel.wait_writable(sock)
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
        except BaseException as error:
            sockets.close(sock)
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return sock
    raise failure


def _describe(error: OSError) -> str:
    return error.strerror or str(error)
