"""The three ways in which `bench.peer` fetches blocks from another network namespace.

Run as a module, it is the far side of "bare" or "transport".
"""

import mmap
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import trio

from bench.figures import MIB
from kvcached import Scope
from kvcached.abc import (
    BlockMeta,
    Endpoint,
    Lease,
    TlsFiles,
    Transport,
    TransportSettings,
    checksum,
)
from kvcached.testing.memory_host import MemoryHost
from kvcached.transports import quic, tcp
from tests.support import Daemon, wait_until
from tests.support.netns import Host, Network

BATCH = 64
PEER_PORT, BARE_PORT = 7091, 7000
_ENGINE_OPTION = {"quinn": "native", "aioquic": "aioquic"}


class _ThisHost(Host):
    def command(self, *command: object) -> list[str]:
        return list(map(str, command))


THIS_HOST = _ThisHost("", "127.0.0.1")


class Route(NamedTuple):
    timed: Callable[[int], Awaitable[float]]
    """The seconds that fetching 1 or `BATCH` blocks of 1 MiB takes."""
    stock: Callable[[int], None] = lambda count: None
    """Make that many blocks ready to be fetched."""


class Stock(NamedTuple):
    host: MemoryHost
    blocks: list[Lease]
    tiny: Lease


@cache
def stocked() -> Stock:
    """The same in every process."""
    host = MemoryHost((BATCH + 1) * MIB)
    return Stock(host, [host.add(seed, MIB) for seed in range(BATCH)], host.add(BATCH, 100))


class Ring:
    """A sink that verifies each block and keeps none."""

    def __init__(self) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        self.memory = memoryview(mmap.mmap(-1, BATCH * MIB, flags))
        self.reserved = self.verified = 0

    def reserve(self, meta: BlockMeta) -> Lease:
        offset = self.reserved % BATCH * MIB
        self.reserved += 1
        return Lease(meta, self.memory[offset : offset + MIB], offset)

    async def commit(self, lease: Lease) -> bool:
        self.verified += checksum(lease.data) == lease.meta.checksum
        return True

    def abort(self, lease: Lease) -> None:
        pass


@contextmanager
def bare_tls(there: Host, files: TlsFiles) -> Iterator[Route]:
    """Blocking sockets and Python's `ssl`, straight into the buffer, with no checksum."""
    ring, position = Ring(), 0
    with (
        _server("bare", there, files),
        socket.create_connection((there.address, BARE_PORT)) as plain,
    ):
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with _bare_context(ssl.PROTOCOL_TLS_CLIENT, files).wrap_socket(plain) as sock:

            async def timed(count: int) -> float:
                nonlocal position
                position = (position + 1) % BATCH if count == 1 else 0
                view, began = ring.memory[position * MIB :][: count * MIB], time.perf_counter()
                sock.sendall(bytes([position, count]))
                while view:
                    received = sock.recv_into(view)
                    assert received, "the bare server has gone"
                    view = view[received:]
                return time.perf_counter() - began

            yield Route(timed)


@asynccontextmanager
async def transport_pair(
    engine: str, network: Network, files: TlsFiles, ring: Ring
) -> AsyncIterator[tuple[Transport, Endpoint]]:
    here, there = network
    transport = _make_transport(engine, Endpoint(here.address, 0), ring.memory, files)
    with _server(engine, there, files):
        async with trio.open_nursery() as nursery:
            await nursery.start(transport.serve, MemoryHost(MIB))
            yield transport, Endpoint(there.address, PEER_PORT)
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def through_transports(
    engine: str, network: Network, files: TlsFiles
) -> AsyncIterator[Route]:
    """`Transport.fetch` between two processes, checksums included."""
    ring, addresses = Ring(), [lease.meta.address for lease in stocked().blocks]
    async with transport_pair(engine, network, files, ring) as (transport, peer):

        async def timed(count: int) -> float:
            wanted = [addresses[(ring.reserved + step) % BATCH] for step in range(count)]
            before, began = ring.verified, time.perf_counter()
            await transport.fetch(peer, wanted, ring)
            seconds = time.perf_counter() - began
            assert ring.verified == before + count, "blocks are missing or wrong"
            return seconds

        yield Route(timed)


@asynccontextmanager
async def through_daemons(engine: str, network: Network, files: TlsFiles) -> AsyncIterator[Route]:
    """A client's `get_into` of blocks that only the other daemon holds."""
    with ExitStack() as stack:
        daemons = [stack.enter_context(_daemon(engine, host, network, files)) for host in network]
        reader, holder = (daemon.client(timeout=60) for daemon in daemons)
        scope, ring = Scope(model="bench", dtype="uint8", block_size=1), Ring()
        buffers = [ring.memory[index * MIB :][:MIB] for index in range(BATCH)]
        waiting: list[tuple[bytes, Lease]] = []
        serial = 0

        def stock(count: int) -> None:
            nonlocal serial
            serial += 1
            reader.clear()
            holder.clear()
            digests = scope.digests([serial] * count)
            waiting[:] = [(digest, stocked().blocks[n % BATCH]) for n, digest in enumerate(digests)]
            assert holder.put(scope, digests, [lease.data for _, lease in waiting]) == count
            wait_until(lambda: reader.match(digests) == count, "the directory")

        async def timed(count: int) -> float:
            wanted, waiting[:] = waiting[:count], waiting[count:]
            targets = buffers if count == BATCH else [buffers[len(waiting) % BATCH]]
            began = time.perf_counter()
            filled = reader.get_into([digest for digest, _ in wanted], targets)
            seconds = time.perf_counter() - began
            assert filled == count, f"{filled} of {count} blocks arrived"
            for target, (_, lease) in zip(targets, wanted, strict=True):
                assert checksum(target) == lease.meta.checksum, "wrong bytes"
            return seconds

        yield Route(timed, stock)


def _daemon(engine: str, host: Host, network: Network, files: TlsFiles) -> Daemon:
    return Daemon(
        command=host.command(sys.executable, "-m", "kvcached", "serve"),
        transport="tcp" if engine == "tcp" else "quic",
        plugins={"quic": {"engine": _ENGINE_OPTION.get(engine, "auto")}},
        quic_listen=f"{host.address}:{PEER_PORT}",
        ram_gib=0.5,
        ssd_gib=0,
        cluster={"peers": [f"{other.address}:{PEER_PORT}" for other in network if other != host]},
        security={
            "require_mtls": True,
            "ca_file": files.ca,
            "cert_file": files.cert,
            "key_file": files.key,
        },
    )


def _make_transport(
    engine: str, listen: Endpoint, memory: memoryview, files: TlsFiles
) -> Transport:
    if engine == "tcp":
        return tcp.create(TransportSettings(listen, memory, files))
    options = {"engine": _ENGINE_OPTION[engine]}
    return quic.create(TransportSettings(listen, memory, files, options=options))


def _bare_context(protocol: int, files: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(files.ca)
    context.load_cert_chain(files.cert, files.key)
    return context


@contextmanager
def _server(engine: str, host: Host, files: TlsFiles) -> Iterator[None]:
    command = host.command(sys.executable, "-m", __name__, engine, host.address, files.ca.parent)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout and child.stdout.readline(), f"the {engine} server did not start"
            yield
        finally:
            child.kill()


async def _serve(engine: str, address: str, folder: str) -> None:
    files = TlsFiles(*(Path(folder) / name for name in ("ca.crt", "leaf.crt", "leaf.key")))
    host = stocked().host
    if engine == "bare":
        return _serve_bare(address, host.memory, files)
    transport = _make_transport(engine, Endpoint(address, PEER_PORT), host.memory, files)
    async with trio.open_nursery() as nursery:
        await nursery.start(transport.serve, host)
        print(flush=True)


def _serve_bare(address: str, memory: memoryview, files: TlsFiles) -> None:
    listener = socket.create_server((address, BARE_PORT))
    print(flush=True)
    plain, _ = listener.accept()
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock = _bare_context(ssl.PROTOCOL_TLS_SERVER, files).wrap_socket(plain, server_side=True)
    while request := sock.recv(2):
        sock.sendall(memory[request[0] * MIB :][: request[1] * MIB])


if __name__ == "__main__":
    trio.run(_serve, *sys.argv[1:])
