"""A daemon that holds a million blocks, beside one that holds 100,000.

Both are full, so every put evicts. Most blocks have 4 KiB, which leaves the bookkeeping bare.
"""

import itertools
import mmap
import random
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median, quantiles
from time import monotonic, perf_counter

from bench.figures import GIB, KIB, Row
from bench.watched import long_turns, watched_daemon
from kvcached import Scope
from tests.support import Daemon

SCOPES = [Scope(model=f"bench-{n}", dtype="uint8", block_size=1) for n in range(2)]
SMALL, LARGE = 100_000, 1_000_000
CHAIN_BLOCKS = 100
PROMPT_BLOCKS = 8000
ROUNDS = 21
_WATERMARK = 0.9
_BLOCK = bytes(range(256)) * 16
_firsts = itertools.count(step=PROMPT_BLOCKS)


class Node:
    def __init__(self, daemon: Daemon, blocks: int) -> None:
        self.daemon = daemon
        self.cache = daemon.client(timeout=60)
        self._blocks = blocks
        self._digests = bytearray()  # Flat, to keep this process's own cache misses out.
        self._pick = random.Random(0)

    def put(self, count: int = CHAIN_BLOCKS) -> float:
        first, scope = next(_firsts) % 2**31, self._pick.choice(SCOPES)
        digests, blocks = scope.digests(range(first, first + count)), [_BLOCK] * count
        began = perf_counter()
        stored = self.cache.put(scope, digests, blocks)
        seconds = perf_counter() - began
        assert stored == count
        self._digests += b"".join(digests)
        return seconds

    def fill(self) -> float:
        """Returns the resident bytes that each block added, the shared table's included."""
        empty = self._resident()
        while not self.cache.stats().ram_evictions:
            for _ in range(self._blocks // CHAIN_BLOCKS // 100):
                self.put()
        held = self.cache.stats().warm_blocks
        assert held >= self._blocks
        return (self._resident() - empty) / held

    def puts(self) -> float:
        return median(self.put() for _ in range(30))

    def hits(self) -> float:
        buffers, times = [bytearray(len(_BLOCK))], []
        for _ in range(2000):
            # The newer half is sure to be held.
            end = len(self._digests) - 32 * self._pick.randrange(self._blocks // 2)
            digests = [bytes(self._digests[end - 32 : end])]
            began = perf_counter()
            found = self.cache.get_into(digests, buffers)
            times.append(perf_counter() - began)
            assert found and buffers[0] == _BLOCK
        self.cache.stats()  # The daemon finishes with the reports before the next timing.
        return median(times)

    def do_the_long_jobs(self) -> None:
        for _ in range(10):
            self.put(PROMPT_BLOCKS)
            prompt = [bytes(self._digests[-32 * n :][:32]) for n in range(PROMPT_BLOCKS, 0, -1)]
            assert self.cache.match(prompt) == PROMPT_BLOCKS
            assert self.cache.get(prompt) == [_BLOCK] * PROMPT_BLOCKS
        for route in ("metrics", "status.json"):
            urllib.request.urlopen(f"http://{self.daemon.admin_listen}/{route}").close()
        assert self.cache.clear(SCOPES[0].model) > self._blocks // 3

    def _resident(self) -> int:
        self.cache.stats()
        return int(Path(f"/proc/{self.daemon.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE


def targets(folder: Path) -> Iterator[Row]:
    def daemon(blocks: int) -> Daemon:
        ram_gib = 1.03 * blocks * 4 * KIB / _WATERMARK / GIB
        return watched_daemon(
            parent_dir=folder, ram_gib=ram_gib, ram_high_watermark=_WATERMARK, ssd_gib=0
        )

    with daemon(SMALL) as small_daemon, daemon(LARGE) as large_daemon:
        small, large, since = Node(small_daemon, SMALL), Node(large_daemon, LARGE), monotonic()
        small.fill()
        each = large.fill()
        yield _compare("hit of 4 KiB", small.hits, large.hits)
        yield _compare(f"put of {CHAIN_BLOCKS} blocks", small.puts, large.puts)
        large.do_the_long_jobs()
        turns = long_turns(large_daemon, since)
    longest, over = max(turns), sum(turn.seconds > 0.01 for turn in turns)
    figure = (
        f"{longest.seconds * 1e3:.1f} ms, and {max(t.cpu_seconds for t in turns) * 1e3:.1f} ms of "
        f"CPU time; turns over 10 ms: {over}"
    )
    yield Row("A million blocks: longest turn of the event loop", figure, "10 ms", not over)
    yield Row("A million blocks: memory a block", f"{each:.0f} bytes", "300 bytes", each <= 300)


def _compare(what: str, small: Callable[[], float], large: Callable[[], float]) -> Row:
    pairs = [(small(), large()) for _ in range(ROUNDS)]
    low, ratio, high = quantiles(many / few for few, many in pairs)
    few, many = (1e6 * median(column) for column in zip(*pairs, strict=True))
    figure = f"{many:.1f} µs against {few:.1f}: {ratio:.2f} times ({low:.2f}-{high:.2f})"
    return Row(f"A million blocks against 100,000: {what}", figure, "1.2 times", ratio <= 1.2)
