"""`/metrics`. Only `savings` has labels that come from clients, and it bounds their number."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvcached.block import Tier
from kvcached.services.api.admin.savings import savings_metrics
from kvcached.services.api.admin.tenants import tenant_metrics
from kvcached.services.cache import BOUNDS_SECONDS, Cache, Usage
from kvcached.stats import SsdState, Stats

_PREFIX = "cgn_kvcached_"

# A metric's name, its help, and either a field of `Stats` or a label and a field for each value.
_Source = str | tuple[str, Mapping[str, str]]
_GAUGES: list[tuple[str, str, _Source]] = [
    (
        "blocks",
        "Blocks held.",
        ("tier", {"gpu": "hot_blocks", "ram": "warm_blocks", "ssd": "cold_blocks"}),
    ),
    ("bytes", "Bytes in use.", ("tier", {"ram": "ram_used_bytes", "ssd": "ssd_used_bytes"})),
    ("capacity_bytes", "The cap.", ("tier", {"ram": "ram_cap_bytes", "ssd": "ssd_cap_bytes"})),
    ("held_bytes", "Bytes of the blocks in RAM or on the SSD, each counted once.", "held_bytes"),
    ("usable_bytes", "Those of them whose ancestors are all held too.", "usable_bytes"),
    ("guest_bytes", "RAM that is only borrowed, and so as good as free.", "guest_bytes"),
    ("object_bytes", "What all nodes keep in the object tier.", "object_used_bytes"),
    ("object_capacity_bytes", "The cap on that.", "object_cap_bytes"),
    ("pinned_bytes", "RAM that clients have pinned.", "pinned_bytes"),
    ("retained_bytes", "SSD bytes under retention.", "retained_bytes"),
    ("retain_capacity_bytes", "The cap on retention.", "retain_cap_bytes"),
    ("ssd_blocks_set_aside", "Blocks that wait for the SSD to return.", "ssd_blocks_set_aside"),
    ("clients", "Connected clients.", "clients"),
    ("engines", "Named engines, and other programs that use blocks.", "engines"),
    ("peers", "Known peers.", ("state", {"answering": "peers", "silent": "silent_peers"})),
    ("directory_entries", "Peers' blocks that this node knows of.", "directory_entries"),
    ("directory_unlisted", "This node's blocks that peers were not told of.", "directory_unlisted"),
]
_COUNTERS: list[tuple[str, str, _Source]] = [
    (
        "hits",
        "Blocks that clients read, by the tier they came from.",
        ("tier", {"ram": "ram_hits", "ssd": "ssd_hits", "remote": "remote_hits"}),
    ),
    ("misses", "Blocks that clients tried to read and did not get.", "read_misses"),
    (
        "matched_blocks",
        "Blocks of the prompts that clients asked about.",
        ("outcome", {"hit": "match_hits", "miss": "match_misses"}),
    ),
    ("puts", "New blocks that clients stored.", "puts"),
    ("spills", "Blocks written to the SSD.", "spills"),
    ("put_bytes", "Bytes of the new blocks that clients stored.", "bytes_put"),
    ("ssd_written_bytes", "Bytes of the blocks written to the SSD.", "bytes_written"),
    ("promotions", "Blocks read from the SSD into RAM.", "promotions"),
    (
        "evictions",
        "Blocks that left a tier for lack of room.",
        ("tier", {"ram": "ram_evictions", "ssd": "ssd_evictions"}),
    ),
    ("drops", "Blocks that left RAM with no copy on the SSD.", "dropped"),
    ("expirations", "Blocks that outlived kv.ssd_ttl_secs or kv.max_age_secs.", "expired"),
    ("checksum_failures", "Damaged blocks, none of which was served.", "checksum_failures"),
    (
        "ssd_failures",
        "Blocks that the SSD failed to read or write.",
        ("operation", {"read": "read_failures", "write": "write_failures"}),
    ),
    ("ssd_outages", "Times that the SSD was taken out of service.", "ssd_outages"),
    ("index_rebuilds", "Times that the index failed and was rebuilt.", "index_rebuilds"),
    (
        "quic_pulls",
        "Blocks asked of peers, over any transport.",
        ("outcome", {"hit": "peer_hits", "miss": "peer_misses", "error": "peer_errors"}),
    ),
    (
        "peer_bytes",
        "Bytes of blocks moved between nodes.",
        ("direction", {"pushed": "bytes_pushed", "pulled": "bytes_pulled"}),
    ),
    (
        "pool_bytes",
        "Bytes of blocks that peers took from this node, or this node from peers, to keep.",
        ("direction", {"lodged": "bytes_lodged", "hosted": "bytes_hosted"}),
    ),
    (
        "object_moved_bytes",
        "Bytes moved to and from the object tier.",
        ("direction", {"read": "object_bytes_read", "written": "object_bytes_written"}),
    ),
    ("object_requests", "Requests to the object store.", "object_requests"),
    ("object_errors", "Those of them that failed.", "object_errors"),
    ("strangers_refused", "Calls from hosts that are not admitted.", "strangers_refused"),
]


def registry_for(cache: Cache) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(cache))
    ProcessCollector(registry=registry)
    return registry


class _Collector(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        stats = self._cache.stats()
        for row in _GAUGES:
            yield _family(GaugeMetricFamily, stats, *row)
        for row in _COUNTERS:
            yield _family(CounterMetricFamily, stats, *row)
        losses = CounterMetricFamily(
            f"{_PREFIX}lost_bytes", "Bytes of blocks that lost their last copy.", labels=["cause"]
        )
        for cause, size in stats.lost_bytes.items():
            losses.add_metric([cause], size)
        yield losses
        yield from savings_metrics(self._cache, _PREFIX)
        yield from tenant_metrics(stats, _PREFIX)
        states = GaugeMetricFamily(f"{_PREFIX}ssd_state", "1 for the SSD's.", labels=["state"])
        for state in SsdState:
            states.add_metric([state.value], int(state == stats.ssd_state))
        yield states
        drives = GaugeMetricFamily(
            f"{_PREFIX}ssd_drive_up", "1 unless it is out of service.", labels=["folder"]
        )
        for folder, drive_state in stats.ssd_drives.items():
            drives.add_metric([folder], int(drive_state != SsdState.OUT_OF_SERVICE))
        yield drives
        yield GaugeMetricFamily(
            f"{_PREFIX}index_failed", "1 until it is rebuilt.", int(bool(stats.index_trouble))
        )
        fallbacks = GaugeMetricFamily(
            f"{_PREFIX}fallback", "1 for each slower path in force.", labels=["name"]
        )
        for name in dict.fromkeys(stats.fallbacks):
            fallbacks.add_metric([name], 1)
        yield fallbacks
        engine = GaugeMetricFamily(
            f"{_PREFIX}transport_info", "What carries blocks between peers.", labels=["engine"]
        )
        engine.add_metric([stats.transport], 1)
        yield engine
        yield CounterMetricFamily(
            f"{_PREFIX}rdma_fallbacks",
            "Transfers that went over QUIC because RDMA did not work.",
            stats.transport_counters.get("rdma_fallbacks", 0),
        )
        yield _lookup_times(self._cache.usage)


def _family(
    kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
    stats: Stats,
    name: str,
    help_text: str,
    source: _Source,
) -> Metric:
    if isinstance(source, str):
        return kind(_PREFIX + name, help_text, value=getattr(stats, source))
    family = kind(_PREFIX + name, help_text, labels=[source[0]])
    for value, field in source[1].items():
        family.add_metric([value], getattr(stats, field))
    return family


def _lookup_times(usage: Usage) -> Metric:
    family = HistogramMetricFamily(
        f"{_PREFIX}lookup_seconds",
        "How long reads and lookups took, by the slowest tier that a call needed.",
        labels=["tier", "outcome"],
    )
    series = [(tier, "hit", times) for tier, times in usage.hit_times.items()]
    for tier, outcome, times in [*series, (Tier.RAM, "miss", usage.miss_times)]:
        bounds = [*map(str, BOUNDS_SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(times.counts), strict=True))
        family.add_metric([tier.name.lower(), outcome], buckets, times.total_seconds)
    return family
