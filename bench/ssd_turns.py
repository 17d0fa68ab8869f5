"""How long the SSD's background work holds the event loop, in a daemon with many blocks."""

import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic, sleep

from bench.figures import KIB, Row
from bench.watched import long_turns
from kvcached import FlushError, Scope
from kvcached.stats import Stats
from tests.support import Daemon

_SCOPE = Scope(model="new", dtype="uint8", block_size=1)
_CHAIN = 256
_TARGET_SECONDS = 0.01


def rows(daemon: Daemon) -> Iterator[Row]:
    """For a running `watched_daemon` whose SSD is nearly full. It ends up empty."""
    cache = daemon.client(timeout=60)
    cache.flush()  # It waits until the blocks are listed.
    blocks = cache.stats().cold_blocks

    def wait_for(condition: Callable[[Stats], object]) -> None:
        while not condition(cache.stats()):
            sleep(0.1)

    def spill_trim_and_flush() -> None:
        first = 0
        while cache.stats().ssd_evictions < 10_000:
            digests = _SCOPE.digests(range(first, first := first + _CHAIN))
            cache.put(_SCOPE, digests, [bytes(4 * KIB)] * _CHAIN)
            wait_for(lambda stats: stats.ram_used_bytes < 0.95 * stats.ram_cap_bytes)
        cache.flush()

    def rebuild_the_index() -> None:
        shutil.rmtree(daemon.index_dir)
        cache.flush()
        assert cache.stats().index_rebuilds == 1

    def go_out_of_service_and_return() -> None:
        away = daemon.ssd_dir.rename(daemon.folder / "away")
        with suppress(FlushError):
            cache.flush()
        wait_for(lambda stats: not stats.cold_blocks)
        away.rename(daemon.ssd_dir)
        wait_for(lambda stats: stats.ssd_state == "ok")
        cache.flush()

    def expire_everything() -> None:
        daemon.configure(ssd_ttl_secs=1)
        daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda stats: stats.expired and not stats.cold_blocks)

    for job in (
        spill_trim_and_flush,
        rebuild_the_index,
        go_out_of_service_and_return,
        expire_everything,
    ):
        since = monotonic()
        job()
        turns = long_turns(daemon, since)
        longest = max((turn.cpu_seconds for turn in turns), default=0.001)
        on_the_clock = max((turn.seconds for turn in turns), default=0.001)
        figure = (
            f"{longest * 1e3:.1f} ms of CPU time ({on_the_clock * 1e3:.1f} on the clock); "
            f"{sum(turn.cpu_seconds > 0.002 for turn in turns)} turns over 2 ms "
            f"in {monotonic() - since:.0f} s"
        )
        what = f"Longest turn with {blocks:,} blocks, {job.__name__.replace('_', ' ')}"
        yield Row(what, figure, "10 ms", longest < _TARGET_SECONDS)
