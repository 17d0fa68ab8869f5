"""The metrics of `kv.tenants`. Their names come from the config, which bounds their number."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvcached.stats import Stats

_BY_TIER = [
    ("bytes", "used_bytes", "What a tenant holds."),
    ("reserved_bytes", "reserved_bytes", "What others cannot take from it."),
    ("limit_bytes", "limit_bytes", "The most that it may hold."),
]
_TOTALS = [
    ("evicted_bytes", "Bytes of its blocks that lost their last copy for lack of room."),
    ("refused_bytes", "Bytes that its puts did not store, because of its limit."),
]


def tenant_metrics(stats: Stats, prefix: str) -> Iterator[Metric]:
    for name, key, help_text in _BY_TIER:
        gauge = GaugeMetricFamily(f"{prefix}tenant_{name}", help_text, labels=["tenant", "tier"])
        for tenant, figures in stats.tenants.items():
            for tier in ("ram", "ssd"):
                gauge.add_metric([tenant, tier], figures[f"{tier}_{key}"])
        yield gauge
    for key, help_text in _TOTALS:
        counter = CounterMetricFamily(f"{prefix}tenant_{key}", help_text, labels=["tenant"])
        for tenant, figures in stats.tenants.items():
            counter.add_metric([tenant], figures[key])
        yield counter
