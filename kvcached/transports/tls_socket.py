"""TLS 1.3 on a non-blocking socket, on OpenSSL and the event loop.

Unlike trio's own TLS stream, this decrypts straight into the caller's buffers. Unlike
`ssl.SSLSocket`, which makes system calls for every 16 KiB record, it moves many records in each.
"""

import math
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import trio
from cryptography import x509

from kvcached.errors import PeerError
from kvcached.transports import sockets
from kvcached.transports.engine import ALPN, SERVER_NAME, Buffer

# Other tasks get a turn after this many bytes.
_TURN_BYTES = 2 << 20
_CHUNK_BYTES = 128 << 10
# The longest record of TLS 1.3, with its header.
_RECORD_BYTES = (16 << 10) + 256 + 5
# Shared by all connections: it is emptied before any other task runs.
_SCRATCH = memoryview(bytearray(256 << 10))


class TlsSocket:
    """Its async methods raise `OSError` if the connection breaks, and `PeerError` if it stalls."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, stall_seconds: float) -> None:
        server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._sock = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server, None if server else SERVER_NAME
        )
        self._stall_seconds = stall_seconds
        self._head = b""
        self._bytes_this_turn = 0
        self._is_verified = context.verify_mode == ssl.CERT_REQUIRED
        self.expires = math.inf
        """The Unix time at which the peer's verified certificate runs out."""

    async def handshake(self) -> None:
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill(self._stall_seconds)
            except ssl.SSLError:
                # The alert tells the peer what was wrong.
                with suppress(OSError):
                    self._sock.send(self._outgoing.read())
                raise
        await self._flush()
        if self._tls.selected_alpn_protocol() != ALPN:
            raise PeerError(f"does not speak {ALPN}")
        if self._is_verified:
            leaf = x509.load_der_x509_certificate(self._tls.getpeercert(binary_form=True) or b"")
            self.expires = leaf.not_valid_after_utc.timestamp()

    async def wait_for_request(self, seconds: float) -> bool:
        """Wait for a byte. False if the peer ended the session instead."""
        while True:
            try:
                self._head = self._tls.read(1)
                return bool(self._head)
            except ssl.SSLWantReadError:
                await self._fill(seconds)

    async def send(self, buffers: Sequence[Buffer]) -> None:
        tls, outgoing = self._tls, self._outgoing
        for buffer in buffers:
            view = memoryview(buffer)
            while view:
                view = view[tls.write(view[:_CHUNK_BYTES]) :]
                if outgoing.pending >= _CHUNK_BYTES:
                    await self._flush()
        await self._flush()

    async def receive_into(self, buffers: Sequence[memoryview]) -> None:
        read, incoming = self._tls.read, self._incoming
        for view in buffers:
            if self._head and view:
                view[:1], view, self._head = self._head, view[1:], b""
            while left := len(view):
                # A read that fails for half a record is slow. OpenSSL itself holds at most one
                # record, so a long view needs more from the socket in any case.
                if incoming.pending < _RECORD_BYTES and (
                    left >= 2 * _RECORD_BYTES or not (incoming.pending or self._tls.pending())
                ):
                    await self._fill(self._stall_seconds)
                try:
                    count: int = read(left, view)  # type: ignore[assignment]
                except ssl.SSLWantReadError:
                    continue
                if not count:
                    raise ConnectionResetError("closed the connection")
                view = view[count:]

    def close(self) -> None:
        sockets.close(self._sock)

    async def _flush(self) -> None:
        view = memoryview(self._outgoing.read())
        await self._take_turns(len(view))
        while view:
            try:
                view = view[self._sock.send(view) :]
            except BlockingIOError:
                await self._wait(trio.lowlevel.wait_writable, self._stall_seconds)

    async def _fill(self, seconds: float) -> None:
        while True:
            try:
                count = self._sock.recv_into(_SCRATCH)
                break
            except BlockingIOError:
                await self._wait(trio.lowlevel.wait_readable, seconds)
        if not count:
            raise ConnectionResetError("closed the connection")
        self._incoming.write(_SCRATCH[:count])
        await self._take_turns(count)

    async def _take_turns(self, count: int) -> None:
        self._bytes_this_turn += count
        if self._bytes_this_turn > _TURN_BYTES:
            self._bytes_this_turn = 0
            await trio.lowlevel.checkpoint()

    async def _wait(
        self, until_ready: Callable[[socket.socket], Awaitable[None]], seconds: float
    ) -> None:
        self._bytes_this_turn = 0
        with trio.move_on_after(seconds):
            try:
                await until_ready(self._sock)
            except trio.ClosedResourceError:
                raise PeerError("the transport has stopped") from None
            return
        raise PeerError(f"no progress for {seconds:g} s")
