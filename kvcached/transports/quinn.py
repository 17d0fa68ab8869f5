"""The native QUIC engine: its sockets, and the pool of connections on them."""

import contextlib
import math
import socket
from typing import NamedTuple

import attrs
import trio

from kvcached import accel
from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError, StartupError
from kvcached.transports import sockets
from kvcached.transports.engine import ALPN, Engine, EngineSettings, Stream
from kvcached.transports.quinn_port import Port, QuinnStream

if not accel.ENABLED:
    raise ImportError("kvcached._native is not built, or KVCACHED_NATIVE=0 turns it off")

# Linux's numbers, which Python's socket module lacks.
_RECVERR = {socket.AF_INET: (socket.SOL_IP, 11), socket.AF_INET6: (socket.IPPROTO_IPV6, 25)}
# The kernel gives each caller a listener by a hash, so with spare ones fewer callers share one.
_LISTENERS_PER_THREAD = 2
_WIDEN_SECONDS = 1.0


class _Link(NamedTuple):
    port: Port
    token: int

    def is_usable(self) -> bool:
        return self.port.native.is_usable(self.token)

    def is_established(self) -> bool:
        try:
            return self.port.native.established(self.token)
        except ConnectionError:
            return False


@attrs.define(eq=False)
class _Route:
    """The connections to one peer. Each has a socket, and so a thread, of its own."""

    family: socket.AddressFamily
    remote: Endpoint
    first: _Link
    further: dict[int, _Link] = attrs.field(factory=dict)
    """By the number of their socket, from 1 on. They carry only blocks."""
    widen_at: float = -math.inf
    """No further connection is dialled before this, so a peer that refuses them is left alone."""

    def retire(self) -> None:
        for link in self.first, *self.further.values():
            link.port.native.retire(link.token)


class QuinnEngine(Engine):
    """Keeps one connection to each peer, and up to `threads` while transfers overlap."""

    name = "quinn"

    def __init__(self, settings: EngineSettings) -> None:
        self.threads = settings.threads
        self._settings = settings
        self._credentials = settings.credentials
        self._nursery: trio.Nursery | None = None
        self._ports: list[Port] = []
        # The listener's address may not reach a peer, so each family has sockets for dialling.
        self._dialers: dict[tuple[socket.AddressFamily, int], Port] = {}
        self._pool: dict[Endpoint, _Route] = {}
        # The native side bounds it, by its caps on connections and streams.
        self._arrived, self._arrivals = trio.open_memory_channel[Stream](math.inf)

    async def run(
        self, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        try:
            bound = await self._listen()
            async with trio.open_nursery() as self._nursery:
                for port in self._ports:
                    self._start_tasks(port)
                task_status.started(bound)
                await trio.sleep_forever()
        finally:
            self._nursery = None
            self._pool.clear()
            self._dialers.clear()
            while self._ports:
                self._ports.pop().native.close()

    async def accept(self) -> Stream:
        return await self._arrivals.receive()

    async def open(self, peer: Endpoint, *, early: bool = False, bulk: bool = False) -> Stream:
        await trio.lowlevel.checkpoint_if_cancelled()
        deadline = trio.current_time() + self._settings.stall_seconds
        try:
            try:
                return await self._open(peer, early, bulk, deadline)
            except ConnectionResetError:
                return await self._open(peer, early, bulk, deadline)
        except OSError as error:
            raise PeerError(f"cannot connect: {error.strerror or error}") from None

    def disconnect(self, peer: Endpoint) -> None:
        if peer in self._pool:
            self._pool.pop(peer).retire()

    def renew(self, credentials: Credentials) -> None:
        try:
            for port in self._ports:
                port.renew(credentials)
        except ValueError as error:
            raise _unusable(error) from None
        self._credentials = credentials

    async def _listen(self) -> Endpoint:
        settings, ours = self._settings, self._credentials
        count = _LISTENERS_PER_THREAD * self.threads if self.threads > 1 else 1
        with contextlib.ExitStack() as stack:
            first = stack.enter_context(await sockets.bind(settings.listen, socket.SOCK_DGRAM))
            # All are bound before any is read, because a new one moves callers between them.
            others = [stack.enter_context(sockets.share_port(first)) for _ in range(1, count)]
            try:
                self._ports.append(eldest := Port(first, settings, ours, serving=True))
            except ValueError as error:
                raise _unusable(error) from None
            for sock in others:
                self._ports.append(Port(sock, settings, ours, serving=True, sibling=eldest))
            return Endpoint(*first.getsockname()[:2])

    async def _open(self, peer: Endpoint, early: bool, bulk: bool, deadline: float) -> Stream:
        route = self._pooled(peer) or await self._dial(peer, deadline)
        is_crowded = bulk and route.first.port.bulk_streams
        port, link = self._least_busy(route) if is_crowded else route.first
        while (opened := port.native.open(link, early)) is None:
            if not await port.waits.wait(link, deadline - trio.current_time()):
                raise port.stalled(link)
        token, alpn = opened
        if is_crowded and port.bulk_streams and alpn == ALPN:
            self._widen(route)
        return QuinnStream(
            port, link, token, alpn or ALPN, route.remote, early=alpn is None, bulk=bulk
        )

    def _least_busy(self, route: _Route) -> _Link:
        """No transfer waits for a further connection's handshake, or fails with it."""
        best = route.first
        for link in route.further.values():
            is_better = link.port.bulk_streams < best.port.bulk_streams
            if is_better and link.is_usable() and link.is_established():
                best = link
        return best

    def _widen(self, route: _Route) -> None:
        """Dial the connections that the route lacks, for later transfers."""
        if (now := trio.current_time()) < route.widen_at:
            return
        route.widen_at = now + _WIDEN_SECONDS
        for number in range(1, self.threads):
            if number not in route.further or not route.further[number].is_usable():
                with contextlib.suppress(OSError):
                    route.further[number] = self._connect(route.family, number, route.remote)
                    route.further[number].is_established()  # Asking starts the handshake.

    def _pooled(self, peer: Endpoint) -> _Route | None:
        route = self._pool.get(peer)
        if route and not route.first.is_usable():
            # If the peer has restarted, the others are dead too.
            self.disconnect(peer)
            return None
        return route

    async def _dial(self, peer: Endpoint, deadline: float) -> _Route:
        with trio.move_on_at(deadline) as lookup:
            family, address = (await sockets.resolve(peer))[0]
        if lookup.cancelled_caught:
            raise PeerError(f"looking up {peer.host} took too long")
        if shared := self._pooled(peer):
            return shared
        for known in list(self._pool):
            self._pooled(known)
        remote = Endpoint(*address[:2])
        self._pool[peer] = _Route(family, remote, self._connect(family, 0, remote))
        return self._pool[peer]

    def _connect(self, family: socket.AddressFamily, number: int, remote: Endpoint) -> _Link:
        if self._nursery is None:
            raise PeerError("this node is not running")
        if not (port := self._dialers.get((family, number))):
            with socket.socket(family, socket.SOCK_DGRAM) as sock:
                # So that a dead peer's "port unreachable" ends the wait at once.
                sock.setsockopt(*_RECVERR[family], 1)
                sock.bind(("", 0))
                port = Port(sock, self._settings, self._credentials, serving=False)
            self._dialers[family, number] = port
            self._ports.append(port)
            self._start_tasks(port)
        return _Link(port, port.native.connect(*remote))

    def _start_tasks(self, port: Port) -> None:
        assert self._nursery is not None
        self._nursery.start_soon(port.pump, self._arrived)
        self._nursery.start_soon(port.waits.keep_time)


def _unusable(error: ValueError) -> StartupError:
    return StartupError(
        f"the native QUIC engine cannot use these credentials ({error}): use an X.509 v3 "
        "certificate with a P-256, P-384, Ed25519 or RSA (2048 to 4096 bits) key, "
        'or set kv.plugins.quic.engine = "aioquic"'
    )
