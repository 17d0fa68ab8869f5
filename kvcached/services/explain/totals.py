"""Tokens and prefill time saved, by model, tenant and engine."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import attrs

from kvcached.address import Scope
from kvcached.logs import printable

MAX_SERIES = 256
MAX_LABEL_CHARACTERS = 128
_IDLE_SECONDS = 3600.0
_LATER_RANK = re.compile("[1-9]")


class Labels(NamedTuple):
    model: str
    tenant: str
    engine: str


OVERFLOW = Labels("(other)", "(other)", "(other)")


@attrs.define
class Tally:
    """Tokens of prompts. Each is held by the engine itself, a hit or a miss."""

    engine_tokens: int = 0
    hit_tokens: int = 0
    miss_tokens: int = 0
    tokens_saved: int = 0
    """The same as `hit_tokens` for a named engine. For another client, those that it read."""
    prefill_seconds_saved: float = 0.0

    def add(self, other: "Tally") -> None:
        for name in attrs.fields_dict(Tally):
            setattr(self, name, getattr(self, name) + getattr(other, name))


@attrs.define
class Series:
    tally: Tally = attrs.field(factory=Tally)
    used_at: float = 0.0
    tokens_per_second: float = 0.0
    unpriced_tokens: int = 0
    """Saved before the engine had measured its rate."""

    def save(self, tokens: int, tokens_per_second: float) -> None:
        self.tally.tokens_saved += tokens
        self.unpriced_tokens += tokens
        self.tokens_per_second = tokens_per_second or self.tokens_per_second
        if self.tokens_per_second:
            # No engine is slower, and a sum that became infinite would stay so.
            seconds = self.unpriced_tokens / max(self.tokens_per_second, 1e-3)
            self.tally.prefill_seconds_saved += seconds
            self.unpriced_tokens = 0


class Totals:
    """At most `MAX_SERIES` sets of labels. Idle ones give way, or new ones share `OVERFLOW`."""

    def __init__(self) -> None:
        self._series: dict[Labels, Series] = {}
        self._retired = Tally()
        self._none_idle_until = 0.0

    def __iter__(self) -> Iterator[tuple[Labels, Tally]]:
        return ((labels, series.tally) for labels, series in self._series.items())

    def of(self, labels: Labels, now: float) -> Series:
        if (series := self._series.get(labels)) is None:
            if len(self._series) >= MAX_SERIES and now >= self._none_idle_until:
                self._retire_idle(now)
            has_room = len(self._series) < MAX_SERIES
            series = self._series.setdefault(labels if has_room else OVERFLOW, Series())
        series.used_at = now
        return series

    def sum(self) -> Tally:
        total = attrs.evolve(self._retired)
        for series in self._series.values():
            total.add(series.tally)
        return total

    def _retire_idle(self, now: float) -> None:
        self._none_idle_until = now + _IDLE_SECONDS / 60
        for labels, series in list(self._series.items()):
            if now - series.used_at > _IDLE_SECONDS:
                self._retired.add(self._series.pop(labels).tally)


@lru_cache(maxsize=1024)
def labels_of(scope: Scope | None, engine: str) -> Labels:
    fields = scope.fields if scope else {}
    return Labels(label(fields.get("model", "")), label(fields.get("tenant", "")), engine)


def label(text: str) -> str:
    """Cut at the front, since a model's path says most at its end.

    A line break is escaped, or Prometheus's `.*` would pass the series over.
    """
    text = printable(text)
    return text if len(text) <= MAX_LABEL_CHARACTERS else "…" + text[1 - MAX_LABEL_CHARACTERS :]


@lru_cache(maxsize=1024)
def is_first_rank(scope: Scope) -> bool:
    """Whatever the engine calls it: "0", or "tp0 pp0 cp0"."""
    return not _LATER_RANK.search(scope.fields.get("rank", ""))
