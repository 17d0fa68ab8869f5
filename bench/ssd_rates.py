"""Batched SSD reads and spills, through a real daemon and the public client, against fio."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

from bench.figures import GIB, KIB, MIB, Row, fio
from kvcached import Scope
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
ROUNDS = 7
_ROUND_BYTES = 512 * MIB
_BATCH_BYTES = 128 * MIB
_NOISE = memoryview(os.urandom(18 * MIB))

Chain = tuple[list[bytes], list[memoryview]]


def targets(folder: Path, rounds: int = ROUNDS) -> Iterator[Row]:
    """Each round moves 512 MiB, right before or after fio does the same on the same disk.

    fio uses io_uring and O_DIRECT, 32 deep, on one file, with random reads and sequential writes.
    Reads are `get_into` calls of 128 MiB from one client, through a RAM tier that is full and half
    the data's size, so every block is read, verified and copied, and evicts another. A spill is
    timed from the first put until the evictor is back under its watermark. The figure is the
    median of the rounds' ratios, with their range.
    """
    yield reads(folder, 2 * MIB, 0.9, rounds)
    yield reads(folder, 64 * KIB, 0.75, rounds)
    yield spills(folder, 2 * MIB, 0.8, rounds)


def reads(folder: Path, size: int, target: float, rounds: int) -> Row:
    chains = _chains(size, 0)
    memory = memoryview(bytearray(b"\1") * _ROUND_BYTES)
    buffers = [memory[at : at + size] for at in range(0, _ROUND_BYTES, size)]
    step, ram_gib = _BATCH_BYTES // size, _ROUND_BYTES / 2 / GIB
    with Daemon(parent_dir=folder, ram_gib=ram_gib, ssd_gib=2) as daemon:
        cache = daemon.client(timeout=60)
        for chain in chains:
            assert cache.put(SCOPE, *chain) == step
            cache.flush()

        def ours() -> float:
            before, start = cache.stats().promotions, perf_counter()
            found = [
                cache.get_into(digests, buffers[n * step : (n + 1) * step])
                for n, (digests, _) in enumerate(chains)
            ]
            seconds = perf_counter() - start
            assert sum(found) == cache.stats().promotions - before == len(buffers)
            blocks = (block for _, blocks in chains for block in blocks)
            for buffer, block in zip(buffers, blocks, strict=True):
                assert buffer.tobytes() == block.tobytes()
                buffer[:8] = bytes(8)
            return _ROUND_BYTES / seconds

        def theirs() -> float:
            return fio(daemon.folder, "randread", size, _ROUND_BYTES)

        fio(daemon.folder, "write", 2 * MIB, _ROUND_BYTES, "--end_fsync=1")
        return _compare(f"SSD reads of {_named(size)} in batches", ours, theirs, target, rounds)


def spills(folder: Path, size: int, target: float, rounds: int) -> Row:
    # RAM can hold a whole round, so puts run ahead of the evictor and never drop a block.
    ram_bytes, watermark = _ROUND_BYTES + 64 * MIB, 0.05
    with Daemon(
        parent_dir=folder,
        ram_gib=ram_bytes / GIB,
        ssd_gib=(rounds + 2) * ram_bytes / GIB,
        ram_high_watermark=watermark,
    ) as daemon:
        cache, done = daemon.client(timeout=60), []

        def ours() -> float:
            done.append(chains := _chains(size, len(done)))
            before, start = cache.stats().spills, perf_counter()
            for chain in chains:
                cache.put(SCOPE, *chain)
            while (stats := cache.stats()).ram_used_bytes > watermark * ram_bytes:
                time.sleep(0.005)
            seconds = perf_counter() - start
            assert not stats.dropped and not stats.write_failures
            return (stats.spills - before) * size / seconds

        def theirs() -> float:
            # Nothing is removed between rounds: the disk's clean-up would run into the next one.
            return fio(Path(tempfile.mkdtemp(dir=daemon.folder)), "write", size, _ROUND_BYTES)

        row = _compare(f"Spill of {_named(size)} blocks", ours, theirs, target, rounds)
        for digests, blocks in (chain for chains in done for chain in chains):
            assert cache.get(digests) == [block.tobytes() for block in blocks]
    return row


def _chains(size: int, number: int) -> list[Chain]:
    """A round's data, whose bytes differ from block to block and cost nothing to make."""
    chains = []
    for part in range(_ROUND_BYTES // _BATCH_BYTES):
        digests = SCOPE.digests([100 * number + part] * (_BATCH_BYTES // size))
        starts = (int.from_bytes(digest[:3], "little") for digest in digests)
        chains.append((digests, [_NOISE[start : start + size] for start in starts]))
    return chains


def _compare(
    what: str, ours: Callable[[], float], theirs: Callable[[], float], target: float, rounds: int
) -> Row:
    rates: dict[Callable[[], float], list[float]] = {ours: [], theirs: []}
    for number in range(rounds):
        for side in (ours, theirs) if number % 2 else (theirs, ours):
            rates[side].append(side() / 1e9)
    ratios = [100 * a / b for a, b in zip(*rates.values(), strict=True)]
    figure = (
        f"{median(rates[ours]):.2f} GB/s, {median(ratios):.0f}% "
        f"({min(ratios):.0f}-{max(ratios):.0f}) of fio's {median(rates[theirs]):.2f}"
    )
    return Row(what, figure, f"{target:.0%}", median(ratios) >= 100 * target)


def _named(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    for row in targets(arguments.dir, arguments.rounds):
        print(row, flush=True)


if __name__ == "__main__":
    main()
