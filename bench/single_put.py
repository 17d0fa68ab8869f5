"""One put of 64 KiB into a full cache, beside Valkey, whose server is the argument."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.figures import KIB, MIB, Row
from bench.peers.contender import server
from bench.peers.contenders.valkey import BareSocket
from kvcached import Client, Scope
from kvcached.client.runs import session_of
from tests.support import Daemon

SIZE, RAM_BYTES, PUTS, ROUNDS = 64 * KIB, 128 * MIB, 200, 9


def main(valkey: str) -> int:
    scope, block = Scope(model="bench", dtype="uint8", block_size=1), memoryview(bytes(SIZE))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [valkey, "--port", 0, "--unixsocket", path := folder / "valkey.sock"]
        command += ["--save", "", "--disable-thp", "no"]
        command += ["--maxmemory", RAM_BYTES, "--maxmemory-policy", "allkeys-lru"]
        stack.enter_context(server(command, BareSocket.environment, folder, path))
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        link.connect(str(path))
        daemon = stack.enter_context(Daemon(ram_gib=RAM_BYTES / 2**30, ssd_gib=0))
        ahead, plain = daemon.client(timeout=60), daemon.client(timeout=60)
        session_of(plain).may_hold_room = False

        def set_in_valkey(key: bytes) -> bool:
            link.sendmsg(
                [b"*3\r\n$3\r\nSET\r\n$32\r\n", key, b"\r\n$%d\r\n" % SIZE, block, b"\r\n"]
            )
            return link.recv(5, socket.MSG_WAITALL) == b"+OK\r\n"

        def put_with(client: Client) -> Callable[[bytes], int]:
            return lambda key: client.put(scope, [key], [block])

        def p50(put: Callable[[bytes], int], count: int) -> float:
            times = []
            for key in [os.urandom(32) for _ in range(count)]:
                began = time.perf_counter()
                assert put(key)
                times.append(time.perf_counter() - began)
            return median(times) * 1e6

        puts = [set_in_valkey, put_with(ahead), put_with(plain)]
        for put in puts[:2]:
            p50(put, RAM_BYTES // SIZE)  # Both start full.
        rounds = [[p50(put, PUTS) for put in puts] for _ in range(ROUNDS)]
    theirs, ours, without = map(median, zip(*rounds, strict=True))
    figure = (
        f"{ours:.0f} µs, {ours / theirs:.2f} times Valkey's {theirs:.0f} µs; "
        f"{without:.0f} µs with no room held"
    )
    print(row := Row("one put of 64 KiB, p50", figure, "no slower", ours <= theirs))
    return not row.is_met


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
