"""One client's results as a picture: a panel for each call and block size."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.peers.contenders import FULL, PLAIN_COPY, PURE_PYTHON, SYSTEMS, US
from bench.peers.results import Case, Results, best, digits

_PANELS = (
    ("get", "p50_us", "One get, p50 in µs\n(shorter is better)"),
    ("put", "p50_us", "One put, p50 in µs\n(shorter is better)"),
    ("batched get", "gb_per_second", "Batched get, GB/s\n(longer is better)"),
    ("batched put", "gb_per_second", "Batched put, GB/s\n(longer is better)"),
)
_COLOURS = {US: "#1f6fb5", FULL: "#1f6fb5", PURE_PYTHON: "#9cc3e4", PLAIN_COPY: "#c9c9c9"}
_PEER_COLOUR = "#e0913a"


def draw(results: Results, path: Path) -> None:
    sizes, clients = sorted({case.size for case in results}), min(c.clients for c in results)
    picture = Figure(figsize=(12, 0.7 + 2.1 * len(sizes)), layout="constrained")
    grid = picture.subplots(len(sizes), len(_PANELS), sharey=True, squeeze=False)
    for column, (phase, metric, title) in enumerate(_PANELS):
        grid[0, column].set_title(title, fontsize=11)
        for row, size in enumerate(sizes):
            case = Case(phase, size, clients)
            _panel(grid[row, column], results, case, metric)
            grid[row, 0].set_ylabel(case.size_label, fontsize=11, fontweight="bold")
    grid[0, 0].invert_yaxis()
    picture.savefig(path, dpi=100)


def _panel(axes: Axes, results: Results, case: Case, metric: str) -> None:
    figures = [found for name in SYSTEMS if (found := best(results, case, metric, [name]))]
    bars = axes.barh(
        [figure.entry.system for figure in figures],
        [figure.value for figure in figures],
        xerr=[
            [figure.value - min(figure.rounds) for figure in figures],
            [max(figure.rounds) - figure.value for figure in figures],
        ],
        color=[_COLOURS.get(figure.entry.system, _PEER_COLOUR) for figure in figures],
        error_kw={"elinewidth": 0.8, "ecolor": "#444444"},
    )
    axes.bar_label(bars, [digits(figure.value) for figure in figures], padding=3, fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.25 * max(max(figure.rounds) for figure in figures)))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
