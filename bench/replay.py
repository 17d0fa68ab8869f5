"""Replays a trace against a live daemon, through the public client, and compares the simulator.

Blocks are one page each and every one that is read is checked. The simulator is given the times at
which the requests came, the room above the watermark, and the disk's rate, which is measured
beforehand. The exit status is 1 if the two differ by more than 2 points, or a live hit ratio is
under --at-least.
"""

import argparse
import math
import sys
import time
from itertools import count
from pathlib import Path

import attrs

from bench.eviction import FILES
from kvcached import Client, Scope
from kvcached.block import PAGE_BYTES
from kvcached.simulator.replay import DEFAULT_BLOCK_TOKENS, Cache, replay
from kvcached.simulator.sizing import policy_factory
from kvcached.simulator.trace import Request, Trace, build_trace, read_trace
from kvcached.wire.trace import TraceRequest
from tests.support import Daemon

_WATERMARK = 0.9
_FILE_BYTES = 2 * PAGE_BYTES  # A header and the block.
_LONGEST_PAUSE_SECONDS = 0.05
_CHUNK_BLOCKS = 32
_RATE_SECONDS = 4.0
_buffers: list[bytearray] = []


def daemon_settings(policy: str, ram_blocks: int, ssd_blocks: int) -> dict[str, object]:
    """For a daemon that keeps that many blocks, with room above its watermark for puts."""
    return {
        "policy": policy,
        "ram_gib": round(ram_blocks / _WATERMARK) * PAGE_BYTES / 2**30,
        "ram_high_watermark": _WATERMARK,
        "ssd_gib": ssd_blocks * _FILE_BYTES / 2**30,
    }


def write_rate(folder: Path, settings: dict[str, object]) -> float:
    """How many bytes a second reach the SSD of a full cache, from a client that outruns it."""
    scope, blocks = Scope(model="rate", dtype="", block_size=1), [bytes(PAGE_BYTES)] * _CHUNK_BLOCKS
    with Daemon(parent_dir=folder, **settings) as daemon:
        cache, numbers, marks = daemon.client(timeout=60), count(), []
        for seconds in (_RATE_SECONDS / 4, _RATE_SECONDS):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                cache.put(scope, scope.digests([next(numbers)] * _CHUNK_BLOCKS), blocks)
            marks.append(cache.stats().bytes_written)
    return (marks[1] - marks[0]) / _RATE_SECONDS


def play(cache: Client, trace: Trace, speed: float) -> tuple[float, Trace]:
    """The hit ratio, and the trace as it was played: pauses shrink by `speed`.

    The client never waits for the evictor.
    """
    scope = Scope(model="replay", dtype="", block_size=trace.block_tokens or DEFAULT_BLOCK_TOKENS)
    hits, previous_seconds, played = 0, 0.0, []
    start = began = time.monotonic()
    for request in trace.requests:
        pause = min((request.seconds - previous_seconds) / speed, _LONGEST_PAUSE_SECONDS)
        time.sleep(max(0.0, began + pause - time.monotonic()))
        previous_seconds, began = request.seconds, time.monotonic()
        played.append(request._replace(seconds=began - start))
        hits += serve(cache, scope, request)
    return hits / trace.total_blocks, attrs.evolve(trace, requests=played)


def serve(cache: Client, scope: Scope, request: Request) -> int:
    """As an engine would: match, get what matched, and put the rest in chunks. Counts the hits."""
    digests = [scope.key_digest(str(number)) for number in request.blocks]
    matched = cache.match(digests)
    _buffers.extend(bytearray(PAGE_BYTES) for _ in range(matched - len(_buffers)))
    found = cache.get_into(digests[:matched], _buffers[:matched])
    if _buffers[:found] != list(map(_content, digests[:found])):
        raise AssertionError("the daemon returned wrong bytes")
    for start in range(found, len(digests), _CHUNK_BLOCKS):
        chunk, parent = digests[start : start + _CHUNK_BLOCKS], digests[start - 1]
        cache.put(scope, chunk, list(map(_content, chunk)), parent=parent if start else None)
    return found


def _content(digest: bytes) -> bytes:
    return digest * (PAGE_BYTES // len(digest))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trace", choices=FILES, default="coding")
    parser.add_argument("--policies", nargs="+", default=["lru", "learned"])
    parser.add_argument("--ram-blocks", type=int, default=2227)
    parser.add_argument("--ssd-blocks", type=int, default=1113)
    parser.add_argument("--speed", type=float, default=300, help="how much to compress time")
    parser.add_argument("--at-least", type=float, default=0, metavar="PERCENT")
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--requests", type=int, help="replay only this many")
    args = parser.parse_args()
    first = read_trace(str(args.folder / FILES[args.trace])).requests[: args.requests]
    trace = build_trace(
        TraceRequest([*request.blocks], 1000 * request.seconds) for request in first
    )
    missed = 0
    for policy in args.policies:
        settings = daemon_settings(policy, args.ram_blocks, args.ssd_blocks)
        rate = write_rate(args.dir.absolute(), settings) if args.ssd_blocks else math.inf
        with Daemon(parent_dir=args.dir.absolute(), **settings) as daemon:
            cache = daemon.client(timeout=60)
            ratio, played = play(cache, trace, args.speed)
            stats = cache.stats()
        sizes = attrs.evolve(
            Cache.of_blocks(args.ram_blocks, args.ssd_blocks),
            headroom_bytes=stats.ram_cap_bytes - args.ram_blocks * PAGE_BYTES,
            ssd_bytes_per_second=rate,
        )
        hits = replay(played, policy_factory(policy, played), sizes)
        live, simulated = 100 * ratio, 100 * hits.ratio
        is_met = abs(live - simulated) <= 2 and live >= args.at_least
        missed += not is_met
        disk = (
            f"; at {rate / 1e6:.0f} MB/s, {stats.bytes_written / stats.bytes_put:.2f} and "
            f"{hits.written:.2f} bytes written for each put"
        )
        print(
            "ok    " if is_met else "MISSED",
            f"{args.trace}, {policy}, {args.ram_blocks} + {args.ssd_blocks} blocks: live "
            f"{live:.2f}, simulated {simulated:.2f}{disk if args.ssd_blocks else ''}",
            flush=True,
        )
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
