"""How filling the RAM tier scales with the cores: `python -m bench.fill [GIB]`."""

import multiprocessing
import os
import sys
import time
from statistics import median

from bench.figures import GIB, Row
from kvcached.abc import StorageSettings
from kvcached.backends.ram import SharedMemory

ROUNDS = 5
MIN_EFFICIENCY = 0.75


def fill(size: int, cpus: list[int]) -> tuple[float, float]:
    """The seconds, and the CPU seconds, that a new arena takes on these cores."""
    os.sched_setaffinity(0, cpus)
    ram = SharedMemory(StorageSettings(size, None))
    began, cpu_began = time.perf_counter(), time.process_time()
    ram.prefault(lambda _: None)
    taken = time.perf_counter() - began, time.process_time() - cpu_began
    ram.close()
    return taken


def fill_apart(size: int, cpus: list[int]) -> float:
    """The seconds with a process and an arena for each core, which share no lock."""
    os.sched_setaffinity(0, cpus)
    with multiprocessing.Pool(len(cpus)) as pool:
        return max(pool.starmap(fill, [(size // len(cpus) >> 21 << 21, [c]) for c in cpus], 1))[0]


def main(gib: float) -> int:
    size, cpus = int(gib * GIB), sorted(os.sched_getaffinity(0))
    counts = sorted({1 << power for power in range(len(cpus).bit_length())} | {len(cpus)})
    fill(size, cpus)  # A virtual machine's host may have to find the memory first.
    rounds = [[fill(size, cpus[:count]) for count in counts] for _ in range(ROUNDS)]
    medians = [sorted(column)[ROUNDS // 2] for column in zip(*rounds, strict=True)]
    rows = []
    for count, (seconds, cpu_seconds) in zip(counts, medians, strict=True):
        gain, wanted = medians[0][0] / seconds, MIN_EFFICIENCY * count
        figure = f"{gib / seconds:.2f} GiB/s, {cpu_seconds / gib:.2f} CPU s a GiB"
        if count == 1:
            print(f"       fill on one core: {figure}")
            continue
        apart = median(fill_apart(size, cpus[:count]) for _ in range(ROUNDS))
        figure += f", {gain:.2f} times one core; separate processes fill {gib / apart:.2f} GiB/s"
        rows.append(Row(f"fill on {count} cores", figure, f"{wanted:g} times", gain >= wanted))
    print(*rows, sep="\n")
    return not all(row.is_met for row in rows)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 2))
