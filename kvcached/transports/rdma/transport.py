"""The `Transport` that tries RDMA first, and QUIC for whatever is left."""

import contextlib
import errno
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import trio

from kvcached.abc import Address, BlockHost, BlockMeta, BlockSink, Endpoint, Lease, Transport
from kvcached.errors import PeerError, StartupError
from kvcached.transports.peer import PeerTransport
from kvcached.transports.rdma.acceptor import Acceptor
from kvcached.transports.rdma.device import Device, VerbsError
from kvcached.transports.rdma.dialer import Dialer
from kvcached.transports.rdma.dmabuf import DmaBufTarget
from kvcached.transports.rdma.lender import lend
from kvcached.transports.rdma.pair import Pair
from kvcached.transports.rdma.reader import ArenaTarget, Reader
from kvcached.wire import frame, rdma

log = logging.getLogger(__name__)

_COUNTERS = (
    "bytes_sent",
    "bytes_received",
    "fallbacks",
    "pair_failures",
    "pairs_dialed",
    "dmabuf_blocks",
    "dmabuf_refusals",
)


class RdmaTransport(Transport):
    def __init__(
        self, devices: Sequence[Device], quic: PeerTransport, stall_seconds: float
    ) -> None:
        self.devices = devices
        self._quic = quic
        self._stall_seconds = stall_seconds
        self._traffic: Counter[str] = Counter(dict.fromkeys(_COUNTERS, 0))
        self._dialers = [
            Dialer(device, rail, quic, self._traffic, stall_seconds)
            for rail, device in enumerate(devices)
        ]

    @property
    def engine(self) -> str:
        return "rdma"

    @property
    def checks_callers(self) -> bool:
        """Pairs are set up over QUIC, and end when the gate shuts anybody out."""
        return True

    @property
    def parallel_fetches(self) -> int:
        """Two for a port, so that it works while one waits for its lender or its checksums."""
        return max(2 * len(self.devices), self._quic.parallel_fetches)

    def counters(self) -> Mapping[str, int]:
        own = Counter({**self._traffic, "ports": len(self.devices)})
        for device in self.devices:
            own.update(
                megabits=round(device.port.gigabits * 1000),
                pairs=device.pairs,
                regions=device.regions,
                registrations=device.registrations,
                windows=device.windows.in_use if device.windows else 0,
            )
        return {**self._quic.counters(), **{f"rdma_{name}": count for name, count in own.items()}}

    def route(self, *, rdma: bool) -> Transport:
        return self if rdma else self._quic

    async def serve(
        self, host: BlockHost, *, task_status: trio.TaskStatus[Endpoint] = trio.TASK_STATUS_IGNORED
    ) -> None:
        try:
            async with trio.open_nursery() as nursery:
                acceptor = Acceptor(
                    host, self.devices, self._quic, nursery, self._traffic, self._stall_seconds
                )
                try:
                    bound = await nursery.start(self._quic.serve, acceptor)
                except StartupError as error:
                    failure = error  # Raised below, where no exception group wraps it.
                else:
                    for dialer in self._dialers:
                        await nursery.start(dialer.run)
                        _announce(dialer.device)
                    assert isinstance(bound, Endpoint)
                    task_status.started(bound)
                    await trio.sleep_forever()
            raise failure
        finally:
            # A call that is cancelled together with us may not have closed its pair yet.
            for device in self.devices:
                if not device.pairs:
                    device.close()

    async def fetch(self, peer: Endpoint, addresses: Sequence[Address], sink: BlockSink) -> None:
        dialer = self._dialer_for(peer)
        reader = Reader(ArenaTarget(dialer.device, sink), self._traffic)
        work = partial(reader.fetch, addresses)
        if addresses and not await dialer.attempt(peer, work, lending=False):
            with self._falling_back(peer):
                await self._quic.fetch(peer, _uncovered(addresses, reader.handled), sink)

    async def push(self, peer: Endpoint, leases: Sequence[Lease]) -> list[bool]:
        taken: list[bool] = []

        async def work(pair: Pair) -> None:
            for start in range(0, len(leases), frame.MAX_REQUEST_BLOCKS):
                part = leases[start : start + frame.MAX_REQUEST_BLOCKS]
                await pair.send(rdma.encode(frame.Push()))
                await lend(pair, part, self._traffic, taken.extend, end=True)

        if leases and not await self._dialer_for(peer).attempt(peer, work, lending=True):
            with self._falling_back(peer):
                taken += await self._quic.push(peer, leases[len(taken) :])
        return taken

    async def exchange(self, peer: Endpoint, message: bytes) -> bytes:
        return await self._quic.exchange(peer, message)

    async def fetch_into_dmabuf(
        self,
        peer: Endpoint,
        fd: int,
        offsets: Mapping[Address, int],
        size: int,
        admit: Callable[[BlockMeta], bool],
    ) -> Sequence[BlockMeta]:
        """The blocks that are now verified at their offsets; the other ranges are undefined.

        However this ends, the NIC can then no longer reach the buffer.
        """
        dialer = self._dialer_for(peer)
        try:
            target = DmaBufTarget(dialer.device, fd, offsets, size, admit, self._stall_seconds)
        except VerbsError as error:
            first = not self._traffic["dmabuf_refusals"]
            self._traffic["dmabuf_refusals"] += 1
            unsupported = error.code in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)
            log.log(
                logging.INFO if first else logging.DEBUG,
                "staging blocks through RAM, because %s %s",
                dialer.device.port.device,
                "does not support dma-buf" if unsupported else f"refused a dma-buf: {error}",
            )
            return []
        with contextlib.closing(target):
            work = partial(Reader(target, self._traffic).fetch, list(offsets))
            await dialer.attempt(peer, work, lending=False)
        self._traffic["dmabuf_blocks"] += len(target.verified)
        return target.verified

    def _dialer_for(self, peer: Endpoint) -> Dialer:
        """Of the fastest ports that have not failed with this peer, the least busy."""
        return min(
            self._dialers,
            key=lambda each: (each.has_failed(peer), -each.device.port.gigabits, each.calls),
        )

    @contextlib.contextmanager
    def _falling_back(self, peer: Endpoint) -> Iterator[None]:
        self._traffic["fallbacks"] += 1
        try:
            yield
        except PeerError:
            for dialer in self._dialers:
                dialer.unreachable(peer)
            raise


def _announce(device: Device) -> None:
    log.info("peers: RDMA on %s", device.port)
    if not device.windows:
        log.warning(
            "%s has no memory windows, so a peer's key reads all of the RAM tier, and not only "
            "the blocks that it is offered",
            device.port.device,
        )


def _uncovered(addresses: Sequence[Address], blocks: Sequence[BlockMeta]) -> list[Address]:
    spans: dict[bytes, list[range]] = {}
    for meta in blocks:
        digest, first = meta.address
        spans.setdefault(digest, []).append(range(first, first + meta.layers))
    return [
        address
        for address in addresses
        if not any(address.layer in span for span in spans.get(address.digest, ()))
    ]
