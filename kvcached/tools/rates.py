"""What happened between two of the daemon's snapshots."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

_COUNTERS = (
    *("ram_hits", "ssd_hits", "remote_hits", "read_misses", "match_hits", "match_misses"),
    *("hit_tokens", "miss_tokens", "prefill_seconds_saved"),
    *("tokens_saved", "puts", "spills", "dropped", "bytes_pulled"),
)


def hit_ratio(counts: Mapping[str, Any]) -> float | None:
    """Of the tokens that engines lacked, the share that they got from the cache."""
    hits, misses = counts["hit_tokens"], counts["miss_tokens"]
    return hits / (hits + misses) if hits + misses else None


def between(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Counts a second, and each tier's latency. Both must be of one run of the daemon."""
    seconds = max(after["uptime_seconds"] - before["uptime_seconds"], 1e-9)
    rates = {name: (after["stats"][name] - before["stats"][name]) / seconds for name in _COUNTERS}
    bounds, earlier, latency = after["latency"]["bounds_seconds"], before["latency"]["counts"], {}
    for tier, totals in after["latency"]["counts"].items():
        counts = [now - then for now, then in zip(totals, earlier[tier], strict=True)]
        latency[tier] = {f"p{rank}": _bound(bounds, counts, rank / 100) for rank in (50, 99)}
    return {
        "seconds": seconds,
        "hit_ratio": hit_ratio(rates),
        "per_second": rates,
        "latency_seconds": latency,
    }


def _bound(bounds: Sequence[float], counts: Sequence[int], share: float) -> float | None:
    """The upper edge of the bucket in which a quantile lies; the last edge stands for any more."""
    if not (total := sum(counts)):
        return None
    bucket = next(at for at, seen in enumerate(accumulate(counts)) if seen >= share * total)
    return bounds[min(bucket, len(bounds) - 1)]
