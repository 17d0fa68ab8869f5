"""Replay a request trace, to compare eviction policies or size a cache."""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import TypeVar

from kvcached.cli._output import Progress, progress
from kvcached.errors import InvalidRequest

Value = TypeVar("Value")

_SWEEP_PERCENTS = (1, 2, 5, 10, 25, 50)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, parse: Callable[[str], object], metavar: str, text: str) -> None:
        parser.add_argument(flag, type=_list_of(parse), action="extend", metavar=metavar, help=text)

    parser.epilog = (
        "Options shown with ',...' take several values. With no size and no target, the sizes "
        "are 1% to 50% of the trace's distinct blocks."
    )
    parser.add_argument("trace", metavar="TRACE", help="JSON Lines, plain or gzipped; - for stdin")
    add_list("--policy", str, "P,...", "lru (the default), learned, a plugin, or belady: the bound")
    add_list("--capacity-blocks", _whole, "N,...", "one tier that holds this many blocks")
    add_list("--ram-gib", _gibibytes, "GIB,...", "as kv.ram_gib, instead of --capacity-blocks")
    add_list("--ssd-gib", _gibibytes, "GIB,...", "as kv.ssd_gib (default: 0)")
    add = parser.add_argument
    add("--ssd-gb-per-sec", type=_rate, metavar="GB", help="its write rate (default: it keeps up)")
    add("--bytes-per-token", type=_whole, metavar="N", help="of the model's keys and values")
    add("--packed", action="store_true", help="those bytes are bfloat16, and engines pack them")
    add("--block-tokens", type=_whole, metavar="N", help="where the trace does not show it")
    add("--watermark", type=_share, default=0.9, metavar="SHARE", help="kv.ram_high_watermark")
    add("--target-hit-ratio", type=_share, metavar="SHARE", help="find the size for, say, 55%%")
    add("--option", type=_option, action="append", metavar="KEY=VALUE", help="for a plugin policy")
    add(
        "--tenant",
        type=_tenant,
        action="append",
        metavar="NAME=RESERVED:LIMIT",
        help="as kv.tenants, such as search=0.25:1",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")
    add("--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> int:
    from kvcached.config.tenants import tenant_tables
    from kvcached.simulator.report import Report, check_plot_path
    from kvcached.simulator.sizing import Study, policy_factory
    from kvcached.simulator.trace import read_trace

    if args.capacity_blocks and (args.ram_gib or args.ssd_gib):
        raise InvalidRequest("give either --capacity-blocks, or --ram-gib and --ssd-gib")
    if (args.ssd_gib or args.ram_gib) and not all(args.ram_gib or [0]):
        raise InvalidRequest("--ram-gib must be given and above 0: every block passes through RAM")
    if args.ssd_gb_per_sec and not any(args.ssd_gib or ()):
        raise InvalidRequest("--ssd-gb-per-sec needs --ram-gib and --ssd-gib")
    if args.packed and not args.bytes_per_token:
        raise InvalidRequest(
            "--packed needs --bytes-per-token: a recorded trace has its blocks' stored size already"
        )
    try:
        tenants = tenant_tables(dict(args.tenant or ()))
    except ValueError as error:
        raise InvalidRequest(f"--tenant: expected {error}") from None
    if args.plot:
        check_plot_path(args.plot)
    with nullcontext(Progress("")) if args.quiet else progress("reading the trace") as shown:
        study = Study(
            read_trace(args.trace),
            bytes_per_token=args.bytes_per_token,
            is_packed=args.packed,
            block_tokens=args.block_tokens,
            watermark=args.watermark,
            ssd_bytes_per_second=1e9 * (args.ssd_gb_per_sec or math.inf),
            options=dict(args.option or ()),
            tenants=tenants,
            progress=lambda label, share: shown.show(f"simulating {label}", share),
        )
        policies, target = list(dict.fromkeys(args.policy or ["lru"])), args.target_hit_ratio
        for policy in policies:
            policy_factory(policy, study.trace)
        capacities = args.capacity_blocks or []
        if not (capacities or args.ram_gib) and (args.plot or target is None):
            unique = study.trace.unique_blocks
            capacities = sorted({max(1, unique * percent // 100) for percent in _SWEEP_PERCENTS})
        results = [study.at_blocks(policy, n) for n, policy in product(capacities, policies)]
        for ram, ssd, policy in product(args.ram_gib or [], args.ssd_gib or [0], policies):
            results.append(study.at_bytes(policy, ram, ssd))
        sizes = {policy: study.size_for(policy, target) for policy in policies} if target else {}
    report = Report(study.trace, results, target, sizes)
    print(report.as_json() if args.json else report.as_text())
    if args.plot:
        report.plot(args.plot)
    return 0


def _list_of(parse: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    return lambda text: [parse(item.strip()) for item in text.split(",")]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _whole(text: str) -> int:
    if not (1 <= _number(text) < 2**53 and _number(text).is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(_number(text))


def _gibibytes(text: str) -> int:
    if not 0 <= _number(text) < 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB, such as 64 or 0.5")
    return int(_number(text) * 2**30)


def _rate(text: str) -> float:
    if not 1e-9 <= _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GB a second, such as 2.5")
    return _number(text)


def _share(text: str) -> float:
    share = _number(text[:-1]) / 100 if text.endswith("%") else _number(text)
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.55 or 55%")
    return share


def _tenant(text: str) -> tuple[str, dict[str, float]]:
    name, _, fractions = text.rpartition("=")
    reserved, colon, limit = fractions.partition(":")
    if not (name and colon):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=RESERVED:LIMIT, such as a=0.25:1")
    return name, {"reserved": _number(reserved), "limit": _number(limit)}


def _option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
