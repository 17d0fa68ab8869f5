"""Hand what this node holds to peers or the object tier, most useful first."""

import argparse
import json
from typing import Any

from kvcached.cli._options import add_common_options, connect, seconds
from kvcached.cli._output import progress, say
from kvcached.errors import InvalidRequest
from kvcached.tools.units import counted, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=seconds, default=300, metavar="N", help="stop after N (default: 300)"
    )
    parser.add_argument(
        "--restart",
        action="store_true",
        help="only what a restart would lose: nothing with kv.ram_path, else what only RAM holds",
    )
    add_common_options(parser)


def run(args: argparse.Namespace) -> int:
    from kvcached.wire import local

    with connect(args) as daemon, progress("draining") as shown:
        if daemon.welcome.revision < local.DRAIN_REVISION:
            raise InvalidRequest("this daemon is too old to drain: upgrade it")
        report = daemon.ask(local.Drain(0, args.seconds, args.restart))
        while not report["is_over"]:
            done = [report["to_peers"], report["to_objects"], *report["unplaced"].values()]
            share = sum(amount["bytes"] for amount in done) / max(1, report["wanted"]["bytes"])
            shown.show(f"draining {size(report['wanted']['bytes'])}", share)
            report = daemon.ask(local.Drain(report["number"], args.seconds, args.restart))
    del report["is_over"], report["number"]
    broken_promises = report["retained_prefixes"] - report["retained_prefixes_kept"]
    is_incomplete = bool(report["unplaced"] or broken_promises)
    if args.json:
        print(json.dumps(report))
    else:
        _print(report, broken_promises, is_incomplete)
    return int(is_incomplete)


def _print(report: dict[str, Any], broken_promises: int, is_incomplete: bool) -> None:
    if not report["wanted"]["blocks"]:
        say("There is nothing to hand over.")
        return
    say(f"To hand over: {_amount(report['wanted'])}")
    for key, label in (("to_peers", "Held by peers"), ("to_objects", "In the object tier")):
        if report[key]["blocks"]:
            say(f"{label}: {_amount(report[key])}")
    for reason, amount in report["unplaced"].items():
        say(f"Not placed: {_amount(amount)}, because {reason}")
    if total := report["retained_prefixes"]:
        say(f"Retained prefixes that a peer now retains: {total - broken_promises} of {total}")
    if broken_promises:
        say("The others stay retained only here. A peer needs an SSD, and room in kv.retain_gib.")
    for node_id, problem in report["problems"].items() if is_incomplete else ():
        say(f"Peer {node_id}: {problem}")


def _amount(amount: dict[str, int]) -> str:
    return f"{counted(amount['blocks'], 'block')} ({size(amount['bytes'])})"
