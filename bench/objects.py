"""A prefix from the object store, beside the library's own parallel reads of the same objects.

Each round starts a fresh daemon, which first reads another prefix: both sides are timed with open
connections and a warm heap. The library has the number of threads that suits it best, and a ratio
is the median of the rounds' ratios. MinIO is on loopback, so it shares the processor with both.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import obstore
from obstore.store import S3Store

from bench.figures import GIB, KIB, MIB, Row
from kvcached import Client, Scope
from kvcached.wire.objects import PACKS
from tests.objects.minio import BUCKET, Minio, foreign_variables
from tests.support.daemon import Daemon, wait_until

SCOPE = Scope(model="objects", dtype="uint8", block_size=16)
RANGE_BYTES = 8 * MIB
THREADS = 4, 8, 16, 32
WARM_UP = SCOPE.digests(range(1, 1 + 128 * SCOPE.block_size))
WARM_UP_BYTES = 2 * MIB

Range = tuple[str, int, int]


def node(size: int) -> Daemon:
    # A view may take half of RAM.
    return Daemon(
        ram_gib=(2.1 * size + len(WARM_UP) * WARM_UP_BYTES) / GIB,
        ssd_gib=0,
        object_url=f"s3://{BUCKET}/bench",
    )


def stock(digests: list[bytes], blocks: Sequence[bytes | memoryview], size: int) -> int:
    """Returns how many blocks the tier then holds."""
    with node(size) as daemon:
        client = daemon.client()
        wait_until(lambda: client.stats().object_state == "ok", "the listing")
        total = client.stats().object_blocks + len(digests)
        assert client.put(SCOPE, digests, blocks) == len(digests)
        wait_until(lambda: client.stats().object_blocks == total, "the upload", 600)
    return total


def list_ranges(store: S3Store) -> list[Range]:
    return [
        (each["path"], start, min(start + RANGE_BYTES, each["size"]))
        for each in obstore.list(store, PACKS).collect()
        for start in range(0, each["size"], RANGE_BYTES)
    ]


def library_seconds(store: S3Store, ranges: list[Range], threads: int) -> float:
    """It keeps nothing, and verifies nothing."""

    def read(part: Range) -> int:
        return len(obstore.get_range(store, part[0], start=part[1], end=part[2]))

    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        sum(pool.map(read, ranges))
        return time.perf_counter() - began


def view(digests: list[bytes], blocks: list[memoryview], client: Client) -> float:
    began = time.perf_counter()
    with client.view(digests) as views:
        seconds = time.perf_counter() - began
        assert all(map(np.array_equal, views, blocks)) and len(views) == len(blocks)
    return seconds


def copy(digests: list[bytes], blocks: list[memoryview], client: Client) -> float:
    # An engine copies through a few buffers that are in memory already.
    ring = [np.ones(len(blocks[0]), np.uint8) for _ in range(64 * MIB // len(blocks[0]) + 1)]
    targets = [ring[at % len(ring)] for at in range(len(blocks))]
    began = time.perf_counter()
    count = client.get_into(digests, targets)
    seconds = time.perf_counter() - began
    assert count == len(blocks) and np.array_equal(targets[-1], blocks[-1])
    return seconds


def compare(
    what: str,
    read: Callable[[Client], float],
    library: Callable[[], float],
    size: int,
    blocks: int,
    rounds: int,
) -> Iterator[Row]:
    ours, theirs, requests = [], [], []
    for _ in range(rounds):
        with node(size) as daemon:
            client = daemon.client(timeout=60)
            wait_until(lambda c=client: c.stats().object_blocks == blocks, "the listing")
            with client.view(WARM_UP) as views:
                assert len(views) == len(WARM_UP)
            before = client.stats().object_requests
            ours.append(read(client))
            requests.append(client.stats().object_requests - before)
        theirs.append(library())
    shares = sorted(bare / mine for bare, mine in zip(theirs, ours, strict=True))
    figure = (
        f"{size / median(ours) / 1e6:.0f} MB/s: {median(shares):.0%} "
        f"({shares[0]:.0%}-{shares[-1]:.0%}) of the library's {size / median(theirs) / 1e6:.0f}"
    )
    yield Row(f"{size // MIB} MiB {what}", figure, "80%", median(shares) >= 0.8)
    allowed = size // RANGE_BYTES
    yield Row("  requests", str(max(requests)), f"at most {allowed}", max(requests) <= allowed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the prefix's size")
    parser.add_argument("--block-kib", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    size, step = args.mib * MIB, args.block_kib * KIB
    data = memoryview(np.random.default_rng(0).integers(0, 1 << 63, size // 8).view(np.uint8))
    blocks = [data[start : start + step] for start in range(0, size, step)]
    digests = SCOPE.digests(range(len(blocks) * SCOPE.block_size))
    is_met = True
    with Minio() as server:
        for name in foreign_variables():
            del os.environ[name]
        os.environ.update(server.environment())
        stock(digests, blocks, size)
        store = S3Store(BUCKET, prefix="bench", client_options={"allow_http": True})
        library = partial(library_seconds, store, list_ranges(store))
        total = stock(WARM_UP, [bytes(WARM_UP_BYTES)] * len(WARM_UP), size)
        best = min(THREADS, key=lambda threads: median(library(threads) for _ in range(3)))
        for what, read in (("into the arena", view), ("copied on to the engine", copy)):
            bound = partial(read, digests, blocks)
            for row in compare(what, bound, partial(library, best), size, total, args.rounds):
                print(row, flush=True)
                is_met &= row.is_met
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
