"""Hosts grpclib under trio-asyncio. No other module touches asyncio.

trio accepts the connections and runs the handlers; asyncio only speaks HTTP/2 in between.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, cast

import trio
import trio_asyncio
from google.protobuf.message import DecodeError, Message
from grpclib import const, protocol, server
from grpclib.config import Configuration
from grpclib.encoding.proto import ProtoCodec
from grpclib.events import _DispatchServerEvents
from h2.config import H2Configuration
from h2.exceptions import H2Error

from kvcached.abc import Gate, NotAdmitted
from kvcached.config import Config
from kvcached.endpoint import Endpoint
from kvcached.errors import InvalidRequest, Unavailable
from kvcached.services.api.callers import Callers
from kvcached.services.api.grpc.load import CallerLoad, Load
from kvcached.services.api.grpc.rpc import Caller, GRPCError, Method, Status
from kvcached.services.api.grpc.tls import MutualTls
from kvcached.services.runtime.listeners import accept, listen_tcp, listen_unix

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""For each listener, so that remote callers cannot crowd out local ones."""
MAX_STRANGER_CONNECTIONS = 16
"""Hosts that are not admitted have these places, each for `RECEIVE_SECONDS` at most."""
RECEIVE_SECONDS = 10.0
"""For a handshake, for a connection's first bytes, and for a request."""
SEND_SECONDS = 30.0
"""For the reply of a unary call."""
DRAIN_SECONDS = 2.0

_HTTP2 = Configuration(http2_connection_window_size=1 << 20, http2_stream_window_size=1 << 18)
_HEADERS = H2Configuration(
    client_side=False,
    header_encoding="latin-1",
    validate_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
)
_Stream = server.Stream[Message, Message]


async def serve(
    methods: Iterable[Method],
    config: Config,
    gate: Gate | None = None,
    *,
    task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Listen, report the bound TCP endpoint, and serve until cancelled. Raises `StartupError`.

    On cancellation the listeners close, streams end with UNAVAILABLE, and unary calls get
    `DRAIN_SECONDS` to finish.
    """
    listen, uds = config.kv.listen, config.kv.uds
    tls = MutualTls(config.security) if config.security.require_mtls else None
    with contextlib.ExitStack() as sockets:
        tcp = sockets.enter_context(listen_tcp(listen, "kv.listen"))
        listeners = {tcp: tls}
        if uds is not None:
            listeners[sockets.enter_context(listen_unix(uds, "kv.uds"))] = None
        host = _Host(methods, None if tls else gate)
        async with trio.open_nursery() as nursery:
            try:
                nursery.start_soon(host.run, listeners)
                if tls:
                    nursery.start_soon(tls.keep_renewed)
                task_status.started(Endpoint(listen.host, tcp.getsockname()[1]))
                await trio.sleep_forever()
            finally:
                host.accepting.cancel()


class _Host:
    def __init__(self, methods: Iterable[Method], gate: Gate | None) -> None:
        self.accepting = trio.CancelScope()
        self._methods = list(methods)
        self._gate = gate
        self._load = Load()
        self._strangers_load = Load()

    async def run(self, listeners: dict[socket.socket, MutualTls | None]) -> None:
        with trio.CancelScope(shield=True):
            async with trio_asyncio.open_loop(), trio.open_nursery() as connections:
                with self.accepting:
                    async with trio.open_nursery() as acceptors:
                        for listener, tls in listeners.items():
                            acceptors.start_soon(self._accept, listener, tls, connections)
                await self._drain()
                connections.cancel_scope.cancel()

    async def _drain(self) -> None:
        deadline = trio.current_time() + DRAIN_SECONDS
        for scope, method in self._load.calls.items():
            scope.deadline = trio.current_time() if method.streams else deadline
        with trio.move_on_at(deadline + 0.5):
            while self._load.calls:
                await trio.sleep(0.01)

    async def _accept(
        self, listener: socket.socket, tls: MutualTls | None, connections: trio.Nursery
    ) -> None:
        callers, is_local = (
            Callers("gRPC", MAX_CONNECTIONS, CallerLoad),
            listener.family == socket.AF_UNIX,
        )
        strangers = Callers("gRPC", MAX_STRANGER_CONNECTIONS, CallerLoad)
        gate = None if is_local else self._gate
        with listener:
            while True:
                accepted = await accept(listener)
                try:
                    host = accepted.getpeername()[0] if gate else ""
                except OSError:
                    accepted.close()
                    continue
                is_admitted: Callable[[], bool] = (
                    functools.partial(gate.admits, host) if gate else lambda: True
                )
                is_stranger = not is_admitted()
                places = strangers if is_stranger else callers
                try:
                    account = places.enter(accepted)
                except Unavailable as error:
                    if gate and is_stranger:
                        gate.refuse(host)
                    else:
                        log.warning("refusing a connection: %s", error)
                    accepted.close()
                    continue
                # With TLS the handshake fails unless the certificate is good.
                caller = Caller(is_local, bool(tls), account.take_turn, host)
                handlers = {
                    each.path: self._handler(each, caller, account) for each in self._methods
                }
                leave = functools.partial(places.leave, account)
                connections.start_soon(_converse, accepted, tls, handlers, leave, is_admitted)

    def _handler(self, method: Method, caller: Caller, account: CallerLoad) -> const.Handler:
        return const.Handler(
            functools.partial(self._call, method, caller, account),
            const.Cardinality.UNARY_STREAM if method.streams else const.Cardinality.UNARY_UNARY,
            method.request_type,
            method.reply_type,
        )

    async def _call(
        self, method: Method, caller: Caller, account: CallerLoad, stream: _Stream
    ) -> None:
        """In asyncio: read the request, cross over to trio, send the reply."""
        if self.accepting.cancel_called:
            raise _stopping()
        gate = self._gate if caller.host and not method.is_public else None
        if gate and not gate.admits(caller.host):
            await trio_asyncio.trio_as_aio(_check)(gate, caller.host)
        is_stranger = self._gate and caller.host and not self._gate.admits(caller.host)
        load = self._strangers_load if is_stranger else self._load
        with load.call(method, account) as scope, contextlib.ExitStack() as until_the_end:
            # grpclib's own `recv_message` would buffer a message of any length for any time.
            async with _within(RECEIVE_SECONDS, "the request did not arrive"):
                length = _length(await _read(stream, 5))
                until_the_end.enter_context(load.request(length, account))
                request = _decode(method.request_type, await _read(stream, length))
            reply = await trio_asyncio.trio_as_aio(_handle)(
                method, request, caller, stream, scope, gate
            )
            if not method.streams:
                with contextlib.suppress(H2Error):
                    async with _within(SEND_SECONDS, "the reply was not read"):
                        await stream.send_message(reply)


@contextlib.asynccontextmanager
async def _within(seconds: float, problem: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise GRPCError(Status.DEADLINE_EXCEEDED, f"{problem} within {seconds:g} s") from None


def _length(prefix: bytes) -> int:
    if prefix[0]:
        raise GRPCError(Status.UNIMPLEMENTED, "compression is not supported: turn it off")
    return int.from_bytes(prefix[1:], "big")


def _decode(kind: type[Message], raw: bytes) -> Message:
    try:
        return kind.FromString(raw)
    except (DecodeError, UnicodeDecodeError):
        problem = f"the request is not a {kind.DESCRIPTOR.full_name}"
        raise GRPCError(Status.INVALID_ARGUMENT, problem) from None


async def _read(stream: _Stream, length: int) -> bytes:
    with contextlib.suppress(AssertionError):  # How grpclib reports a stream that ends early.
        if len(data := await stream._stream.recv_data(length)) == length:
            return data
    raise GRPCError(Status.INVALID_ARGUMENT, "the request is missing or cut short")


async def _check(gate: Gate, host: str) -> None:
    try:
        await gate.check(host)
    except NotAdmitted as error:
        raise GRPCError(Status.PERMISSION_DENIED, str(error)) from None


async def _handle(
    method: Method,
    request: Message,
    caller: Caller,
    stream: _Stream,
    scope: trio.CancelScope,
    gate: Gate | None,
) -> Any:
    """In trio: run the handler, and let nothing but a `GRPCError` out."""

    async def send(reply: Message) -> None:
        if gate:
            await _check(gate, caller.host)  # It may have been shut out since its call began.
        try:
            await trio_asyncio.aio_as_trio(stream.send_message)(reply)
        except H2Error:
            raise GRPCError(Status.CANCELLED, "the caller has left") from None

    try:
        with scope:
            await caller.take_turn()
            return await method.handler(request, caller, *([send] if method.streams else []))
    except Exception as error:
        raise _as_status(error, method) from None
    raise _stopping()


def _as_status(error: Exception, method: Method) -> GRPCError:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, GRPCError):
        return error
    if isinstance(error, InvalidRequest):
        return GRPCError(Status.INVALID_ARGUMENT, str(error))
    if isinstance(error, Unavailable):
        return GRPCError(Status.UNAVAILABLE, str(error))
    log.error("gRPC: %s failed", method.path, exc_info=error)
    return GRPCError(Status.INTERNAL, "internal error: see the daemon's log")


def _stopping() -> GRPCError:
    return GRPCError(Status.UNAVAILABLE, "the daemon is stopping")


async def _converse(
    accepted: socket.socket,
    tls: MutualTls | None,
    handlers: dict[str, const.Handler],
    leave: Callable[[], None],
    is_admitted: Callable[[], bool],
) -> None:
    """In trio: hand one connection to asyncio, and own it until it is closed."""
    connection = None
    try:
        context = tls.context if tls else None
        connection = await trio_asyncio.aio_as_trio(_connect)(accepted, context, handlers)
        with trio.move_on_after(RECEIVE_SECONDS):
            await connection.ended.wait()
        if connection.has_spoken and is_admitted():
            await connection.ended.wait()
    except OSError as error:
        log.debug("gRPC: a handshake failed: %s", error)
    finally:
        leave()
        if connection is not None:
            trio_asyncio.current_loop.get().call_soon(connection.abort)


async def _connect(
    accepted: socket.socket, context: ssl.SSLContext | None, handlers: dict[str, const.Handler]
) -> "_Connection":
    _, connection = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: _Connection(handlers),
        accepted,
        ssl=context,
        ssl_handshake_timeout=RECEIVE_SECONDS if context else None,
    )
    return connection


class _Connection(protocol.H2Protocol):
    def __init__(self, handlers: dict[str, const.Handler]) -> None:
        calls = _Calls(handlers, ProtoCodec(), None, _DispatchServerEvents())
        super().__init__(calls, _HTTP2.__for_server__(), _HEADERS)
        self.has_spoken = False
        self.ended = trio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.has_spoken = True
        try:
            super().data_received(data)
        except NotImplementedError as error:
            log.debug("gRPC: closing a connection for an HTTP/2 extension: %s", error)
            self.abort()

    def pause_writing(self) -> None:
        # Pings and errors are answered without waiting, so a caller that does not read must wait.
        super().pause_writing()
        self._wire.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wire.resume_reading()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.ended.set()
        super().connection_lost(exc)

    def abort(self) -> None:
        if not self.ended.is_set():
            self._wire.abort()


class _Calls(server.Handler):
    def cancel(self, stream: protocol.Stream) -> None:
        # A task cancelled before its first step never returns its flow-control credit, and enough
        # of them stall the connection for good. So let it start first.
        self.loop.call_soon(self._cancel_started, stream)

    def _cancel_started(self, stream: protocol.Stream) -> None:
        if stream in self._tasks:
            super().cancel(stream)
