"""Callers that take connections, and with them the daemon's descriptors."""

import contextlib
import os
import resource
import select
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvcached import Unavailable
from kvcached.proto.kv_pb2 import StatsRequest
from kvcached.wire import local
from tests.local.blocks import chain
from tests.overload.greedy import HELLO, is_served, serve_with
from tests.support import wait_until
from tests.support.grpc_client import channel, stub

DESCRIPTORS = 600
LIMIT = DESCRIPTORS // 6
PATIENT = {
    "services__api__local__channel__MESSAGE_SECONDS": 600,
    "services__api__grpc__host__RECEIVE_SECONDS": 600,
    "services__api__admin__server__REQUEST_SECONDS": 600,
}


@pytest.fixture
def small(make_daemon):
    """A daemon that may open few files, and that no timeout relieves."""
    return make_daemon(command=["prlimit", f"--nofile={DESCRIPTORS}", *serve_with(**PATIENT)])


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def welcomed(connections):
    return [each for each in connections if isinstance(each.call(HELLO), local.Welcome)]


def test_64_clients_with_busy_threads_are_within_every_limit(shared):
    def work(number):
        scope, digests, blocks = chain(f"engine-{number}", 8, 16 << 10)
        cache = clients[number % 64]
        assert cache.put(scope, digests, blocks) == 8
        assert cache.report_gpu(digests, size=1) == 8
        cache.flush()
        with cache.view(digests) as views:
            assert views == blocks

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(256) as threads:
        clients = [stack.enter_context(shared.client(timeout=60)) for _ in range(64)]
        list(threads.map(work, range(256)))


def test_a_process_gets_half_of_the_connections_and_is_told_so(small, greedy):
    connections = greedy.connect(small, LIMIT // 2 + 1)
    assert "the limit for one" in connections.pop().call(HELLO).text
    assert welcomed(connections) == connections
    assert is_served(small)

    clients = []
    with pytest.raises(Unavailable, match=r"close some, or raise the daemon's limit on open files"):
        while len(clients) <= LIMIT // 2:
            clients.append(small.client(timeout=60))
            clients[-1].stats()
    assert "which is its limit" in greedy.connect(small, 1)[0].call(HELLO).text
    clients[0].close()
    wait_until(lambda: welcomed(greedy.connect(small, 1)), "the place that was given up")


def test_sessions_that_outlast_their_sockets_keep_their_places(small, greedy):
    connections = greedy.connect(small, LIMIT // 2)
    empty = local.Reserve(chain("m", 0)[0].pack(), [], [], 0, 1, None)
    others = greedy.sessions(small, LIMIT // 2)
    before = descriptors(small)
    for each in welcomed(connections):
        assert isinstance(each.call(empty), local.Reserved)
        each.socket.close()
    wait_until(lambda: descriptors(small) <= before - LIMIT // 2, "the sockets to close")
    assert not welcomed(greedy.connect(small, 1))
    connections[0].close()
    wait_until(lambda: welcomed(greedy.connect(small, 1)), "the lock to be missed")
    assert others[0].call(local.Ping()) == local.Done()


def test_processes_are_told_apart_from_inside_a_container(make_daemon, greedy):
    container = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("this machine allows no PID namespace")
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 9):
        pytest.skip("before Linux 6.9, each client counts as a process")
    limit = serve_with(services__api__local__server__MAX_CONNECTIONS=20)
    daemon = make_daemon(command=[*container, *limit])
    assert len(welcomed(greedy.connect(daemon, 15))) == 10
    assert "refusing process 0" in daemon.log
    assert is_served(daemon)


def test_silent_connections_to_every_port_leave_descriptors_for_the_rest(small, greedy):
    *_, last = greedy.connect(small, DESCRIPTORS)
    for address in (small.listen, small.admin_listen):
        *_, refused = [greedy.dial(address) for _ in range(DESCRIPTORS)]
        assert refused.recv(12) == (b"" if address == small.listen else b"HTTP/1.1 503")
    assert last.reply().fault is local.Fault.UNAVAILABLE
    assert descriptors(small) < DESCRIPTORS // 2

    assert is_served(small)
    small.client(timeout=60).flush()
    with channel(small.listen) as opened:
        assert stub(opened).Stats(StatsRequest(), timeout=60).cold_blocks == 16
    assert httpx.get(f"http://{small.admin_listen}/readyz", timeout=60, trust_env=False).is_success
    assert "Too many open files" not in small.log


def test_a_daemon_with_no_descriptor_left_serves_its_clients_and_recovers(daemon, greedy):
    cache, before = daemon.client(timeout=60), resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    scope, digests, blocks = chain("m", 4)
    assert cache.put(scope, digests[:2], blocks[:2]) == 2
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, before[1]))
    (waiting,) = greedy.connect(daemon, 1)
    for address in (daemon.listen, daemon.admin_listen):
        greedy.dial(address)
    wait_until(lambda: "cannot accept a connection" in daemon.log, "the shortage to be logged")
    assert cache.put(scope, digests, blocks) == 4
    assert cache.get(digests) == blocks
    assert not select.select([waiting.socket], [], [], 0)[0]

    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, before)
    assert welcomed([waiting])
    cache.flush()
