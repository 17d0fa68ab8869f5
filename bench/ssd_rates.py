"""Batched SSD reads and spills, through a real daemon and the public client, against fio."""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

from bench.figures import DEPTH, GIB, KIB, MIB, Row, fio
from kvcached import Scope
from kvcached.wire.kvb import file_bytes
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
ROUNDS = 7
_ROUND_BYTES = 512 * MIB
_BATCH_BYTES = 128 * MIB
_NOISE = memoryview(os.urandom(18 * MIB))

Chain = tuple[list[bytes], list[memoryview]]
Rate = Callable[[], float]


def targets(folder: Path, rounds: int = ROUNDS) -> Iterator[Row]:
    """Each round moves 512 MiB, right before or after fio does the same on the same disk.

    fio uses io_uring, O_DIRECT and huge pages, 32 deep, on one file; its reads are random.
    Ours is one `get_into` call from one client, through a RAM tier that is full of other
    blocks, so every block is read, verified and copied, and evicts another. A spill is
    timed from the first put until the evictor is back under its watermark. The figure is the
    median of the rounds' ratios, with their range.
    """
    yield reads(folder, 2 * MIB, 0.9, rounds)
    yield reads(folder, 256 * KIB, 0.9, rounds)
    yield reads(folder, 64 * KIB, 0.75, rounds)
    yield spills(folder, 2 * MIB, 0.9, rounds)
    yield spills(folder, 256 * KIB, 0.9, rounds)


def reads(folder: Path, size: int, target: float, rounds: int) -> Row:
    sets = deque(_chains(size, number) for number in range(2))
    memory = memoryview(bytearray(b"\1") * _ROUND_BYTES)
    buffers = [memory[at : at + size] for at in range(0, _ROUND_BYTES, size)]
    with Daemon(parent_dir=folder, ram_gib=_ROUND_BYTES / GIB, ssd_gib=2) as daemon:
        cache = daemon.client(timeout=60)
        for digests, blocks in sets[0] + sets[1]:
            assert cache.put(SCOPE, digests, blocks) == len(blocks)
            cache.flush()

        def ours() -> float:
            digests = [digest for digests, _ in sets[0] for digest in digests]
            before, start = cache.stats().promotions, perf_counter()
            found = cache.get_into(digests, buffers)
            seconds = perf_counter() - start
            assert found == cache.stats().promotions - before == len(buffers)
            blocks = (block for _, blocks in sets[0] for block in blocks)
            assert all(a.tobytes() == b.tobytes() for a, b in zip(buffers, blocks, strict=True))
            sets.rotate()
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

        # Nothing is removed between rounds: the disk's clean-up would run into the next one.
        def theirs() -> float:
            return fio(Path(tempfile.mkdtemp(dir=daemon.folder)), "write", size, _ROUND_BYTES)

        def file_a_block() -> float:
            count, length = _ROUND_BYTES // size, file_bytes(size)
            files = f"--nrfiles={count} --openfiles={DEPTH} --create_on_open=1 --fallocate=none"
            new = Path(tempfile.mkdtemp(dir=daemon.folder))
            return fio(new, "write", length, count * length, *files.split())

        row = _compare(
            f"Spill of {_named(size)} blocks", ours, theirs, target, rounds, file_a_block
        )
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
    what: str, ours: Rate, theirs: Rate, target: float, rounds: int, alike: Rate | None = None
) -> Row:
    sides = [theirs, ours, *filter(None, [alike])]
    rates: dict[Rate, list[float]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            rates[side].append(side() / 1e9)

    def shares(other: Rate) -> list[float]:
        return [100 * a / b for a, b in zip(rates[ours], rates[other], strict=True)]

    def shown(percents: list[float]) -> str:
        return f"{median(percents):.1f}% ({min(percents):.0f}-{max(percents):.0f})"

    figure = (
        f"{median(rates[ours]):.2f} GB/s, {shown(shares(theirs))} "
        f"of fio's {median(rates[theirs]):.2f}"
    )
    if alike:
        figure += f"; {shown(shares(alike))} of a fio that also writes a file a block"
    return Row(what, figure, f"{target:.0%}", median(shares(theirs)) >= 100 * target)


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
