"""The race's figures, and which configuration stands for a system in a row."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

from bench.figures import KIB, MIB
from bench.peers.contenders import ENTRIES, Entry


class Case(NamedTuple):
    phase: str
    size: int
    clients: int

    @property
    def size_label(self) -> str:
        return f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size // KIB} KiB"


class Sample(NamedTuple):
    """One phase of one round. The percentiles are of calls, so of whole batches in a batch."""

    p50_us: float
    p99_us: float
    gb_per_second: float
    cpu_ms_per_gb: float


class Figure(NamedTuple):
    entry: Entry
    rounds: list[float]

    @property
    def value(self) -> float:
        return median(self.rounds)


Results = dict[Case, dict[str, list[Sample]]]
"""For each case and each entry's name, one sample a round."""


def best(results: Results, case: Case, metric: str, systems: Iterable[str]) -> Figure | None:
    """The best configuration of any of `systems`, or None if none of them ran."""
    figures = [
        Figure(entry, [getattr(sample, metric) for sample in samples])
        for system in systems
        for entry in ENTRIES
        if entry.system == system and (samples := results.get(case, {}).get(entry.name))
    ]
    choose = max if metric == "gb_per_second" else min
    return choose(figures, key=lambda figure: figure.value, default=None)


def to_records(results: Results) -> list[dict[str, Any]]:
    return [
        {**case._asdict(), "contender": name, "rounds": [each._asdict() for each in samples]}
        for case, by_name in results.items()
        for name, samples in by_name.items()
    ]


def from_records(records: Sequence[dict[str, Any]]) -> Results:
    results: Results = {}
    for record in records:
        by_name = results.setdefault(Case(*(record[name] for name in Case._fields)), {})
        by_name[record["contender"]] = [Sample(**each) for each in record["rounds"]]
    return results


def digits(value: float) -> str:
    """Three significant ones, or the whole number."""
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"
