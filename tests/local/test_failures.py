"""Dead and frozen daemons, dead and forked clients, slow readers and bad messages."""

import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from kvcached import Tier, Unavailable
from kvcached.proto.kv_pb2 import StatsRequest
from kvcached.wire import local
from tests.local.blocks import KIB, MIB, chain, content, scope_of
from tests.support import wait_until
from tests.support.grpc_client import channel, stub
from tests.support.procfs import mapped_files


def run_engine(daemon, code, env=None):
    """A client process that runs `code`, prints a line and then waits for its input to end."""
    prelude = "import os, sys, kvcached\nfrom tests.local.blocks import *\n"
    prelude += "cache = kvcached.Client(sys.argv[1], timeout=30)\n"
    script = prelude + textwrap.dedent(code) + "print(flush=True)\nsys.stdin.read()"
    engine = subprocess.Popen(
        [sys.executable, "-c", script, daemon.uds],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **(env or {})},
    )
    assert engine.stdout.readline(), "the engine failed"
    return engine


def test_a_killed_daemon_is_noticed_at_once_and_its_successor_is_used(daemon):
    cache = daemon.client()
    scope, digests, blocks = chain("m", 2)
    cache.put(scope, digests, blocks)
    cache.report_gpu(digests[:1])
    with cache.view(digests) as views:
        daemon.kill()
        with pytest.raises(Unavailable):
            cache.get(digests)
        daemon.start()
        assert cache.get(digests) == [None, None]
        assert cache.locate(digests) == [Tier.GPU, None]
        assert cache.put(*chain("other", 2)) == 2
        assert views == blocks


def test_an_idle_client_lets_go_of_a_dead_daemons_memory(daemon):
    def mapped():
        return mapped_files(engine.pid, lambda name: "memfd:kvcached-" in name)

    with run_engine(daemon, "cache.put(*chain('m', 2))\n") as engine:
        assert mapped()
        daemon.kill()
        wait_until(lambda: not mapped(), "the mappings to go")


def test_removed_sockets_are_made_again_and_what_took_their_place_is_kept(daemon):
    old, data = daemon.client(timeout=30), chain("m", 2)
    old.put(*data)
    shutil.rmtree(daemon.uds.parent)
    wait_until(lambda: attempt(daemon.client().get, data[1]) == data[2], "the block socket")
    wait_until(daemon.uds.exists, "the gRPC socket")
    assert stub(channel(f"unix:{daemon.uds}"), "cognitora.v1.Kv").Stats(StatsRequest()).warm_blocks
    assert daemon.uds.stat().st_mode & 0o777 == 0o660

    (notes := daemon.uds.with_name("notes")).write_text("precious")
    taken = notes.replace(f"{daemon.uds}.shm")
    wait_until(lambda: "new callers cannot reach this daemon" in daemon.log)
    assert old.put(*chain("later", 2)) == 2
    assert daemon.stop() == 0
    assert taken.read_text() == "precious"


def test_a_frozen_daemon_costs_one_timeout_a_call(daemon):
    cache = daemon.client(timeout=0.5)
    scope, digests, blocks = chain("m", 2)
    daemon.client().put(scope, digests, blocks)
    wait_until(lambda: attempt(cache.get, digests) == blocks)
    daemon.freeze()
    wait_until(lambda: attempt(cache.get, digests) is None, "the heartbeat to lapse")
    for call in (cache.stats, cache.flush, lambda: cache.put(scope, digests, blocks)):
        started = time.monotonic()
        with pytest.raises(Unavailable, match="in time"):
            call()
        assert time.monotonic() - started < 10
    daemon.thaw()
    wait_until(lambda: attempt(cache.get, digests) == blocks, "the client to reconnect")


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except Unavailable:
        return None


HOLD_EVERYTHING = """
    scope, digests, blocks = chain("m", 3)
    cache.put(scope, digests[:1], blocks[:1])
    cache.report_gpu(digests)
    view = cache.view(digests)
    views = view.__enter__()
    reservation = cache.reserve(scope, digests, [4096] * 3)
    room = reservation.__enter__()
"""


def held_for_clients(cache):
    stats = cache.stats()
    return stats.pinned_bytes, stats.reserved_bytes, stats.hot_blocks


def test_a_dead_client_leaves_nothing(shared_daemon, cache):
    with run_engine(shared_daemon, HOLD_EVERYTHING) as engine:
        assert held_for_clients(cache) == (4096, 8192, 3)
        engine.kill()
    wait_until(lambda: held_for_clients(cache) == (0, 0, 0), "the leases to end")
    assert cache.stats().ram_used_bytes == 4096


def test_pins_and_reservations_outlast_the_socket_but_not_the_process(shared_daemon, cache):
    with run_engine(shared_daemon, HOLD_EVERYTHING + "    cache.close()\n"):
        wait_until(lambda: cache.stats().hot_blocks == 0, "the connection to end")
        time.sleep(0.3)  # Several of the daemon's looks at the lock.
        assert held_for_clients(cache) == (4096, 8192, 0)
    wait_until(lambda: held_for_clients(cache) == (0, 0, 0), "the leases to end")


def test_a_forked_child_connects_anew_and_keeps_nothing_of_its_parent(shared_daemon, cache):
    code = """
    if os.fork():
        os.kill(os.getpid(), 9)
    assert cache.put(*chain("child", 2)) == 2
    """
    with run_engine(shared_daemon, HOLD_EVERYTHING + code.rstrip() + "\n") as engine:
        wait_until(lambda: held_for_clients(cache) == (0, 0, 0), "the parent's leases to end")
        _, digests, blocks = chain("child", 2)
        assert cache.get(digests) == blocks
        assert engine.wait() == -signal.SIGKILL


BUSY_THREADS = """
    import itertools, threading
    scope, digests, blocks = chain("busy", 4, MIB)
    numbers = itertools.count(4)
    def put():
        cache.put(scope, scope.digests([next(numbers)]), blocks[:1])
    def read():
        buffers = [bytearray(MIB) for _ in digests]
        found = cache.get_into(digests, buffers)
        with cache.view(digests) as views:
            if buffers[:found] != blocks[:found] or list(map(bytes, views)) != blocks[: len(views)]:
                os._exit(9)
    def keep(step, begun):
        while True:
            try:
                step()
            except kvcached.KvcachedError:  # The client closes as the process exits.
                return
            begun.set()
    cache.put(scope, digests, blocks)
    for step in (put, read):
        threading.Thread(target=keep, args=[step, begun := threading.Event()], daemon=True).start()
        begun.wait()
"""


@pytest.mark.parametrize("native", ["0", "1"])
def test_a_client_may_exit_while_its_threads_are_copying(shared_daemon, cache, native):
    for _ in range(3):
        with run_engine(shared_daemon, BUSY_THREADS, {"KVCACHED_NATIVE": native}) as engine:
            pass
        assert engine.returncode == 0
    wait_until(lambda: held_for_clients(cache) == (0, 0, 0), "the leases to end")


def test_a_client_may_fork_while_its_threads_are_copying(shared_daemon, cache):
    code = """
    for number in range(10):
        if not (child := os.fork()):
            data = chain("child", 1, first_token=number)
            cache.put(*data)
            os._exit(cache.get(data[1]) not in (data[2], [None]))
        assert os.waitpid(child, 0)[1] == 0
    """
    with run_engine(shared_daemon, BUSY_THREADS + code.rstrip() + "\n") as engine:
        pass
    assert engine.returncode == 0
    wait_until(lambda: held_for_clients(cache) == (0, 0, 0), "the leases to end")


def test_a_call_that_gave_up_leaves_no_pin_when_the_daemon_answers_after_all(daemon):
    cache, (scope, digests, blocks) = daemon.client(timeout=30), chain("m", 2)
    cache.put(scope, digests[:1], blocks[:1])
    viewer, writer = clients = [daemon.client(timeout=0.2) for _ in range(2)]
    for client in clients:
        wait_until(lambda client=client: attempt(client.stats))
    daemon.freeze()
    with pytest.raises(Unavailable), viewer.view(digests):
        pass
    with pytest.raises(Unavailable):
        writer.put(scope, digests, blocks)
    daemon.thaw()
    wait_until(lambda: cache.stats().clients == 1, "their sessions to end")
    wait_until(lambda: held_for_clients(cache) == (0, 0, 0), "the leases to end")
    assert cache.get(digests) == [blocks[0], None]


def test_a_client_that_is_short_of_descriptors_is_told_so_and_recovers(shared_daemon, cache):
    code = """
    import resource
    data, limits = chain("m", 2), resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use, refusals = len(os.listdir("/proc/self/fd")) - 1, 0
    for spare in range(12):
        resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + spare, limits[1]))
        try:
            held = cache.put(*data)
        except kvcached.Unavailable:
            refusals += 1
    assert refusals > 3 and held == 2
    """
    with run_engine(shared_daemon, code.rstrip() + "\n"):
        assert cache.stats().warm_blocks == 2


@pytest.mark.parametrize(("native", "ssd_gib"), [("1", 0), ("0", 0), ("1", 1)])
def test_a_reader_that_is_paused_while_the_cache_churns_sees_its_bytes_or_a_miss(
    make_daemon, native, ssd_gib
):
    """Blocks that come from the SSD are read under a pin, and the others without."""
    daemon = make_daemon(ram_gib=2 / 1024, ssd_gib=ssd_gib, ram_high_watermark=1)
    script = """
        import threading
        digests = scope_of("m").digests(range(24))
        blocks = [content(digest, (40 + 50 * (n % 4)) * KIB) for n, digest in enumerate(digests)]
        def read():
            hits, buffers = 0, [bytearray(len(block)) for block in blocks]
            while not done.is_set():
                for digest, block, buffer in zip(digests, blocks, buffers):
                    found = cache.get_into([digest], [buffer])
                    if (found and buffer != block) or cache.get([digest])[0] not in (block, None):
                        os._exit(9)
                    with cache.view([digest] * (hits % 8 == 0)) as views:
                        if views and bytes(views[0]) != block:
                            os._exit(9)
                    hits += found
            os._exit(0 if hits else 8)
        done = threading.Event()
        threading.Thread(target=read).start()
        threading._register_atexit(done.set)
    """
    cache, scope = daemon.client(timeout=30), scope_of("m")
    digests = scope.digests(range(24))
    blocks = [content(digest, (40 + 50 * (n % 4)) * KIB) for n, digest in enumerate(digests)]
    for digest, block in zip(digests, blocks, strict=True) if ssd_gib else ():
        cache.put(scope, [digest], [block])
        cache.flush()
    with run_engine(daemon, script, {"KVCACHED_NATIVE": native}) as reader:
        for turn in range(40):
            reader.send_signal(signal.SIGSTOP)
            for step in range(16):
                position = (turn * 16 + step) * 7 % 24
                if ssd_gib:
                    cache.get([digests[position]])
                else:
                    cache.put(scope, [digests[position]], [blocks[position]])
            reader.send_signal(signal.SIGCONT)
            time.sleep(0.01)
    assert reader.returncode == 0
    assert cache.stats().ram_evictions > 100


def framed(body):
    return struct.pack("<I", len(body)) + body


HELLO = local.pack(local.Hello(local.VERSION, 0))


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "exceeds"),
        (framed(b"\xc1"), "malformed"),
        (local.pack(local.Ping()), "must be a Hello"),
        (local.pack(local.Hello(99, 0)), "upgrade the older one"),
        (local.pack(local.Hello(local.VERSION, 12345)), "session has ended"),
        (HELLO + HELLO, "out of place"),
        (HELLO + local.pack(local.Match([b"short"], 0)), "malformed"),
        (HELLO + local.pack(local.Match([bytes(32)] * 1025, 0)), "malformed"),
        (HELLO + local.pack(local.Commit(7, [])), "not open"),
        (HELLO + local.pack(local.Reserve(b"junk", [], [], 0, 1, None)), "malformed scope"),
        (
            HELLO
            + local.pack(local.Reserve(scope_of("m").pack(), [bytes(32)], [2**40], 0, 1, None)),
            "outside the limit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_gets_an_error_and_disturbs_nobody(shared_daemon, cache, sent, complaint):
    scope, digests, blocks = chain("m", 2)
    cache.put(scope, digests, blocks)
    parser, reply = local.Parser(local.REPLIES), None
    with socket.socket(socket.AF_UNIX) as raw:
        raw.connect(f"{shared_daemon.uds}.shm")
        raw.sendall(sent)
        while not isinstance(reply, local.Failed):
            if (reply := parser.next()) is None:
                parser.feed(raw.recv(MIB) or pytest.fail("closed without an error"))
    assert complaint in reply.text
    assert cache.put(scope, digests, blocks) == 2


def test_a_client_that_stops_halfway_or_never_reads_holds_up_nobody(shared_daemon, cache):
    with socket.socket(socket.AF_UNIX) as silent, socket.socket(socket.AF_UNIX) as deaf:
        for raw in (silent, deaf):
            raw.connect(f"{shared_daemon.uds}.shm")
        silent.sendall(HELLO[:5])
        nonsense = local.Uses([(1, [0, 2**40], 0, 0, 0.0)]), local.Release(5), local.GetStats()
        flood = HELLO + b"".join(map(local.pack, nonsense)) * 1000
        writer = threading.Thread(target=deaf.sendall, args=[flood])
        writer.start()
        assert cache.put(*chain("m", 2)) == 2
        writer.join()
    assert os.stat(f"{shared_daemon.uds}.shm").st_mode & 0o777 == 0o660
