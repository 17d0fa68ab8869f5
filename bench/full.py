"""What a full cache keeps under bursts, overload and several ranks, in a real daemon.

The disk is throttled, so that a client on few cores can outrun it. The exit status is 1 if a
target is missed.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench import workloads
from bench.figures import GIB, KIB, MIB, Row, fio
from bench.throttle import throttled
from kvcached import Client, Scope
from kvcached.simulator.trace import Trace
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
_BLOCK = memoryview(os.urandom(2 * MIB))
_RAM_BLOCKS = 288
_PIECE_BLOCKS = 32
_MIN_USABLE = 0.97


class Engine:
    """Puts prompts of a third of RAM, in pieces, and never waits for the daemon's evictor."""

    def __init__(self, cache: Client) -> None:
        self._cache = cache
        self._prompts: list[list[bytes]] = []
        self.offered_bytes = 0

    def run(self, seconds: float, bytes_per_second: float, *, in_bursts: bool = False) -> None:
        began = due = time.monotonic()
        while time.monotonic() < began + seconds:
            prompt = SCOPE.digests([len(self._prompts)] * (_RAM_BLOCKS // 3))
            self._prompts.append(prompt)
            for start in range(0, len(prompt), _PIECE_BLOCKS):
                piece, parent = prompt[start : start + _PIECE_BLOCKS], prompt[start - 1]
                self._cache.put(
                    SCOPE, piece, [_BLOCK] * len(piece), parent=parent if start else None
                )
                self.offered_bytes += len(piece) * len(_BLOCK)
                due += len(piece) * len(_BLOCK) / bytes_per_second
                if not in_bursts or piece[-1] == prompt[-1]:
                    time.sleep(max(0, due - time.monotonic()))

    def usable_bytes(self) -> int:
        """What requests would find, whatever the daemon's own figure says."""
        return sum(map(self._cache.match, self._prompts)) * len(_BLOCK)


def daemon_in(folder: Path, policy: str, ssd_bytes: float) -> Daemon:
    ram_gib = _RAM_BLOCKS * len(_BLOCK) / GIB
    return Daemon(parent_dir=folder, policy=policy, ram_gib=ram_gib, ssd_gib=ssd_bytes / GIB)


def bursts(folder: Path, policy: str, disk_rate: float, seconds: float) -> Row:
    room = disk_rate / 2 * seconds + _RAM_BLOCKS * len(_BLOCK)
    with daemon_in(folder, policy, room) as daemon:
        engine = Engine(cache := daemon.client(timeout=60))
        engine.run(seconds, disk_rate / 2, in_bursts=True)
        lost, stats = engine.offered_bytes - engine.usable_bytes(), cache.stats()
    figure = (
        f"{lost / MIB:.0f} of {engine.offered_bytes / MIB:.0f} MiB lost; "
        f"{stats.bytes_written / stats.bytes_put:.2f} bytes written for each put"
    )
    what = f"{policy}: bursts of a third of RAM, at half of the disk's rate"
    return Row(what, figure, "nothing lost", not lost)


def overload(
    folder: Path, policy: str, disk_rate: float, seconds: float, times: float
) -> Iterator[Row]:
    """Both tiers are full before the clock starts."""
    with daemon_in(folder, policy, 4.1 * _RAM_BLOCKS * len(_BLOCK)) as daemon:
        engine = Engine(cache := daemon.client(timeout=60))
        rate = times * disk_rate
        while not cache.stats().ssd_evictions:
            engine.run(0.5, rate)
        before, offered, began = cache.stats(), engine.offered_bytes, time.monotonic()
        engine.run(seconds, rate)
        after, seconds = cache.stats(), time.monotonic() - began
        time.sleep(1)  # The writes in flight end, so that both counts below are of the same blocks.
        usable = engine.usable_bytes() / cache.stats().held_bytes
    reached = (engine.offered_bytes - offered) / seconds / disk_rate
    what = f"{policy}: puts at {reached:.1f} times the disk's rate"
    yield Row(f"{what}, usable bytes", f"{usable:.1%}", "97%", usable >= _MIN_USABLE)
    if times > 1:
        share = (after.bytes_written - before.bytes_written) / seconds / disk_rate
        yield Row(f"{what}, the disk's rate", f"{share:.0%} of fio's", "80%", share >= 0.8)


def ranks(folder: Path, policy: str, requests: int) -> Row:
    trace = workloads.chat(requests)
    one, eight = (_hit_ratio(folder, policy, trace, count) for count in (1, 8))
    figure = f"a hit ratio of {eight:.1%} against {one:.1%}"
    return Row(f"{policy}: eight ranks against one", figure, "2 points", eight > one - 0.02)


def _hit_ratio(folder: Path, policy: str, trace: Trace, count: int) -> float:
    """Ranks take their turns in any order, and a hit is what all of them have."""
    block = bytearray(256 * KIB // count)
    scopes = [Scope(model="m", dtype="", block_size=1, rank=f"{n}/{count}") for n in range(count)]
    gib, dice, hits = trace.unique_blocks * 256 * KIB / GIB / 8, random.Random(0), 0
    with Daemon(parent_dir=folder, policy=policy, ram_gib=gib, ssd_gib=0) as daemon:
        clients = [daemon.client(timeout=60) for _ in scopes]
        for request in trace.requests:
            chains = [scope.digests(request.blocks) for scope in scopes]
            hits += (hit := min(map(clients[0].match, chains)))
            for cache, scope, chain in dice.sample(
                [*zip(clients, scopes, chains, strict=True)], count
            ):
                cache.get_into(chain[:hit], [block] * hit)
                parent, rest = chain[hit - 1] if hit else None, chain[hit:]
                cache.put(scope, rest, [block] * len(rest), parent=parent)
    return hits / trace.total_blocks


def rows(arguments: argparse.Namespace, folder: Path) -> Iterator[Row]:
    policies, seconds = arguments.policies, arguments.seconds
    if "ranks" in arguments.parts:
        yield from (ranks(folder, policy, arguments.requests) for policy in policies)
    if {"bursts", "overload"}.isdisjoint(arguments.parts):
        return
    with throttled([folder], write=arguments.disk_mb_per_sec * 10**6):
        rate = fio(folder, "write", len(_BLOCK), 3 * arguments.disk_mb_per_sec * MIB)
        print(f"fio writes {rate / 1e6:.0f} MB/s", flush=True)
        if "bursts" in arguments.parts:
            yield from (bursts(folder, policy, rate, 2 * seconds) for policy in policies)
        if "overload" in arguments.parts:
            for policy, times in itertools.product(policies, arguments.times):
                yield from overload(folder, policy, rate, seconds, times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, parts = parser.add_argument, ["bursts", "overload", "ranks"]
    add("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--policies", nargs="+", default=["lru", "learned"])
    add("--disk-mb-per-sec", type=int, default=400)
    add("--times", nargs="+", type=float, default=[1, 4, 16], help="puts over the disk's rate")
    add("--seconds", type=float, default=10)
    add("--requests", type=int, default=2000)
    arguments, is_missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        for row in rows(arguments, Path(folder).absolute()):
            print(row, flush=True)
            is_missed |= not row.is_met
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
