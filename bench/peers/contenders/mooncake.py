"""Mooncake Store: a master, three ways to read on the same host, and one from another node."""

import ctypes
import os
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bench.figures import MIB
from bench.peers.contender import (
    BenchmarkError,
    Call,
    Contender,
    Servers,
    address_of,
    memory_at,
    next_port,
    private_memory,
    server,
)
from bench.peers.workload import Chain, Workload

LOCAL_BUFFER_BYTES = 16 * MIB


class _Mooncake(Contender):
    environment: Mapping[str, str] = {
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_STORE_MEMCPY": "1",
        "MC_STORE_CLIENT_METRIC": "0",
        "GLOG_minloglevel": "2",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Transparent huge pages for its segment.
    }

    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        port = next_port()
        command = [python.with_name("mooncake_master"), "--rpc_address=127.0.0.1"]
        command += [f"--rpc_port={port}", "--enable_metric_reporting=false"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={next_port()}"]
        command += ["--client_ttl=600"]  # A late heartbeat would unmount the store.
        with server(command, cls.environment, folder, port) as pid:
            yield Servers(f"127.0.0.1:{port}", [pid])

    def __init__(self, address: str, workload: Workload) -> None:
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig

        self._store: Any = MooncakeDistributedStore()
        self._placement: Any = ReplicateConfig()
        self.memory = self._connect(address, workload)
        _check(self._store.register_buffer(address_of(self.memory), len(self.memory)))

    @abstractmethod
    def _connect(self, address: str, workload: Workload) -> memoryview:
        """Returns the client's memory."""

    def put(self, chain: Chain) -> Call:
        blocks = _blocks(chain, self.memory)
        if chain.count == 1:
            return partial(self._store.put_from, *(each[0] for each in blocks), self._placement)
        return partial(self._store.batch_put_from, *blocks, self._placement)

    def get(self, chain: Chain) -> Call:
        blocks = _blocks(chain, self.memory)
        if chain.count == 1:
            return partial(self._store.get_into, *(each[0] for each in blocks))
        return partial(self._store.batch_get_into, *blocks)

    def clear(self) -> None:
        _check(self._store.remove_all(force=True))


class Embedded(_Mooncake):
    """Each client holds its blocks in its own process, and asks only the master."""

    def _connect(self, address: str, workload: Workload) -> memoryview:
        sizes = workload.capacity_bytes, LOCAL_BUFFER_BYTES
        _check(self._store.setup("127.0.0.1", "P2PHANDSHAKE", *sizes, "tcp", "", address))
        self._placement.preferred_segment = self._store.get_hostname()
        return private_memory(workload.total_bytes)


class SharedMemory(_Mooncake):
    """A store process holds the blocks, and copies to and from memory that clients share."""

    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        with cls._master_and_store(workload, folder, python) as (_, store):
            yield store

    @classmethod
    @contextmanager
    def _master_and_store(
        cls, workload: Workload, folder: Path, python: Path
    ) -> Iterator[tuple[Servers, Servers]]:
        with ExitStack() as stack:
            master, port = stack.enter_context(super().serve(workload, folder, python)), next_port()
            command = [python.with_name("mooncake_client"), "--host=127.0.0.1", f"--port={port}"]
            command += [f"--master_server_address={master.address}", "--protocol=tcp"]
            command += ["--metadata_server=P2PHANDSHAKE", f"--threads={os.cpu_count()}"]
            command += [f"--global_segment_size={workload.capacity_bytes}"]
            command += [f"--local_buffer_size={LOCAL_BUFFER_BYTES}"]
            environment = {**cls.environment, **cls._store_environment(workload)}
            pid = stack.enter_context(server(command, environment, folder, port))
            yield master, Servers(f"127.0.0.1:{port}", [*master.pids, pid])

    @staticmethod
    def _store_environment(workload: Workload) -> dict[str, str]:
        return {}

    def _connect(self, address: str, workload: Workload) -> memoryview:
        size = workload.total_bytes
        _check(self._store.setup_dummy(size, LOCAL_BUFFER_BYTES, address))
        return memory_at(self._store.alloc_from_mem_pool(size), size)


class OverTcp(SharedMemory):
    """A store process holds the blocks, and the client reaches it as another node would."""

    environment: Mapping[str, str] = {
        **_Mooncake.environment,
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    }

    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        with cls._master_and_store(workload, folder, python) as (master, store):
            yield Servers(master.address, store.pids)

    def _connect(self, address: str, workload: Workload) -> memoryview:
        sizes = 0, LOCAL_BUFFER_BYTES
        _check(self._store.setup("127.0.0.1", "P2PHANDSHAKE", *sizes, "tcp", "", address))
        return private_memory(workload.total_bytes)


class HotCache(SharedMemory):
    """As above, with every block also in the hot cache, which clients map and copy from.

    To release a block costs a second round trip. In Mooncake's favour, that is left out of the
    timing: all are released at the end of a round.
    """

    def __init__(self, address: str, workload: Workload) -> None:
        super().__init__(address, workload)
        self._handles: list[object] = []

    def clear(self) -> None:
        self._handles.clear()
        super().clear()

    @staticmethod
    def _store_environment(workload: Workload) -> dict[str, str]:
        return {
            "MC_STORE_LOCAL_HOT_CACHE_SIZE": str(workload.total_bytes + 16 * workload.size),
            "MC_STORE_LOCAL_HOT_BLOCK_SIZE": str(workload.size),
            "MC_STORE_LOCAL_HOT_CACHE_USE_SHM": "1",
            "MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD": "1",
        }

    def warm(self, chains: Sequence[Chain]) -> None:
        """A block enters the hot cache in the background, some time after a read."""
        hot = _hot_cache_addresses()

        def is_hot(chain: Chain) -> bool:
            return all(h and h.ptr() in hot for h in self._store.batch_get_buffer(chain.keys))

        for _ in range(10):
            for chain in chains:
                super().get(chain)()
            time.sleep(0.02)
            if not (chains := [chain for chain in chains if not is_hot(chain)]):
                return
        raise BenchmarkError("blocks stay out of Mooncake's hot cache")

    def get(self, chain: Chain) -> Call:
        keys, addresses, _ = _blocks(chain, self.memory)
        store, size, keep = self._store, chain.size, self._handles.append

        def get_one() -> None:
            handle = store.get_buffer(keys[0])
            ctypes.memmove(addresses[0], handle.ptr(), size)
            keep(handle)

        def get_many() -> None:
            for address, handle in zip(addresses, store.batch_get_buffer(keys), strict=True):
                ctypes.memmove(address, handle.ptr(), size)
                keep(handle)

        return get_one if chain.count == 1 else get_many


def _hot_cache_addresses() -> range:
    for line in Path("/proc/self/maps").read_text().splitlines():
        if " r--s " in line and "mooncake_shm" in line:
            return range(*(int(end, 16) for end in line.split()[0].split("-")))
    raise BenchmarkError("the client has not mapped Mooncake's hot cache")


def _blocks(chain: Chain, memory: memoryview) -> tuple[list[str], list[int], list[int]]:
    base = address_of(memory)
    return chain.keys, [base + offset for offset in chain.offsets], [chain.size] * chain.count


def _check(status: int) -> None:
    if status < 0:
        raise BenchmarkError(f"Mooncake answered with error {status}")
