"""LMCache's server with its shared-memory pool, which the client copies to and from.

The client makes the requests that LMCache's engine-driven transfer context makes, but builds no
tensors. A block is one chunk of one layer, so that each copy is contiguous. LMCache's other mode,
in which the server copies, is slower on a CPU.
"""

import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.figures import GIB
from bench.peers.contender import (
    PATIENCE_SECONDS,
    BenchmarkError,
    Call,
    Contender,
    Servers,
    next_port,
    private_memory,
    server,
)
from bench.peers.workload import Chain, Workload

MODEL = "bench"
CHUNK_TOKENS = 16


class LMCache(Contender):
    environment: Mapping[str, str] = {
        "LMCACHE_TRACK_USAGE": "false",
        "DO_NOT_TRACK": "1",
        "LMCACHE_COORDINATOR_URL": "",
        "LMCACHE_LOG_LEVEL": "WARNING",
    }

    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        port = next_port()
        command = [python.with_name("lmcache"), "server", "--host=127.0.0.1", f"--port={port}"]
        command += ["--http-host=127.0.0.1", f"--http-port={next_port()}"]
        command += [f"--l1-size-gb={workload.capacity_bytes / GIB}", "--no-l1-use-lazy"]
        command += ["--eviction-policy=LRU", f"--chunk-size={CHUNK_TOKENS}"]
        command += ["--supported-transfer-mode=engine_driven", f"--shm-name=bench-{port}"]
        command += ["--disable-observability"]
        try:
            with server(command, cls.environment, folder, port) as pid:
                yield Servers(f"tcp://127.0.0.1:{port}", [pid])
        finally:
            for path in Path("/dev/shm").glob(f"lmcache*bench-{port}"):
                path.unlink()

    def __init__(self, address: str, workload: Workload) -> None:
        import zmq
        from lmcache.v1.multiprocess.custom_types import RegisterEngineDrivenContextPayload
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        self.memory = private_memory(workload.total_bytes)
        self._requests: Any = RequestClientFactory.create(address, context=zmq.Context())
        self._instance = os.getpid()
        layout = RegisterEngineDrivenContextPayload(
            instance_id=self._instance,
            model_name=MODEL,
            world_size=1,
            block_size=CHUNK_TOKENS,
            num_layers=1,
            hidden_dim_size=workload.size // CHUNK_TOKENS,
            dtype_str="uint8",
            use_mla=True,
        )
        pool = _wait(self._requests.register_kv_cache_engine_driven_context(layout))
        with open(f"/dev/shm/{pool.shm_name.lstrip('/')}", "r+b") as file:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self._pool = memoryview(mmap.mmap(file.fileno(), pool.pool_size, flags))

    def put(self, chain: Chain) -> Call:
        key, views, size = _key(chain, 0), chain.views(self.memory), chain.size

        def put() -> None:
            slots = _wait(self._requests.prepare_store(key, self._instance)).context["slots"]
            for slot, view in zip(slots, views, strict=True):
                self._pool[slot["offset"] : slot["offset"] + size] = view
            _wait(self._requests.commit_store(key, self._instance, b""))

        return put

    def get(self, chain: Chain) -> Call:
        everyone, key = _key(chain, None), _key(chain, 0)
        views, size = chain.views(self.memory), chain.size

        def get() -> None:
            # A retrieve finds only what a lookup has locked.
            _wait(self._requests.lookup(everyone, 1))
            if not _wait(self._requests.wait_prefetch_status(key.request_id, PATIENCE_SECONDS)):
                raise BenchmarkError("LMCache missed")
            slots = _wait(self._requests.prepare_retrieve(key, self._instance)).context["slots"]
            for slot, view in zip(slots, views, strict=True):
                view[:] = self._pool[slot["offset"] : slot["offset"] + size]
            # The bytes are here, so the release need not be awaited.
            self._requests.commit_retrieve(key, self._instance)

        return get

    def clear(self) -> None:
        _wait(self._requests.clear(force=True))


def _key(chain: Chain, worker_id: int | None) -> Any:
    from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey

    tokens = [chain.number] * (chain.count * CHUNK_TOKENS)
    return IPCCacheServerKey.from_token_ids(
        MODEL, 1, worker_id, tokens, end=len(tokens), request_id=str(chain.number)
    )


def _wait(future: Any) -> Any:
    return future.result(timeout=PATIENCE_SECONDS)
