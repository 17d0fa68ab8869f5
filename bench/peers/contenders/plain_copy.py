"""The limit: `memoryview` assignments to and from shared memory, with no lookup and no check."""

import mmap
from functools import partial

from bench.peers.contender import Call, Contender, private_memory
from bench.peers.workload import Chain, Workload


class PlainCopy(Contender):
    def __init__(self, address: str, workload: Workload) -> None:
        size = workload.total_bytes
        self.memory = private_memory(size)
        self._shared = memoryview(mmap.mmap(-1, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))

    def put(self, chain: Chain) -> Call:
        return _copier(chain.views(self._shared), chain.views(self.memory))

    def get(self, chain: Chain) -> Call:
        return _copier(chain.views(self.memory), chain.views(self._shared))

    def clear(self) -> None:
        pass


def _copier(targets: list[memoryview], sources: list[memoryview]) -> Call:
    if len(targets) == 1:
        return partial(targets[0].__setitem__, slice(None), sources[0])

    def copy() -> None:
        for target, source in zip(targets, sources, strict=True):
            target[:] = source

    return copy
