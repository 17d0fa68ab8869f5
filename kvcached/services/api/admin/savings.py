"""The metrics of what the cache saved, why requests missed, and what more room would buy."""

from collections.abc import Iterator

import trio
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvcached.services.cache import Cache

_LABELS = ["model", "tenant", "engine"]


def savings_metrics(cache: Cache, prefix: str) -> Iterator[Metric]:
    explainer = cache.explainer
    prompts = CounterMetricFamily(
        f"{prefix}prompt_tokens",
        "Tokens of looked-up prompts: held by the engine itself, a hit or a miss.",
        labels=[*_LABELS, "outcome"],
    )
    tokens = CounterMetricFamily(
        f"{prefix}tokens_saved", "Tokens that were loaded instead of prefilled.", labels=_LABELS
    )
    seconds = CounterMetricFamily(
        f"{prefix}prefill_seconds_saved",
        "Those tokens, over the prefill rate that the engine measured.",
        labels=_LABELS,
    )
    for labels, tally in explainer.totals:
        prompts.add_metric([*labels, "engine"], tally.engine_tokens)
        prompts.add_metric([*labels, "hit"], tally.hit_tokens)
        prompts.add_metric([*labels, "miss"], tally.miss_tokens)
        tokens.add_metric(labels, tally.tokens_saved)
        seconds.add_metric(labels, tally.prefill_seconds_saved)
    yield from (prompts, tokens, seconds)

    records = explainer.records
    requests = CounterMetricFamily(
        f"{prefix}requests", "Looked-up requests, by why no more of them matched.", labels=["cause"]
    )
    missed = CounterMetricFamily(
        f"{prefix}missed_tokens", "Tokens that those requests had to compute.", labels=["cause"]
    )
    requests.add_metric(["none"], records.count - sum(records.requests_by_cause.values()))
    for cause, count in records.requests_by_cause.items():
        requests.add_metric([cause.value], count)
        missed.add_metric([cause.value], records.tokens_by_cause[cause])
    yield from (requests, missed)

    curve = GaugeMetricFamily(
        f"{prefix}hit_ratio_at_size",
        "The recent hit ratio, had RAM and the SSD been this many times their size.",
        labels=["factor", "tier"],
    )
    for point in explainer.curve.points(trio.current_time()):
        curve.add_metric([f"{point.factor:g}", "any"], point.hit_ratio)
        curve.add_metric([f"{point.factor:g}", "ram"], point.ram_hit_ratio)
    yield curve
