"""The targets that the race decides. Each is a ratio of medians, for one client."""

from collections.abc import Iterator, Sequence

from bench.figures import KIB, MIB, Row
from bench.peers.contenders import FULL, PEERS, PLAIN_COPY, US
from bench.peers.results import Case, Results, best

SMALL, LARGE = 64 * KIB, 2 * MIB


def judge(results: Results) -> Iterator[Row]:
    """A target whose case or whose opponent did not run has no row."""

    def ratios(
        case: Case, metric: str, systems: Sequence[str], us: str = US
    ) -> Iterator[tuple[float, str, str]]:
        """Ours over theirs, the same as text with its range over the rounds, and their name."""
        ours, theirs = best(results, case, metric, [us]), best(results, case, metric, systems)
        if ours and theirs:
            if systems == PEERS and metric != "gb_per_second":  # How many times faster we are.
                above, below = theirs, ours
            else:
                above, below = ours, theirs
            each = [a / b for a, b in zip(above.rounds, below.rounds, strict=True)]
            ratio = above.value / below.value
            yield ratio, f"{ratio:.2f} ({min(each):.2f}-{max(each):.2f})", theirs.entry.system

    for size, limit in ((SMALL, 2), (LARGE, 1.1)):
        case = Case("get", size, 1)
        for ratio, text, _ in ratios(case, "p50_us", [PLAIN_COPY]):
            what = f"RAM hit of {case.size_label}, p50"
            yield Row(what, f"{text} times a plain copy's time", f"{limit} at most", ratio <= limit)
    for percentile in ("p50", "p99"):
        for ratio, text, peer in ratios(Case("get", SMALL, 1), f"{percentile}_us", PEERS):
            what = f"RAM hit of 64 KiB against the best peer, {percentile}"
            yield Row(what, f"{text} times as fast as {peer}", "5 at least", ratio >= 5)
    for phase, floor in (("batched get", 1), ("batched put", 0.75)):
        for size in (SMALL, LARGE):
            case = Case(phase, size, 1)
            what = f"{phase.capitalize()} of {case.size_label}"
            for ratio, text, _ in ratios(case, "gb_per_second", [PLAIN_COPY]):
                figure = f"{text} times a plain copy's throughput"
                yield Row(what, figure, f"{floor} at least", ratio >= floor)
            for ratio, text, peer in ratios(case, "gb_per_second", PEERS):
                figure = f"{text} times {peer}'s throughput"
                yield Row(f"{what} against the best peer", figure, "over 1", ratio > 1)
    for size in (SMALL, LARGE):
        case = Case("batched put", size, 1)
        what = f"Batched put of {case.size_label} into our full cache, against peers with room"
        for ratio, text, peer in ratios(case, "gb_per_second", PEERS, FULL):
            yield Row(what, f"{text} times {peer}'s throughput", "over 1", ratio > 1)
