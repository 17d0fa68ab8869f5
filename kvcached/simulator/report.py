"""A study's results as text, JSON or a plot."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import attrs

from kvcached.errors import InvalidRequest
from kvcached.logs import printable
from kvcached.simulator.sizing import Result
from kvcached.simulator.trace import Trace

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_SHOWN_TENANTS = 64
_MAX_SHOWN_CHARACTERS = 40


@attrs.frozen
class Report:
    trace: Trace
    results: Sequence[Result]
    target: float | None = None
    sizes_for_target: Mapping[str, Result | None] = attrs.field(factory=dict)

    def as_json(self) -> str:
        trace = self.trace
        fields: dict[str, object] = attrs.asdict(self.results[0]) if len(self.results) == 1 else {}
        fields |= {
            "requests": len(trace.requests),
            "blocks": trace.total_blocks,
            "unique_blocks": trace.unique_blocks,
            "block_tokens": trace.block_tokens,
            "best_hit_ratio": trace.best_hit_ratio,
            "results": [attrs.asdict(result) for result in self.results],
        }
        if self.target is not None:
            sizes = self.sizes_for_target
            fields["target"] = {
                "hit_ratio": self.target,
                "reachable": all(sizes.values()),
                "sizes": [attrs.asdict(size) for size in sizes.values() if size],
            }
        return json.dumps(fields, indent=2)

    def as_text(self) -> str:
        trace = self.trace
        tokens = f" of {trace.block_tokens} tokens" if trace.block_tokens else ""
        parts = [
            f"{len(trace.requests):,} requests for {trace.total_blocks:,} blocks{tokens}, "
            f"{trace.unique_blocks:,} of them distinct.\n"
            f"A cache without limit hits {trace.best_hit_ratio:.2%}."
        ]
        if self.results:
            parts.append(self._table())
        if self.results and self.results[0].tenant_hit_ratios:
            parts.append(self._tenants_table())
        if self.target is not None:
            parts.append(self._answer(self.target))
        return "\n\n".join(parts)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        points = [*self.results, *filter(None, self.sizes_for_target.values())]
        in_bytes = all(point.ram_bytes for point in points)
        figure = Figure(figsize=(7, 4.5), layout="constrained")
        axes = figure.subplots()
        for policy in dict.fromkeys(point.policy for point in points):
            curve = sorted(
                (
                    ((p.ram_bytes or 0) + p.ssd_bytes) / 2**30 if in_bytes else p.capacity_blocks,
                    100 * p.hit_ratio,
                )
                for p in points
                if p.policy == policy
            )
            axes.plot([x for x, _ in curve], [y for _, y in curve], marker="o", label=policy)
        axes.axhline(100 * self.trace.best_hit_ratio, color="grey", ls="--", label="no limit")
        if self.target is not None:
            axes.axhline(100 * self.target, color="black", ls=":", label="target")
        axes.set_xlabel("RAM and SSD, GiB" if in_bytes else "capacity, blocks")
        axes.set(xscale="log", ylabel="hit ratio, %", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
        try:
            figure.savefig(path)
        except OSError as error:
            raise InvalidRequest(f"cannot write the plot {path}: {error.strerror}") from None

    def _table(self) -> str:
        rows: dict[tuple[int, int | None, int], dict[str, str]] = {}
        has_ssd = any(result.ssd_bytes for result in self.results)
        for result in self.results:
            row = rows.setdefault((result.capacity_blocks, result.ram_bytes, result.ssd_bytes), {})
            row["blocks"] = f"{result.capacity_blocks:,}"
            if result.ram_bytes:
                row["RAM"] = _size(result.ram_bytes)
            if has_ssd:
                row["SSD"] = _size(result.ssd_bytes)
            dropped = f", {result.dropped_share:.1%} dropped" if result.dropped_share else ""
            from_ssd = f" ({result.ssd_hit_ratio:.2%} SSD{dropped})" if has_ssd else ""
            row[result.policy] = f"{result.hit_ratio:.2%}{from_ssd}"
        return _aligned(list(rows.values()))

    def _tenants_table(self) -> str:
        asked: Counter[str] = Counter()
        for request in self.trace.requests:
            asked[request.tenant or ""] += len(request.blocks)
        rows: dict[tuple[object, ...], dict[str, str]] = {}
        for (name, _), result in product(asked.most_common(_MAX_SHOWN_TENANTS), self.results):
            key = name, result.capacity_blocks, result.ram_bytes, result.ssd_bytes
            shown = printable(name)[:_MAX_SHOWN_CHARACTERS] or "(none)"
            row = rows.setdefault(key, {"tenant": shown, "blocks": f"{result.capacity_blocks:,}"})
            row[result.policy] = f"{result.tenant_hit_ratios[name]:.2%}"
        return _aligned(list(rows.values()))

    def _answer(self, target: float) -> str:
        goal = f"a hit ratio of {100 * target:g}%"
        lines = []
        for policy, size in self.sizes_for_target.items():
            if size is None:
                return f"No size reaches {goal}: too many of the blocks are requested only once."
            memory = f", or {_size(size.ram_bytes)} of RAM" if size.ram_bytes else ""
            lines.append(f"For {goal}, {policy} needs {size.capacity_blocks:,} blocks{memory}.")
        return "\n".join(lines)


def check_plot_path(path: Path) -> None:
    """Fail before the simulation, which can take minutes, and not after it."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InvalidRequest(f"--plot {path} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise InvalidRequest(f"--plot {path}: there is no folder {path.parent}")
    if find_spec("matplotlib") is None:
        raise InvalidRequest("--plot needs matplotlib: pip install matplotlib")


def _aligned(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def _size(count: int) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 or not count else (2**20, "MiB")
    return f"{count / unit:,.1f} {name}"
