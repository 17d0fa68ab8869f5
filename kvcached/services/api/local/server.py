"""Connections on the block socket, and the lives of the sessions behind them."""

import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from functools import partial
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
from kvcached.services.api.callers import STEPS_PER_TURN, Callers, process_id
from kvcached.services.api.local.channel import Channel
from kvcached.services.api.local.gpudirect import GpuDirect
from kvcached.services.api.local.ingest import Ingest
from kvcached.services.api.local.session import Purpose, Session
from kvcached.services.api.local.share import Share
from kvcached.services.api.local.window import CopyingWindow, Window
from kvcached.services.api.status import Status
from kvcached.services.cache import Cache, Caller
from kvcached.services.runtime.listeners import Refusals, accept, listen_unix
from kvcached.services.runtime.locks import SessionLocks
from kvcached.stats import Stats
from kvcached.wire import local

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
_DRAIN_SECONDS = 1.0
_GPU_SHED_BATCH = 256
# After a `Ping`, the client looks in the shared table. `Pin` waits in the reader, to its deadline.
_LOOKUPS = (local.Ping, local.Match, local.Locate, local.Weigh, local.Describe, local.Survey)


class LocalServer:
    """Accepts clients, gives them the shared memory, and hands their requests to `Ingest`."""

    def __init__(
        self,
        cache: Cache,
        status: Status,
        locks: SessionLocks,
        table_fd: int,
        arena_fd: int | None,
        block_size_tokens: int,
    ) -> None:
        self._cache = cache
        self._locks = locks
        self._table_fd = table_fd
        self._block_size_tokens = block_size_tokens
        self._window = CopyingWindow(cache) if arena_fd is None else Window(arena_fd)
        self.ingest = Ingest(cache, self._window, status)
        self._gpu_direct = GpuDirect(cache)
        self._sessions: dict[int, Session] = {}
        new_share = partial(Share, cache.ram_bytes)
        self._callers = Callers("the block socket", MAX_CONNECTIONS, new_share)
        self._busy = 0
        cache.add_reporter(self._report)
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
                    await self._accept(listener, clients)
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

    async def _accept(self, listener: socket.socket, clients: trio.Nursery) -> None:
        refusals = Refusals(clients)
        while True:
            accepted = await accept(listener)
            try:
                share = self._callers.enter(accepted)
            except Unavailable as error:
                logger.warning("refusing process %d: %s", process_id(accepted), error)
                refusals.refuse(accepted, local.pack(_failure(error)))
            else:
                clients.start_soon(self._converse, Channel(accepted, share))

    async def _converse(self, channel: Channel) -> None:
        session, share = None, channel.share
        try:
            first = await channel.receive()
            await self._cache.caught_up()
            if isinstance(first, local.Land):
                await self._gpu_direct.serve(channel.socket, first)
            else:
                session = self._admit(first, channel)
                await self._welcome(channel, session)
            while session:
                request = await channel.receive()
                if share.connections > STEPS_PER_TURN:
                    await share.take_turn()
                if self._cache.has_age_limit and isinstance(request, _LOOKUPS):
                    await self._cache.caught_up()
                await self._handle(channel, session, request)
        except KvcachedError as error:
            logger.warning("closing a client's connection: %s", error)
            with contextlib.suppress(OSError, trio.TooSlowError):
                await channel.send(_failure(error))
        except (OSError, trio.TooSlowError):
            pass
        finally:
            channel.socket.close()
        if session:
            session.connections -= 1
            if not session.connections:
                await self._retire(session)
        # Only now, so that sessions which outlast their sockets are bounded too.
        self._callers.leave(share)

    def _admit(self, hello: local.Message, channel: Channel) -> Session:
        if not isinstance(hello, local.Hello):
            raise FormatError("the first message must be a Hello")
        if hello.version != local.VERSION:
            raise Unavailable(
                f"the client speaks version {hello.version} of the local protocol and the daemon "
                f"{local.VERSION}: upgrade the older one"
            )
        if hello.session:
            session = self._sessions.get(hello.session)
            if not session or not session.connections:
                raise Unavailable("that session has ended")
        else:
            number = secrets.randbits(62) + 1
            session = Session(number, self._cache, self._window, channel.share)
            session.name, session.pid = hello.name, process_id(channel.socket)
            session.caller = Caller(hello.engine or hello.name, is_named=bool(hello.engine))
            self._sessions[number] = session
        session.connections += 1
        return session

    async def _welcome(self, channel: Channel, session: Session) -> None:
        welcome = local.Welcome(
            session.number,
            trio.current_time(),
            self._block_size_tokens,
            self._cache.ram_bytes,
            self._window.is_direct,
            local.REVISION,
            self._cache.numa_nodes,
        )
        if session.is_welcomed:
            return await channel.send(welcome)
        session.is_welcomed = True
        lock = self._locks.take(session.number)
        try:
            channel.send_with(welcome, [self._table_fd, self._window.fd, lock])
        finally:
            os.close(lock)

    async def _handle(self, channel: Channel, session: Session, request: local.Message) -> None:
        handler = self.ingest.handlers.get(type(request))
        if handler is None:
            raise FormatError(f"{type(request).__name__} is out of place here")
        self._busy += 1
        try:
            try:
                if isinstance(request, local.LongRequest):
                    reply = await _keep_informed(
                        channel, request, partial(handler, session, request)
                    )
                else:
                    reply = await handler(session, request)
            except KvcachedError as error:
                reply = _failure(error)
            if reply is not None:
                await channel.send(reply)
        finally:
            self._busy -= 1

    async def _retire(self, session: Session) -> None:
        while session.shed_gpu_entries(_GPU_SHED_BATCH):
            await trio.lowlevel.checkpoint()
        if session.has_tickets:
            # A thread of the client may still be copying, or a view still open.
            await self._locks.wait_released(session.number)
        session.release_all()
        del self._sessions[session.number]

    def _report(self, stats: Stats) -> None:
        for session in self._sessions.values():
            held = session.held_bytes
            stats.clients += session.connections > 0
            stats.pinned_bytes += held[Purpose.COPY] + held[Purpose.VIEW]
            stats.reserved_bytes += held[Purpose.PUT] + held[Purpose.ROOM]
        callers = [session.caller for session in self._sessions.values() if session.connections]
        stats.engines = len({caller.name for caller in callers if caller.is_named}) + sum(
            caller.has_used_blocks and not caller.is_named for caller in callers
        )
        if not self._window.is_direct:
            stats.fallbacks.append("ram-by-copy")


async def _keep_informed(
    channel: Channel,
    request: local.LongRequest,
    work: Callable[[], Awaitable[local.Message | None]],
) -> local.Message | None:
    """Await `work`, telling the client that it goes on. It finishes even if the client has left."""
    channel.share.check_long_requests()
    is_done = trio.Event()

    async def inform() -> None:
        with contextlib.suppress(OSError, trio.TooSlowError):
            while True:
                with trio.move_on_after(max(request.seconds / 3, 0.01)):
                    return await is_done.wait()
                await channel.send(local.Working())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(inform)
        channel.share.long_requests += 1
        try:
            return await work()
        except KvcachedError as error:
            return _failure(error)
        finally:
            channel.share.long_requests -= 1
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
