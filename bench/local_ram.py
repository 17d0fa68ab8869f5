"""The cases of `bench.local` that do not touch the disk."""

import mmap
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

from bench.figures import GIB, KIB, MIB, Row, percentile
from kvcached import Scope, Tier
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)


def gpu_lookup(folder: Path) -> Iterator[Row]:
    with Daemon(parent_dir=folder) as daemon:
        cache, digests, times = daemon.client(), SCOPE.digests(range(100_000)), []
        cache.report_gpu(digests)
        for digest in random.Random(0).choices(digests, k=50_000):
            start = perf_counter()
            tiers = cache.locate([digest])
            times.append((perf_counter() - start) * 1e6)
            assert tiers == [Tier.GPU]
    p50, p99 = median(times), percentile(times, 99)
    yield Row(
        "GPU residency lookup", f"p50 {p50:.1f} µs, p99 {p99:.1f} µs", "p99 < 30 µs", p99 < 30
    )


def daemon_memory(folder: Path, count: int = 500_000) -> Iterator[Row]:
    """Resident memory less the arena. The shared table counts."""
    with Daemon(parent_dir=folder, ram_gib=1.15 * count * 4 * KIB / GIB, ssd_gib=64) as daemon:
        cache = daemon.client(timeout=30)

        def beyond_arena() -> int:
            pages = int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[1])
            return pages * mmap.PAGESIZE - cache.stats().ram_cap_bytes

        empty = beyond_arena()
        for first in range(0, count, 100):
            digests = SCOPE.digests(range(first, first + 100))
            assert cache.put(SCOPE, digests, [bytes(4 * KIB)] * 100) == 100
        full, allowed = beyond_arena(), 150 * MIB + 400 * count
    figure = (
        f"{empty / MIB:.0f} MiB empty, {full / MIB:.0f} MiB with {count:,} blocks "
        f"({(full - empty) / count:.0f} bytes each)"
    )
    target = f"150 MiB plus 400 bytes a block, so {allowed / MIB:.0f} MiB"
    yield Row(
        "Daemon memory beyond the arena", figure, target, full <= allowed and empty <= 150 * MIB
    )
