"""The pairs that this node asks others for: pooled, and rebuilt after an error."""

import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable

import attrs
import trio

from kvcached.abc import Endpoint
from kvcached.backoff import BackOff
from kvcached.errors import FormatError, PeerError
from kvcached.transports.peer import PeerTransport
from kvcached.transports.rdma import acceptor
from kvcached.transports.rdma.device import Device, VerbsError
from kvcached.transports.rdma.pair import Pair
from kvcached.wire import frame, rdma

log = logging.getLogger(__name__)

CALLS_PER_PEER = 8
# Shorter than the other side's, so that a call that starts in time can finish.
LIFE_SECONDS = acceptor.LIFE_SECONDS / 3
# More than the share that a lender may spend waiting for its disk.
_PATIENCE_SHARE = 0.8


@attrs.define(eq=False)
class _Link:
    pair: Pair
    lending: bool
    renewals: int
    token: int
    made: float = attrs.field(factory=trio.current_time)


@attrs.define(eq=False)
class _Peer:
    endpoint: Endpoint
    last_used: float = 0.0
    calls: int = 0
    turns: trio.Semaphore = attrs.field(factory=lambda: trio.Semaphore(CALLS_PER_PEER))
    idle: list[_Link] = attrs.field(factory=list)
    rebuilding: trio.CancelScope | None = None
    pauses: BackOff = attrs.field(factory=lambda: BackOff(first_seconds=0.25, longest_seconds=30))


class Dialer:
    """One port's pairs. Each call has its own, so ending a call early just destroys that.

    RDMA gets most of `stall_seconds` to show progress. In what is left the peer must answer over
    QUIC, so that a dead one costs no more time than it does without RDMA.
    """

    def __init__(
        self,
        device: Device,
        rail: int,
        quic: PeerTransport,
        traffic: Counter[str],
        stall_seconds: float,
    ) -> None:
        """`rail` is the port's position among those that this node uses."""
        self.device = device
        self.calls = 0
        self._rail = rail
        self._quic = quic
        self._traffic = traffic
        self._stall_seconds = stall_seconds
        self._patience = _PATIENCE_SHARE * stall_seconds
        self._peers: dict[Endpoint, _Peer] = {}
        self._nursery: trio.Nursery | None = None

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                while True:
                    await trio.sleep(LIFE_SECONDS / 6)
                    self._sweep()
        finally:
            self._nursery = None
            for peer in self._peers.values():
                self._drop(peer, peer.idle)

    async def attempt(
        self, endpoint: Endpoint, work: Callable[[Pair], Awaitable[None]], *, lending: bool
    ) -> bool:
        """Run `work` on a pair. False if QUIC must do the rest; `PeerError` if that is futile."""
        peer = self._peers.get(endpoint) or self._peers.setdefault(endpoint, _Peer(endpoint))
        peer.calls += 1
        self.calls += 1
        try:
            async with peer.turns:
                return peer.rebuilding is None and await self._attempt(peer, work, lending)
        finally:
            peer.calls -= 1
            self.calls -= 1
            peer.last_used = trio.current_time()

    def has_failed(self, endpoint: Endpoint) -> bool:
        """Whether it is waiting for RDMA to that peer to work again."""
        return (peer := self._peers.get(endpoint)) is not None and peer.rebuilding is not None

    def unreachable(self, endpoint: Endpoint) -> None:
        """QUIC failed too, so the fault was not RDMA's: the next call may try it afresh."""
        if (peer := self._peers.get(endpoint)) and peer.rebuilding:
            peer.rebuilding.cancel()
            peer.rebuilding = None
            peer.pauses.reset()

    async def _attempt(
        self, peer: _Peer, work: Callable[[Pair], Awaitable[None]], lending: bool
    ) -> bool:
        self._retire_old(peer)
        link = next((link for link in reversed(peer.idle) if link.lending == lending), None)
        if link is not None:
            peer.idle.remove(link)
        else:
            started = trio.current_time()
            try:
                link = await self._dial(peer, lending)
            except (PeerError, FormatError) as error:
                # Connecting can take a second and fail although the peer answers at once.
                has_answered = isinstance(error, VerbsError) or rdma.NO_PAIR in str(error)
                if not has_answered and trio.current_time() - started > self._stall_seconds / 2:
                    raise PeerError(str(error)) from None
                self._start_rebuilding(peer, error, logging.INFO)
                return False
        try:
            await self._use(peer, link, work)
        except (PeerError, FormatError) as error:
            self._traffic["pair_failures"] += 1
            answered = self._drop(peer, [link, *peer.idle])
            self._start_rebuilding(peer, error, logging.WARNING)
            silence = min(trio.current_time() - link.pair.waiting_since, self._patience)
            with trio.move_on_after(self._stall_seconds - silence):
                await answered.wait()
                return False
            raise PeerError(f"peer {peer.endpoint}: {error}, and QUIC is silent too") from None
        peer.pauses.reset()
        self._traffic[f"calls_on_{self.device.port.name}"] += 1
        return True

    async def _dial(self, peer: _Peer, lending: bool) -> _Link:
        pair = Pair(self.device, lending=lending, patience=self._patience)
        link = _Link(pair, lending, self._quic.renewals, secrets.randbits(56) << 8 | self._rail)
        try:
            hello = rdma.encode_setup(rdma.Hello(link.token, lending, link.pair.address))
            reply = rdma.decode_setup(await self._quic.exchange(peer.endpoint, hello))
            if not isinstance(reply, rdma.Welcome):
                raise FormatError(f"answered Hello with {type(reply).__name__}")
            await link.pair.connect(reply.pair)
        except VerbsError:
            self._drop(peer, [link])
            raise
        except PeerError:
            link.pair.close()
            raise
        except BaseException:
            self._drop(peer, [link])
            raise
        self._traffic["pairs_dialed"] += 1
        return link

    async def _use(self, peer: _Peer, link: _Link, work: Callable[[Pair], Awaitable[None]]) -> None:
        """Run `work`, then pool the link. After a peer's fault the caller must drop it."""
        try:
            await work(link.pair)
        except (PeerError, FormatError):
            raise
        except BaseException:
            self._drop(peer, [link])
            raise
        peer.idle.append(link)

    def _drop(self, peer: _Peer, links: list[_Link]) -> trio.Event:
        """Destroy pairs now, and tell the peer. The event is set when it has had its say."""
        tokens = [link.token for link in links]
        for link in links:
            link.pair.close()
        peer.idle = [link for link in peer.idle if link not in links]
        answered = trio.Event()

        async def tell() -> None:
            with contextlib.suppress(PeerError):
                for token in tokens:
                    await self._quic.exchange(peer.endpoint, rdma.encode_setup(rdma.Goodbye(token)))
                    answered.set()
            answered.set()

        if tokens and self._nursery is not None:
            self._nursery.start_soon(tell)
        return answered

    def _start_rebuilding(self, peer: _Peer, error: Exception, level: int) -> None:
        if peer.rebuilding is None and self._nursery is not None:
            name = self.device.port.name
            log.log(level, "not using %s for %s until RDMA works: %s", name, peer.endpoint, error)
            peer.rebuilding = trio.CancelScope()
            self._nursery.start_soon(self._rebuild, peer, peer.rebuilding)

    async def _rebuild(self, peer: _Peer, scope: trio.CancelScope) -> None:
        with scope:
            while peer.rebuilding is scope:
                # Only a real transfer shortens the pause again: a probe is too small to prove much.
                await trio.sleep(peer.pauses.next_pause(trio.current_time()))
                links = []
                try:
                    links.append(await self._dial(peer, lending=False))
                    await self._use(peer, links[0], _probe)
                except (PeerError, FormatError) as error:
                    self._drop(peer, links)
                    log.debug("still no RDMA to %s: %s", peer.endpoint, error)
                else:
                    log.info("RDMA to %s works on %s", peer.endpoint, self.device.port.name)
                    peer.rebuilding = None

    def _retire_old(self, peer: _Peer) -> None:
        horizon, renewals = trio.current_time() - LIFE_SECONDS, self._quic.renewals
        if old := [link for link in peer.idle if link.made < horizon or link.renewals != renewals]:
            self._drop(peer, old)

    def _sweep(self) -> None:
        horizon = trio.current_time() - LIFE_SECONDS
        for peer in list(self._peers.values()):
            self._retire_old(peer)
            if not (peer.calls or peer.idle) and peer.last_used < horizon:
                self.unreachable(peer.endpoint)
                del self._peers[peer.endpoint]


async def _probe(pair: Pair) -> None:
    await pair.send(rdma.encode(frame.Fetch(())))
    if rdma.decode(await pair.receive())[0] != frame.End():
        raise FormatError("answered an empty fetch with more than End")
