"""What reads achieved: by tier, by model, and how long they took."""

from bisect import bisect_left
from collections.abc import Sequence

import attrs

from kvcached.abc import Use
from kvcached.block import Tier
from kvcached.core.flat import integers
from kvcached.core.store import Store
from kvcached.stats import Stats

BOUNDS_SECONDS = (
    *(5e-6, 1e-5, 2e-5, 3e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3),
    *(0.012, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0),
)
"""They include the service levels: 30 µs, 200 µs, 5 ms and 12 ms."""
MAX_MODELS = 256


@attrs.define
class Histogram:
    """Durations, counted between `BOUNDS_SECONDS`."""

    counts: list[int] = attrs.field(factory=lambda: [0] * (len(BOUNDS_SECONDS) + 1))
    total_seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        self.total_seconds += seconds


class Usage:
    """A hit counts for the tier that the block had to come from, even if it was prefetched."""

    def __init__(self, store: Store) -> None:
        self._catalog = store.catalog
        self._origins = integers("B", store.catalog.capacity)
        self._store = store
        self.hits = dict.fromkeys((Tier.RAM, Tier.SSD, Tier.REMOTE), 0)
        self.misses = 0
        self.hit_times = {tier: Histogram() for tier in Tier}
        self.miss_times = Histogram()
        self.hits_by_model: dict[str, int] = {}
        """The models read most recently."""

    def follow(self) -> None:
        """Note from now on where blocks come from."""
        self._store.fetch_listeners.append(self._note_origin)
        self._store.use_listeners.append(self._notice_use)

    def record_read(self, run: Sequence[int], hits: int, misses: int, seconds: float) -> None:
        """A client read `hits` blocks, of which `run` are still held. No time is given as 0."""
        origins, slowest = self._origins, Tier.RAM
        self._store.counters.hits += hits
        self._store.counters.misses += misses
        self.hits[Tier.RAM] += hits
        self.misses += misses
        found = bytes(map(origins.__getitem__, dict.fromkeys(run)))
        if found.count(0) < len(found):
            self._note_origin(run, 0)
            for origin in (Tier.SSD, Tier.REMOTE):
                if count := found.count(origin):
                    self.hits[Tier.RAM] -= count
                    self.hits[origin] += count
                    slowest = origin
        if seconds:
            self.record_time(slowest if hits else None, seconds)
        if run:
            model, by_model = self._catalog.scope(run[0]).model, self.hits_by_model
            by_model[model] = by_model.pop(model, 0) + hits
            if len(by_model) > MAX_MODELS:
                del by_model[next(iter(by_model))]

    def record_match(self, hits: int, misses: int) -> None:
        self._store.counters.match_hits += hits
        self._store.counters.match_misses += misses

    def record_time(self, tier: Tier | None, seconds: float) -> None:
        (self.hit_times[tier] if tier else self.miss_times).add(seconds)

    def report(self, stats: Stats) -> None:
        stats.ram_hits, stats.ssd_hits, stats.remote_hits = self.hits.values()
        stats.read_misses = self.misses

    def _note_origin(self, blocks: Sequence[int], origin: int) -> None:
        origins = self._origins
        for block in blocks:
            origins[block] = origin

    def _notice_use(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        if use == Use.PUT:
            self._note_origin(run, 0)
