"""Valkey on a Unix socket, with saving off."""

import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.figures import MIB
from bench.peers.contender import (
    PATIENCE_SECONDS,
    BenchmarkError,
    Call,
    Contender,
    Servers,
    private_memory,
    server,
)
from bench.peers.workload import Chain, Workload

# The commands in a pipeline. These were the fastest of the depths tried.
SET_DEPTH, GET_DEPTH = 16, 128
_Exchange = tuple[Sequence[bytes | memoryview], list[memoryview]]
"""A request, and the buffers that its reply fills."""


class _Valkey(Contender):
    # Both sides keep the memory that they free. Otherwise page faults take half of a put's time.
    environment: Mapping[str, str] = {
        "JE_MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0,"
        "lg_extent_max_active_fit:20,thp:always",
        "MALLOC_MMAP_THRESHOLD_": str(32 * MIB),
        "MALLOC_TRIM_THRESHOLD_": str(1024 * MIB),
    }

    @classmethod
    @contextmanager
    def serve(cls, workload: Workload, folder: Path, python: Path) -> Iterator[Servers]:
        path = folder / "valkey.sock"
        command = [python.with_name("valkey-server"), "--port", 0, "--unixsocket", path]
        command += ["--save", "", "--appendonly", "no", "--disable-thp", "no"]
        with server(command, cls.environment, folder, path) as pid:
            yield Servers(str(path), [pid])

    def __init__(self, address: str, workload: Workload) -> None:
        import redis

        self.memory = private_memory(workload.total_bytes)
        self._redis = redis.Redis(unix_socket_path=address, single_connection_client=True)

    def clear(self) -> None:
        # FLUSHALL would give the pages back to the kernel.
        if keys := self._redis.keys():
            self._redis.delete(*keys)


def _pipelines(chain: Chain, memory: memoryview, depth: int) -> list[list[tuple[str, memoryview]]]:
    blocks = list(zip(chain.keys, chain.views(memory), strict=True))
    return [blocks[first : first + depth] for first in range(0, len(blocks), depth)]


class Hiredis(_Valkey):
    """redis-py's connection with hiredis, below the client's retries and callbacks."""

    def __init__(self, address: str, workload: Workload) -> None:
        import hiredis  # noqa: F401  redis-py falls back to its Python parser in silence.
        import redis

        super().__init__(address, workload)
        self._connection = redis.UnixDomainSocketConnection(address, socket_read_size=MIB)
        self._connection.connect()

    def put(self, chain: Chain) -> Call:
        connection, pipelines = self._connection, _pipelines(chain, self.memory, SET_DEPTH)

        def put() -> None:
            for blocks in pipelines:
                commands = [("SET", key, view) for key, view in blocks]
                connection.send_packed_command(connection.pack_commands(commands), False)
                for _ in blocks:
                    connection.read_response()

        return put

    def get(self, chain: Chain) -> Call:
        connection = self._connection
        pipelines = [
            (connection.pack_commands([("GET", key) for key, _ in blocks]), blocks)
            for blocks in _pipelines(chain, self.memory, GET_DEPTH)
        ]

        def get() -> None:
            for request, blocks in pipelines:
                connection.send_packed_command(request, False)
                for _, view in blocks:
                    view[:] = connection.read_response()

        return get


class BareSocket(_Valkey):
    """No client library: values go between the socket and their buffers with no copy between."""

    def __init__(self, address: str, workload: Workload) -> None:
        super().__init__(address, workload)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        # A miss is shorter than the reply that is awaited. `settimeout` would undo MSG_WAITALL.
        patience = struct.pack("ll", PATIENCE_SECONDS, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
        self._socket.connect(address)

    def put(self, chain: Chain) -> Call:
        exchanges = []
        for blocks in _pipelines(chain, self.memory, SET_DEPTH):
            request: list[bytes | memoryview] = []
            for key, view in blocks:
                head = f"*3\r\n$3\r\nSET\r\n${len(key)}\r\n{key}\r\n${len(view)}\r\n"
                request += [head.encode(), view, b"\r\n"]
            exchanges.append((request, [memoryview(bytearray(len("+OK\r\n") * len(blocks)))]))
        return self._caller(exchanges)

    def get(self, chain: Chain) -> Call:
        head, tail = (memoryview(bytearray(len(s))) for s in (f"${chain.size}\r\n", "\r\n"))
        exchanges = []
        for blocks in _pipelines(chain, self.memory, GET_DEPTH):
            request = "".join(f"*2\r\n$3\r\nGET\r\n${len(key)}\r\n{key}\r\n" for key, _ in blocks)
            reply = [part for _, view in blocks for part in (head, view, tail)]
            exchanges.append(([request.encode()], reply))
        return self._caller(exchanges)

    def _caller(self, exchanges: Sequence[_Exchange]) -> Call:
        sized = [(ask, reply, sum(map(len, reply))) for ask, reply in exchanges]
        send, receive = self._socket.sendmsg, self._socket.recvmsg_into

        def call() -> None:
            for request, reply, size in sized:
                send(request)
                if receive(reply, 0, socket.MSG_WAITALL)[0] != size:
                    raise BenchmarkError("Valkey's reply was cut short")

        return call
