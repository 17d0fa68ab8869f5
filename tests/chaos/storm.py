"""Kill and freeze a small cluster's daemons, clients and etcd at random. See docs/testing.md.

python -m tests.chaos.storm [--kills 1000] [--seed 1] [--transport quic]
"""

import argparse
import random
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from tests.chaos.chains import LAYERS, Chain
from tests.chaos.engine import HURRY_SECONDS
from tests.chaos.node import DEADLINE_SECONDS, KINDS, Node
from tests.chaos.record import Record
from tests.cluster.etcd_server import EtcdServer
from tests.support import wait_until

KILLS = ("daemon_kills", "client_kills", "etcd_kills")
# Of each 50 kills. After them the cluster rests and is checked for leaks.
_ROUND = {"daemon_kills": 15, "client_kills": 32, "etcd_kills": 3}
_OTHER_FAULTS = {"daemon_freezes": 6, "client_freezes": 6, "etcd_freezes": 1, "daemon_stops": 1}
_LOG_BYTES = 20_000


class Storm:
    def __init__(self, stack, record, seed, transport="quic", pause=1.0, engine=None):
        self._record, self._rng, self._pause = record, random.Random(seed), pause
        self._etcd = stack.enter_context(EtcdServer())
        cluster = {"etcd_endpoints": [self._etcd.url]}
        common = {"transport": transport, "cluster": cluster, "engine": engine}
        self.nodes = [
            stack.enter_context(closing(Node(kind, record, seed=seed, **common))) for kind in KINDS
        ]
        self._await_cluster()

    def round(self, faults):
        """Deal out the faults. Each node, and etcd, suffers its own while the others do."""
        hands = {victim: [] for victim in [*self.nodes, None]}
        for fault, times in faults.items():
            nodes = self._rng.sample(self.nodes, len(self.nodes))
            for turn in range(times):
                hands[None if "etcd" in fault else nodes[turn % len(nodes)]].append(fault)
        with ThreadPoolExecutor(len(hands)) as threads:
            seeds = [self._rng.random() for _ in hands]
            list(threads.map(self._suffer, hands, hands.values(), seeds))
        with ExitStack() as resting:
            for node in self.nodes:
                resting.enter_context(node.at_rest())
            self._await_cluster()
            for node in self.nodes:
                node.check_leaks()
                node.check_health()

    @contextmanager
    def logs_on_trouble(self):
        findings, is_sound = len(self._record.findings), False
        try:
            yield
            is_sound = len(self._record.findings) == findings
        finally:
            for node in [] if is_sound else self.nodes:
                print(f"--- the end of {node.kind}'s log\n{node.daemon.log[-_LOG_BYTES:]}")

    def _suffer(self, node, faults, seed):
        rng = random.Random(seed)
        rng.shuffle(faults)
        # A restart wipes out what a daemon has leaked, so some clients must die after the last.
        for _ in range(min(3, faults.count("client_kills"))):
            faults.append(faults.pop(faults.index("client_kills")))
        for fault in faults:
            time.sleep(rng.uniform(0, 2 * self._pause) * (1 if node else 6))
            if node:
                node.check_health()
                node.await_mortal_engines()
                # Another node's engines too, so that peers are fetching.
                for busy in {node, rng.choice(self.nodes)}:
                    busy.hurry()
                time.sleep(rng.uniform(0.1, 1) * HURRY_SECONDS)
            getattr(self, f"_{fault}")(node, rng)
            self._record.count(**{fault: 1})

    def _daemon_kills(self, node, rng):
        if rng.random() < 0.1:
            share = rng.uniform(0.5, 1)
            node.restart(meanwhile=lambda: node.kill_while_starting(share))
            self._record.count(further_kills_during_start=1)
        else:
            node.restart()

    def _daemon_stops(self, node, rng):
        node.restart(kill=False)

    def _client_kills(self, node, rng):
        node.replace_engine(rng.choice(node.await_mortal_engines()), is_native=rng.random() < 0.5)

    def _etcd_kills(self, _, rng):
        self._etcd.kill()
        time.sleep(rng.uniform(0, 4 * self._pause))
        rng.choice([self._etcd.start, self._etcd.wipe])()

    def _daemon_freezes(self, node, rng):
        _freeze(node.daemon, rng)

    def _client_freezes(self, node, rng):
        _freeze(rng.choice(node.seats), rng, meanwhile=node.hurry)

    def _etcd_freezes(self, _, rng):
        _freeze(self._etcd, rng)

    def _await_cluster(self):
        """Every node is registered, and can read from the next one."""
        wait_until(lambda: len(self._etcd.contents()) == len(self.nodes), "the nodes to register")
        for holder, reader in zip(self.nodes, self.nodes[1:] + self.nodes, strict=False):
            probe = Chain.named(f"probe {self._rng.random()}", 0)
            arrives = partial(_arrives, probe, holder.cache, reader.cache)
            wait_until(arrives, f"{reader.kind} to read from {holder.kind}")


def _arrives(chain, holder, reader):
    holder.put(*chain, chain.blocks(), LAYERS)
    return reader.get(chain.digests) == chain.blocks()


def _freeze(victim, rng, meanwhile=lambda: None):
    victim.freeze()
    try:
        meanwhile()
        time.sleep(rng.choice([0.05, 0.3, 1.5, DEADLINE_SECONDS + 1]))
    finally:
        victim.thaw()


def _rounds(kills):
    whole, rest = divmod(kills, sum(_ROUND.values()))
    yield from [_ROUND | _OTHER_FAULTS] * whole
    if rest:
        yield {"daemon_kills": rest // 2, "client_kills": rest - rest // 2}


def _summarise(record):
    for name, amount in sorted(record.counts.items()):
        print(f"{amount:>15,} {name.replace('_', ' ')}")
    print("Longest calls:", ", ".join(f"{n} {s} s" for n, s in record.longest_calls.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--transport", default="quic")
    options = parser.parse_args()
    record, started = Record(on_finding=lambda text: print(text, flush=True)), time.monotonic()
    with ExitStack() as stack:
        storm = Storm(stack, record, options.seed, options.transport)
        stack.callback(_summarise, record)
        for faults in _rounds(options.kills):
            with storm.logs_on_trouble():
                storm.round(faults)
            kills, seconds = sum(record.counts[kind] for kind in KILLS), time.monotonic() - started
            print(f"{kills} kills, {len(record.findings)} findings, {seconds:.0f} s", flush=True)
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"Processor time: {sum(usage.ru_utime + usage.ru_stime for usage in used):.0f} s")
    return bool(record.findings)


if __name__ == "__main__":
    sys.exit(main())
