"""How long a real daemon takes from its launch to its first hit, and to list a large SSD.

The files are real, in chains of 64, and each holds 4 KiB of zeros as a hole. As after a restart of
the daemon, the kernel has none of their contents cached, and as many inodes as it will keep.
"""

import argparse
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import ssd_turns
from bench.figures import GIB, KIB, Row
from bench.watched import watched_daemon
from kvcached import Scope
from kvcached.abc import Address, BlockMeta, checksum
from kvcached.backends.ssd.folder import Folder
from kvcached.wire.kvb import file_bytes, pack_header
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
_PROBES = Scope(model="probes", dtype="uint8", block_size=1)
CHAIN = 64
BLOCK_BYTES = 4 * KIB
_CONTENT = bytes(BLOCK_BYTES)
_SERVING_SECONDS, _LISTED_SECONDS = 2, 15
_MANY = 1_000_000
# "Linear" allows this much more time a block, for the processor's caches.
_LINEAR = 1.2


def chain(number: int) -> list[bytes]:
    return SCOPE.digests([number] * CHAIN)


def write_files(folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    files, now_ns = Folder(folder), time.time_ns()
    for first in range(0, count, CHAIN):
        parent = None
        for digest in chain(first // CHAIN)[: count - first]:
            address = Address(digest)
            meta = BlockMeta(address, 1, BLOCK_BYTES, checksum(_CONTENT), parent, SCOPE, now_ns)
            fd = os.open(files.file(address, 0), os.O_WRONLY | os.O_CREAT, 0o600)
            os.write(fd, pack_header(meta))
            os.ftruncate(fd, file_bytes(BLOCK_BYTES))
            os.close(fd)
            parent = digest


def drop_from_page_cache(folder: Path) -> None:
    """Opening each file also brings its inode back, if the kernel had let go of it."""
    for path in Folder(folder).block_paths():
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


class Start(NamedTuple):
    serving_seconds: float
    """Until a put, and a hit on it."""
    seconds: float
    """Until every block is listed."""
    cpu_seconds: float
    longest_put_seconds: float


def start_patiently(daemon: Daemon) -> None:
    daemon.start(wait=False)
    while not Path(f"{daemon.uds}.shm").exists():
        assert daemon.running, daemon.log
        time.sleep(0.01)
    daemon.wait_ready()


def timed_start(daemon: Daemon, count: int) -> Start:
    began, puts = time.perf_counter(), []
    start_patiently(daemon)
    with daemon.client(timeout=60) as cache:

        def put_and_hit() -> float:
            digests, before = _PROBES.digests([len(puts)]), time.perf_counter()
            assert cache.put(_PROBES, digests, [b"new"]) == 1 and cache.get(digests) == [b"new"]
            puts.append(time.perf_counter() - before)
            return time.perf_counter() - began

        serving_seconds = put_and_hit()
        while cache.stats().ssd_state == "listing":
            time.sleep(0.05)
            put_and_hit()
        seconds = time.perf_counter() - began
        cpu_seconds = int(Path(f"/proc/{daemon.pid}/schedstat").read_text().split()[0]) / 1e9
        assert cache.stats().cold_blocks == count
        if count:
            assert cache.get(chain(0)) == [_CONTENT] * CHAIN
        cache.clear(_PROBES.model)
        cache.flush()  # It waits for the index to be rebuilt.
    assert daemon.stop() == 0
    return Start(serving_seconds, seconds, cpu_seconds, max(puts))


def rows(folder: Path, counts: list[int], rounds: int) -> Iterator[Row]:
    first_costs: dict[str, float] = {}
    for count in counts:
        ssd_gib = 1.02 * count * file_bytes(BLOCK_BYTES) / GIB
        with closing(watched_daemon(parent_dir=folder, ssd_gib=ssd_gib)) as daemon:
            empty = _middle([timed_start(daemon, 0) for _ in range(rounds)])
            write_files(daemon.ssd_dir, count)
            os.sync()
            starts: dict[str, list[Start]] = {"index lost": [], "index kept": []}
            for _ in range(rounds):
                shutil.rmtree(daemon.index_dir)
                for each in starts.values():
                    drop_from_page_cache(daemon.ssd_dir)
                    each.append(timed_start(daemon, count))
            for case, each in starts.items():
                start, what = _middle(each), f"Start-up with {count:,} blocks, {case}"
                figure = (
                    f"{start.serving_seconds:.1f} s, against {empty.serving_seconds:.1f} when "
                    f"empty; no put then took over {start.longest_put_seconds * 1e3:.0f} ms"
                )
                is_met = start.serving_seconds < _SERVING_SECONDS
                yield Row(f"{what}: RAM hits and puts", figure, f"{_SERVING_SECONDS} s", is_met)
                cost = (start.cpu_seconds - empty.cpu_seconds) / count
                figure = f"{start.seconds:.1f} s; {cost * 1e6:.1f} µs of the loop's time a block"
                target, is_met = f"{_LISTED_SECONDS} s", start.seconds < _LISTED_SECONDS
                if first_costs.setdefault(case, cost) != cost and case == "index lost":
                    target, is_met = "linear", cost <= _LINEAR * first_costs[case]
                yield Row(f"{what}: all listed", figure, target, is_met)
            if count >= _MANY:
                start_patiently(daemon)
                yield from ssd_turns.rows(daemon)


def _middle(starts: list[Start]) -> Start:
    return Start(*map(median, zip(*starts, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100_000, _MANY])
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for row in rows(arguments.dir, arguments.counts, arguments.rounds):
        print(row, flush=True)


if __name__ == "__main__":
    main()
