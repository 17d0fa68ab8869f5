"""The event loop's CPU time for each block that passes through the SSD, against a copy of it."""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np

from bench.figures import GIB, KIB, MIB, Row
from kvcached import Scope
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
TARGETS = {2 * MIB: 0.25, 256 * KIB: 0.5}
_PROMPT_BYTES = 256 * MIB
_PROMPTS_PER_ROUND = 3
_RAM_BYTES, _SSD_BYTES = 640 * MIB, 3 * GIB
# The next put waits until no more of RAM than this is unsaved, so that every block is written.
_UNSAVED_FRACTION = 0.58


def rows(folder: Path, size: int, rounds: int, **settings: object) -> Iterator[Row]:
    """Both tiers are full, so each block also evicts one, and a put has a file deleted.

    A prompt is 256 MiB, in one call. A copy is NumPy's, between buffers too large for any cache.
    """
    blocks = _PROMPT_BYTES // size
    source, target = np.ones((2, blocks, size), np.uint8)
    numbers, prompts = count(), []
    gibs = {"ram_gib": _RAM_BYTES / GIB, "ssd_gib": _SSD_BYTES / GIB}
    with Daemon(parent_dir=folder, **gibs, **settings) as daemon:
        cache = daemon.client(timeout=60)

        def is_written() -> bool:
            time.sleep(0.15)
            stats = cache.stats()
            return (
                stats.puts - stats.spills - stats.dropped
            ) * size < _UNSAVED_FRACTION * _RAM_BYTES

        def put() -> int:
            before = cache.stats().spills
            for _ in range(_PROMPTS_PER_ROUND):
                prompts.append(SCOPE.digests([next(numbers)] * blocks))
                assert cache.put(SCOPE, prompts[-1], list(source)) == blocks
                while not is_written():
                    pass
            return cache.stats().spills - before

        def read() -> int:
            before = cache.stats().promotions
            for digests in prompts[-2 * _PROMPTS_PER_ROUND :]:
                assert cache.get_into(digests, list(target)) == blocks
            return cache.stats().promotions - before

        def copy_seconds() -> float:
            began = time.thread_time()
            for one, other in zip(source, target, strict=True):
                np.copyto(other, one)
            return (time.thread_time() - began) / blocks

        def measure(what: str, work: Callable[[], int]) -> Row:
            costs, others, copies = [], [], []
            for _ in range(rounds):
                loop, total = _cpu_seconds(daemon.pid)
                moved = work()
                loop_after, total_after = _cpu_seconds(daemon.pid)
                costs.append((loop_after - loop) / moved)
                others.append((total_after - total) / moved - costs[-1])
                copies.append(copy_seconds())
            cost, copy = median(costs), median(copies)
            figure = (
                f"{cost * 1e6:.0f} µs, {cost / copy:.2f} of a copy's {copy * 1e6:.0f}; "
                f"other threads {median(others) * 1e6:.0f} µs"
            )
            name = f"Loop time for a block of {size // KIB} KiB, {what}"
            return Row(name, figure, f"{TARGETS[size]}", cost / copy <= TARGETS[size])

        while not cache.stats().ssd_evictions:
            put()
        yield measure("put and written", put)
        cache.flush()
        prompts[:] = [digests for digests in prompts if cache.match(digests) == blocks]
        read()
        yield measure("read from the SSD", read)


def _cpu_seconds(pid: int) -> tuple[float, float]:
    """The main thread's, and the whole process's."""
    loop = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return loop, time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes the clock.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for size in TARGETS:
        for row in rows(arguments.dir, size, arguments.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
