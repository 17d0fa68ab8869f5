"""One client process. It does what the runner's lines of JSON say, and answers each."""

import ctypes
import gc
import json
import os
import pkgutil
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

from bench.peers.contender import BenchmarkError, Contender, address_of
from bench.peers.workload import Workload

_NOISE_STARTS = 1 << 22
_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Worker:
    def connect(self, implementation: str, address: str, workload: dict[str, int]) -> None:
        largest = Workload(**workload)
        self._client: Contender = pkgutil.resolve_name(implementation)(address, largest)
        self._noise = memoryview(bytearray(os.urandom(_NOISE_STARTS + largest.size)))
        gc.freeze()

    def begin(self, workload: dict[str, int], first_number: int) -> None:
        """New keys and new bytes, so that nothing left from an earlier round passes the check."""
        share = Workload(**workload)
        self._chains = list(share.chains(first_number))
        self._memory = self._client.memory[: share.total_bytes]
        for block, content in self._contents():
            block[:] = content

    def forget(self) -> None:
        """Between the puts and the gets, only the cache has the blocks."""
        self._client.warm(self._chains)
        ctypes.memset(address_of(self._memory), 0, len(self._memory))

    def prepare(self, phase: str) -> int:
        """Returns the bytes that the phase will move."""
        chains = [c for c in self._chains if (c.count > 1) == phase.startswith("batched")]
        if phase.endswith("get"):
            random.Random(chains[0].number).shuffle(chains)
        make_call = self._client.get if phase.endswith("get") else self._client.put
        self._calls = [make_call(chain) for chain in chains]
        return sum(chain.count * chain.size for chain in chains)

    def run(self, start: float) -> None:
        time.sleep(max(0, start - time.monotonic()))
        now = time.monotonic
        stamps = self._stamps = [now()]
        for call in self._calls:
            call()
            stamps.append(now())

    def stamps(self) -> list[float]:
        return self._stamps

    def verify(self) -> None:
        for position, (block, content) in enumerate(self._contents()):
            if _libc.memcmp(address_of(block), address_of(content), len(block)):
                raise BenchmarkError(f"wrong or missing bytes in block {position}")

    def clear(self) -> None:
        self._client.clear()

    def _contents(self) -> Iterator[tuple[memoryview, memoryview]]:
        """Each block of the round, and the stretch of noise that it must hold."""
        blocks = [block for chain in self._chains for block in chain.views(self._memory)]
        starts = random.Random(self._chains[0].number).sample(range(_NOISE_STARTS), len(blocks))
        for block, start in zip(blocks, starts, strict=True):
            yield block, self._noise[start : start + len(block)]


def main() -> None:
    # Peers' libraries print. Send that to the log, and keep the pipe for answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker()
    for line in sys.stdin:
        request: dict[str, Any] = json.loads(line)
        print(json.dumps(getattr(worker, request.pop("do"))(**request)), file=answers, flush=True)


if __name__ == "__main__":
    main()
