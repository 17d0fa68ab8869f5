"""Peer fetches beside bare TLS over TCP, between two network namespaces, with mTLS.

Short rounds of each alternate, and a ratio is the median of the rounds' ratios.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import trio

from bench import peer_paths
from bench.figures import MIB, Row, percentile
from bench.peer_paths import BATCH, Ring, Route, bare_tls
from kvcached import accel
from kvcached.abc import TlsFiles
from kvcached.transports.peer import PeerTransport
from kvcached.transports.pki import init_pki
from tests.support.netns import Network, ShapedNetwork, unavailable

PATHS = {"transport": peer_paths.through_transports, "daemons": peer_paths.through_daemons}
ROUND_BLOCKS = 20
ROUNDS_A_STOCK = 10
BATCH_ROUNDS = 9
DELAY_MS = 25


class Comparison(NamedTuple):
    ours: list[float]
    bare: list[float]
    ratios: list[float]
    """For each round, our median time over the baseline's."""


async def compare(ours: Route, bare: Route, rounds: int, blocks: int) -> Comparison:
    """Time fetches of 1 or `BATCH` blocks. A first round warms the connections, and is dropped."""
    calls, rounds_a_stock = (ROUND_BLOCKS, ROUNDS_A_STOCK) if blocks == 1 else (1, 3)
    result = Comparison([], [], [])
    for number in range(rounds + 1):
        if not number % rounds_a_stock:
            ours.stock(min(rounds_a_stock, rounds + 1 - number) * calls * blocks)
        our_times = [await ours.timed(blocks) for _ in range(calls)]
        bare_times = [await bare.timed(blocks) for _ in range(calls)]
        if number:
            result.ours.extend(our_times)
            result.bare.extend(bare_times)
            result.ratios.append(median(our_times) / median(bare_times))
    return result


def describe_singles(singles: Comparison) -> str:
    low, ratio, high = quantiles(singles.ratios)
    return (
        f"p50 {median(singles.ours) * 1e3:.1f} ms, p99 {percentile(singles.ours, 99) * 1e3:.1f} ms:"
        f" {ratio:.2f} times ({low:.2f}-{high:.2f}) bare TLS's {median(singles.bare) * 1e3:.1f} ms"
    )


def describe_batches(batches: Comparison) -> str:
    low, share, high = quantiles(1 / ratio for ratio in batches.ratios)
    rate = BATCH * MIB / median(batches.ours) / 1e6
    return f"{rate:.0f} MB/s: {share:.0%} ({low:.0%}-{high:.0%}) of bare TLS"


def targets(folder: Path) -> Iterator[Row]:
    """A client's `get_into` of one 1 MiB block that only another daemon holds, on quinn with mTLS.

    The daemons are in two network namespaces, joined by veth at MTU 1500. 49 rounds of 20 fetches
    alternate with as many of 1 MiB from a blocking Python TLS server, which checks no checksum. The
    ratio is the median of the rounds' ratios, with its quartiles.
    """

    async def run(files: TlsFiles) -> Comparison:
        with (
            Network(mtu=1500) as network,
            network.hosts[0].entered(),
            bare_tls(network.hosts[1], files) as bare,
        ):
            async with peer_paths.through_daemons("quinn", network, files) as ours:
                return await compare(ours, bare, rounds=49, blocks=1)

    with tempfile.TemporaryDirectory(dir=folder) as keys:
        singles = trio.run(run, init_pki(Path(keys)))
    yield Row(
        "1 MiB from a peer over QUIC, client call to client buffer, MTU 1500",
        describe_singles(singles),
        "no slower than bare TLS",
        median(singles.ratios) <= 1,
    )


async def round_trips(engine: str, files: TlsFiles) -> None:
    """How many round trips a small block takes on a new connection, with and without a ticket."""
    ring, address = Ring(), peer_paths.stocked().tiny.meta.address
    with ShapedNetwork() as network, network.hosts[0].entered():
        network.shape(delay_ms=DELAY_MS)
        async with peer_paths.transport_pair(engine, network, files, ring) as (transport, peer):
            assert isinstance(transport, PeerTransport)
            trips = []
            for _ in range(8):
                began = time.perf_counter()
                await transport.fetch(peer, [address], ring)
                trips.append((time.perf_counter() - began) / (2 * DELAY_MS / 1e3))
                await transport.exchange(peer, b"")
                transport.streams.disconnect(peer)
    assert ring.verified == len(trips)
    first, repeat = trips[0], median(trips[1:])
    print(f"{engine:8} round trips of {2 * DELAY_MS} ms: first {first:.2f}, repeat {repeat:.2f}")


async def measure(args: argparse.Namespace, files: TlsFiles) -> None:
    for mtu in args.mtu:
        with (
            Network(mtu=mtu) as network,
            network.hosts[0].entered(),
            bare_tls(network.hosts[1], files) as bare,
        ):
            for engine in args.engine:
                # aioquic is slow enough for fewer rounds to span as much of the machine's noise.
                share = 3 if engine == "aioquic" else 1
                for path in args.path:
                    async with PATHS[path](engine, network, files) as ours:
                        singles = await compare(ours, bare, args.rounds // share, 1)
                        batches = await compare(ours, bare, BATCH_ROUNDS // share, BATCH)
                    print(
                        f"{engine:8} MTU {mtu} {path:9}  1 MiB: {describe_singles(singles)}"
                        f"  {BATCH} MiB: {describe_batches(batches)}",
                        flush=True,
                    )
    for engine in args.engine if args.round_trips else ():
        await round_trips(engine, files)


def main() -> None:
    engines = ["quinn"] * accel.ENABLED + ["aioquic", "tcp"]
    parser = argparse.ArgumentParser(description=__doc__)
    add_list = partial(parser.add_argument, nargs="+")
    add_list("--engine", choices=engines, default=engines)
    add_list("--mtu", type=int, default=[1500, 9000])
    add_list("--path", choices=PATHS, default=list(PATHS))
    parser.add_argument("--rounds", type=int, default=9, help=f"of {ROUND_BLOCKS} fetches each")
    parser.add_argument("--round-trips", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if args.rounds < 6:
        parser.error("--rounds must be at least 6")
    if reason := unavailable():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder:
        trio.run(measure, args, init_pki(Path(folder)))


if __name__ == "__main__":
    main()
