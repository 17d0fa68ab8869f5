"""The cases of `bench.local` that use the disk. Blocks have 1 MiB."""

import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

from bench.figures import GIB, MIB, Row, fio, percentile
from kvcached import Scope, Tier
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
CHAIN = 64
_NOISE = memoryview(os.urandom(17 * MIB))


def block_of(digest: bytes) -> memoryview:
    """Bytes that differ from block to block and cost nothing to make."""
    return _NOISE[int.from_bytes(digest[:3], "little") :][:MIB]


def chains(count: int, first: int = 0) -> list[list[bytes]]:
    return [SCOPE.digests([number] * CHAIN) for number in range(first, first + count)]


def fio_rate(folder: Path, mode: str) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        rate = fio(Path(name), mode, MIB, GIB)
    os.sync()
    return rate


def put_paced(cache, talks: list[list[bytes]], bytes_per_second: float, batch: int) -> list[float]:
    """Each put's time in microseconds. A late put does not make the next ones hurry for long."""
    times, due, gap = [], perf_counter(), batch * MIB / bytes_per_second
    for digests in talks:
        for first in range(0, CHAIN, batch):
            part, parent = digests[first : first + batch], digests[first - 1] if first else None
            blocks = [block_of(digest) for digest in part]
            time.sleep(max(0, due - perf_counter()))
            start = perf_counter()
            cache.put(SCOPE, part, blocks, parent=parent)
            times.append((perf_counter() - start) * 1e6)
            due = max(due + gap, perf_counter() - 4 * gap)
    return times


def ssd_hits(folder: Path) -> Iterator[Row]:
    talks = chains(16)
    digests = [digest for talk in talks for digest in talk]
    targets = [bytearray(os.urandom(1)) * MIB for _ in digests]
    with Daemon(parent_dir=folder, ram_gib=1.25, ssd_gib=4) as daemon:
        cache = daemon.client()
        for talk in talks:
            cache.put(SCOPE, talk, map(block_of, talk))
        cache.flush()

        def restart_cold() -> None:
            daemon.restart()
            assert cache.locate(digests) == [Tier.SSD] * len(digests)
            time.sleep(0.5)  # The client maps the new arena in the background.

        restart_cold()
        times = []
        for digest in random.Random(0).sample(digests, len(digests)):
            start = perf_counter()
            found = cache.get_into([digest], targets[:1])
            times.append((perf_counter() - start) * 1e3)
            assert found and targets[0] == block_of(digest).tobytes()
        p99 = percentile(times, 99)
        figure = f"p50 {median(times):.2f} ms, p99 {p99:.2f} ms"
        yield Row("SSD hit of 1 MiB", figure, "p99 < 5 ms", p99 < 5)

        ours, theirs = [], []
        for _ in range(3):
            theirs.append(fio_rate(folder, "randread") / 1e9)
            restart_cold()
            start = perf_counter()
            found = cache.get_into(digests, targets)
            ours.append(len(digests) * MIB / (perf_counter() - start) / 1e9)
            assert found == len(digests)
            assert all(a == block_of(b).tobytes() for a, b in zip(targets, digests, strict=True))
    ratio = median(ours) / median(theirs)
    figure = f"{median(ours):.2f} GB/s, {ratio:.0%} of fio's {median(theirs):.2f}"
    yield Row("SSD reads of 1 MiB in batches", figure, "70%", ratio >= 0.7)


def puts_while_spilling(folder: Path) -> Iterator[Row]:
    """The same paced puts into RAM with room, and into RAM at its watermark, in turns."""
    rate, idle, spilling = 200e6, [], []
    with Daemon(parent_dir=folder, ram_gib=1, ssd_gib=8) as daemon:
        cache = daemon.client()
        for _ in range(4):
            cache.clear()
            os.sync()
            spills = cache.stats().spills
            idle += put_paced(cache, chains(7), rate, 1)
            assert cache.stats().spills == spills
            put_paced(cache, chains(8, first=7), 2 * rate, CHAIN)
            spills = cache.stats().spills
            spilling += put_paced(cache, chains(7, first=15), rate, 1)
            assert cache.stats().spills > spills + 6 * CHAIN
    ratio = percentile(spilling, 99) / percentile(idle, 99)
    figure = (
        f"p99 {percentile(spilling, 99):.0f} µs, {ratio:.2f} times the idle "
        f"{percentile(idle, 99):.0f} (p50 {median(spilling):.0f} against {median(idle):.0f})"
    )
    yield Row("Put of 1 MiB while the evictor spills", figure, "2 times", ratio <= 2)


def overflow(folder: Path) -> Iterator[Row]:
    rate, talks = fio_rate(folder, "write") / 2, chains(80)
    with Daemon(parent_dir=folder, ram_gib=0.5, ssd_gib=8) as daemon:
        cache = daemon.client()
        cache.stats()
        time.sleep(0.5)
        start = perf_counter()
        put_paced(cache, talks, rate, 4)
        reached = len(talks) * CHAIN * MIB / (perf_counter() - start)
        intact = sum(
            found == block_of(digest).tobytes()
            for talk in talks
            for digest, found in zip(talk, cache.get(talk), strict=True)
        )
        dropped = cache.stats().dropped
    figure = (
        f"put at {reached / 1e9:.2f} GB/s (half of fio's is {rate / 1e9:.2f}), {dropped} dropped, "
        f"{intact} of {len(talks) * CHAIN} read back"
    )
    is_met = not dropped and intact == len(talks) * CHAIN and reached >= 0.97 * rate
    yield Row("Ten times RAM's size", figure, "none dropped, all read back", is_met)
