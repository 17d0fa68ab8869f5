"""What the peer protocol needs from a network stack: authenticated, two-way byte streams.

This interface is internal. Third parties implement `kvcached.abc.Transport`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs
import trio

from kvcached.abc.transport import Gate
from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.wire.frame import MAX_FRAME_BLOCKS

ALPN = "kvcached/1"
SERVER_NAME = "cognitora"
"""Sent to every peer, and never compared with a certificate."""

Buffer = bytes | memoryview


class Retry(PeerError):
    """Early data was refused, or a pooled connection turned out to be closed or reset.

    The engine has dealt with the cause, so the same request on a new stream should work.
    """


@attrs.frozen
class Limits:
    """Bounds on what others can make us hold. A peer is an IP address."""

    connections: int = 1024
    connections_per_peer: int = 64
    stranger_connections: int = 32
    """Hosts that the gate does not admit have these places, and none of the others."""
    connections_per_stranger: int = 8
    stranger_seconds: int = 5
    """How long a stranger keeps its place: enough to be told why it is refused."""
    streams_per_connection: int = 32
    stream_window_bytes: int = 8 << 20
    connection_window_bytes: int = 32 << 20
    """What a connection may buffer in each direction."""
    idle_seconds: float = 30.0
    """An unused connection closes after this. Its tickets stay."""


@attrs.frozen
class EngineSettings:
    """The one argument of an engine's constructor, which opens nothing."""

    listen: Endpoint
    credentials: Credentials
    stall_seconds: float = 2.0
    alpns: tuple[str, ...] = (ALPN,)
    """Offered and accepted, the preferred one first."""
    limits: Limits = Limits()
    reset_key: bytes = attrs.field(factory=lambda: os.urandom(32), repr=False)
    """For QUIC's stateless resets, whose token is HMAC-SHA256(key, connection id)[:16].

    It survives a crash, so that peers learn at once that their connections are gone.
    """
    gate: Gate | None = None
    """Says who is a stranger. Engines only limit those; the responder refuses them."""
    threads: int = 1
    """How many connections to one peer a native engine drives at once, each on its own thread."""


class Stream(ABC):
    """One request and its reply, used by one task at a time.

    Every async method raises `PeerError` for whatever the peer or the network does wrong, at the
    latest after `stall_seconds` in which no byte moved. Once one has returned, failed or been
    cancelled, nothing reads or writes its buffers. After the last two, only `abort` is called.
    """

    alpn: str
    remote: Endpoint
    """The other side's IP address and port. The address never changes, and `confirm` proves it."""
    early: bool
    """Whether the stream began as 0-RTT data."""
    frame_blocks = MAX_FRAME_BLOCKS
    """The most blocks that one frame on it is given."""

    @abstractmethod
    async def send(self, buffers: Sequence[Buffer], *, finish: bool = False) -> None:
        """Send all of `buffers`, waiting for flow control. With `finish`, nothing follows.

        A long send may also wait for the peer's stack to acknowledge it, but not for its reader.
        TCP has no end mark for one stream, so our own protocol never relies on seeing one.
        """

    @abstractmethod
    async def receive_into(self, buffers: Sequence[memoryview]) -> None:
        """Fill all of `buffers`, in order. A stream that ends before that is a `PeerError`."""

    @abstractmethod
    async def confirm(self) -> None:
        """Wait for the end of the handshake, after which early data is known to be no replay."""

    @abstractmethod
    def close(self) -> None:
        """End a stream whose request and reply are both complete. Queued bytes still go out.

        The peer's end mark may not have been read yet. That must not make its `send` fail.
        """

    @abstractmethod
    def abort(self) -> None:
        """End the stream at any point, so that the peer's calls on it fail at once.

        Other streams go on. Whichever of `close` and `abort` comes second does nothing.
        """


class Engine(ABC):
    """Listens, dials, and pools connections. `open` and `accept` are called only during `run`.

    With a CA, no stream is opened to or accepted from a peer that has not been verified, either in
    this handshake or in the one that its ticket comes from. Neither a ticket nor a connection
    carries a new stream after the peer's certificate has expired. A ticket works once.
    """

    name: str
    threads = 1
    """How many streams to one peer can each keep a core busy."""

    @abstractmethod
    async def run(
        self, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Bind or raise `OSError`, report the endpoint, and work until cancelled.

        No peer can end this. On the way out, peers are told and the port is freed.
        """

    @abstractmethod
    async def accept(self) -> Stream:
        """The next stream that any peer opened. Failed handshakes are only logged."""

    @abstractmethod
    async def open(self, peer: Endpoint, *, early: bool = False, bulk: bool = False) -> Stream:
        """A new stream to `peer`, whose host may be a name. Concurrent calls share one dial.

        With `early`, and a ticket from a connection that spoke `ALPN`, return before the handshake
        ends; the stream raises `Retry` if its early data is lost. Without `early`, no byte of the
        stream travels as early data. A connection that has been silent for `stall_seconds` while
        we waited on it leaves the pool, because its peer may have restarted.

        `bulk` marks a stream that carries blocks. Those may be spread over several connections.
        """

    @abstractmethod
    def disconnect(self, peer: Endpoint) -> None:
        """Close the pooled connections to `peer`, as idleness would. Tickets stay."""

    @abstractmethod
    def renew(self, credentials: Credentials) -> None:
        """Use these from now on: forget every ticket, given or got, and dial new connections.

        Streams under way may finish.
        """
