"""One picture of the node, for the status page and the commands. Its tables are bounded."""

import heapq
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from importlib.metadata import version
from itertools import islice
from typing import Any

import attrs
import trio

from kvcached.services.cache import BOUNDS_SECONDS, Cache, label
from kvcached.wire import local

MAX_ROWS = 100
_RECENT_REQUESTS = 15

Row = dict[str, Any]


class Status:
    """The stats, latencies and tables that operators see."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._version = version("cgn-kvcached")
        self._started = trio.current_time()
        self._run = secrets.token_hex(8)
        self.is_ready = False
        self.tables: dict[str, Callable[[], Iterable[Row]]] = {
            "models": self._models,
            "engines": self._engines,
            "causes": self._causes,
            "requests": self._requests,
            "curve": self._curve,
        }
        """Services add theirs. Text in a row may have come from a client or a peer."""

    def snapshot(self) -> Row:
        return {
            "version": self._version,
            "ready": self.is_ready,
            **self.counters(),
            **{name: list(islice(rows(), MAX_ROWS)) for name, rows in self.tables.items()},
        }

    def counters(self) -> Row:
        """The part of a snapshot that charts are drawn from."""
        usage = self._cache.usage
        return {
            "run": self._run,
            "uptime_seconds": trio.current_time() - self._started,
            "stats": attrs.asdict(self._cache.stats()),
            "latency": {
                "bounds_seconds": BOUNDS_SECONDS,
                "counts": {
                    tier.name.lower(): list(times.counts) for tier, times in usage.hit_times.items()
                },
            },
        }

    def _models(self) -> list[Row]:
        read = self._cache.usage.hits_by_model
        saved: Counter[str] = Counter()
        for labels, tally in self._cache.explainer.totals:
            saved[labels.model] += tally.tokens_saved
        held = dict.fromkeys(read, 0) | self._cache.catalog.scopes.blocks_by_model
        return [
            {
                "model": model,
                "blocks": held[model],
                "hits": read.get(model, 0),
                "tokens_saved": saved[label(model)],
            }
            for model in heapq.nlargest(MAX_ROWS, held, key=held.__getitem__)
        ]

    def _engines(self) -> list[Row]:
        totals = self._cache.explainer.totals
        busiest = sorted(totals, key=lambda each: -each[1].hit_tokens - each[1].miss_tokens)
        return [labels._asdict() | attrs.asdict(tally) for labels, tally in busiest[:MAX_ROWS]]

    def _causes(self) -> list[Row]:
        records = self._cache.explainer.records
        tokens = records.tokens_by_cause
        return [
            {"cause": cause.value, "requests": requests, "tokens": tokens[cause]}
            for cause in sorted(tokens, key=tokens.__getitem__, reverse=True)
            if (requests := records.requests_by_cause[cause])
        ]

    def _requests(self) -> list[Row]:
        records = self._cache.explainer.records.latest(local.GetRequests())
        return [each.row(trio.current_time()) for each in islice(records, _RECENT_REQUESTS)]

    def _curve(self) -> list[Row]:
        return [each._asdict() for each in self._cache.explainer.curve.points(trio.current_time())]
