"""Measures the running daemon against the service levels, with a few blocks of its own."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from statistics import median
from typing import Any, Literal

import attrs
from blake3 import blake3

from kvcached.address import Scope
from kvcached.block import Tier
from kvcached.client import Client
from kvcached.endpoint import Endpoint
from kvcached.errors import InvalidRequest, KvcachedError
from kvcached.stats import SsdState
from kvcached.tools.control import TIMEOUT_SECONDS, Control
from kvcached.tools.disk_limit import bare_drives
from kvcached.tools.link_limit import link_limit
from kvcached.tools.units import size
from kvcached.wire import local

logger = logging.getLogger(__name__)

_LEVEL_BYTES = 8 << 20
RATE_BLOCK_BYTES = 2 << 20
PEER_BLOCK_BYTES = 1 << 20
HIT_RATIO_TARGET = 0.55
_RAM_SHARE = 1 / 8
_MAX_BLOCKS = 128
_MAX_SAMPLES = 200_000
_MIN_SAMPLES = 100
_MIN_RATE_ROUNDS = 3
_LOOKUPS_PER_ROUND = 1024


@attrs.frozen
class Level:
    name: str
    target_seconds: float
    block_bytes: int = 0
    samples: int = 0
    p50_seconds: float | None = None
    p99_seconds: float | None = None
    is_met: bool | None = None
    note: str = ""
    """Which peer, or why it was not measured."""


@attrs.frozen
class Rate:
    """What a tier delivers to one call, beside what its hardware does with nothing in the way."""

    name: str
    block_bytes: int
    bytes_per_sec: int | None = None
    limit_bytes_per_sec: int | None = None
    note: str = ""
    """What the limit is, or why something was not measured."""


class Bench:
    """Every read is checked. No more than `budget_bytes` is stored at a time."""

    def __init__(
        self,
        daemon: Control,
        seconds: float,
        max_bytes: int,
        progress: Callable[[str, float], None],
    ) -> None:
        self._uds = daemon.uds
        self._daemon = daemon
        self._seconds = seconds
        self._progress = progress
        self.status = daemon.status()
        self._stats = self.status["stats"]
        self.budget_bytes = min(max_bytes, int(self._stats["ram_cap_bytes"] * _RAM_SHARE))

    def choose_peer(self, wanted: str | None) -> str | None:
        """The one named, or else the nearest."""
        rows = [row for row in self.status["peers"] if row["state"] == "followed"]
        rows.sort(key=lambda row: row["latency_seconds"] or math.inf)
        names: list[str] = [row["node_id"] for row in rows]
        if wanted is not None and wanted not in names:
            raise InvalidRequest(f"no peer called {wanted!r} answers: `kvcached peers` lists them")
        return wanted or next(iter(names), None)

    def run(self, block_bytes: int, peer: str | None) -> list[Level]:
        ram, ssd = Level("RAM hit", 200e-6, block_bytes), Level("SSD hit", 5e-3, block_bytes)
        remote = Level("peer hit", 12e-3, PEER_BLOCK_BYTES, note=f"from {peer}")
        with Client(self._uds, TIMEOUT_SECONDS) as cache:
            levels = [self._gpu(cache, Level("GPU lookup", 30e-6)), self._reads(cache, ram, None)]
            if self._stats["ssd_cap_bytes"]:
                levels.append(self._reads(cache, ssd, "ssd"))
            else:
                levels.append(attrs.evolve(ssd, note="there is no SSD tier"))
            if peer is None:
                return [*levels, attrs.evolve(remote, note="no peer was used")]
            return [*levels, self._reads(cache, remote, "peer", peer)]

    def rates(self, peer: str | None) -> list[Rate]:
        with Client(self._uds, TIMEOUT_SECONDS) as cache:
            return [*self._ssd_rates(cache), self._peer_rate(cache, peer)]

    def _peer_rate(self, cache: Client, peer: str | None) -> Rate:
        """Each round reads one prefix that only the peer holds."""
        rate = Rate("peer read", RATE_BLOCK_BYTES)
        if peer is None:
            return attrs.evolve(rate, note="no peer was used")
        if not (count := self.budget_bytes // RATE_BLOCK_BYTES):
            note = f"a block is larger than the {size(self.budget_bytes)} it may use"
            return attrs.evolve(rate, note=note)
        scope = self._scope(rate)
        digests = self._digests(scope, count)
        blocks = [blake3(digest).digest(RATE_BLOCK_BYTES) for digest in digests]
        buffers = [bytearray(b"\1") * RATE_BLOCK_BYTES for _ in blocks]

        def read() -> float:
            _send_reports(cache)
            move = local.MoveBenchBlocks(TIMEOUT_SECONDS, digests, "peer", peer)
            self._daemon.call(move, local.Done)
            self._await_listing(digests, peer)
            for buffer in buffers:
                buffer[:8] = bytes(8)
            began = time.perf_counter()
            found = cache.get_into(digests, buffers)
            seconds = time.perf_counter() - began
            _check_read(rate.name, found == count, buffers == blocks)
            return seconds

        with self._removing(cache, digests, peer):
            if cache.put(scope, digests, blocks) < count:
                return attrs.evolve(rate, note="RAM has no room for the blocks; lower --mib")
            read()  # It sends the blocks there, and opens the connections.
            times, started, share = [], time.monotonic(), 0.0
            while share < 1:
                times.append(read())
                spent = (time.monotonic() - started) / self._seconds
                share = min(spent, len(times) / _MIN_RATE_ROUNDS)
                self._progress("measuring the peer's rate", min(share, 1))
        endpoint = next(row["endpoint"] for row in self.status["peers"] if row["node_id"] == peer)
        limit, note = link_limit(Endpoint.parse(endpoint), self._stats["transport_counters"])
        delivered = int(count * RATE_BLOCK_BYTES / median(times))
        return Rate(rate.name, rate.block_bytes, delivered, limit, f"from {peer}; {note}")

    def _ssd_rates(self, cache: Client) -> list[Rate]:
        """Each round stores new blocks and reads them back, and then the bare drives do as much."""
        rates = [Rate(f"SSD {what}", RATE_BLOCK_BYTES) for what in ("write", "read")]
        room = min(self.budget_bytes, self._stats["ssd_cap_bytes"] // 8)
        if not (count := room // RATE_BLOCK_BYTES):
            note = f"a block is larger than the {size(room)} it may use"
            return [attrs.evolve(r, note=note if room else "there is no SSD tier") for r in rates]
        states = self._stats["ssd_drives"]
        folders = [folder for folder in states if states[folder] != SsdState.OUT_OF_SERVICE]
        scope = self._scope(rates[0])
        digests = self._digests(scope, count)
        blocks = [blake3(digest).digest(RATE_BLOCK_BYTES) for digest in digests]
        buffers = [bytearray(b"\1") * RATE_BLOCK_BYTES for _ in blocks]

        def ours() -> tuple[float, float]:
            with self._removing(cache, digests, None):
                if cache.put(scope, digests, blocks) < count:
                    raise KvcachedError("SSD write: RAM has no room for the blocks; lower --mib")
                _send_reports(cache)
                began = time.perf_counter()
                move = local.MoveBenchBlocks(TIMEOUT_SECONDS, digests, "ssd", None)
                self._daemon.call(move, local.Done)
                written = time.perf_counter()
                found = cache.get_into(digests, buffers)
                seconds = written - began, time.perf_counter() - written
                _check_read("SSD read", found == count, buffers == blocks)
                return seconds

        rounds: list[tuple[float, float]] = []
        limits: list[tuple[float, float]] = []
        note = f"O_DIRECT on one file{' on each drive' if len(folders) > 1 else ''}"
        with ExitStack() as stack:
            bare, started, share = None, time.monotonic(), 0.0
            while share < 1:
                rounds.append(ours())
                try:
                    if len(limits) == len(rounds) - 1:
                        bare = bare or stack.enter_context(
                            bare_drives(folders, RATE_BLOCK_BYTES, count)
                        )
                        limits.append((bare.write(), bare.read()))
                except OSError as error:
                    note = f"no limit: {error.strerror} for O_DIRECT in ssd_dir, as this user"
                spent = (time.monotonic() - started) / self._seconds
                share = min(spent, len(rounds) / _MIN_RATE_ROUNDS)
                self._progress("measuring the SSD's rates", min(share, 1))

        def rate(times: list[tuple[float, float]], side: int) -> int | None:
            seconds = [each[side] for each in times]
            return int(count * RATE_BLOCK_BYTES / median(seconds)) if seconds else None

        return [
            Rate(each.name, each.block_bytes, rate(rounds, side), rate(limits, side), note)
            for side, each in enumerate(rates)
        ]

    def _gpu(self, cache: Client, level: Level) -> Level:
        digests = self._digests(self._scope(level), _LOOKUPS_PER_ROUND)
        cache.report_gpu(digests)

        def round_() -> Iterator[float]:
            for digest in digests:
                started = time.perf_counter()
                found = cache.locate([digest])
                yield time.perf_counter() - started
                if found != [Tier.GPU]:
                    raise KvcachedError("the daemon has no room for more GPU entries")

        try:
            return self._measure(level, round_)
        finally:
            cache.drop_gpu(digests)

    def _reads(
        self,
        cache: Client,
        level: Level,
        to: Literal["ssd", "peer"] | None,
        peer: str | None = None,
    ) -> Level:
        room = min(self.budget_bytes, _LEVEL_BYTES)
        if to == "ssd":
            room = min(room, self._stats["ssd_cap_bytes"] // 8)
        if not (count := min(room // level.block_bytes, _MAX_BLOCKS)):
            return attrs.evolve(level, note=f"a block is larger than the {size(room)} it may use")
        scope = self._scope(level)
        digests = self._digests(scope, count)
        blocks = [blake3(digest).digest(level.block_bytes) for digest in digests]
        buffer = bytearray(level.block_bytes)

        def round_() -> Iterator[float]:
            if to:
                _send_reports(cache)
                self._daemon.call(
                    local.MoveBenchBlocks(TIMEOUT_SECONDS, digests, to, peer), local.Done
                )
            if peer:
                self._await_listing(digests, peer)
            for digest, block in zip(digests, blocks, strict=True):
                started = time.perf_counter()
                found = cache.get_into([digest], [buffer])
                yield time.perf_counter() - started
                _check_read(level.name, bool(found), buffer == block)

        with self._removing(cache, digests, peer):
            for digest, block in zip(digests, blocks, strict=True):
                if not cache.put(scope, [digest], [block]):
                    return attrs.evolve(level, note="RAM has no room for the blocks")
            return self._measure(level, round_)

    def _measure(self, level: Level, round_: Callable[[], Iterator[float]]) -> Level:
        list(round_())  # The first one maps pages and opens connections.
        times: list[float] = []
        started, share = time.monotonic(), 0.0
        while share < 1:
            times += round_()
            spent = (time.monotonic() - started) / self._seconds
            share = max(min(spent, len(times) / _MIN_SAMPLES), len(times) / _MAX_SAMPLES)
            self._progress(f"measuring {level.name}", min(share, 1))
        times.sort()
        p50, p99 = (times[math.ceil(part * len(times)) - 1] for part in (0.5, 0.99))
        is_met = p99 < level.target_seconds
        return attrs.evolve(
            level, samples=len(times), p50_seconds=p50, p99_seconds=p99, is_met=is_met
        )

    def _await_listing(self, digests: list[bytes], peer: str) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while set(self._daemon.ask(local.Survey(digests, 0))["sources"]) != {"remote"}:
            if time.monotonic() > deadline:
                raise KvcachedError(
                    f"{peer} does not offer the blocks that it took: lower --mib, or see its log"
                )
            time.sleep(0.01)

    @contextmanager
    def _removing(self, cache: Client, digests: list[bytes], peer: str | None) -> Iterator[None]:
        try:
            yield
        finally:
            try:
                _send_reports(cache)
                # A new connection, because Ctrl-C may have left the other in mid-request.
                with Control([self._uds]) as daemon:
                    removal = local.MoveBenchBlocks(TIMEOUT_SECONDS, digests, "nowhere", peer)
                    daemon.call(removal, local.Done)
            except KvcachedError as error:
                logger.warning(
                    "blocks of %s may remain until evicted: %s", local.BENCH_MODEL, error
                )

    def _scope(self, level: Level | Rate) -> Scope:
        # The same in every run, so that the next one removes what a killed one left.
        fields: dict[str, Any] = {"node": self._stats["node_id"], "size": level.block_bytes}
        return Scope(
            model=local.BENCH_MODEL, dtype="uint8", block_size=1, level=level.name, **fields
        )

    @staticmethod
    def _digests(scope: Scope, count: int) -> list[bytes]:
        return [scope.key_digest(str(number)) for number in range(count)]


def _check_read(name: str, is_found: bool, is_right: bool) -> None:
    if not is_found:
        raise KvcachedError(
            f"{name}: a block went missing; the cache is under heavy load, was cleared, or "
            "another `kvcached bench` is running"
        )
    if not is_right:
        raise KvcachedError(f"{name}: a read returned wrong bytes; report this")


def _send_reports(cache: Client) -> None:
    """The daemon knows the benchmark's reads by their blocks, so it must hear while those exist."""
    with suppress(KvcachedError):
        cache.stats()
