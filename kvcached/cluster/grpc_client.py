"""A gRPC client on trio for one call at a time, each with a single request.

grpclib's needs asyncio, and HTTP clients do not show the trailers that carry a call's error.
"""

import ssl
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import unquote

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from kvcached.endpoint import Endpoint
from kvcached.errors import KvcachedError

MAX_REPLY_BYTES = 16 << 20
_PREFIX_BYTES = 5
_MAX_SHOWN_CHARS = 200


class CallFailed(KvcachedError):
    """The server is unreachable, refused the call, or does not speak gRPC."""


class Connection:
    """After an error or a cancellation it is good only for closing. No method has a time limit."""

    def __init__(self, stream: trio.abc.Stream, headers: Mapping[str, str]) -> None:
        self._stream = stream
        self._headers = headers
        self._h2 = H2Connection(H2Configuration(header_encoding="latin-1"))
        self._h2.initiate_connection()
        self._events: deque[events.Event] = deque()
        self._body = bytearray()
        self._reply_headers: dict[str, str] = {}

    async def start(self, path: str, request: bytes) -> None:
        """Send a request of up to 16 KiB. The last call's replies must all have been read."""
        self._reply_headers = {}
        message = b"\0" + len(request).to_bytes(4) + request
        try:
            call = self._h2.get_next_available_stream_id()
            self._h2.send_headers(call, [(":path", path), *self._headers.items()])
            self._h2.send_data(call, message, end_stream=True)
        except H2Error as error:
            raise CallFailed(f"the connection takes no further call ({error})") from None
        await self._flush()

    async def next_reply(self) -> bytes | None:
        """None once the call has ended well."""
        while (reply := self._take_message()) is None:
            match await self._next_event():
                case events.ResponseReceived() | events.TrailersReceived() as event:
                    self._reply_headers |= {str(name): str(text) for name, text in event.headers}
                    if not self._reply_headers.get("content-type", "").startswith(
                        "application/grpc"
                    ):
                        raise CallFailed(f"HTTP {self._reply_headers[':status']}, and not gRPC")
                case events.DataReceived() as data:
                    self._body += data.data
                    self._h2.acknowledge_received_data(data.flow_controlled_length, data.stream_id)
                case events.StreamEnded():
                    self._check_status()
                    return None
                case events.StreamReset(stream_id=call) if self._is_latest(call):
                    raise CallFailed("the call was reset")
                case events.ConnectionTerminated():
                    raise CallFailed("the server is closing the connection")
        return reply

    def _is_latest(self, call: int) -> bool:
        # A server may reset a call that it has ended.
        return call == self._h2.highest_outbound_stream_id

    def _check_status(self) -> None:
        if (status := self._reply_headers.get("grpc-status")) != "0":
            message = unquote(self._reply_headers.get("grpc-message", ""))[:_MAX_SHOWN_CHARS]
            raise CallFailed(message or f"gRPC status {status!s:.10}")
        if self._body:
            raise CallFailed("a reply is cut short")

    def _take_message(self) -> bytes | None:
        if len(self._body) < _PREFIX_BYTES:
            return None
        end = _PREFIX_BYTES + int.from_bytes(self._body[1:_PREFIX_BYTES])
        if self._body[0] or end > MAX_REPLY_BYTES:
            raise CallFailed(f"a reply is compressed, or longer than {MAX_REPLY_BYTES} bytes")
        if len(self._body) < end:
            return None
        message = bytes(self._body[_PREFIX_BYTES:end])
        del self._body[:end]
        return message

    async def _next_event(self) -> events.Event:
        while not self._events:
            await self._flush()
            try:
                if not (received := await self._stream.receive_some()):
                    raise CallFailed("the connection was closed")
                self._events += self._h2.receive_data(bytes(received))
            except trio.BrokenResourceError as error:
                raise CallFailed(_first_cause(error)) from None
            except H2Error:
                raise CallFailed("the reply is not HTTP/2") from None
        return self._events.popleft()

    async def _flush(self) -> None:
        try:
            if pending := self._h2.data_to_send():
                await self._stream.send_all(pending)
        except trio.BrokenResourceError as error:
            raise CallFailed(_first_cause(error)) from None


@asynccontextmanager
async def dial(
    server: Endpoint, tls: ssl.SSLContext | None, metadata: Mapping[str, str], seconds: float
) -> AsyncIterator[Connection]:
    """`seconds` bounds the TCP connection's set-up. The TLS handshake is part of the first call."""
    try:
        with trio.fail_after(seconds):
            stream: trio.abc.Stream = await trio.open_tcp_stream(*server)
    except trio.TooSlowError:
        raise CallFailed(f"no answer within {seconds:g} s") from None
    except OSError as error:
        raise CallFailed(_first_cause(error)) from None
    try:
        if tls:
            tls.set_alpn_protocols(["h2"])
            stream = trio.SSLStream(stream, tls, server_hostname=server.host, https_compatible=True)
        headers = {
            ":method": "POST",
            ":scheme": "https" if tls else "http",
            ":authority": str(server),
            "content-type": "application/grpc",
            "te": "trailers",
        }
        yield Connection(stream, {**headers, **metadata})
    finally:
        await trio.aclose_forcefully(stream)


def _first_cause(error: BaseException) -> str:
    """trio's own errors often have no text, or a vaguer one than the socket's."""
    while not isinstance(error, ssl.SSLError) and (cause := error.__cause__):
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
    return str(error) or type(error).__name__
