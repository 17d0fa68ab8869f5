"""A long prefix from another node, beside one bare TLS stream and Mooncake Store over TCP.

Everything runs on one loopback with an MTU of 1500, in a network namespace that has nothing else.
Ours has mTLS and checksums, and its RAM is full. Mooncake's TCP has neither. Rounds alternate.
"""

import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import trio

from bench import peer_paths
from bench.figures import GIB, KIB, MIB, Row
from bench.peers.contender import PATIENCE_SECONDS, BenchmarkError, private_memory
from bench.peers.contenders import MOONCAKE_OVER_TCP
from bench.peers.race import started
from bench.peers.workload import Workload
from kvcached import Scope
from kvcached.abc import TlsFiles, checksum
from kvcached.transports.pki import init_pki
from tests.support import Daemon, wait_until

LARGE, SMALL = 2 * MIB, 256 * KIB
STEP_BYTES = peer_paths.BATCH * MIB
"""What bare TLS moves in one call. A prefix is a multiple of it."""
SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
_LOOP_SHARES = {LARGE: 0.25, SMALL: 0.5}
_LARGE_HOST_CORES = 16


class Fetch(NamedTuple):
    seconds: float
    cpu_seconds: Counter[str]
    """By node and thread, as in "reader loop"."""


class Pair:
    """A daemon that holds a prefix, and one whose client reads it."""

    def __init__(self, holder: Daemon, reader: Daemon, memory: memoryview) -> None:
        self._pids = {"holder": holder.pid, "reader": reader.pid}
        self._holder, self._reader = (d.client(timeout=PATIENCE_SECONDS) for d in (holder, reader))
        self._memory, self._serial = memory, 0

    def fetch(self, size: int) -> Fetch:
        """Time `get_into` of a new prefix, in blocks of `size` bytes."""
        blocks = [self._memory[at : at + size] for at in range(0, len(self._memory), size)]
        self._serial += 1
        digests = SCOPE.digests([self._serial] * len(blocks))
        for block, digest in zip(blocks, digests, strict=True):
            block[:32] = block[-32:] = digest
        expected = checksum(self._memory)
        self._holder.clear()
        if self._holder.put(SCOPE, digests, blocks) != len(blocks):
            raise BenchmarkError("the holder did not take the prefix")
        for block in blocks:
            block[:32] = block[-32:] = bytes(32)
        wait_until(lambda: self._reader.match(digests) == len(blocks), "the directory")
        before, began = self._cpu_seconds(), time.perf_counter()
        count = self._reader.get_into(digests, blocks)
        result = Fetch(time.perf_counter() - began, self._cpu_seconds() - before)
        if count != len(blocks) or checksum(self._memory) != expected:
            raise BenchmarkError(f"wrong or missing bytes: {count} of {len(blocks)} blocks came")
        return result

    def _cpu_seconds(self) -> Counter[str]:
        used: Counter[str] = Counter(client=time.process_time())
        for node, pid in self._pids.items():
            for task in Path(f"/proc/{pid}/task").iterdir():
                kind = "loop" if task.name == str(pid) else "threads"
                used[f"{node} {kind}"] += int((task / "schedstat").read_text().split()[0]) / 1e9
        return used


@contextmanager
def pair(transport: str, files: TlsFiles, memory: memoryview) -> Iterator[Pair]:
    security = {"ca_file": files.ca, "cert_file": files.cert, "key_file": files.key}
    with ExitStack() as stack:
        daemons = [
            Daemon(
                transport=transport,
                ram_gib=1.25 * len(memory) / GIB,
                ssd_gib=0,
                peer_timeout_ms=30_000,
                security={"require_mtls": True, **security},
            )
            for _ in range(2)
        ]
        for daemon, other in zip(daemons, daemons[::-1], strict=True):
            daemon.configure(cluster={"peers": [other.quic_listen]})
            stack.enter_context(daemon)
        nodes = Pair(*daemons, memory)
        for _ in range(2):  # These fill the reader's RAM, and open the connections.
            nodes.fetch(LARGE)
        yield nodes


def copy_seconds(memory: memoryview, size: int) -> float:
    """A plain copy of one block, from memory to memory."""
    half, began = len(memory) // 2, time.thread_time()
    for at in range(0, half, size):
        memory[at : at + size] = memory[half + at : half + at + size]
    return (time.thread_time() - began) / (half // size)


def targets(prefix_bytes: int, rounds: int, peers_python: Path | None) -> Iterator[Row]:
    """Mooncake runs only with `peers_python`."""
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500"], check=True)
    memory = private_memory(prefix_bytes)
    for at in range(0, prefix_bytes, STEP_BYTES):
        memory[at : at + STEP_BYTES] = peer_paths.stocked().host.memory[:STEP_BYTES]
    workload = Workload(LARGE, 0, 1, prefix_bytes // LARGE)
    with ExitStack() as stack:
        files = init_pki(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        bare = stack.enter_context(peer_paths.bare_tls(peer_paths.THIS_HOST, files))
        mooncake = peers_python and stack.enter_context(
            started(MOONCAKE_OVER_TCP, workload, [1], peers_python)
        )
        if mooncake:
            mooncake.batched_get(workload)

        async def bare_seconds() -> float:
            calls = prefix_bytes // STEP_BYTES
            return sum([await bare.timed(peer_paths.BATCH) for _ in range(calls)])

        for transport in ("quic", "tcp"):
            fetches: dict[int, list[Fetch]] = {LARGE: [], SMALL: []}
            copies: dict[int, list[float]] = {LARGE: [], SMALL: []}
            others: dict[str, list[float]] = {"one bare TLS stream": []}
            with pair(transport, files, memory) as nodes:
                for _ in range(rounds):
                    fetches[LARGE].append(nodes.fetch(LARGE))
                    others["one bare TLS stream"].append(trio.run(bare_seconds))
                    if mooncake:
                        seconds = prefix_bytes / 1e9 / mooncake.batched_get(workload).gb_per_second
                        others.setdefault("Mooncake's plain TCP", []).append(seconds)
                for _ in range(rounds):
                    fetches[SMALL].append(nodes.fetch(SMALL))
                    for size, times in copies.items():
                        times.append(copy_seconds(memory, size))
            yield _prefix_row(transport, prefix_bytes, fetches[LARGE], others)
            for size, each in fetches.items():
                yield _loop_row(transport, size, prefix_bytes // size, each, median(copies[size]))


def _prefix_row(
    transport: str, size: int, fetches: list[Fetch], others: dict[str, list[float]]
) -> Row:
    rate = size / 1e9 / median(fetch.seconds for fetch in fetches)
    parts, ratios = [], []
    for name, times in others.items():
        each = [theirs / ours.seconds for ours, theirs in zip(fetches, times, strict=True)]
        ratios.append(median(each))
        parts.append(
            f"{ratios[-1]:.2f} ({min(each):.2f}-{max(each):.2f}) times {name}, at "
            f"{size / 1e9 / median(times):.2f}"
        )
    cpu = ", ".join(
        f"{name} {median(fetch.cpu_seconds[name] for fetch in fetches) / size * 1e12:.0f}"
        for name in sorted(fetches[0].cpu_seconds)
    )
    is_large_host = len(os.sched_getaffinity(0)) >= _LARGE_HOST_CORES
    return Row(
        f"A prefix of {size // MIB:,} MiB from a peer over `{transport}`, with mTLS",
        f"{rate:.2f} GB/s: {'; '.join(parts)}. CPU ms a GB: {cpu}",
        "6 GB/s" if is_large_host else "1.5 times bare TLS",
        rate >= 6 if is_large_host else ratios[0] >= 1.5,
    )


def _loop_row(transport: str, size: int, count: int, fetches: list[Fetch], copy: float) -> Row:
    seconds = median(fetch.cpu_seconds["reader loop"] for fetch in fetches) / count
    label = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
    return Row(
        f"The loop's CPU time for a block of {label} fetched over `{transport}`",
        f"{seconds * 1e6:.0f} µs: {seconds / copy:.2f} times a copy's {copy * 1e6:.0f}",
        f"{_LOOP_SHARES[size]} at most",
        seconds / copy <= _LOOP_SHARES[size],
    )
