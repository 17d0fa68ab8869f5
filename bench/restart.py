"""Warm RAM: how soon a full arena is served again after `kill -9`, and whether all of it is.

python -m bench.restart [--gib 4] [--block-kib 64 2048] [--kills 3]
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.figures import GIB, KIB, MIB, Row
from kvcached import Client, Scope, Unavailable
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
TARGET_SECONDS = 3.0
_CHAIN_BYTES = 8 * MIB
_PATIENCE_SECONDS = 120


class Contents:
    """Chains that fill the arena. Each block is another window on one piece of noise."""

    def __init__(self, total: int, size: int) -> None:
        count, length = total // size, max(1, _CHAIN_BYTES // size)
        self.count, self.size = count, size
        self._noise = memoryview(os.urandom(size + count))
        self._numbers = [range(n, min(n + length, count)) for n in range(0, count, length)]

    def __iter__(self) -> Iterator[tuple[list[bytes], list[memoryview]]]:
        for numbers in self._numbers:
            yield SCOPE.digests(numbers), [self._noise[n : n + self.size] for n in numbers]


def restart(gib: float, size: int, kills: int) -> Iterator[Row]:
    contents = Contents(int(gib * GIB), size)
    with (
        tempfile.TemporaryDirectory(prefix="kvc-", dir="/dev/shm") as folder,
        Daemon(
            ram_path=Path(folder, "arena"), ram_gib=gib, ram_high_watermark=1, ssd_gib=0
        ) as node,
    ):
        cache = node.client(timeout=_PATIENCE_SECONDS)
        for digests, blocks in contents:
            assert cache.put(SCOPE, digests, blocks) == len(digests)
        waits, served = [], []
        for _ in range(kills):
            node.kill()
            started = time.perf_counter()
            node.start(wait=False)
            _await_hit(node, cache, digests[-1], blocks[-1])
            waits.append(time.perf_counter() - started)
            served.append(_count_served(cache, contents))
    what = f"{gib:g} GiB in blocks of {size // KIB} KiB"
    figure = f"{min(served):,} of {contents.count:,}, at worst in {kills} kills"
    yield Row(f"Served after kill -9, {what}", figure, "all", min(served) == contents.count)
    figure = f"median {median(waits):.2f} s of {', '.join(f'{wait:.2f}' for wait in waits)}"
    yield Row(f"First hit, {what}", figure, f"{TARGET_SECONDS:g} s", max(waits) <= TARGET_SECONDS)


def _await_hit(node: Daemon, cache: Client, digest: bytes, block: memoryview) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while node.running and time.monotonic() < deadline:
        try:
            if cache.get([digest]) == [block.tobytes()]:
                return
        except Unavailable:
            pass
        time.sleep(0.01)
    raise RuntimeError(f"the last block was not served:\n{node.log}")


def _count_served(cache: Client, contents: Contents) -> int:
    return sum(
        got == block.tobytes()
        for digests, blocks in contents
        for got, block in zip(cache.get(digests), blocks, strict=True)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--block-kib", type=int, nargs="+", default=[64, 2048])
    parser.add_argument("--kills", type=int, default=3)
    options = parser.parse_args()
    is_met = True
    for kib in options.block_kib:
        for row in restart(options.gib, kib * KIB, options.kills):
            print(row, flush=True)
            is_met &= row.is_met
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
