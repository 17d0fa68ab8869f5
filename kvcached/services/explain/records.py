"""The latest looked-up requests. A record holds counts and names, and no token or digest."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvcached.services.explain.causes import Finding
from kvcached.services.explain.totals import Labels, label
from kvcached.stats import Cause
from kvcached.wire import local

MAX_KEPT_RECORDS = 10_000


class Record(NamedTuple):
    id: str
    labels: Labels
    when: float
    tokens: int
    engine_tokens: int
    matched_tokens: int
    loaded_tokens: int | None
    """None for a client that reports no requests."""
    tier_tokens: tuple[int, int, int]
    """Matched beyond the engine's own: in RAM, on the SSD and on peers."""
    finding: Finding

    def row(self, now: float) -> dict[str, Any]:
        tiers = zip(("ram", "ssd", "remote"), self.tier_tokens, strict=True)
        return {
            "id": self.id,
            **self.labels._asdict(),
            "age_seconds": now - self.when,
            "tokens": self.tokens,
            "engine_tokens": self.engine_tokens,
            "matched_tokens": self.matched_tokens,
            "loaded_tokens": self.loaded_tokens,
            "tiers": {tier: tokens for tier, tokens in tiers if tokens},
            **finding_row(self.finding),
        }


def finding_row(finding: Finding) -> dict[str, Any]:
    return finding._asdict() | {"cause": str(finding.cause or ""), "fields": list(finding.fields)}


class Records:
    """Keeps the latest, and counts them all by cause."""

    def __init__(self) -> None:
        self._records: deque[Record] = deque(maxlen=MAX_KEPT_RECORDS)
        self.count = 0
        self.requests_by_cause = dict.fromkeys(Cause, 0)
        self.tokens_by_cause = dict.fromkeys(Cause, 0)
        """All that those requests had to compute, including what was new in them."""

    def add(self, record: Record) -> None:
        self._records.append(record)
        self.count += 1
        if cause := record.finding.cause:
            loaded = record.matched_tokens if record.loaded_tokens is None else record.loaded_tokens
            self.requests_by_cause[cause] += 1
            self.tokens_by_cause[cause] += record.tokens - record.engine_tokens - loaded

    def latest(self, wanted: local.GetRequests) -> Iterator[Record]:
        """Newest first. The limit is the caller's to apply."""
        model, tenant = label(wanted.model), label(wanted.tenant)
        return (
            record
            for record in reversed(self._records)
            if wanted.id in record.id
            and (not wanted.cause or wanted.cause == record.finding.cause)
            and (not model or model == record.labels.model)
            and (not tenant or tenant == record.labels.tenant)
            and (not wanted.engine or wanted.engine == record.labels.engine)
        )
