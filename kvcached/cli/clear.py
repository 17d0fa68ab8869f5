"""Remove the blocks of a model, salt or tenant, or all, for good: here or cluster-wide."""

import argparse
import json
from typing import Any

from kvcached.cli._options import add_common_options, connect
from kvcached.cli._output import progress, say
from kvcached.tools.units import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", action=_Once, help="the model's name, as `kvcached top` shows it"
    )
    parser.add_argument("--salt", action=_Once, help="a cache salt, as requests carry it")
    parser.add_argument("--tenant", action=_Once, help="a tenant, as its engines name it")
    parser.add_argument("--all", action="store_true", help="every block")
    parser.add_argument("--cluster", action="store_true", help="on every node; needs mTLS")
    add_common_options(parser)
    parser.set_defaults(usage_error=parser.error)


class _Once(argparse.Action):
    """Refuses a second value, which would otherwise leave the first uncleared without a word."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "give it once, and run the command for each")
        setattr(namespace, self.dest, values)


def run(args: argparse.Namespace) -> int:
    from kvcached.address import Scope
    from kvcached.tools.control import TIMEOUT_SECONDS
    from kvcached.wire import local
    from kvcached.wire.selector import Selector

    fields = [
        (name, value) for name in ("salt", "tenant") if (value := vars(args)[name]) is not None
    ]
    if args.all == (args.model is not None or bool(fields)) or len(fields) > 1:
        args.usage_error("give either --all, or --model, --salt or --tenant; --model may join one")
    if args.model is not None:
        Scope(model=args.model, dtype="", block_size=1)
    selector = Selector.of(args.model, *fields[0]) if fields else Selector(args.model)
    nodes: list[dict[str, Any]]
    with connect(args) as daemon, progress("clearing"):
        status = daemon.status()
        request = local.clear_request(
            selector, TIMEOUT_SECONDS, daemon.welcome, cluster=args.cluster
        )
        if args.cluster:
            nodes = daemon.ask(request)["nodes"]
        else:
            count = daemon.call(request, local.Done).count
            nodes = [{"node_id": status["stats"]["node_id"], "cleared": count, "problem": None}]
    nodes[1:] = sorted(nodes[1:], key=lambda node: node["node_id"])
    missed = [node["node_id"] for node in nodes if node["cleared"] is None]
    total = sum(node["cleared"] or 0 for node in nodes)
    if args.json:
        print(json.dumps({"model": args.model, "cleared": total, "missed": missed, "nodes": nodes}))
    else:
        _print(nodes, bool(missed))
        held = [row["model"] for row in status["models"] if row["blocks"]]
        if not total and held and args.model is not None and args.model not in held:
            say(f"No model was called {args.model!r}. This node holds: {', '.join(held[:10])}")
        if status["peers"] and not args.cluster:
            say("Its peers keep theirs; --cluster clears those too.")
    return int(any(node["problem"] for node in nodes))


def _print(nodes: list[dict[str, Any]], has_missed: bool) -> None:
    for node in nodes:
        if node["cleared"] is None:
            say(f"MISSED {node['node_id']}: {node['problem']}")
        else:
            trouble = f", BUT {node['problem']}" if node["problem"] else "."
            say(f"Cleared {counted(node['cleared'], 'block')} on {node['node_id']}{trouble}")
    if has_missed:
        say("A missed node catches up when it rejoins. Until then, the others refuse those blocks.")
