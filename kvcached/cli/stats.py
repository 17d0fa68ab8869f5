"""Print the running daemon's counters."""

import argparse
import json
from collections import defaultdict
from typing import Any

from kvcached.cli._options import add_common_options, connect
from kvcached.cli._output import print_table
from kvcached.tools.units import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_options(parser)


def run(args: argparse.Namespace) -> int:
    from kvcached.wire import local

    with connect(args) as daemon:
        counters = daemon.ask(local.GetStats())
    if args.json:
        print(json.dumps(counters))
    else:
        tenants = counters.pop("tenants", {})
        rows = counters | _ratios(counters)
        for tenant, figures in tenants.items():
            rows |= {f"tenants.{tenant}.{name}": value for name, value in figures.items()}
        print_table((name, _shown(name, value)) for name, value in rows.items())
    return 0


def _ratios(counters: dict[str, Any]) -> dict[str, float]:
    counts = defaultdict(int, counters)  # An older daemon counts less.
    fractions = {
        "hit_ratio": (counts["hit_tokens"], counts["hit_tokens"] + counts["miss_tokens"]),
        "usable_share": (counts["usable_bytes"], counts["held_bytes"]),
        "written_per_byte_put": (counts["bytes_written"], counts["bytes_put"]),
    }
    return {name: part / whole for name, (part, whole) in fractions.items() if whole}


def _shown(name: str, value: object) -> object:
    if isinstance(value, list):
        return ", ".join(value) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{key} {_shown(name, count)}" for key, count in value.items()) or "none"
    if isinstance(value, float):
        return f"{value:.3f}"
    if "bytes" in name and isinstance(value, int) and value >= 1024:
        return f"{value} ({size(value)})"
    return "none" if value == "" else value
