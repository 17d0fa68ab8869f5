"""List recent requests: what each matched, from which tier, and why no more did."""

import argparse
import json
from typing import Any

from kvcached.cli._options import add_common_options, connect, whole
from kvcached.cli._output import print_table, say
from kvcached.errors import InvalidRequest
from kvcached.stats import Cause
from kvcached.tools.causes import why
from kvcached.tools.units import duration
from kvcached.wire import local

_HEADINGS = ("ago", "id", "engine", "model", "tokens", "own", "loaded", "matched in", "why no more")
_TIERS = {"ram": "RAM", "ssd": "SSD", "remote": "peers"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The newest come first. Of a prompt's tokens, 'own' are those that the engine held itself, "
        "and 'loaded' those that it took from this cache."
    )
    add = parser.add_argument
    add("-n", "--limit", type=whole(1, local.MAX_RECORDS), metavar="N", help="default: 20")
    add("--id", default="", help="only requests whose id contains this")
    causes = [cause.value for cause in Cause]
    add("--cause", choices=causes, metavar="CAUSE", help=f"only one of: {', '.join(causes)}")
    for name in ("model", "tenant", "engine"):
        add(f"--{name}", default="", help=f"only this {name}'s")
    add_common_options(parser)
    parser.set_defaults(limit=20)


def run(args: argparse.Namespace) -> int:
    given = args.id, args.cause or "", args.model, args.tenant, args.engine
    filters = [text.encode(errors="replace").decode() for text in given]
    with connect(args) as daemon:
        if daemon.welcome.revision < local.REPORTS_REVISION:
            raise InvalidRequest("this daemon is too old to keep records of requests: upgrade it")
        rows = daemon.ask(local.GetRequests(args.limit, *filters))["requests"]
    if args.json:
        print(json.dumps({"requests": rows}))
    elif rows:
        print_table([_HEADINGS, *map(_cells, rows)])
    elif any(filters):
        say("No recent request fits. The daemon keeps only the latest, and none across a restart.")
    else:
        say("No engine has looked up a request since the daemon started.")
    return 0


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    is_reported = row["loaded_tokens"] is not None
    return (
        duration(row["age_seconds"]),
        row["id"] or "-",
        row["engine"] or "-",
        (row["model"] or "-") + (f" ({row['tenant']})" if row["tenant"] else ""),
        f"{row['tokens']:,}",
        f"{row['engine_tokens']:,}" if is_reported else "-",
        f"{row['loaded_tokens']:,}" if is_reported else "-",
        ", ".join(f"{_TIERS[tier]} {count:,}" for tier, count in row["tiers"].items()) or "-",
        why(row),
    )
