"""RAM hits on a daemon that spills and serves a peer meanwhile, each for another process."""

import itertools
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from bench.figures import KIB, MIB, Row, percentile
from kvcached import Client, Scope
from tests.cluster.helpers import chain, join
from tests.support import Daemon, wait_until

HOT_BLOCKS = 2048
PUT_BYTES_A_SECOND = 200e6
ROUNDS = 5
HITS_A_ROUND = 4 * HOT_BLOCKS
_PAUSE_SECONDS = 0.0001


def put_for_ever(uds: Path) -> None:
    scope, blocks = Scope(model="spilled", dtype="uint8", block_size=1), [os.urandom(MIB)] * 4
    with Client(uds, timeout=60) as cache:
        for first in itertools.count(step=len(blocks)):
            due = time.monotonic() + len(blocks) * MIB / PUT_BYTES_A_SECOND
            cache.put(scope, scope.digests(range(first, first + len(blocks))), blocks)
            time.sleep(max(0, due - time.monotonic()))


def fetch_for_ever(uds: Path, digests: list[bytes]) -> None:
    buffers = [bytearray(MIB)] * len(digests)
    with Client(uds, timeout=60) as cache:
        while True:
            cache.get_into(digests, buffers)


def targets(folder: Path) -> Iterator[Row]:
    with ExitStack() as stack:
        node = stack.enter_context(closing(Daemon(parent_dir=folder, ram_gib=1, ssd_gib=8)))
        peer = stack.enter_context(closing(Daemon(ssd_gib=0)))
        cache, peer_cache = join([node, peer])
        hot = chain("hot", count=HOT_BLOCKS, size=64 * KIB).put(cache)
        # Longer than the peer's RAM, so that every pass fetches it again.
        served = chain("served", count=96, size=MIB).put(cache).seen_by(peer_cache)
        for job, *arguments in (put_for_ever, node.uds), (fetch_for_ever, peer.uds, served.digests):
            load = multiprocessing.get_context("spawn").Process(target=job, args=arguments)
            load.start()
            stack.callback(load.kill)
        wait_until(lambda: cache.get(hot.digests) and cache.stats().spills, "the first spill")
        order, buffers = (
            random.Random(0).sample(range(HOT_BLOCKS), HOT_BLOCKS),
            [bytearray(64 * KIB)],
        )

        def timed_hit(number: int) -> float:
            time.sleep(_PAUSE_SECONDS)
            digests, began = [hot.digests[number]], time.perf_counter()
            found = cache.get_into(digests, buffers)
            seconds = time.perf_counter() - began
            assert found and buffers[0] == hot.blocks[number]
            return seconds * 1e6

        spills, pulled = cache.stats().spills, peer_cache.stats().bytes_pulled
        numbers, began = itertools.cycle(order), time.monotonic()
        rounds = [[timed_hit(next(numbers)) for _ in range(HITS_A_ROUND)] for _ in range(ROUNDS)]
        seconds = time.monotonic() - began
        spill_rate = (cache.stats().spills - spills) * MIB / seconds / 1e6
        serve_rate = (peer_cache.stats().bytes_pulled - pulled) / seconds / 1e6
    times, p99s = list(itertools.chain(*rounds)), [percentile(part, 99) for part in rounds]
    p99 = percentile(times, 99)
    figure = (
        f"{p99:.0f} µs ({min(p99s):.0f}-{max(p99s):.0f}), p50 {median(times):.0f} µs, "
        f"while spilling {spill_rate:.0f} MB/s and serving {serve_rate:.0f} MB/s"
    )
    what = "RAM hit of 64 KiB, p99, while the daemon spills and serves a peer"
    yield Row(what, figure, "200 µs", p99 < 200 and spill_rate > 0 and serve_rate > 0)
