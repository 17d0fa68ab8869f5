"""What a contender implements, and the helpers that contenders share."""

import ctypes
import itertools
import mmap
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import environ
from pathlib import Path

from bench.peers.workload import Chain, Workload

Call = Callable[[], object]
PATIENCE_SECONDS = 120
# Peers have a namespace of their own. These lie below the ports of outgoing connections.
_ports = itertools.count(8100)


class BenchmarkError(Exception):
    """A contender did not start, failed a call or returned wrong bytes."""


@dataclass(frozen=True)
class Servers:
    address: str = ""
    pids: list[int] = field(default_factory=list)
    """Their CPU time counts as the contender's."""


class Contender(ABC):
    """One cache in one configuration. The class starts the servers; an instance is one client.

    `put` and `get` only prepare a call, so keys and views are made outside the timing. The call
    returns once other clients can read the blocks, or once the blocks are in `memory`.
    """

    environment: Mapping[str, str] = {}
    """For the servers and the clients."""
    memory: memoryview
    """Where the client's blocks come from, and go back to."""

    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        yield Servers()

    @abstractmethod
    def __init__(self, address: str, workload: Workload) -> None:
        """Connect, and make a `memory` of `workload.total_bytes`."""

    @abstractmethod
    def put(self, chain: Chain) -> Call: ...

    @abstractmethod
    def get(self, chain: Chain) -> Call: ...

    @abstractmethod
    def clear(self) -> None:
        """Empty the cache, of all clients' blocks."""

    def warm(self, chains: Sequence[Chain]) -> None:  # noqa: B027
        """Untimed, between the puts and the gets."""


def private_memory(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


@contextmanager
def server(
    command: Sequence[object], environment: Mapping[str, str], folder: Path, listens: int | Path
) -> Iterator[int]:
    """Run a peer's server, and yield its pid once a loopback port or a Unix socket accepts."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise BenchmarkError("peers open wildcard ports: run them where only loopback exists")
    arguments = [str(word) for word in command]
    log = folder / f"{Path(arguments[0]).name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            arguments, stdout=output, stderr=output, cwd=folder, env={**environ, **environment}
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not _accepts(listens):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"{arguments[0]} did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.05)
        yield process.pid
    finally:
        process.kill()
        process.wait()


def _accepts(where: int | Path) -> bool:
    is_port = isinstance(where, int)
    with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as probe:
        return probe.connect_ex(("127.0.0.1", where) if is_port else str(where)) == 0


def next_port() -> int:
    return next(_ports)
