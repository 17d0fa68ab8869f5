"""Connections on the block socket, and the lives of the sessions behind them."""

import contextlib
import logging
import os
import secrets
import socket
from array import array
from collections.abc import Awaitable
from pathlib import Path

import trio

from kvcached.errors import (
    FlushError,
    FormatError,
    InvalidRequest,
    KvcachedError,
    RetentionFull,
    Unavailable,
)
from kvcached.services.listeners import accept, listen_unix
from kvcached.services.local.ingest import Ingest
from kvcached.services.local.landing import Landing
from kvcached.services.local.session import Purpose, Session
from kvcached.services.local.window import CopyingWindow, Window
from kvcached.services.node import Node
from kvcached.services.status import Status
from kvcached.stats import Stats
from kvcached.wire import local

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
MAX_CONNECTIONS_PER_SESSION = 64
_RECEIVE_BYTES = 65536
_GREETING_SECONDS = 10.0
_SEND_SECONDS = 30.0
_DRAIN_SECONDS = 1.0
_GPU_SHED_BATCH = 256


class LocalServer:
    def __init__(self, node: Node, status: Status, block_size_tokens: int) -> None:
        tiers, arena_fd = node.tiers, node.ram.fd
        self._node = node
        self._store = tiers.store
        self._block_size_tokens = block_size_tokens
        self._window = CopyingWindow(tiers.store.arena) if arena_fd is None else Window(arena_fd)
        self.ingest = Ingest(tiers, self._window, status)
        self.landing: Landing | None = None
        self._sessions: dict[int, Session] = {}
        self._connections = self._busy = 0
        tiers.reporters.append(self._report)
        status.tables["clients"] = lambda: map(Session.row, self._sessions.values())

    async def serve(
        self, uds: Path, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Serve beside `uds` until cancelled; requests in flight then get a moment to end."""
        path = Path(f"{uds}{local.SOCKET_SUFFIX}")
        with contextlib.closing(self._window), listen_unix(path, "kv.uds") as listener:
            clients_scope = trio.CancelScope()
            async with trio.open_nursery() as outer:
                clients = await outer.start(self._host_clients, clients_scope)
                # Not sooner: a `start` that is cancelled waits for its task to end.
                clients_scope.shield = True
                task_status.started()
                try:
                    while True:
                        clients.start_soon(self._converse, _Peer(await accept(listener)))
                finally:
                    listener.close()
                    with trio.move_on_after(_DRAIN_SECONDS, shield=True):
                        while self._busy:
                            await trio.sleep(0.01)
                    clients_scope.cancel()

    async def _host_clients(
        self, scope: trio.CancelScope, *, task_status: trio.TaskStatus[trio.Nursery]
    ) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.ingest.run)
                task_status.started(nursery)

    async def _converse(self, peer: "_Peer") -> None:
        session = None
        self._connections += 1
        try:
            with trio.fail_after(_GREETING_SECONDS):
                first = await peer.receive()
            if isinstance(first, local.Land) and self.landing:
                return await self.landing.serve(peer.socket, first)
            session = self._admit(first, peer.pid)
            await self._welcome(peer, session)
            while True:
                await self._handle(peer, session, await peer.receive())
        except KvcachedError as error:
            logger.warning("closing a client's connection: %s", error)
            with contextlib.suppress(OSError, trio.TooSlowError):
                await peer.send(_failure(error))
        except (OSError, trio.TooSlowError):
            pass
        finally:
            self._connections -= 1
            peer.close()
        if session:
            session.connections -= 1
            if not session.connections:
                await self._retire(session)

    def _admit(self, hello: local.Message, pid: int) -> Session:
        if not isinstance(hello, local.Hello):
            raise FormatError("the first message must be a Hello")
        if hello.version != local.VERSION:
            raise Unavailable(
                f"the client speaks version {hello.version} of the local protocol and the daemon "
                f"{local.VERSION}: upgrade the older one"
            )
        if self._connections > MAX_CONNECTIONS:
            raise Unavailable(f"the daemon has {MAX_CONNECTIONS} connections, which is its limit")
        if hello.session:
            session = self._sessions.get(hello.session)
            if not session or not 0 < session.connections < MAX_CONNECTIONS_PER_SESSION:
                raise Unavailable("that session has ended or has too many connections")
        else:
            number = secrets.randbits(62) + 1
            session = Session(number, self._store, self._window, self._node.ledger)
            session.name, session.pid = hello.name, pid
            self._sessions[number] = session
        session.connections += 1
        return session

    async def _welcome(self, peer: "_Peer", session: Session) -> None:
        welcome = local.Welcome(
            session.number,
            trio.current_time(),
            self._block_size_tokens,
            self._store.arena.capacity_bytes,
            self._window.is_direct,
        )
        if session.is_welcomed:
            return await peer.send(welcome)
        session.is_welcomed = True
        lock = self._node.locks.take(session.number)
        try:
            peer.send_with(welcome, [self._node.table.fd, self._window.fd, lock])
        finally:
            os.close(lock)

    async def _handle(self, peer: "_Peer", session: Session, request: local.Message) -> None:
        handler = self.ingest.handlers.get(type(request))
        if handler is None:
            raise FormatError(f"{type(request).__name__} is out of place here")
        self._busy += 1
        try:
            try:
                if isinstance(request, local.LongRequest):
                    reply = await _keep_informed(peer, request, handler(session, request))
                else:
                    reply = await handler(session, request)
            except KvcachedError as error:
                reply = _failure(error)
            if reply is not None:
                await peer.send(reply)
        finally:
            self._busy -= 1

    async def _retire(self, session: Session) -> None:
        while session.shed_gpu_entries(_GPU_SHED_BATCH):
            await trio.lowlevel.checkpoint()
        if session.has_tickets:
            # A thread of the client may still be copying, or a view still open.
            await self._node.locks.wait_released(session.number)
        session.release_all()
        del self._sessions[session.number]

    def _report(self, stats: Stats) -> None:
        for session in self._sessions.values():
            held = session.held_bytes
            stats.clients += session.connections > 0
            stats.pinned_bytes += held[Purpose.COPY] + held[Purpose.VIEW]
            stats.reserved_bytes += held[Purpose.PUT]
        if not self._window.is_direct:
            stats.fallbacks.append("ram-by-copy")


class _Peer:
    """One connection's socket. It waits only when it must, which spares the loop a turn."""

    def __init__(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        self.socket = accepted
        self._parser = local.Parser(local.REQUESTS)
        self.pid = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
        """0 for a process in a namespace that the daemon cannot see into."""

    def close(self) -> None:
        self.socket.close()

    async def receive(self) -> local.Message:
        if (message := self._parser.next()) is not None:
            await trio.lowlevel.checkpoint()
        while message is None:
            await trio.lowlevel.wait_readable(self.socket)
            with contextlib.suppress(BlockingIOError):
                if not (data := self.socket.recv(_RECEIVE_BYTES)):
                    raise ConnectionResetError
                self._parser.feed(data)
            message = self._parser.next()
        return message

    async def send(self, message: local.Message) -> None:
        data = local.pack(message)
        while True:
            with contextlib.suppress(BlockingIOError):
                if not (data := data[self.socket.send(data, socket.MSG_NOSIGNAL) :]):
                    return
            with trio.fail_after(_SEND_SECONDS):
                await trio.lowlevel.wait_writable(self.socket)

    def send_with(self, message: local.Message, fds: list[int]) -> None:
        """For the first message, which always fits in the socket's buffer."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds)
        self.socket.sendmsg([local.pack(message)], [rights], socket.MSG_NOSIGNAL)


async def _keep_informed(
    peer: _Peer, request: local.LongRequest, work: Awaitable[local.Message | None]
) -> local.Message | None:
    """Await `work`, telling the client that it goes on. It finishes even if the client has left."""
    is_done = trio.Event()

    async def inform() -> None:
        with contextlib.suppress(OSError, trio.TooSlowError):
            while True:
                with trio.move_on_after(max(request.seconds / 3, 0.01)):
                    return await is_done.wait()
                await peer.send(local.Working())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(inform)
        try:
            return await work
        except KvcachedError as error:
            return _failure(error)
        finally:
            is_done.set()


def _failure(error: KvcachedError) -> local.Failed:
    if isinstance(error, FlushError):
        return local.Failed(local.Fault.UNSAVED, str(error), error.unsaved)
    if isinstance(error, InvalidRequest | FormatError):
        return local.Failed(local.Fault.INVALID, str(error))
    if isinstance(error, RetentionFull):
        return local.Failed(local.Fault.RETENTION_FULL, str(error))
    is_passing = isinstance(error, Unavailable)
    return local.Failed(local.Fault.UNAVAILABLE if is_passing else local.Fault.OTHER, str(error))
