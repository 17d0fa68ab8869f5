"""The results as Markdown."""

from collections.abc import Iterable, Sequence

from bench.figures import Row
from bench.peers.contenders import ENTRIES, PEERS, PLAIN_COPY, SYSTEMS, US
from bench.peers.results import Case, Figure, Results, best, digits

_SINGLE, _BATCHED = ("get", "put"), ("batched get", "batched put")
# A title, a field of `Sample`, and the phases for which it says most. The JSON has them all.
_TABLES = (
    ("One block: p50, µs", "p50_us", _SINGLE),
    ("One block: p99, µs", "p99_us", _SINGLE),
    ("Batches: throughput, GB/s", "gb_per_second", _BATCHED),
    ("CPU time of clients and servers, ms a GB", "cpu_ms_per_gb", _SINGLE + _BATCHED),
)
# The manual shows these. `of_losses` covers the other measures there.
_IN_MANUAL = ("p50_us", "gb_per_second")


def of_targets(rows: Sequence[Row]) -> str:
    lines = [(r.what, r.figure, r.target, "met" if r.is_met else "**missed**") for r in rows]
    return _table(("What", "Measured", "Target", "Verdict"), lines)


def of_race(results: Results, *, for_manual: bool = False) -> str:
    marks = "; ".join(f"({e.mark}) {e.name}" for e in ENTRIES if e.mark)
    parts = [
        "Each cell is the median of the rounds, then their range. The best cache of a row is "
        f"in bold. A letter names the peer's best configuration for that cell: {marks}."
    ]
    for title, metric, phases in _TABLES:
        if for_manual and metric not in _IN_MANUAL:
            continue
        cases = [case for phase in phases for case in sorted(results) if case.phase == phase]
        systems = [name for name in SYSTEMS if best(results, cases[0], metric, [name])]
        lines = [_line(results, case, metric, systems) for case in cases]
        parts += [f"### {title}", _table(("Call", "Clients", *systems), lines)]
    return "\n\n".join(parts)


def of_losses(results: Results) -> str:
    """Every case and measure, in the tables or not, in which a peer is ahead of us."""
    measures = {"p50_us": "p50", "p99_us": "p99", "gb_per_second": "throughput"}
    measures["cpu_ms_per_gb"] = "CPU time"
    lines = []
    for case in sorted(results):
        lost = []
        for metric, label in measures.items():
            ours, winner = (best(results, case, metric, names) for names in ([US], [US, *PEERS]))
            if ours and winner and winner.entry.is_peer:
                factor = max(ours.value, winner.value) / min(ours.value, winner.value)
                lost.append(f"{label}: {winner.entry.system}, {factor:.2f} times")
        if lost:
            lines.append((_label(case), str(case.clients), "; ".join(lost)))
    if not lines:
        return "No peer is ahead in any case, by any of the four measures."
    return _table(("Call", "Clients", "Who is ahead, and by how much"), lines)


def _line(results: Results, case: Case, metric: str, systems: Sequence[str]) -> list[str]:
    winner = best(results, case, metric, [name for name in systems if name != PLAIN_COPY])
    figures = [best(results, case, metric, [name]) for name in systems]
    return [_label(case), str(case.clients), *(_cell(f, f == winner) for f in figures if f)]


def _label(case: Case) -> str:
    return f"{case.phase}, {case.size_label}"


def _cell(figure: Figure, is_best: bool) -> str:
    spread = f"{digits(min(figure.rounds))}-{digits(max(figure.rounds))}"
    value = f"**{digits(figure.value)}**" if is_best else digits(figure.value)
    return f"{value} <sub>{spread} {figure.entry.mark}".rstrip() + "</sub>"


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join((f"| {' | '.join(head)} |", "|---" * len(head) + "|", *rows))
