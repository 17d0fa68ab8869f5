"""How long a real daemon takes from its launch to its first answer, with many blocks on the SSD.

The files are real, hold 4 KiB each in chains of 64, and are in the page cache.
"""

import argparse
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

from bench.figures import GIB, KIB, Row
from kvcached import Scope
from kvcached.abc import Address, BlockMeta, checksum
from kvcached.backends.ssd.folder import Folder
from kvcached.wire.kvb import file_bytes, pack_header
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
CHAIN = 64
BLOCK_BYTES = 4 * KIB
_TARGET_SECONDS = 5
# "Linear" allows this much more time a block, for the processor's caches.
_LINEAR = 1.2


def chain(number: int) -> list[bytes]:
    return SCOPE.digests([number] * CHAIN)


def content(digest: bytes) -> bytes:
    return digest * (BLOCK_BYTES // len(digest))


def write_files(folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    files, now_ns = Folder(folder), time.time_ns()
    for first in range(0, count, CHAIN):
        parent = None
        for digest in chain(first // CHAIN)[: count - first]:
            address, data = Address(digest), content(digest)
            meta = BlockMeta(address, 1, len(data), checksum(data), parent, SCOPE, now_ns)
            fd = os.open(files.file(address, 0), os.O_WRONLY | os.O_CREAT, 0o600)
            os.write(fd, pack_header(meta) + data)
            os.close(fd)
            parent = digest


def timed_start(daemon: Daemon, count: int) -> float:
    start = time.perf_counter()
    daemon.start(wait=False)
    while not Path(f"{daemon.uds}.shm").exists():
        assert daemon.running, daemon.log
        time.sleep(0.01)
    daemon.wait_ready()
    seconds = time.perf_counter() - start
    with daemon.client(timeout=60) as cache:
        assert cache.stats().cold_blocks == count
        if count:
            assert cache.get(chain(0)) == list(map(content, chain(0)))
        cache.flush()  # It waits for the index to be rebuilt.
    assert daemon.stop() == 0
    return seconds


def rows(folder: Path, counts: list[int], rounds: int) -> Iterator[Row]:
    first: dict[str, float] = {}
    for count in counts:
        ssd_gib = 1.1 * count * file_bytes(BLOCK_BYTES) / GIB
        with closing(Daemon(parent_dir=folder, ssd_gib=ssd_gib)) as daemon:
            empty = median(timed_start(daemon, 0) for _ in range(rounds))
            write_files(daemon.ssd_dir, count)
            os.sync()
            times: dict[str, list[float]] = {"index lost": [], "index kept": []}
            for _ in range(rounds):
                shutil.rmtree(daemon.index_dir)
                for each in times.values():
                    each.append(timed_start(daemon, count))
        for case, each in times.items():
            seconds = median(each)
            cost = (seconds - empty) / count
            figure = (
                f"{seconds:.2f} s ({min(each):.2f} to {max(each):.2f}): {empty:.2f} s when empty, "
                f"and {cost * 1e6:.1f} µs a block"
            )
            if count == counts[0]:
                first[case], target = cost, f"{_TARGET_SECONDS} s"
                is_met = seconds < _TARGET_SECONDS
            else:
                target, is_met = "linear", cost <= _LINEAR * first[case]
            yield Row(f"Start-up with {count:,} blocks, {case}", figure, target, is_met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for row in rows(arguments.dir, arguments.counts, arguments.rounds):
        print(row, flush=True)


if __name__ == "__main__":
    main()
