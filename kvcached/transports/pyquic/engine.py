"""The listener and the pool of connections."""

import logging
import os
import socket
import time

import trio
from aioquic.buffer import Buffer  # type: ignore[attr-defined]
from aioquic.quic.packet import QuicPacketType, QuicProtocolVersion, pull_quic_header

from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.transports import sockets
from kvcached.transports.engine import Engine, EngineSettings, Stream
from kvcached.transports.pyquic.connection import TURN_PACKETS, Connection
from kvcached.transports.pyquic.identity import CONNECTION_ID_BYTES, Identity
from kvcached.transports.pyquic.machine import (
    SAFE_DATAGRAM_BYTES,
    Machine,
    check_hooks,
    reset_token,
)
from kvcached.transports.pyquic.retry import RetryTokens
from kvcached.transports.pyquic.stream import QuicStream
from kvcached.transports.pyquic.udp import Ancillary, UdpSocket, is_loss
from kvcached.transports.sockets import SocketAddress

log = logging.getLogger(__name__)

_LONG_HEADER = 0x80
_MIN_RESET_BYTES, _MAX_RESET_BYTES = 21, 43
_MAX_UNACCEPTED_STREAMS = 4096


class AioquicEngine(Engine):
    name = "aioquic"

    def __init__(self, settings: EngineSettings) -> None:
        check_hooks()
        # It logs several lines for each connection, and a warning for a stranger's every mistake.
        logging.getLogger("quic").setLevel(logging.ERROR)
        self._settings = settings
        self._identity = Identity(settings, settings.credentials)
        self._counts = sockets.ConnectionCounts(settings.limits, settings.gate)
        self._arrivals, self._accepted = trio.open_memory_channel[Stream](_MAX_UNACCEPTED_STREAMS)
        self._tokens = RetryTokens()
        self._pool: dict[Endpoint, Connection] = {}
        self._by_id: dict[bytes, Connection] = {}
        self._nursery: trio.Nursery | None = None

    async def run(
        self, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        udp = UdpSocket(await sockets.bind(self._settings.listen, socket.SOCK_DGRAM))
        try:
            udp.learn_destinations()
            async with trio.open_nursery() as self._nursery:
                task_status.started(Endpoint(*udp.sock.getsockname()[:2]))
                while True:
                    await trio.lowlevel.wait_readable(udp.sock)
                    self._read_listener(udp, self._nursery)
        finally:
            self._nursery = None
            sockets.close(udp.sock)

    async def accept(self) -> Stream:
        return await self._accepted.receive()

    async def open(self, peer: Endpoint, *, early: bool = False, bulk: bool = False) -> Stream:
        connection = self._pooled(peer) or await self._dial(peer)
        pooled = connection.established
        if not (pooled or (early and connection.machine.can_send_early)):
            await connection.wait_established()
        return QuicStream(connection, pooled=pooled)

    def disconnect(self, peer: Endpoint) -> None:
        if connection := self._pool.pop(peer, None):
            connection.close("disconnected", may_retry=True)

    def renew(self, credentials: Credentials) -> None:
        self._identity = Identity(self._settings, credentials)
        for connection in [*self._pool.values(), *self._by_id.values()]:
            connection.retire(self._settings.limits.idle_seconds)
        self._pool.clear()

    def _pooled(self, peer: Endpoint) -> Connection | None:
        connection = self._pool.get(peer)
        if connection is None or connection.failure is not None:
            return None
        if connection.established and connection.machine.trusted_until <= time.time():
            self._pool.pop(peer).retire(self._settings.limits.idle_seconds)
            return None
        return connection

    async def _dial(self, peer: Endpoint) -> Connection:
        stall_seconds = self._settings.stall_seconds
        try:
            with trio.fail_after(stall_seconds):
                family, address = (await sockets.resolve(peer))[0]
            if connection := self._pooled(peer):
                return connection
            if self._nursery is None:
                raise PeerError("the transport has stopped")
            # A socket of its own is told when nothing listens on the peer's port.
            udp = UdpSocket(socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
            try:
                udp.sock.connect(address)
                address = udp.sock.getpeername()
            except OSError:
                udp.sock.close()
                raise
        except OSError as error:
            raise PeerError(error.strerror or str(error)) from None
        except trio.TooSlowError:
            raise PeerError(f"its name did not resolve within {stall_seconds:g} s") from None
        machine = Machine(self._identity, peer=peer)
        machine.connect(address, trio.current_time())
        self._pool[peer] = connection = Connection(machine, udp, address, stall_seconds)
        self._nursery.start_soon(self._run_outgoing, peer, connection, udp)
        connection.flush_soon()
        return connection

    async def _run_outgoing(self, peer: Endpoint, connection: Connection, udp: UdpSocket) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read_outgoing, connection, udp)
                await connection.run()
                nursery.cancel_scope.cancel()
        finally:
            sockets.close(udp.sock)
            if self._pool.get(peer) is connection:
                del self._pool[peer]

    async def _read_outgoing(self, connection: Connection, udp: UdpSocket) -> None:
        while True:
            await trio.lowlevel.wait_readable(udp.sock)
            count = 0
            try:
                while count < TURN_PACKETS:
                    datagrams, sender, _ = udp.receive()
                    connection.receive(datagrams, sender)
                    count += len(datagrams) or 1
            except OSError as error:
                if not is_loss(error):
                    connection.close(error.strerror or str(error), may_retry=connection.established)
            connection.flush()

    def _read_listener(self, udp: UdpSocket, nursery: trio.Nursery) -> None:
        touched: set[Connection] = set()
        count = 0
        while count < TURN_PACKETS:
            try:
                datagrams, sender, source = udp.receive()
            except OSError:
                break
            count += len(datagrams) or 1
            # One socket at the sender may carry several connections.
            batches: dict[Connection, list[bytes]] = {}
            for datagram in datagrams:
                connection = self._route(datagram, sender, source, udp, nursery)
                # aioquic would follow a move, even within the handshake. A stranger could then
                # begin under a member's address and go on under its own.
                if connection and connection.remote.host == sender[0]:
                    batches.setdefault(connection, []).append(datagram)
            for connection, batch in batches.items():
                connection.receive(batch, sender)
                if not connection.machine.has_started:
                    connection.close("its first packet was not QUIC")
            touched.update(batches)
        for connection in touched:
            connection.flush()

    def _route(
        self,
        datagram: bytes,
        sender: SocketAddress,
        source: Ancillary,
        udp: UdpSocket,
        nursery: trio.Nursery,
    ) -> Connection | None:
        if not datagram[0] & _LONG_HEADER:
            connection = self._by_id.get(datagram[1 : 1 + CONNECTION_ID_BYTES])
            if connection is None:
                self._send_reset(datagram, sender, source, udp)
            return connection
        try:
            header = pull_quic_header(Buffer(data=datagram), CONNECTION_ID_BYTES)
        except ValueError:
            return None
        first_id = header.destination_cid
        if connection := self._by_id.get(first_id):
            return connection
        if (
            header.packet_type is not QuicPacketType.INITIAL
            or header.version != QuicProtocolVersion.VERSION_1
            or len(datagram) < SAFE_DATAGRAM_BYTES
        ):
            return None
        original_id = self._tokens.original_id(header, sender[0])
        # Near a cap, a forged source address must not be able to take the last places.
        if original_id is None and 0.5 < self._counts.fullness(sender[0]) < 1:
            _send(udp, self._tokens.challenge(header, sender[0]), sender, source)
            return None
        if not self._counts.admit(sender[0]):
            log.debug("refused %s: over the cap on connections", sender[0])
            return None
        if original_id is None:
            machine = Machine(self._identity, first_id=first_id)
        else:
            machine = Machine(self._identity, first_id=original_id, retry_id=first_id)
        connection = Connection(
            machine,
            udp,
            sender,
            self._settings.stall_seconds,
            source=source,
            on_stream=self._arrive,
        )
        self._by_id[first_id] = self._by_id[machine.host_cid] = connection
        nursery.start_soon(self._run_incoming, connection, (first_id, machine.host_cid))
        return connection

    async def _run_incoming(self, connection: Connection, ids: tuple[bytes, bytes]) -> None:
        host = connection.remote.host

        async def close_if_stranger() -> None:
            await trio.sleep(self._settings.limits.stranger_seconds)
            if self._counts.is_stranger(host):
                connection.close("it is not admitted")

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(close_if_stranger)
                await connection.run()
                nursery.cancel_scope.cancel()
        finally:
            for connection_id in ids:
                self._by_id.pop(connection_id, None)
            self._counts.release(host)

    def _arrive(self, stream: QuicStream) -> None:
        try:
            self._arrivals.send_nowait(stream)
        except trio.WouldBlock:
            stream.abort()

    def _send_reset(
        self, datagram: bytes, sender: SocketAddress, source: Ancillary, udp: UdpSocket
    ) -> None:
        # Always shorter than its cause, so that it neither amplifies nor loops.
        size = min(len(datagram) - 1, _MAX_RESET_BYTES)
        if size >= _MIN_RESET_BYTES:
            token = reset_token(self._settings.reset_key, datagram[1 : 1 + CONNECTION_ID_BYTES])
            noise = os.urandom(size - len(token))
            _send(udp, bytes([0x40 | noise[0] & 0x3F]) + noise[1:] + token, sender, source)


def _send(udp: UdpSocket, datagram: bytes, to: SocketAddress, source: Ancillary) -> None:
    try:
        udp.send([datagram], to, source)
    except OSError as error:
        log.debug("cannot reach %s: %s", to[0], error)
