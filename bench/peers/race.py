"""Runs the contenders in turns, on the same work, and takes each phase's figures."""

import itertools
import json
import os
import pkgutil
import random
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from bench.figures import percentile
from bench.peers.contender import PATIENCE_SECONDS, BenchmarkError
from bench.peers.contenders import Entry
from bench.peers.results import Case, Results, Sample
from bench.peers.workload import PHASES, Workload

ROOT = Path(__file__).parents[2]
_CHAINS_A_CLIENT = 1 << 16
_SETTLE_SECONDS = 0.005


def cpu_seconds(pids: Sequence[int]) -> float:
    # The id that clock_getcpuclockid(3) gives: all of a process's threads, in nanoseconds.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


class ClientProcess:
    def __init__(self, name: str, python: Path, environment: dict[str, str], log: Path) -> None:
        self._name, self._log = name, log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [python, "-m", "bench.peers.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=ROOT,
                env=os.environ | environment,
                text=True,
            )

    def send(self, do: str, **arguments: object) -> None:
        print(json.dumps({"do": do, **arguments}), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        assert self.process.stdout
        answered = select.select([self.process.stdout], [], [], 2 * PATIENCE_SECONDS)[0]
        if not (answered and (line := self.process.stdout.readline())):
            trouble = "failed" if answered else "hangs"
            raise BenchmarkError(f"{self._name} {trouble}:\n{self._log.read_text()[-4000:]}")
        return json.loads(line)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def ask(clients: Sequence[ClientProcess], do: str, **arguments: object) -> list[Any]:
    for client in clients:
        client.send(do, **arguments)
    return [client.receive() for client in clients]


class Lane:
    """One contender's running servers and clients."""

    def __init__(self, name: str, server_pids: list[int], clients: list[ClientProcess]) -> None:
        self.name = name
        self._server_pids = server_pids
        self._clients = clients
        self._first_numbers = itertools.count(1, _CHAINS_A_CLIENT)

    def round(self, workload: Workload, client_count: int) -> dict[str, Sample]:
        clients, samples = self._clients[:client_count], {}
        share = asdict(workload.share(client_count))
        for client in clients:
            client.send("begin", workload=share, first_number=next(self._first_numbers))
        for client in clients:
            client.receive()
        for phase in PHASES:
            if phase == "batched get":
                ask(clients, "forget")
            samples[phase] = self._phase(clients, phase)
        ask(clients, "verify")
        for client in clients:
            ask([client], "clear")
        self._settled_cpu_seconds(self._server_pids)
        return samples

    def batched_get(self, workload: Workload) -> Sample:
        """A round of one client and no single blocks, of which only the gets count."""
        clients, number = self._clients[:1], next(self._first_numbers)
        ask(clients, "begin", workload=asdict(workload), first_number=number)
        self._phase(clients, "batched put")
        ask(clients, "forget")
        sample = self._phase(clients, "batched get")
        ask(clients, "verify")
        ask(clients, "clear")
        return sample

    def _phase(self, clients: list[ClientProcess], phase: str) -> Sample:
        gigabytes = sum(ask(clients, "prepare", phase=phase)) / 1e9
        pids = self._server_pids + [client.process.pid for client in clients]
        cpu_before = self._settled_cpu_seconds(pids)
        ask(clients, "run", start=time.monotonic() + 0.003)
        cpu = 1e3 * (self._settled_cpu_seconds(pids) - cpu_before)
        stamps = ask(clients, "stamps")
        calls = [(b - a) * 1e6 for each in stamps for a, b in itertools.pairwise(each)]
        seconds = max(each[-1] for each in stamps) - min(each[0] for each in stamps)
        return Sample(median(calls), percentile(calls, 99), gigabytes / seconds, cpu / gigabytes)

    @staticmethod
    def _settled_cpu_seconds(pids: list[int]) -> float:
        """Work that a server does after it has answered counts too, and delays no other phase."""
        used = cpu_seconds(pids)
        for _ in range(200):
            time.sleep(_SETTLE_SECONDS)
            before, used = used, cpu_seconds(pids)
            if used - before < _SETTLE_SECONDS / 10:
                break
        return used


@contextmanager
def started(
    entry: Entry, workload: Workload, client_counts: Sequence[int], python: Path
) -> Iterator[Lane]:
    contender = pkgutil.resolve_name(entry.implementation)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvc-peers-")))
        servers = stack.enter_context(contender.serve(workload, folder, python))
        clients = []
        for index in range(max(client_counts)):
            log = folder / f"client-{index}.log"
            client = ClientProcess(entry.name, python, dict(contender.environment), log)
            stack.callback(client.close)
            # The first client also works alone, and so needs the most memory.
            largest = workload.share(min(count for count in client_counts if count > index))
            client.send(
                "connect",
                implementation=entry.implementation,
                address=servers.address,
                workload=asdict(largest),
            )
            clients.append(client)
        for client in clients:
            client.receive()
        yield Lane(entry.name, servers.pids, clients)


def race(
    entries: Sequence[Entry],
    workload: Workload,
    client_counts: Sequence[int],
    rounds: int,
    peers_python: Path | None = None,
) -> Results:
    results: Results = {}
    with ExitStack() as stack:

        def start(entry: Entry) -> Lane:
            python = peers_python if entry.is_peer and peers_python else Path(sys.executable)
            return stack.enter_context(started(entry, workload, client_counts, python))

        with ThreadPoolExecutor() as pool:
            lanes = list(pool.map(start, entries))
        for lane in lanes:  # Touches the memory of each server and client once.
            for count in client_counts:
                lane.round(workload, count)
        for number, count in itertools.product(range(rounds), client_counts):
            for lane in random.Random(number).sample(lanes, len(lanes)):
                for phase, sample in lane.round(workload, count).items():
                    by_name = results.setdefault(Case(phase, workload.size, count), {})
                    by_name.setdefault(lane.name, []).append(sample)
    return results
