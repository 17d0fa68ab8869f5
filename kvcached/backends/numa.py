"""This machine's NUMA nodes, and work on memory by threads that run on each.

Linux puts a page on the node of the thread that first touches it. Unlike `mbind`, that needs no
capability in a container, and it gives way to a policy that the operator has set.
"""

import contextlib
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

MAX_THREADS = 64
_NODES = Path("/sys/devices/system/node")
_STATUS = Path("/proc/self/status")


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]
    """Those on which this process may run."""
    memory_bytes: int


class Zone(NamedTuple):
    """The bytes of a buffer that belong on one node."""

    node: Node
    span: range


def nodes() -> list[Node]:
    """Those whose cores and memory this process may use. If that is not known, one for all."""
    cpus, found = frozenset(os.sched_getaffinity(0)), []
    with contextlib.suppress(OSError, ValueError):
        numbers = _numbers((_NODES / "has_memory").read_text())
        if allowed := re.search(r"Mems_allowed_list:\s*(\S+)", _STATUS.read_text()):
            numbers &= _numbers(allowed[1])
        for number in sorted(numbers):
            own = cpus & _numbers((_NODES / f"node{number}/cpulist").read_text())
            total = re.search(r"MemTotal:\s*(\d+)", (_NODES / f"node{number}/meminfo").read_text())
            if own and total and int(total[1]):
                found.append(Node(number, own, int(total[1]) * 1024))
    return found or [Node(0, cpus, 1)]


def divide(size: int, page_bytes: int, among: Sequence[Node]) -> list[Zone]:
    """Share `size` bytes among nodes in proportion to their memory, in whole pages."""
    zones, start, left = [], 0, sum(node.memory_bytes for node in among)
    for node in among:
        share = (size - start) * node.memory_bytes // left
        left -= node.memory_bytes
        end = start + share - share % page_bytes if left else size
        if end > start:
            zones.append(Zone(node, range(start, end)))
        start = end
    return zones


def visit(
    zones: Sequence[Zone],
    piece_bytes: int,
    work: Callable[[int, int], None],
    advance: Callable[[int], None],
) -> None:
    """Call `work(start, length)` and `advance(length)` for each piece, on all cores of its node.

    The first exception from either ends the visit, and is raised once every thread has stopped.
    """
    is_over = threading.Event()

    def run(zone: Zone, starts: deque[int]) -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, zone.node.cpus)  # Of this thread alone.
        try:
            while not is_over.is_set():
                try:
                    start = starts.popleft()
                except IndexError:
                    return
                work(start, length := min(piece_bytes, zone.span.stop - start))
                advance(length)
        except BaseException:
            is_over.set()
            raise

    jobs = []
    for zone in zones:
        starts = deque(zone.span[::piece_bytes])
        threads = min(len(zone.node.cpus), len(starts), max(1, MAX_THREADS // len(zones)))
        jobs += [(zone, starts)] * threads
    with ThreadPoolExecutor(max(1, len(jobs)), "kvcached-fill") as pool:
        for future in [pool.submit(run, *job) for job in jobs]:
            future.result()


def _numbers(ranges: str) -> set[int]:
    """From the kernel's list format, such as `0-3,8`."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return {n for first, last in pairs for n in range(int(first), int(last or first) + 1)}
