"""The `Transport` that speaks the peer protocol over any stream engine."""

import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import trio

from kvcached import credentials
from kvcached.abc.storage import Lease
from kvcached.abc.transport import (
    BlockHost,
    BlockSink,
    NotAdmitted,
    TlsFiles,
    Transport,
    TransportSettings,
)
from kvcached.address import Address
from kvcached.block import BlockMeta
from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.errors import ConfigError, FormatError, PeerError, StartupError
from kvcached.transports import own_keys
from kvcached.transports.engine import (
    ALPN,
    Engine,
    EngineSettings,
    Limits,
    Retry,
    Stream,
)
from kvcached.transports.framing import FrameStream
from kvcached.transports.quota import Claim, Quota
from kvcached.transports.responder import Responder
from kvcached.wire import frame

log = logging.getLogger(__name__)

# Messages have streams of their own, so that transfers cannot starve the directory.
TRANSFERS_PER_PEER = 12
MESSAGES_PER_PEER = 4
MAX_DEFAULT_THREADS = 8

_Result = TypeVar("_Result")


class OtherProtocol(Exception):
    """The peer chose one of `alpns_without_mtls`. The subclass that offers it catches this."""


class PeerTransport(Transport):
    """Fetches, pushes and messages as requests on streams, a few to each peer at a time."""

    alpns_without_mtls: tuple[str, ...] = ()
    """Further protocols that a subclass speaks."""
    responder_class = Responder

    def __init__(
        self, settings: TransportSettings, make_engine: Callable[[EngineSettings], Engine]
    ) -> None:
        self._settings = settings
        mtls, stall_seconds = settings.mtls, settings.stall_seconds
        self._credentials = credentials.load(mtls) if mtls else own_keys.throwaway()
        alpns = (ALPN,) if mtls else (ALPN, *self.alpns_without_mtls)
        limits, threads = _read_options(settings.options)
        key = own_keys.reset_key(settings.listen, self._credentials)
        self.streams = make_engine(
            EngineSettings(
                settings.listen,
                self._credentials,
                stall_seconds,
                alpns,
                limits,
                key,
                settings.gate,
                threads,
            )
        )
        self.renewals = 0
        """How often the credentials have changed or the gate has shut somebody out.

        What was admitted before must ask again.
        """
        self._admitted: set[IpNetwork] = set()
        if settings.gate:
            settings.gate.watch(self._note_admitted)
        self._traffic: Counter[str] = Counter(bytes_sent=0, bytes_received=0)
        self._transfers = Quota("transfers", TRANSFERS_PER_PEER, stall_seconds)
        self._messages = Quota("messages", MESSAGES_PER_PEER, stall_seconds)

    @property
    def engine(self) -> str:
        return self.streams.name

    @property
    def checks_callers(self) -> bool:
        return True

    @property
    def parallel_fetches(self) -> int:
        return self.streams.threads

    def counters(self) -> Mapping[str, int]:
        return {f"{self.engine}_{name}": count for name, count in self._traffic.items()}

    async def serve(
        self, host: BlockHost, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        settings = self._settings
        responder = self.responder_class(host, self._traffic, settings.stall_seconds, settings.gate)
        async with trio.open_nursery() as nursery:
            try:
                bound = await nursery.start(self.streams.run)
            except OSError as error:
                reason = error.strerror or str(error)
            else:
                assert isinstance(bound, Endpoint)
                self._announce(bound)
                if settings.mtls:
                    nursery.start_soon(self._keep_renewed, settings.mtls)
                task_status.started(bound)
                await responder.serve(self.streams.accept)
        raise StartupError(
            f"cannot listen for peers on {settings.listen} ({reason}): "
            "stop what uses that address, or change kv.quic_listen"
        )

    async def fetch(self, peer: Endpoint, addresses: Sequence[Address], sink: BlockSink) -> None:
        for start in range(0, len(addresses), frame.MAX_REQUEST_BLOCKS):
            part = addresses[start : start + frame.MAX_REQUEST_BLOCKS]
            async with self._transfers.claim(peer) as claim:
                request = partial(self._fetch, part, sink, claim)
                await self._call(peer, request, early=True, bulk=True)

    async def push(self, peer: Endpoint, leases: Sequence[Lease]) -> list[bool]:
        taken: list[bool] = []
        for start in range(0, len(leases), frame.MAX_REQUEST_BLOCKS):
            part = leases[start : start + frame.MAX_REQUEST_BLOCKS]
            async with self._transfers.claim(peer) as claim:
                taken += await self._call(peer, partial(self._push, part, claim), bulk=True)
        return taken

    async def exchange(self, peer: Endpoint, message: bytes) -> bytes:
        request = frame.encode(frame.Message(message))
        async with self._messages.claim(peer):
            return await self._call(peer, partial(self._exchange, request))

    async def _keep_renewed(self, files: TlsFiles) -> None:
        def renew(renewed: Credentials) -> None:
            self.streams.renew(renewed)
            self.renewals += 1
            own_keys.warn_if_out_of_date(renewed, files.cert)

        own_keys.warn_if_out_of_date(self._credentials, files.cert)
        await credentials.watch(files, self._credentials, renew, "peers")

    def _note_admitted(self, networks: Sequence[IpNetwork]) -> None:
        earlier, self._admitted = self._admitted, set(networks)
        self.renewals += not earlier <= self._admitted

    def _announce(self, bound: Endpoint) -> None:
        mtls = self._settings.mtls is not None
        log.info("peers: %s on %s, %s mTLS", self.engine, bound, "with" if mtls else "without")

    async def _call(
        self,
        peer: Endpoint,
        request: Callable[[Stream], Awaitable[_Result]],
        *,
        early: bool = False,
        bulk: bool = False,
        alpn: str = ALPN,
    ) -> _Result:
        """Run `request` on a new stream, and once more if the engine asks for that."""
        try:
            try:
                return await self._attempt(peer, request, early, bulk, alpn)
            except Retry:
                self._traffic["retries"] += 1
                return await self._attempt(peer, request, False, bulk, alpn)
        except NotAdmitted as error:
            raise NotAdmitted(f"peer {peer}: {error}") from None
        except (PeerError, FormatError) as error:
            raise PeerError(f"peer {peer}: {error}") from None

    async def _attempt(
        self,
        peer: Endpoint,
        request: Callable[[Stream], Awaitable[_Result]],
        early: bool,
        bulk: bool,
        alpn: str,
    ) -> _Result:
        stream = await self.streams.open(peer, early=early, bulk=bulk)
        try:
            if alpn == ALPN != stream.alpn:
                await self._end_unused(stream)
                raise OtherProtocol
            if stream.alpn != alpn:
                raise PeerError("was replaced meanwhile")
            result = await request(stream)
            stream.close()
            return result
        finally:
            stream.abort()

    async def _end_unused(self, stream: Stream) -> None:
        """A subclass's chance to close a stream of its protocol, which is otherwise aborted."""

    async def _fetch(
        self, addresses: Sequence[Address], sink: BlockSink, claim: Claim, stream: Stream
    ) -> None:
        frames = FrameStream(stream, self._traffic, self._settings.memory)
        received, landed = await frames.request_blocks(addresses, sink, claim.moved)
        if isinstance(received, frame.Blocks):
            wanted: dict[bytes, set[int]] = {}
            for digest, layer in set(addresses).difference(landed):
                wanted.setdefault(digest, set()).add(layer)
            while isinstance(received, frame.Blocks):
                for meta in received.metas:
                    strike_out(wanted, meta)
                await frames.receive_blocks(received.metas, sink)
                claim.moved()
                received = await frames.receive()
        if not isinstance(received, frame.End):
            raise FormatError(f"answered a fetch with {type(received).__name__}")

    async def _push(self, leases: Sequence[Lease], claim: Claim, stream: Stream) -> list[bool]:
        frames = FrameStream(stream, self._traffic)
        for part in frame.batches((lease.meta.size for lease in leases), stream.frame_blocks):
            first = frame.Push() if part.start == 0 else None
            await frames.send_blocks(leases[part], first=first, end=part.stop == len(leases))
            claim.moved()
        reply = await frames.receive()
        if not isinstance(reply, frame.Taken) or len(reply.flags) != len(leases):
            raise FormatError("did not say which of the pushed blocks it took")
        return list(reply.flags)

    async def _exchange(self, request: bytes, stream: Stream) -> bytes:
        await stream.send([request], finish=True)
        reply = await FrameStream(stream, self._traffic).receive()
        if not isinstance(reply, frame.Message):
            raise FormatError(f"answered a message with {type(reply).__name__}")
        return reply.payload


def strike_out(wanted: dict[bytes, set[int]], meta: BlockMeta) -> None:
    """Remove the addresses that a block covers. It must cover one, so none can come twice."""
    digest, first = meta.address
    layers = wanted.get(digest, set())
    covered = {layer for layer in layers if first <= layer < first + meta.layers}
    if not covered:
        raise PeerError(f"sent {meta.address}, which was not requested")
    layers -= covered


def _read_options(options: Mapping[str, object]) -> tuple[Limits, int]:
    """The limits, and the number of threads."""
    for name in options:
        if name not in ("max_connections", "threads"):
            raise ConfigError(f"the transport has no option {name!r}: remove it from [kv.plugins]")
    connections = options.get("max_connections", Limits().connections)
    if type(connections) is not int or not 0 < connections < 2**31:
        raise ConfigError(f"max_connections must be a positive integer, not {connections!r}")
    cores = len(os.sched_getaffinity(0))
    threads = options.get("threads", min(max(cores // 2, 2), cores, MAX_DEFAULT_THREADS))
    if type(threads) is not int or not 0 < threads <= TRANSFERS_PER_PEER:
        raise ConfigError(
            f"threads must be an integer from 1 to {TRANSFERS_PER_PEER}, not {threads!r}"
        )
    return Limits(connections=connections), threads
