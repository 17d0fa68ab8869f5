"""One screen of `kvcached top`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvcached.cli import peers
from kvcached.logs import printable
from kvcached.stats import SsdState
from kvcached.tools.rates import hit_ratio
from kvcached.tools.units import duration, size

Row = dict[str, Any]

_IS_UNICODE = "utf" in (sys.stdout.encoding or "").lower()
_LEVELS, _FULL, _EMPTY = ("▁▂▃▄▅▆▇█", "█", "░") if _IS_UNICODE else ("_.-=+*#@", "#", ".")
_TROUBLES = ("write_failures", "read_failures", "checksum_failures", "ssd_outages", "silent_peers")
_TENANT_FIGURES = (
    "ram_used",
    "ram_reserved",
    "ram_limit",
    "ssd_used",
    "ssd_reserved",
    "ssd_limit",
    "evicted",
)
_TIER_LINES = 6
_MODEL_CHARACTERS = 20


def draw(
    status: Row, history: Sequence[Row], width: int, height: int = 1000, trouble: str = ""
) -> RenderableType:
    """`history` has the intervals so far, oldest first."""
    recent = history[-1] if history and not trouble else None
    head = [*_headline(status, recent, history, width), *_notices(status["stats"], trouble)]
    lists = _lists(status)
    room = height - len(head) - _TIER_LINES - 2 * len(lists)
    parts: list[RenderableType] = [*head, "", _tiers(status["stats"], recent, width)]
    # The shortest list chooses first, and leaves the rest of its share to the others.
    shares = {}
    for left, name in enumerate(sorted(lists, key=lambda name: len(lists[name]))):
        shares[name] = max(1, min(len(lists[name]), room // (len(lists) - left)))
        room -= shares[name]
    for headings, rows in lists.items():
        shown = rows[: shares[headings]]
        title = headings[0] + (f" ({len(shown)} of {len(rows)})" if len(shown) < len(rows) else "")
        parts += ["", _table((title, *headings[1:]), shown, width)]
    return Group(*parts)


def _headline(status: Row, recent: Row | None, history: Sequence[Row], width: int) -> list[Text]:
    stats, rates = status["stats"], recent["per_second"] if recent else {}
    up = duration(status["uptime_seconds"])
    ratio = (
        f"Hit ratio  {_percent(recent and recent['hit_ratio'])} now, "
        f"{_percent(hit_ratio(stats))} in all  "
    )
    ratios = [each["hit_ratio"] for each in history][-max(1, width - len(ratio)) :]
    spark = "".join(" " if r is None else _LEVELS[round(r * (len(_LEVELS) - 1))] for r in ratios)
    saved = rates.get("tokens_saved", 0)
    flows = "  ".join(
        f"{name} {rates.get(key, 0):,.0f}"
        for name, key in (
            ("put", "puts"),
            ("missed", "read_misses"),
            ("spilled", "spills"),
            ("dropped", "dropped"),
        )
    )
    seconds = stats["prefill_seconds_saved"]
    prefill = f", {duration(seconds)} of prefill" if seconds else ""
    misses = _largest_first(stats["miss_causes"], "{:,}".format)
    return [
        _line(
            f"kvcached {status['version']}  {stats['node_id']}  {stats['transport']}  up {up}",
            "bold",
        ),
        _line(ratio).append(spark, "green"),
        _line(f"Saved      {saved:,.0f} tokens/s, {stats['tokens_saved']:,} in all{prefill}"),
        *([_line(f"Misses     {misses}")] if misses else []),
        _line(f"Blocks/s   {flows}"),
        *_holdings(stats),
    ]


def _holdings(stats: Row) -> Iterator[Text]:
    if held := stats["held_bytes"]:
        text = f"Held       {size(held)}, {stats['usable_bytes'] / held:.1%} usable"
        if stats["ssd_cap_bytes"] and (put := stats["bytes_put"]):
            text += f"; {stats['bytes_written'] / put:.2f} bytes written for each byte put"
        yield _line(text)
    if lost := _largest_first(stats["lost_bytes"], size):
        yield _line(f"Lost       {lost}")


def _largest_first(by_cause: dict[str, int], show: Callable[[int], str]) -> str:
    causes = sorted(by_cause.items(), key=lambda each: -each[1])
    return "  ".join(f"{cause.replace('_', ' ')} {show(n)}" for cause, n in causes if n)


def _notices(stats: Row, trouble: str) -> Iterator[Text]:
    if trouble:
        yield _line(trouble, "bold white on red")
    if stats["ssd_trouble"]:
        yield _line(f"The SSD is {_ssd_state(stats)}: {stats['ssd_trouble']}", "bold red")
    if stats["index_trouble"]:
        yield _line(f"The index has failed: {stats['index_trouble']}", "bold red")
    notes = [f"{name.replace('_', ' ')} {stats[name]:,}" for name in _TROUBLES if stats[name]]
    notes += [f"fallback {name}" for name in stats["fallbacks"]]
    if notes:
        yield _line(f"Trouble    {', '.join(notes)}", "yellow")


def _ssd_state(stats: Row) -> str:
    return str(stats["ssd_state"]).replace("_", " ")


def _tiers(stats: Row, recent: Row | None, width: int) -> Table:
    def use(tier: str) -> str:
        used, cap = stats[f"{tier}_used_bytes"], stats[f"{tier}_cap_bytes"]
        if not cap:
            return "off"
        if tier == "ssd" and stats["ssd_state"] in (SsdState.OUT_OF_SERVICE, SsdState.RETURNING):
            return f"{_ssd_state(stats)}, {stats['ssd_blocks_set_aside']:,} set aside"
        cells = max(0, min(width - 72, 30))
        full = min(cells, round(cells * used / cap))
        return f"{_FULL * full}{_EMPTY * (cells - full)} {size(used)} / {size(cap)}".lstrip()

    def speed(tier: str) -> list[str]:
        if not recent:
            return ["-"] * 3
        rate = recent["per_second"].get(f"{tier}_hits")
        return [
            "-" if rate is None else f"{rate:,.0f}",
            *map(duration, recent["latency_seconds"][tier].values()),
        ]

    pulled = size(recent["per_second"]["bytes_pulled"] if recent else 0)
    rows = [
        ("GPU", "", f"{stats['hot_blocks']:,}", *speed("gpu")),
        ("RAM", use("ram"), f"{stats['warm_blocks']:,}", *speed("ram")),
        ("SSD", use("ssd"), f"{stats['cold_blocks']:,}", *speed("ssd")),
        (
            "peers",
            f"{stats['peers']} up, {pulled}/s in",
            f"{stats['directory_entries']:,}",
            *speed("remote"),
        ),
    ]
    return _table(("tier", "use", "blocks", "hits/s", "p50 <", "p99 <"), rows, width, texts=2)


def _lists(status: Row) -> dict[tuple[str, ...], list[Sequence[str]]]:
    def numbers(row: Row, *keys: str) -> list[str]:
        return [f"{row[key]:,}" for key in keys]

    clients = sorted(status["clients"], key=lambda row: -row["hits"] - row["misses"])
    members = sorted(status["peers"], key=lambda row: (row["state"] == "followed", row["node_id"]))
    lists: dict[tuple[str, ...], list[Sequence[str]]] = {
        ("model", "blocks", "hits", "tokens saved"): [
            (row["model"], *numbers(row, "blocks", "hits", "tokens_saved"))
            for row in status["models"]
        ],
        ("tenant", "RAM", "reserved", "limit", "SSD", "reserved", "limit", "evicted"): [
            (name, *(size(figures[f"{key}_bytes"]) for key in _TENANT_FIGURES))
            for name, figures in status["stats"].get("tenants", {}).items()
        ],
        ("engine", "model", "tenant", "hit ratio", "tokens saved", "prefill saved"): [
            (
                row["engine"],
                row["model"][-_MODEL_CHARACTERS:],
                row["tenant"][:_MODEL_CHARACTERS] or "-",
                _percent(hit_ratio(row)),
                *numbers(row, "tokens_saved"),
                duration(row["prefill_seconds_saved"] or None),
            )
            for row in status["engines"]
        ],
        ("client", "pid", "hits", "misses", "on GPU", "pinned"): [
            (
                row.get("engine") or row["name"],
                str(row["pid"]),
                *numbers(row, "hits", "misses", "gpu_blocks"),
                size(row["pinned_bytes"]),
            )
            for row in clients
        ],
        ("peer", "health", *peers.HEADINGS[4:]): [
            (cells[0], cells[2], *cells[4:]) for cells in map(peers.cells, members)
        ],
    }
    return {headings: rows for headings, rows in lists.items() if rows}


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], width: int, texts: int = 1
) -> Table:
    """The first `texts` columns are text, and the last of those takes the spare room."""
    table = Table(
        box=None, pad_edge=False, header_style="bold cyan", width=min(width, 120), expand=True
    )
    for column, heading in enumerate(headings, 1):
        table.add_column(
            _line(heading),
            justify="left" if column <= texts else "right",
            no_wrap=True,
            ratio=1 if column == texts else None,
            min_width=6 if column > texts else None,
        )
    for row in rows:
        table.add_row(*map(_line, row))
    return table


def _line(text: str, style: str = "") -> Text:
    # A `Text` is never read as markup.
    shown = printable(text) if _IS_UNICODE else printable(text).replace("µ", "u")
    return Text(shown, style, no_wrap=True, overflow="ellipsis" if _IS_UNICODE else "crop")


def _percent(ratio: object) -> str:
    return f"{ratio:.1%}" if isinstance(ratio, float) else "-"
