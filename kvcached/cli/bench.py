"""Measure the running daemon against the service levels and its hardware."""

import argparse
import json
import signal
import sys
from typing import TYPE_CHECKING

import attrs

from kvcached.cli._options import add_common_options, connect, seconds, whole
from kvcached.cli._output import print_table, progress, say
from kvcached.logs import printable
from kvcached.tools.units import counted, duration, size

if TYPE_CHECKING:
    from kvcached.tools.bench import Level, Rate

_VERDICTS = {True: "met", False: "MISSED", None: "-"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It stores at most --mib, or an eighth of RAM, here and on one peer, and removes it "
        "afterwards. A full tier gives up that much of its coldest blocks. The exit status is 1 "
        "if a latency is missed."
    )
    add = parser.add_argument
    add("--seconds", type=seconds, default=2.0, metavar="S", help="for each level (default: 2)")
    add("--block-kib", type=whole(1, 8192), default=64, metavar="N", help="RAM, SSD (default: 64)")
    add("--mib", type=whole(1, 4096), default=256, metavar="N", help="to store (default: 256)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--peer", metavar="NODE", help="the one to read from (default: the nearest)")
    where.add_argument("--local", action="store_true", help="leave the peers alone")
    add_common_options(parser)


def run(args: argparse.Namespace) -> int:
    from kvcached.tools.bench import HIT_RATIO_TARGET, Bench
    from kvcached.tools.rates import hit_ratio

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # So that it cleans up.
    with connect(args) as daemon:
        with progress("measuring") as shown:
            bench = Bench(daemon, args.seconds, args.mib << 20, shown.show)
            peer = None if args.local else bench.choose_peer(args.peer)
            where = "here" if peer is None else f"here and on {printable(peer)}"
            print(
                f"Storing up to {size(bench.budget_bytes)} {where}, to be removed afterwards. "
                "A full tier gives up as much.",
                file=sys.stderr,
            )
            levels = bench.run(args.block_kib << 10, peer)
            rates = bench.rates(peer)
        before, after = bench.status["stats"], daemon.status()["stats"]
    ratio = hit_ratio(before)
    is_ratio_met = None if ratio is None else ratio >= HIT_RATIO_TARGET
    displaced = {
        name: after[name] - before[name] for name in ("ram_evictions", "dropped", "ssd_evictions")
    }
    if args.json:
        result = {
            "levels": [attrs.asdict(level) for level in levels],
            "rates": [attrs.asdict(rate) for rate in rates],
            "hit_ratio": {"value": ratio, "target": HIT_RATIO_TARGET, "is_met": is_ratio_met},
            "fallbacks": before["fallbacks"],
            "meanwhile": displaced,
        }
        print(json.dumps(result))
    else:
        headings = "level", "block", "samples", "p50", "p99", "p99 target", "result", ""
        print_table([headings, *map(_cells, levels)])
        print()
        print_table([("rate", "block", "delivered", "hardware", "share", ""), *map(_row, rates)])
        shown_ratio = "no reads yet" if ratio is None else f"{ratio:.1%}, {_VERDICTS[is_ratio_met]}"
        say(f"Hit ratio of real traffic so far (target {HIT_RATIO_TARGET:.0%}): {shown_ratio}")
        if "buffered" in before["fallbacks"]:
            say("The SSD tier is buffered, so its hits may have come from the page cache.")
        say(
            f"Meanwhile {counted(displaced['ram_evictions'], 'block')} left this node's RAM, and "
            f"{displaced['dropped'] + displaced['ssd_evictions']:,} were dropped or left its SSD."
        )
    return int(any(level.is_met is False for level in levels))


def _cells(level: "Level") -> tuple[str, ...]:
    return (
        level.name,
        size(level.block_bytes) if level.block_bytes else "-",
        f"{level.samples:,}",
        *map(duration, (level.p50_seconds, level.p99_seconds, level.target_seconds)),
        _VERDICTS[level.is_met],
        level.note,
    )


def _row(rate: "Rate") -> tuple[str, ...]:
    ours, limit = rate.bytes_per_sec, rate.limit_bytes_per_sec
    figures = (f"{each / 1e9:.2f} GB/s" if each else "-" for each in (ours, limit))
    share = f"{ours / limit:.0%}" if ours and limit else "-"
    return rate.name, size(rate.block_bytes), *figures, share, rate.note
