"""Batched RDMA fetches against a bare pyverbs READ loop between the same two processes.

    python -m bench.rdma                       both ends on this host
    python -m bench.rdma --serve HOST:PORT     on one host, and on another:
    python -m bench.rdma --peer HOST:PORT

A fetch pays for its request, the grants and the checksum of every block. The loop only READs.
"""

import argparse
import contextlib
import os
import select
import statistics
import subprocess
import sys
import time
from functools import partial

import trio

from kvcached.abc import Address, Endpoint, TransportSettings
from kvcached.block import padded
from kvcached.testing.memory_host import MemoryHost
from kvcached.transports import rdma
from kvcached.transports.rdma.pair import MAX_READS, Pair
from kvcached.wire import rdma as wire

TARGET = 0.9
BARE, REGISTRATIONS = b"bare", b"registrations"


class Source(MemoryHost):
    """Besides its blocks, it grants the bare loop all its memory on a pair of its own."""

    device = None

    async def answer(self, message):
        if message == REGISTRATIONS:
            return b"%d" % self.device.registrations
        if not message.startswith(BARE):
            return b"".join(address.digest for address in self.blocks)
        pair = self.pair = Pair(self.device, lending=True, patience=10)
        await pair.connect(wire.decode_setup(message.removeprefix(BARE)).pair)
        start = self.device.arena.address
        grant = start.to_bytes(8) + (await pair.lend(start, len(self.memory))).to_bytes(4)
        return grant + wire.encode_setup(wire.Welcome(pair.address))


class Sink(MemoryHost):
    """Compares each block's checksum, as the daemon does, and forgets the block."""

    verified = 0

    async def commit(self, lease):
        self.verified += lease.checksum == lease.meta.checksum
        lease.data[:8] = bytes(8)
        return True

    def rewind(self):
        self.verified = self._end = 0


def open_transport(listen, host, args):
    options = {"device": args.device} if args.device else {}
    return rdma.create(TransportSettings(listen, host.memory, stall_seconds=30, options=options))


async def serve(args):
    source = Source(args.blocks * padded(args.size))
    for seed in range(args.blocks):
        source.add(seed, args.size)
    transport = open_transport(args.serve, source, args)
    source.device = transport.devices[0]
    async with trio.open_nursery() as nursery:
        print(await nursery.start(transport.serve, source), flush=True)


def bare_loop(pair, requests, *, spin):
    """Post prepared READs, as many at a time as a fetch does, and reap them."""
    queue_pair, queue = pair._pair, pair._queue
    posted = done = 0
    while done < len(requests):
        while posted < len(requests) and posted - done < MAX_READS:
            queue_pair.post_send(requests[posted])
            posted += 1
        if not spin:
            queue.req_notify()
        count, completions = queue.poll(MAX_READS)
        assert not any(completion.status for completion in completions)
        done += count
        if not (spin or count):
            select.select([pair._fd], [], [])
            pair._channel.get_cq_event(queue)
            queue.ack_events(1)


async def prepare_bare(transport, args):
    device = transport.devices[0]
    verbs, arena = device.verbs, device.arena
    pair = Pair(device, lending=False, patience=10)
    reply = await transport.exchange(
        args.peer, BARE + wire.encode_setup(wire.Welcome(pair.address))
    )
    await pair.connect(wire.decode_setup(reply[12:]).pair)
    source, key = int.from_bytes(reply[:8]), int.from_bytes(reply[8:12])
    requests = []
    for offset in range(0, args.blocks * padded(args.size), padded(args.size)):
        piece = verbs.SGE(arena.address + offset, args.size, arena.local_key)
        requests.append(verbs.SendWR(opcode=verbs.IBV_WR_RDMA_READ, num_sge=1, sg=[piece]))
        requests[-1].set_wr_rdma(key, source + offset)
    return pair, requests


async def registrations(transport, args):
    """How many regions both ends have ever registered."""
    theirs = await transport.exchange(args.peer, REGISTRATIONS)
    return transport.devices[0].registrations + int(theirs)


async def measure(args):
    sink = Sink(args.blocks * padded(args.size))
    listen = Endpoint("127.0.0.1" if args.peer.is_loopback else "0.0.0.0", 0)
    transport = open_transport(listen, sink, args)
    async with trio.open_nursery() as nursery:
        await nursery.start(transport.serve, sink)
        digests = await transport.exchange(args.peer, b"digests")
        if len(digests) != 32 * args.blocks:
            sys.exit("Give both ends the same --blocks and --size.")
        addresses = [Address(digests[at : at + 32]) for at in range(0, len(digests), 32)]
        pair, requests = await prepare_bare(transport, args)

        async def bare(spin):
            bare_loop(pair, requests, spin=spin)

        async def fetch():
            sink.rewind()
            await transport.fetch(args.peer, addresses, sink)
            assert sink.verified == args.blocks and not transport.counters()["rdma_fallbacks"]

        cases = {
            "bare loop, spinning": partial(bare, True),
            "bare loop, sleeping": partial(bare, False),
            "batched fetch": fetch,
        }
        rates = {name: [] for name in cases}
        await fetch()
        registered = await registrations(transport, args)
        for _ in range(args.rounds + 1):
            for name, case in cases.items():
                started = time.perf_counter()
                await case()
                rates[name].append(args.blocks * args.size / (time.perf_counter() - started) / 1e6)
        registered = await registrations(transport, args) - registered
        pair.close()
        nursery.cancel_scope.cancel()

    emulated = " EMULATED" if os.environ.get("KVCACHED_TEST_RDMA") == "emulated" else ""
    print(f"{transport.devices[0].port}{emulated}: batches of {args.blocks} x {args.size} bytes")
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name:20} {medians[name]:9.1f} MB/s  ({min(each[1:]):.1f} to {max(each[1:]):.1f})")
    ratio = medians.pop("batched fetch") / max(medians.values())
    print(f"fetch / faster loop  {ratio:9.2f}       (target for 1 MiB blocks: {TARGET})")
    print(f"regions registered   {registered:9}       (in {args.rounds + 1} fetches)")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--serve", type=Endpoint.parse, metavar="HOST:PORT")
    parser.add_argument("--peer", type=Endpoint.parse, metavar="HOST:PORT")
    parser.add_argument("--device")
    parser.add_argument("--size", type=int, default=1 << 20, help="bytes a block")
    parser.add_argument("--blocks", type=int, default=64, help="blocks a batch")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if args.serve:
        trio.run(serve, args)
        return
    with contextlib.ExitStack() as stack:
        if not args.peer:
            command = [sys.executable, "-m", "bench.rdma", *sys.argv[1:], "--serve", "127.0.0.1:0"]
            source = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(source.kill)
            args.peer = Endpoint.parse(source.stdout.readline().decode())
        trio.run(measure, args)


if __name__ == "__main__":
    main()
