"""Churn: clients come, go and die while RAM and the SSD turn over, and the daemon must stay flat.

python -m bench.churn [--minutes 30] [--clients 64] [--policy lru] [--no-ram-path]
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple, NoReturn

from bench.figures import GIB, MIB, Row
from kvcached import Client, FlushError, Unavailable
from kvcached.stats import Stats
from tests.chaos.chains import LAYERS, Chain, content, size_of
from tests.support import Daemon, wait_until
from tests.support.procfs import descriptors, resident_bytes

RAM_BYTES, SSD_BYTES = 64 * MIB, 256 * MIB
# The rule. The first third of a run is for filling the tiers; the other two are compared.
MAX_MEMORY_GROWTH = 0.01
MAX_DESCRIPTOR_GROWTH = 4
MIN_TURNOVERS = 5

_SAMPLE_SECONDS = 1.0
_MEAN_LIFE_SECONDS = 20
_MEAN_PAUSE_SECONDS = 0.55
_MODEL_SECONDS = 60
_WRONG_BYTES = 3


class Sample(NamedTuple):
    memory: int
    """Resident, without the arena."""
    descriptors: int
    clients: int


def engine(uds: Path, seed: float) -> NoReturn:
    """A client's life, in a forked child. It ends by closing, by exiting, or by being killed."""
    rng = random.Random(seed)
    end = time.monotonic() + rng.expovariate(1 / _MEAN_LIFE_SECONDS)
    try:
        cache = Client(uds, timeout=30)
        while time.monotonic() < end:
            with ExitStack() as held, suppress(Unavailable, FlushError):
                _step(cache, rng, held)
                time.sleep(rng.uniform(0, 2 * _MEAN_PAUSE_SECONDS))
                if time.monotonic() > end and rng.random() < 0.5:
                    os.kill(os.getpid(), signal.SIGKILL)
            if rng.random() < 0.02:
                cache.close()
                cache = Client(uds, timeout=30)
        if rng.random() < 0.5:
            cache.close()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _step(cache: Client, rng: random.Random, held: ExitStack) -> None:
    """One call. What it puts on `held` stays open through the client's pause, and its death."""
    # Addresses and models keep changing, so that whatever the daemon keeps for each would show.
    now = time.monotonic()
    model = f"model {int(now / _MODEL_SECONDS) - rng.randrange(2)}"
    chain = Chain.named(model, int(now * 20) - rng.randrange(1200))
    (action,) = rng.choices(
        ["put", "get", "view", "reserve", "gpu", "flush"], [8, 6, 2, 1, 2, 0.02]
    )
    found: Sequence[bytes | memoryview | None] = []
    if action == "put":
        cache.put(*chain, chain.blocks(), LAYERS)
    elif action == "get":
        found = cache.get(chain.digests[: cache.match(chain.digests)])
    elif action == "view":
        found = held.enter_context(cache.view(chain.digests))
    elif action == "reserve":
        held.enter_context(cache.reserve(*chain, list(map(size_of, chain.digests)), LAYERS))
    elif action == "gpu":
        cache.report_gpu(chain.digests)
    else:
        cache.flush()
    for digest, block in zip(chain.digests, found, strict=False):
        if block is not None and bytes(block) != content(digest):
            os._exit(_WRONG_BYTES)


def churn(daemon: Daemon, clients: int, seconds: float) -> tuple[list[Sample], Counter[int]]:
    """Returns the samples, and how many clients ended with each status."""
    rng, samples, endings = random.Random(0), [], Counter[int]()
    living: set[int] = set()
    end = time.monotonic() + seconds
    try:
        while time.monotonic() < end:
            for pid in list(living):
                if (waited := os.waitpid(pid, os.WNOHANG))[0]:
                    living.remove(pid)
                    endings[os.waitstatus_to_exitcode(waited[1])] += 1
            while len(living) < clients:
                seed = rng.random()
                living.add(os.fork() or engine(daemon.uds, seed))
            time.sleep(_SAMPLE_SECONDS)
            connected = _stats(daemon).clients - 1
            memory = resident_bytes(daemon.pid) - RAM_BYTES
            samples.append(Sample(memory, len(descriptors(daemon.pid)), connected))
            if len(samples) % 60 == 0:
                print(f"{memory / MIB:.1f} MiB, {samples[-1].descriptors} descriptors", flush=True)
    finally:
        for pid in living:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return samples, endings


def judge(samples: Sequence[Sample]) -> Iterator[Row]:
    third = len(samples) // 3
    thirds = samples[third : 2 * third], samples[2 * third :]
    before, after = (median(sample.memory for sample in part) for part in thirds)
    figure = f"{before / MIB:.1f} then {after / MIB:.1f} MiB, {after / before - 1:+.2%}"
    is_flat = after <= before * (1 + MAX_MEMORY_GROWTH)
    yield Row("Memory beyond the arena", figure, f"at most +{MAX_MEMORY_GROWTH:.0%}", is_flat)
    before, after = (median(sample.descriptors for sample in part) for part in thirds)
    is_flat = after <= before + MAX_DESCRIPTOR_GROWTH
    yield Row("Descriptors", f"{before:g} then {after:g}", f"+{MAX_DESCRIPTOR_GROWTH}", is_flat)


def _judge_load(stats: Stats, samples: Sequence[Sample], endings: Counter[int]) -> Iterator[Row]:
    failed = endings.total() - endings[0] - endings[-signal.SIGKILL]
    figure = (
        f"{mean(sample.clients for sample in samples):.0f} connected on average; {endings[0]} "
        f"left, {endings[-signal.SIGKILL]} were killed, {failed} failed or read wrong bytes"
    )
    yield Row("Clients", figure, "none fails", not failed)
    ram = stats.ram_evictions / max(1, stats.warm_blocks)
    ssd = stats.ssd_evictions / max(1, stats.cold_blocks)
    figure = f"RAM {ram:.0f} times, SSD {ssd:.0f}; {stats.puts:,} blocks put, {stats.hits:,} read"
    yield Row("Turnover", figure, f"{MIN_TURNOVERS} times", min(ram, ssd) >= MIN_TURNOVERS)


def _judge_rest(daemon: Daemon, descriptors_before: int) -> Row:
    def leftovers() -> list[int]:
        stats = _stats(daemon)
        return [stats.pinned_bytes, stats.reserved_bytes, stats.hot_blocks, stats.clients - 1]

    with suppress(TimeoutError):
        wait_until(lambda: not any(leftovers()), timeout=10)
    left, count = leftovers(), len(descriptors(daemon.pid))
    figure = "{} bytes pinned, {} reserved, {} GPU entries, {} sessions".format(*left)
    figure += f"; {count} descriptors, and {descriptors_before} at the start"
    is_clean = not any(left) and count <= descriptors_before + 2 * MAX_DESCRIPTOR_GROWTH
    return Row("Afterwards", figure, f"none; +{2 * MAX_DESCRIPTOR_GROWTH}", is_clean)


def _stats(daemon: Daemon) -> Stats:
    with Client(daemon.uds, timeout=30) as cache:
        return cache.stats()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--policy", default="lru")
    parser.add_argument("--no-ram-path", action="store_true")
    options = parser.parse_args()
    sizes = {"ram_gib": RAM_BYTES / GIB, "ssd_gib": SSD_BYTES / GIB}
    with tempfile.TemporaryDirectory(prefix="kvc-", dir="/dev/shm") as folder:
        arena = None if options.no_ram_path else Path(folder, "arena")
        with Daemon(ram_path=arena, policy=options.policy, **sizes) as daemon:
            descriptors_before = len(descriptors(daemon.pid))
            samples, endings = churn(daemon, options.clients, 60 * options.minutes)
            rows = [*judge(samples), *_judge_load(_stats(daemon), samples, endings)]
            rows.append(_judge_rest(daemon, descriptors_before))
    print(*rows, sep="\n")
    return not all(row.is_met for row in rows)


if __name__ == "__main__":
    sys.exit(main())
