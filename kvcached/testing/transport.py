"""Conformance checks for a `Transport`. Each takes a `Rig`; `check_transport` runs them all."""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import attrs
import trio

from kvcached.abc import (
    Address,
    Endpoint,
    Gate,
    Lease,
    NotAdmitted,
    PeerError,
    StartupError,
    TlsFiles,
    Transport,
    TransportSettings,
)
from kvcached.endpoint import IpNetwork
from kvcached.testing.memory_host import MemoryHost
from kvcached.transports.pki import Authority

Factory = Callable[[TransportSettings], Transport]
_MISSING = Address(bytes(32))


@attrs.frozen
class Node:
    transport: Transport
    host: MemoryHost
    endpoint: Endpoint

    async def fetch(self, source: "Node", *leases: Lease) -> bool:
        """Whether exact copies of all these blocks arrived."""
        addresses = [lease.meta.address for lease in leases]
        await self.transport.fetch(source.endpoint, addresses, self.host)
        return all(self.host.holds(lease) for lease in leases)


@attrs.frozen
class Rig:
    """How to start the nodes of a check."""

    factory: Factory
    options: Mapping[str, object] = attrs.field(factory=dict)
    host: str = "127.0.0.1"
    stall_seconds: float = 0.5
    """For the calls that are meant to time out."""
    patience_seconds: float = 20.0
    """For those that are not."""
    other: "Rig | None" = None
    """Starts the second node of each pair, if that is to differ."""

    @asynccontextmanager
    async def node(
        self,
        *,
        mtls: TlsFiles | None = None,
        port: int = 0,
        impatient: bool = False,
        gate: Gate | None = None,
    ) -> AsyncIterator[Node]:
        host = MemoryHost(64 << 20)
        stall_seconds = self.stall_seconds if impatient else self.patience_seconds
        listen = Endpoint(self.host, port)
        transport = self.factory(
            TransportSettings(listen, host.memory, mtls, stall_seconds, self.options, gate)
        )
        try:
            async with trio.open_nursery() as nursery:
                endpoint = await nursery.start(transport.serve, host)
                assert isinstance(endpoint, Endpoint), "serve must report its Endpoint"
                yield Node(transport, host, endpoint)
                nursery.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        host.check_leases()

    @property
    def second(self) -> "Rig":
        return self.other or self

    @asynccontextmanager
    async def pair(self, *, mtls: TlsFiles | None = None) -> AsyncIterator[tuple[Node, Node]]:
        async with self.node(mtls=mtls) as first, self.second.node(mtls=mtls) as second:
            yield first, second

    async def eventually(self, condition: Callable[[], object], what: str) -> None:
        with trio.move_on_after(self.patience_seconds):
            while not condition():
                await trio.sleep(0.01)
        assert condition(), f"timed out waiting until {what}"

    async def until_it_works(self, fetch: Callable[[], Awaitable[bool]], what: str) -> None:
        with trio.move_on_after(self.patience_seconds):
            while True:
                with suppress(PeerError):
                    assert await fetch(), "a fetch succeeded without its block"
                    return
                await trio.sleep(0.1)
        raise AssertionError(f"fetches still fail although {what}")

    async def fails(self, call: Awaitable[object], what: str) -> None:
        """Assert a `PeerError`, well before the patience runs out."""
        with trio.move_on_after(self.patience_seconds / 2):
            try:
                await call
            except PeerError:
                return
            raise AssertionError(f"no PeerError for {what}")
        raise AssertionError(f"the PeerError for {what} did not come in time")


def write_tls_files(
    folder: Path, trusted: Authority, issuer: Authority, lifetime: timedelta = timedelta(days=1)
) -> TlsFiles:
    folder.mkdir(exist_ok=True)
    files = TlsFiles(folder / "ca.crt", folder / "leaf.crt", folder / "leaf.key")
    certificate, key = issuer.issue(lifetime)
    files.ca.write_bytes(trusted.certificate)
    files.cert.write_bytes(certificate)
    files.key.write_bytes(key)
    return files


async def fetches_exact_blocks_and_skips_misses(rig: Rig) -> None:
    async with rig.pair() as (near, far):
        sizes = (1, 4095, 4096, 4097, 65536, 1 << 20, (5 << 20) + 1)
        blocks = [far.host.add(size, size) for size in sizes]
        addresses = [address for block in blocks for address in (block.meta.address, _MISSING)]
        for request in ([], [_MISSING], addresses):
            await near.transport.fetch(far.endpoint, request, near.host)
        assert all(map(near.host.holds, blocks)), "bytes or metadata differ from the original"
        assert len(near.host.blocks) == len(blocks), "a miss produced a block"
        await rig.eventually(lambda: not far.host.lent, "lent blocks are given back")


async def any_layer_brings_the_whole_block(rig: Rig) -> None:
    async with rig.pair() as (near, far):
        block = far.host.add(1, 4 * 5000, layer=8, layers=4)
        digest = block.meta.address.digest
        await near.transport.fetch(far.endpoint, [Address(digest, 12)], near.host)
        assert not near.host.blocks, "a layer outside the block was a hit"
        layers = [Address(digest, layer) for layer in (11, 9, 9)]
        await near.transport.fetch(far.endpoint, layers, near.host)
        assert near.host.holds(block), "a middle layer did not bring its block"


async def moves_long_runs(rig: Rig) -> None:
    async with rig.pair() as (near, far):
        theirs = [far.host.add(seed, 16) for seed in range(4200)]
        assert await near.fetch(far, *theirs), "a long fetch lost blocks"
        ours = [near.host.add(seed, 16) for seed in range(5000, 9200)]
        assert await near.transport.push(far.endpoint, ours) == [True] * len(ours)
        assert all(map(far.host.holds, ours)), "a long push lost blocks"


async def passes_over_unwanted_and_damaged_blocks(rig: Rig) -> None:
    async with rig.pair() as (near, far):
        for source, target, seed in ((near, far, 0), (far, near, 10)):
            blocks = [source.host.add(seed + step, 1_200_000) for step in range(4)]
            target.host.unwanted.add(blocks[1].meta.address)
            blocks[2].data[77] ^= 1
            if source is near:
                assert await near.transport.push(far.endpoint, []) == []
                taken = await near.transport.push(far.endpoint, blocks)
                assert taken == [True, False, False, True], f"push reported {taken}"
            else:
                await near.fetch(far, *blocks)
            held = [block.meta.address in target.host.blocks for block in blocks]
            assert held == [True, False, False, True], f"held afterwards: {held}"
            assert target.host.holds(blocks[3]), "the block after a bad one is wrong"


async def exchanges_messages(rig: Rig) -> None:
    async with rig.pair() as (near, far):
        await rig.fails(near.transport.exchange(far.endpoint, far.host.MALFORMED), "a bad message")
        for message in (b"", b"hello", bytes(range(256)) * 4096):
            reply = await near.transport.exchange(far.endpoint, message)
            assert reply == message[::-1], f"wrong reply to a message of {len(message)} bytes"


async def keeps_overlapping_calls_apart(rig: Rig) -> None:
    async def work(here: Node, there: Node, seed: int) -> None:
        assert await here.fetch(there, there.host.add(seed, 30_000 + seed)), "mixed-up fetches"
        block = here.host.add(1000 + seed, 20_000 + seed)
        assert await here.transport.push(there.endpoint, [block]) == [True]
        assert there.host.holds(block), "mixed-up pushes"
        message = b"message %d" % seed
        assert await here.transport.exchange(there.endpoint, message) == message[::-1]

    async with rig.pair() as (near, far), trio.open_nursery() as nursery:
        for seed in range(40):
            nursery.start_soon(work, near, far, seed)
            nursery.start_soon(work, far, near, 100 + seed)


async def cancellation_ends_every_lease(rig: Rig) -> None:
    async with rig.pair() as (near, far), trio.open_nursery() as nursery:

        async def cancel_when_reserved(host: MemoryHost, scope: trio.CancelScope) -> None:
            while not (host.reserved or scope.cancel_called):
                await trio.lowlevel.checkpoint()
            scope.cancel()

        theirs, ours = far.host.add(1, 12 << 20), near.host.add(2, 12 << 20)
        for host, call in (
            (near.host, partial(near.fetch, far, theirs)),
            (far.host, partial(near.transport.push, far.endpoint, [ours])),
        ):
            with trio.CancelScope() as scope:
                nursery.start_soon(cancel_when_reserved, host, scope)
                await call()
            scope.cancel()
            near.host.check_leases()
        await rig.eventually(
            lambda: not far.host.lent and not far.host.reserved, "the peer ends its leases"
        )
        assert await near.fetch(far, far.host.add(3, 100_000)), "unusable after a cancellation"


async def gives_up_on_a_frozen_peer(rig: Rig) -> None:
    async with rig.node(impatient=True) as near, rig.second.node() as far:
        block = far.host.add(1, 1000)
        far.host.frozen = True
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(rig.fails, near.fetch(far, block), "a frozen peer")
            nursery.start_soon(rig.fails, near.transport.exchange(far.endpoint, b"?"), "silence")
        far.host.frozen = False
        await rig.until_it_works(partial(near.fetch, far, block), "the peer is back")


async def outlives_a_peer_that_stops_and_returns(rig: Rig) -> None:
    async with rig.node(impatient=True) as near:
        async with rig.second.node() as far:
            await rig.until_it_works(partial(near.fetch, far, far.host.add(1, 10)), "it is up")
        await rig.fails(near.fetch(far, far.host.add(2, 10)), "a peer that has stopped")
        async with rig.second.node(port=far.endpoint.port) as far:
            await rig.until_it_works(partial(near.fetch, far, far.host.add(3, 10)), "it is back")


async def refuses_to_start_on_a_busy_port(rig: Rig) -> None:
    async with rig.node() as first:
        with suppress(StartupError):
            async with rig.node(port=first.endpoint.port):
                raise AssertionError("two nodes listen on one port")


async def verifies_both_sides(rig: Rig) -> None:
    ours, foreign = Authority(), Authority()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        good = write_tls_files(folder / "good", ours, ours)
        if not await _supports_mtls(rig, good):
            return
        # Each stranger accepts the member, so only the member's own check can stop it.
        strangers = {
            "no certificate": None,
            "another CA's certificate": write_tls_files(folder / "foreign", ours, foreign),
            "an expired certificate": write_tls_files(folder / "old", ours, ours, timedelta(-1)),
        }
        async with rig.pair(mtls=good) as (member, friend):
            secret = member.host.add(1, 1000)
            for what, files in strangers.items():
                async with rig.second.node(mtls=files) as stranger:
                    planted = stranger.host.add(2, 1000)
                    # Twice, in case the first attempt leaves a connection or a ticket behind.
                    for here, there in [(stranger, member), (member, stranger)] * 2:
                        own, other = (secret, planted) if here is member else (planted, secret)
                        await rig.fails(here.fetch(there, other), what)
                        await rig.fails(here.transport.push(there.endpoint, [own]), what)
                        await rig.fails(here.transport.exchange(there.endpoint, b"?"), what)
                    for host in (member.host, stranger.host):
                        assert len(host.blocks) == 1, f"a block crossed despite {what}"
                        assert not host.messages, f"a message crossed despite {what}"
            assert await friend.fetch(member, secret), "a member was refused"


async def picks_up_renewed_certificates(rig: Rig) -> None:
    old, new = Authority(), Authority()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = write_tls_files(folder / "renewed", old, old)
        if not await _supports_mtls(rig, files):
            return
        async with (
            rig.node(mtls=files) as node,
            rig.second.node(mtls=write_tls_files(folder / "new", new, new)) as newcomer,
            rig.second.node(mtls=write_tls_files(folder / "old", old, old)) as veteran,
        ):
            assert await veteran.fetch(node, node.host.add(1, 10)), "a member was refused"
            fetch = partial(newcomer.fetch, node, node.host.add(2, 10))
            await rig.fails(fetch(), "a CA that is not trusted yet")
            write_tls_files(folder / "renewed", new, new)
            await rig.until_it_works(fetch, "the new files are in use")
            assert await node.fetch(newcomer, newcomer.host.add(3, 10)), "dials with the old files"
            await rig.fails(veteran.fetch(node, node.host.add(4, 10)), "a CA that was replaced")


async def serves_no_stranger(rig: Rig) -> None:
    async with rig.node() as stranger, rig.second.node(gate=_ClosedGate()) as node:
        if not node.transport.checks_callers:
            return
        pushed = stranger.host.add(1, 10)
        await rig.fails(stranger.fetch(node, node.host.add(2, 10)), "a stranger's fetch")
        await rig.fails(stranger.transport.push(node.endpoint, [pushed]), "a stranger's push")
        await rig.fails(stranger.transport.exchange(node.endpoint, b"?"), "a stranger's message")
        assert not (node.host.holds(pushed) or node.host.messages), "a stranger got through"


class _ClosedGate:
    def admits(self, host: str) -> bool:
        return False

    async def check(self, host: str, message: bytes = b"") -> None:
        raise self.refuse(host)

    def refuse(self, host: str) -> NotAdmitted:
        return NotAdmitted(f"{NotAdmitted.PREFIX}nobody is")

    def watch(self, changed: Callable[[Sequence[IpNetwork]], None]) -> None:
        changed([])


async def _supports_mtls(rig: Rig, files: TlsFiles) -> bool:
    """A transport without it conforms by refusing to start."""
    try:
        async with rig.node(mtls=files):
            return True
    except StartupError:
        return False


CHECKS = (
    fetches_exact_blocks_and_skips_misses,
    any_layer_brings_the_whole_block,
    moves_long_runs,
    passes_over_unwanted_and_damaged_blocks,
    exchanges_messages,
    keeps_overlapping_calls_apart,
    cancellation_ends_every_lease,
    gives_up_on_a_frozen_peer,
    outlives_a_peer_that_stops_and_returns,
    refuses_to_start_on_a_busy_port,
    verifies_both_sides,
    picks_up_renewed_certificates,
    serves_no_stranger,
)


async def check_transport(factory: Factory, options: Mapping[str, object] | None = None) -> None:
    """Run every check on nodes that listen on loopback."""
    for check in CHECKS:
        await check(Rig(factory, options or {}))
