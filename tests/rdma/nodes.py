"""Transports in this process, and a peer that speaks the RDMA protocol by hand."""

import contextlib
import os
import secrets

import attrs
import trio

from kvcached.abc import Endpoint, Transport, TransportSettings
from kvcached.testing.memory_host import MemoryHost
from kvcached.transports import rdma
from kvcached.transports.rdma.pair import Pair
from kvcached.wire import frame
from kvcached.wire import rdma as wire

KIB, MIB = 1 << 10, 1 << 20
EMULATED = os.environ.get("KVCACHED_TEST_RDMA") == "emulated"
# Long enough that a slow guest never looks like a silent peer.
STALL_SECONDS = 60
PATIENCE_SECONDS = 120


@attrs.define
class Node:
    host: MemoryHost
    transport: Transport
    endpoint: Endpoint
    stop: trio.CancelScope

    def count(self, name):
        return self.transport.counters()[f"rdma_{name}"]

    async def fetch(self, source, leases):
        await self.transport.fetch(source.endpoint, addresses(leases), self.host)

    def holds(self, leases):
        return all(self.host.holds(lease) for lease in leases)


async def start_node(nursery, host=None, *, create=rdma.create, port=0, **settings):
    host = host or MemoryHost(32 * MIB)
    settings.setdefault("stall_seconds", STALL_SECONDS)
    transport = create(TransportSettings(Endpoint("127.0.0.1", port), host.memory, **settings))
    stop = trio.CancelScope()

    async def serve(task_status):
        with stop:
            await transport.serve(host, task_status=task_status)

    return Node(host, transport, await nursery.start(serve), stop)


def addresses(leases):
    return [lease.meta.address for lease in leases]


async def until(condition):
    with trio.fail_after(PATIENCE_SECONDS):
        while not condition():
            await trio.sleep(0.02)


@contextlib.asynccontextmanager
async def raw_pair(caller, peer, *, lending=False, claims_to_lend=False):
    """A pair from `caller`'s device to `peer`, for the test to drive."""
    claim = lending or claims_to_lend
    with contextlib.closing(
        Pair(caller.transport.devices[0], lending=lending, patience=PATIENCE_SECONDS)
    ) as pair:
        hello = wire.Hello(secrets.randbits(64), claim, pair.address)
        reply = await caller.transport.exchange(peer.endpoint, wire.encode_setup(hello))
        await pair.connect(wire.decode_setup(reply).pair)
        yield pair


def after_call(monkeypatch, name, number, action):
    """Run `action(pair)` right after the given call of a method of any pair."""
    method, calls = getattr(Pair, name), 0

    def watched(pair, *arguments):
        nonlocal calls
        result = method(pair, *arguments)
        calls += 1
        if calls == number:
            action(pair)
        return result

    monkeypatch.setattr(Pair, name, watched)


async def borrow(pair, address):
    await pair.send(wire.encode(frame.Fetch([address])))
    _, (grant,) = wire.decode(await pair.receive())
    return grant


async def read(node, pair, source, length, key):
    """READ into the start of the node's memory."""
    arena = node.transport.devices[0].arena
    pair.read(arena, arena.address, length, source, key)
    while pair.reads_done < pair.reads_posted:
        await pair.wait()
    return bytes(node.host.memory[:length])
