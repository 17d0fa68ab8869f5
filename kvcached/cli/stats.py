"""Print the running daemon's counters."""

import argparse
import json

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
        print_table((name, _shown(name, value)) for name, value in counters.items())
    return 0


def _shown(name: str, value: object) -> object:
    if isinstance(value, list):
        return ", ".join(value) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{key} {count}" for key, count in value.items()) or "none"
    if "bytes" in name and isinstance(value, int) and value >= 1024:
        return f"{value} ({size(value)})"
    return "none" if value == "" else value
