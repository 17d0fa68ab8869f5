"""Pooled RAM and `drain` against their targets: real daemons on loopback replay the coding trace.

Blocks are one page each and every one that is read is checked. The client keeps to a fixed rate,
and never waits for a daemon. The exit status is 1 if a target is missed.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from bench.eviction import FILES
from bench.figures import Row
from bench.replay import daemon_settings, serve
from kvcached import Client, Scope
from kvcached.simulator.trace import Request, read_trace
from tests.cluster.helpers import join
from tests.support import Daemon, run_cli, wait_until

SCOPE = Scope(model="replay", dtype="", block_size=512)
NODE_BLOCKS = 2227
_REQUESTS_WHILE_AWAY = 20


@contextmanager
def cluster(count: int, blocks: int, policy: str, *, lends: bool = True) -> Iterator[list[Daemon]]:
    with ExitStack() as stack:
        settings = daemon_settings(policy, blocks, 0)
        yield [
            stack.enter_context(closing(Daemon(cluster={"lend_ram": lends}, **settings)))
            for _ in range(count)
        ]


def replay(
    requests: Sequence[Request], rate: float, route: Callable[[int, Request], Client]
) -> list[int]:
    """Each request's hits. `rate` is in blocks requested a second."""
    hits = []
    for number, request in enumerate(requests):
        began = time.monotonic()
        hits.append(serve(route(number, request), SCOPE, request))
        seconds = len(request.blocks) / rate
        time.sleep(max(0.0, began + seconds - time.monotonic()))
    return hits


def percent(requests: Sequence[Request], hits: Sequence[int], start: int = 0) -> float:
    return 100 * sum(hits[start:]) / sum(len(request.blocks) for request in requests[start:])


def conversation(request: Request) -> int:
    """In this trace, no two share their first block."""
    return random.Random(request.blocks[0]).getrandbits(32)


def one_busy_node(requests: Sequence[Request], rate: float, policy: str) -> Row:
    ratios = []
    for count, blocks in ((3, NODE_BLOCKS), (1, 3 * NODE_BLOCKS), (1, NODE_BLOCKS)):
        with cluster(count, blocks, policy) as daemons:
            cache = join(daemons)[0]
            ratios.append(percent(requests, replay(requests, rate, lambda *_, c=cache: c)))
    pooled, summed, alone = ratios
    figure = f"{pooled:.1f}%; one node with their RAM {summed:.1f}%, with its own {alone:.1f}%"
    what = f"three nodes, all traffic on one, {policy}"
    return Row(what, figure, "within 3 points", pooled >= summed - 3)


def evenly_loaded(requests: Sequence[Request], rate: float, policy: str) -> Row:
    results, start = [], len(requests) // 4
    for lends in (True, False):
        with cluster(3, NODE_BLOCKS, policy, lends=lends) as daemons:
            caches, before = join(daemons), []

            def route(number: int, request: Request, c=caches, before=before) -> Client:
                if number == start:  # They are full by now.
                    before.append(loopback_bytes())
                return c[conversation(request) % 3]

            hits = replay(requests, rate, route)
            results.append((percent(requests, hits, start), loopback_bytes() - before[0]))
    (ratio, traffic), (plain_ratio, plain_traffic) = results
    more = 100 * (traffic / plain_traffic - 1)
    figure = f"{ratio:.2f}%, and {plain_ratio:.2f}% without lending; {more:+.1f}% traffic"
    is_met = round(ratio, 1) >= round(plain_ratio, 1) and more < 5
    return Row(f"evenly loaded full nodes, {policy}", figure, "no lower, under +5%", is_met)


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def replaced(requests: Sequence[Request], rate: float, policy: str, way: str) -> float:
    """The hit ratio from the first replacement on. A node leaves before its successor starts."""
    start, step = len(requests) // 2, len(requests) // 8
    with cluster(3, NODE_BLOCKS, policy) as daemons, ThreadPoolExecutor(1) as pool:
        caches, serving, pending = join(daemons), [True] * 3, []

        def replace(node: int) -> None:
            if way == "drained":
                run_cli("drain", "--config", daemons[node].config_path)
            daemons[node].restart()
            caches[node] = daemons[node].client(timeout=60)
            for cache in caches:
                wait_until(lambda c=cache: c.stats().peers == 2)
            serving[node] = True

        def route(number: int, request: Request) -> Client:
            node, late = divmod(number - start, step)
            if way != "kept" and 0 <= node < 3 and not late:
                serving[node] = False
                pending.append(pool.submit(replace, node))
            # Time is compressed for requests, but not for a process's start.
            if pending and late == _REQUESTS_WHILE_AWAY:
                pending.pop().result()
            order = [(conversation(request) + shift) % 3 for shift in range(3)]
            return caches[next(node for node in order if serving[node])]

        return percent(requests, replay(requests, rate, route), start)


def replacing(requests: Sequence[Request], rate: float, policy: str) -> Row:
    kept, drained, lost = (replaced(requests, rate, policy, w) for w in ("kept", "drained", "lost"))
    figure = f"{drained:.1f}%; {kept:.1f}% with none replaced, {lost:.1f}% with no drain"
    what = f"replacing three full nodes one by one, {policy}"
    return Row(what, figure, "under 2 points less", kept - drained < 2)


SECTIONS = {"busy": one_busy_node, "even": evenly_loaded, "replace": replacing}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--policies", nargs="+", default=["lru"])
    parser.add_argument("--rate", type=float, default=15000, help="blocks requested a second")
    parser.add_argument("--requests", type=int, help="replay only this many")
    args = parser.parse_args()
    requests = read_trace(str(args.folder / FILES["coding"])).requests[: args.requests]
    missed = 0
    for policy in args.policies:
        for name in args.sections:
            row = SECTIONS[name](requests, args.rate, policy)
            missed += not row.is_met
            print(row, flush=True)
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
