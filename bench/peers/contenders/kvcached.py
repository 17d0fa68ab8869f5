"""Our daemon with its defaults and no SSD tier, through the public client."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.figures import GIB
from bench.peers.contender import (
    PATIENCE_SECONDS,
    BenchmarkError,
    Call,
    Contender,
    Servers,
    private_memory,
)
from bench.peers.workload import Chain, Workload
from kvcached import Client, Scope, accel
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)


class Kvcached(Contender):
    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        ram_gib = workload.capacity_bytes / GIB
        with Daemon(parent_dir=folder, env=cls.environment, ram_gib=ram_gib, ssd_gib=0) as daemon:
            yield Servers(str(daemon.uds), [daemon.pid])

    def __init__(self, address: str, workload: Workload) -> None:
        if not accel.ENABLED and not self.environment:
            raise BenchmarkError("the Rust extension is off or not built: run `make native`")
        self.memory = private_memory(workload.total_bytes)
        self._cache = Client(address, timeout=PATIENCE_SECONDS)
        self._cache.stats()

    def put(self, chain: Chain) -> Call:
        return partial(self._cache.put, SCOPE, _digests(chain), chain.views(self.memory))

    def get(self, chain: Chain) -> Call:
        return partial(self._cache.get_into, _digests(chain), chain.views(self.memory))

    def clear(self) -> None:
        self._cache.clear()


class Full(Kvcached):
    """It starts full and is never emptied, so each put costs as many older blocks their room."""

    def __init__(self, address: str, workload: Workload) -> None:
        super().__init__(address, workload)
        self._dropped = self._cache.stats().dropped
        blocks = Chain(0, 0, workload.batch_blocks, workload.size).views(self.memory)
        while self._cache.stats().dropped == self._dropped:
            self._cache.put(SCOPE, [os.urandom(32) for _ in blocks], blocks)

    def clear(self) -> None:
        before, self._dropped = self._dropped, self._cache.stats().dropped
        if before == self._dropped:
            raise BenchmarkError("a round evicted nothing, so the cache was not full")


class PurePython(Kvcached):
    environment: Mapping[str, str] = {"KVCACHED_NATIVE": "0"}


def _digests(chain: Chain) -> list[bytes]:
    return SCOPE.digests([chain.number] * chain.count)
