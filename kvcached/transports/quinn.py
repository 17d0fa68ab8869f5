"""The native QUIC engine's trio side: waiting, deadlines and the pool. Packets stay in Rust."""

import logging
import math
import os
import socket
from collections.abc import Callable, Sequence

import trio
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from kvcached import accel
from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.errors import PeerError, StartupError
from kvcached.transports import sockets
from kvcached.transports.engine import (
    ALPN,
    SERVER_NAME,
    Buffer,
    Engine,
    EngineSettings,
    Retry,
    Stream,
)
from kvcached.transports.waits import Waits

if not accel.ENABLED:
    raise ImportError("kvcached._native is not built, or KVCACHED_NATIVE=0 turns it off")

log = logging.getLogger(__name__)

# Linux's numbers, which Python's socket module lacks.
_RECVERR = {socket.AF_INET: (socket.SOL_IP, 11), socket.AF_INET6: (socket.IPPROTO_IPV6, 25)}
# A call that completes at once lets other tasks run only this often: a turn costs more than it.
_CALLS_PER_YIELD = 8


class _Port:
    """A native endpoint, and the tasks that wait for its news."""

    def __init__(
        self, sock: socket.socket, settings: EngineSettings, ours: Credentials, *, serving: bool
    ) -> None:
        sockets.enlarge_buffers(sock)
        self.stall_seconds = settings.stall_seconds
        self.native = accel.native.QuicEndpoint(
            sock.fileno(),
            _for_rustls(ours),
            limits=settings.limits,
            alpns=settings.alpns,
            early_alpn=ALPN,
            server_name=SERVER_NAME,
            stall_seconds=settings.stall_seconds,
            reset_key=settings.reset_key if serving else os.urandom(32),
            serving=serving,
        )
        self.waits = Waits()
        if serving and settings.gate:
            settings.gate.watch(self._admit)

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
                arrivals.send_nowait(_Stream(self, link, token, alpn, Endpoint(host, port), early))
            for report in reports:
                log.warning("%s", report)

    def stalled(self, link: int) -> PeerError:
        # A peer that has restarted stays silent on its old connections.
        if self.native.silent_seconds(link) > self.stall_seconds / 2:
            self.native.retire(link)
        return PeerError(f"no progress for {self.stall_seconds:g} s")


class _Stream(Stream):
    def __init__(
        self, port: _Port, link: int, token: int, alpn: str, remote: Endpoint, early: bool
    ) -> None:
        self._port, self._link, self._token = port, link, token
        self.alpn, self.remote, self.early = alpn, remote, early
        self._calls = 0
        self._ended = False

    async def send(self, buffers: Sequence[Buffer], *, finish: bool = False) -> None:
        await self._transfer(self._port.native.send, buffers, finish)

    async def receive_into(self, buffers: Sequence[memoryview]) -> None:
        await self._transfer(self._port.native.receive, buffers)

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
            self._port.native.end(self._link, self._token, abort)

    async def _transfer(self, start: Callable[..., bool], *arguments: object) -> None:
        self._calls += 1
        if self._calls % _CALLS_PER_YIELD:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        try:
            if not start(self._link, self._token, *arguments):
                await self._complete()
        except ConnectionResetError as error:
            raise Retry(str(error)) from None
        except ConnectionError as error:
            raise PeerError(str(error)) from None

    async def _complete(self) -> None:
        port, native, left = self._port, self._port.native, self._port.stall_seconds
        try:
            while True:
                await port.waits.wait(self._token, left)
                if native.finished(self._link, self._token):
                    return
                left = port.stall_seconds - native.stalled_seconds(self._link, self._token)
                if left <= 0:
                    raise port.stalled(self._link)
        except BaseException:
            # This takes the buffers back from the native thread, under its lock.
            self.abort()
            raise


class QuinnEngine(Engine):
    name = "quinn"

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._credentials = settings.credentials
        self._nursery: trio.Nursery | None = None
        self._ports: list[_Port] = []
        # The listener's address may not reach a peer, so each family has a socket for dialling.
        self._dialers: dict[socket.AddressFamily, _Port] = {}
        self._pool: dict[Endpoint, tuple[_Port, int, Endpoint]] = {}
        # The native side bounds it, by its caps on connections and streams.
        self._arrived, self._arrivals = trio.open_memory_channel[Stream](math.inf)

    async def run(
        self, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        with await sockets.bind(self._settings.listen, socket.SOCK_DGRAM) as sock:
            bound = Endpoint(*sock.getsockname()[:2])
            try:
                listener = _Port(sock, self._settings, self._credentials, serving=True)
            except ValueError as error:
                raise _unusable(error) from None
        try:
            async with trio.open_nursery() as self._nursery:
                self._adopt(listener)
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

    async def open(self, peer: Endpoint, *, early: bool = False) -> Stream:
        await trio.lowlevel.checkpoint_if_cancelled()
        deadline = trio.current_time() + self._settings.stall_seconds
        try:
            try:
                return await self._open(peer, early, deadline)
            except ConnectionResetError:
                return await self._open(peer, early, deadline)
        except OSError as error:
            raise PeerError(f"cannot connect: {error.strerror or error}") from None

    def disconnect(self, peer: Endpoint) -> None:
        if peer in self._pool:
            port, link, _ = self._pool.pop(peer)
            port.native.retire(link)

    def renew(self, credentials: Credentials) -> None:
        try:
            for port in self._ports:
                port.native.renew(_for_rustls(credentials))
        except ValueError as error:
            raise _unusable(error) from None
        self._credentials = credentials

    async def _open(self, peer: Endpoint, early: bool, deadline: float) -> Stream:
        port, link, remote = self._pooled(peer) or await self._dial(peer, deadline)
        while (opened := port.native.open(link, early)) is None:
            if not await port.waits.wait(link, deadline - trio.current_time()):
                raise port.stalled(link)
        token, alpn = opened
        return _Stream(port, link, token, alpn or ALPN, remote, early=alpn is None)

    def _pooled(self, peer: Endpoint) -> tuple[_Port, int, Endpoint] | None:
        entry = self._pool.get(peer)
        return entry if entry and entry[0].native.is_usable(entry[1]) else None

    async def _dial(self, peer: Endpoint, deadline: float) -> tuple[_Port, int, Endpoint]:
        with trio.move_on_at(deadline) as lookup:
            family, address = (await sockets.resolve(peer))[0]
        if lookup.cancelled_caught:
            raise PeerError(f"looking up {peer.host} took too long")
        if shared := self._pooled(peer):
            return shared
        self._pool = {known: entry for known in self._pool if (entry := self._pooled(known))}
        port, remote = self._dialer(family), Endpoint(*address[:2])
        self._pool[peer] = port, port.native.connect(*remote), remote
        return self._pool[peer]

    def _dialer(self, family: socket.AddressFamily) -> _Port:
        if self._nursery is None:
            raise PeerError("this node is not running")
        if family not in self._dialers:
            with socket.socket(family, socket.SOCK_DGRAM) as sock:
                # So that a dead peer's "port unreachable" ends the wait at once.
                sock.setsockopt(*_RECVERR[family], 1)
                sock.bind(("", 0))
                port = _Port(sock, self._settings, self._credentials, serving=False)
            self._dialers[family] = port
            self._adopt(port)
        return self._dialers[family]

    def _adopt(self, port: _Port) -> None:
        assert self._nursery is not None
        self._ports.append(port)
        self._nursery.start_soon(port.pump, self._arrived)
        self._nursery.start_soon(port.waits.keep_time)


def _for_rustls(ours: Credentials) -> tuple[bytes, bytes, list[tuple[bytes, int, int]] | None]:
    if ours.ca is None:
        return ours.chain, ours.key, None
    authorities = [
        (
            authority.public_bytes(Encoding.DER),
            max(0, int(authority.not_valid_before_utc.timestamp())),
            max(0, int(authority.not_valid_after_utc.timestamp())),
        )
        for authority in x509.load_pem_x509_certificates(ours.ca)
    ]
    return ours.chain, ours.key, authorities


def _unusable(error: ValueError) -> StartupError:
    return StartupError(
        f"the native QUIC engine cannot use these credentials ({error}): use an X.509 v3 "
        "certificate with a P-256, P-384, Ed25519 or RSA (2048 to 4096 bits) key, "
        'or set kv.plugins.quic.engine = "aioquic"'
    )
