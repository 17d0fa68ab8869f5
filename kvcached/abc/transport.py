"""Plugins in the entry-point group `kvcached.transport`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import attrs
import trio

from kvcached.abc.storage import Lease
from kvcached.address import Address
from kvcached.block import BlockMeta
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.errors import PeerError


class NoExchange(PeerError):
    """The peer is alive, but its release moves only blocks and cannot answer `exchange`."""


class NotAdmitted(PeerError):
    """The node that was called does not admit the caller. The text names the remedy."""

    PREFIX = "not admitted: "


class Gate(Protocol):
    """Says which addresses may call. A `host` is an IP address, as a socket reports it."""

    def admits(self, host: str) -> bool:
        """Whether it is admitted now, for keeping strangers out of members' connection limits."""

    async def check(self, host: str, message: bytes = b"") -> None:
        """Call before serving each request, once a handshake has proved that `host` is the caller.

        `message` is that of an `exchange`. Raises `NotAdmitted`, whose text is for the caller.
        """

    def refuse(self, host: str) -> NotAdmitted:
        """Count and log a stranger that is turned away without a `check`."""

    def watch(self, changed: Callable[[Sequence[IpNetwork]], None]) -> None:
        """Call `changed` with all that is admitted, now and after every change."""


@attrs.frozen
class TlsFiles:
    """PEM files for mutual TLS. They may be replaced while the daemon runs."""

    ca: Path
    cert: Path
    key: Path


@attrs.frozen
class TransportSettings:
    """The one argument of a transport factory. One that cannot start raises `StartupError`."""

    listen: Endpoint
    memory: memoryview
    """The RAM tier's whole buffer. Every lease lies in it, at `Lease.offset`."""
    mtls: TlsFiles | None = None
    """If set, both sides must verify each other; a transport that cannot must refuse to start."""
    stall_seconds: float = 2.0
    """How long a call may go without progress before it fails."""
    options: Mapping[str, object] = attrs.field(factory=dict)
    """The config's `[kv.plugins.NAME]` table."""
    gate: Gate | None = None
    """Who may call, if there is no `mtls`. See `Transport.checks_callers`."""


@attrs.frozen(kw_only=True)
class HashedLease(Lease):
    """A filled lease whose checksum the transport has taken, which spares `commit` a pass."""

    checksum: int
    """Of the bytes that were stored in `data`."""


class BlockSink(Protocol):
    """Where received blocks land. Each lease ends in exactly one `commit` or `abort`."""

    def reserve(self, meta: BlockMeta) -> Lease | None:
        """Room for the block's bytes, or None if it is unwanted, cleared or does not fit."""

    async def commit(self, lease: Lease) -> bool:
        """Verify the checksum and make the block visible. Ends the lease, even if cancelled."""

    def abort(self, lease: Lease) -> None:
        """Give the room back. Nothing, the kernel and the NIC included, may write to it later."""


class PreparedSink(ABC):
    """A `BlockSink` that has room ready before a fetch begins, and takes blocks in runs.

    A transport may ignore this, and `reserve` each block as it comes.
    """

    @abstractmethod
    def places(self, addresses: Sequence[Address]) -> tuple[Sequence[int], Sequence[int]]:
        """Offsets in `TransportSettings.memory`, and sizes, for a leading part of `addresses`.

        A place is for a block that starts at that address and has that size. It may be written
        until that block is reserved or committed, or the fetch ends.
        """

    @abstractmethod
    def commit_run(
        self, addresses: Sequence[Address], first: BlockMeta, checksums: Sequence[int]
    ) -> None:
        """Take blocks that lie in their places, and whose stored bytes matched these checksums.

        Each is the child of the one before, and otherwise like `first`. A block that did not
        match comes alone, with no checksum.
        """


class BlockHost(BlockSink, Protocol):
    """The node behind a transport: it lends its blocks, takes pushed ones and answers messages."""

    def lend(
        self, addresses: Sequence[Address]
    ) -> AbstractAsyncContextManager[Sequence[Lease | None]]:
        """Pin the whole blocks that cover a leading part of `addresses`, with None for a miss.

        The part has at least one entry; call again for the rest. Other peers are never asked.
        """

    async def answer(self, message: bytes) -> bytes:
        """Reply to a peer's `Transport.exchange`. Raises `FormatError` for a malformed one."""


class Transport(ABC):
    """Moves blocks and small messages between nodes.

    Calls overlap freely, and happen only while `serve` runs. Whatever the peer or the network does
    wrong raises `PeerError`, at the latest after `stall_seconds` without progress. A call that
    fails or is cancelled has ended every lease that it reserved, and no longer reads those that
    it was lent.
    """

    @property
    @abstractmethod
    def engine(self) -> str:
        """What carries the bytes, for the log and the stats."""

    @property
    def checks_callers(self) -> bool:
        """Whether it serves only those that `TransportSettings.gate` admits.

        If not, the daemon has the kernel filter its TCP listener, or failing that serves no peer.
        """
        return False

    @property
    def parallel_fetches(self) -> int:
        """How many `fetch` calls at once make it fastest. A long read is cut into as many."""
        return 1

    def counters(self) -> Mapping[str, int]:
        """Running totals for the stats, such as the block bytes that each path carried."""
        return {}

    def route(self, *, rdma: bool) -> "Transport":
        """What to call `fetch` and `push` on when a caller asks for RDMA, or declines it."""
        return self

    @abstractmethod
    async def serve(
        self, host: BlockHost, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Listen, report the bound endpoint, and serve until cancelled. No peer can end this."""

    @abstractmethod
    async def fetch(self, peer: Endpoint, addresses: Sequence[Address], sink: BlockSink) -> None:
        """Put into `sink` the blocks that cover `addresses`, as far as the peer has them."""

    @abstractmethod
    async def push(self, peer: Endpoint, leases: Sequence[Lease]) -> list[bool]:
        """Send blocks. For each, whether the peer took it."""

    @abstractmethod
    async def exchange(self, peer: Endpoint, message: bytes) -> bytes:
        """Send a message of at most 1 MiB to the peer's `BlockHost.answer`; return its reply.

        The reply has the same limit. If a connection breaks, the message may arrive twice.
        """
