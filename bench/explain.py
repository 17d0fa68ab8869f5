"""The live curve against the simulator, and what it and the records of requests cost.

`curve` replays each trace against a daemon, through the public client, with blocks of one page.
`cost` times RAM hits with and without a report for each. The exit status is 1 for a missed target.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.eviction import FILES
from bench.figures import KIB, Row
from bench.replay import daemon_settings
from kvcached import Client, Scope
from kvcached.block import PAGE_BYTES
from kvcached.simulator.replay import Cache, replay
from kvcached.simulator.sizing import policy_factory
from kvcached.simulator.trace import Trace, build_trace, read_trace
from kvcached.tools.control import Control
from kvcached.wire.trace import TraceRequest
from tests.support import Daemon

_BLOCKS = {"conversation": 7310, "synthetic": 4392, "coding": 2672}
_SCOPE = Scope(model="replay", dtype="", block_size=512)
_PAGE = bytes(PAGE_BYTES)
_BUSY_REQUESTS_PER_SECOND = 100


def serve(cache: Client, trace: Trace, *, reports: bool) -> None:
    """As a connector would: match, load, report, and put the rest."""
    buffers = [bytearray(PAGE_BYTES)] * max(len(request.blocks) for request in trace.requests)
    size, digest_of = _SCOPE.block_size, functools.cache(lambda n: _SCOPE.key_digest(str(n)))
    for number, request in enumerate(trace.requests):
        digests = list(map(digest_of, request.blocks))
        began, matched = time.monotonic(), cache.match(digests)
        found = cache.get_into(digests[:matched], buffers[:matched])
        if reports:
            cache.report_request(
                str(number),
                [(_SCOPE, digests)],
                tokens=len(digests) * size,
                matched_tokens=matched * size,
                loaded_tokens=found * size,
                looked_up_at=began,
            )
        if rest := digests[found:]:
            cache.put(
                _SCOPE, rest, [_PAGE] * len(rest), parent=digests[found - 1] if found else None
            )
    cache.stats()


def curve(args: argparse.Namespace) -> Iterator[Row]:
    for name in args.traces:
        trace = read_trace(str(args.folder / FILES[name]))
        if args.requests:
            first = trace.requests[: args.requests]
            trace = build_trace(TraceRequest([*r.blocks], 1000 * r.seconds) for r in first)
        ssd = round(_BLOCKS[name] * args.ssd_share)
        ram = _BLOCKS[name] - ssd
        settings = daemon_settings(args.policy, ram, ssd) | {"evict_interval_ms": 10}
        points, seconds = _live_curve(trace, settings, reports=True)
        gaps, figures = [], []
        for point in points:
            sizes = Cache.of_blocks(round(ram * point["factor"]), round(ssd * point["factor"]))
            simulated = replay(trace, policy_factory(args.policy, trace), sizes).ratio
            gaps.append(abs(point["hit_ratio"] - simulated))
            figures.append(f"x{point['factor']:g} {point['hit_ratio']:.1%} ({simulated:.1%})")
        what = f"{name}, {args.policy}, {ram} + {ssd} blocks, live (simulated)"
        yield Row(what, ", ".join(figures), "within 3 points", max(gaps) <= 0.03)
        if args.cpu:
            extra = seconds - _live_curve(trace, settings, reports=False)[1]
            share, each = extra / trace.requests[-1].seconds, extra / len(trace.requests)
            figure = (
                f"{each * 1e6:.0f} µs a request: {share:.2%} of a core at the trace's rate, "
                f"{each * _BUSY_REQUESTS_PER_SECOND:.1%} at {_BUSY_REQUESTS_PER_SECOND} a second"
            )
            yield Row(f"{name}, curve and records", figure, "under 2% at its rate", share < 0.02)


def _live_curve(
    trace: Trace, settings: dict[str, object], *, reports: bool
) -> tuple[list[dict[str, float]], float]:
    """With the seconds of CPU that the daemon took."""
    with Daemon(**settings) as daemon, Control([daemon.uds]) as control:
        before = _cpu_seconds(daemon.pid)
        serve(daemon.client(timeout=60, engine="replay"), trace, reports=reports)
        return control.status()["curve"], _cpu_seconds(daemon.pid) - before


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost(args: argparse.Namespace, rounds: int = 12, requests: int = 300) -> Iterator[Row]:
    """Requests of 64 blocks of 16 tokens come a millisecond apart. Rounds take turns."""
    scope, tokens = Scope(model="bench", dtype="uint8", block_size=16), list(range(65 * 16))
    chain, buffers = scope.digests(tokens), [bytearray(64 * KIB) for _ in range(64)]
    hit_times: dict[bool, list[float]] = {False: [], True: []}
    report_times = []
    with Daemon() as daemon:
        cache = daemon.client(engine="bench")
        assert cache.put(scope, chain[:64], buffers) == 64
        for reports in [False, True] * rounds:
            times = []
            for _ in range(requests):
                time.sleep(0.001)
                began = time.monotonic()
                found = cache.get_into(chain[: cache.match(chain)], buffers)
                times.append((ended := time.monotonic()) - began)
                assert found == 64
                if reports:
                    cache.report_request(
                        "id", [(scope, chain)], tokens=1040, loaded_tokens=1024, token_ids=tokens
                    )
                    report_times.append(time.monotonic() - ended)
            hit_times[reports].append(median(times) * 1e6)
        assert cache.stats().requests == rounds * requests
    without, with_records = hit_times[False], hit_times[True]
    yield Row(
        "A RAM hit of 4 MiB",
        f"{median(with_records):.0f} µs with records, {median(without):.0f} µs without "
        f"(rounds from {min(without):.0f} to {max(without):.0f}); the report takes "
        f"{median(report_times) * 1e6:.0f} µs after it",
        "within the spread",
        median(with_records) <= max(without),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("cost").set_defaults(part=cost)
    replaying = parts.add_parser("curve")
    replaying.set_defaults(part=curve)
    add = replaying.add_argument
    add("folder", type=Path)
    add("--traces", nargs="+", choices=FILES, default=list(FILES))
    add("--policy", default="lru")
    add("--ssd-share", type=float, default=0, help="of the blocks; the rest are in RAM")
    add("--requests", type=int, help="replay only this many")
    add("--cpu", action="store_true", help="replay again without reports, and compare the CPU")
    args = parser.parse_args()
    missed = 0
    for row in args.part(args):
        print(row, flush=True)
        missed += not row.is_met
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
