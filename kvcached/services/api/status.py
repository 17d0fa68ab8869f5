"""One picture of the node, for the status page and the commands. Its tables are bounded."""

import heapq
import secrets
from collections.abc import Callable, Iterable
from importlib.metadata import version
from itertools import islice
from typing import Any

import attrs
import trio

from kvcached.services.cache import BOUNDS_SECONDS, Cache, ModelUsage

MAX_ROWS = 100

Row = dict[str, Any]


class Status:
    """The stats, latencies and tables that operators see."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._version = version("cgn-kvcached")
        self._started = trio.current_time()
        self._run = secrets.token_hex(8)
        self.is_ready = False
        self.tables: dict[str, Callable[[], Iterable[Row]]] = {"models": self._models}
        """Services add theirs. Text in a row may have come from a client or a peer."""

    def snapshot(self) -> Row:
        usage = self._cache.usage
        return {
            "version": self._version,
            "run": self._run,
            "ready": self.is_ready,
            "uptime_seconds": trio.current_time() - self._started,
            "stats": attrs.asdict(self._cache.stats()),
            "latency": {
                "bounds_seconds": BOUNDS_SECONDS,
                "counts": {
                    tier.name.lower(): list(times.counts) for tier, times in usage.hit_times.items()
                },
            },
            **{name: list(islice(rows(), MAX_ROWS)) for name, rows in self.tables.items()},
        }

    def _models(self) -> list[Row]:
        read = self._cache.usage.models
        held = dict.fromkeys(read, 0) | self._cache.catalog.scopes.blocks_by_model
        return [
            {"model": model, "blocks": held[model], **attrs.asdict(read.get(model, ModelUsage()))}
            for model in heapq.nlargest(MAX_ROWS, held, key=held.__getitem__)
        ]
