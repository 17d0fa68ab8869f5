"""Greedy callers of gRPC and of the admin port."""

import contextlib
import socket
from itertools import pairwise

import grpc
import h2.connection
import h2.events
import h2.settings
import httpx
import pytest

from kvcached.proto.kv_pb2 import HashList
from kvcached.services.api.callers import STEPS_PER_TURN
from kvcached.services.api.grpc import load
from kvcached.wire import local
from tests.overload.greedy import is_served, serve_with
from tests.support import wait_until
from tests.support.grpc_client import channel, stub

WATCH, BATCH_LOOKUP = "/grpc.health.v1.Health/Watch", "/cognitora.v1.Kv/BatchLookup"
EXHAUSTED, TOO_LATE = "8", "4"


def prefixed(body, length=None):
    return b"\0" + (len(body) if length is None else length).to_bytes(4, "big") + body


class Caller:
    """gRPC by hand, since a stock client neither stalls nor chooses its own address."""

    def __init__(self, connected, window=1 << 20):
        self._socket = connected
        self._h2 = h2.connection.H2Connection()
        self._h2.initiate_connection()
        self._h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
        self._outcomes = {}
        self._send()
        while self._h2.outbound_flow_control_window < 1 << 20:
            self._receive()

    def start(self, path, data, *, end=True):
        number = self._h2.get_next_available_stream_id()
        headers = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "x")]
        self._h2.send_headers(
            number, [*headers, ("te", "trailers"), ("content-type", "application/grpc")]
        )
        for start in range(0, len(data), 1 << 14):
            self._h2.send_data(number, data[start : start + (1 << 14)])
        if end:
            self._h2.end_stream(number)
        self._send()
        return number

    def finish(self, number, data):
        self._h2.send_data(number, data, end_stream=True)
        self._send()

    def outcome(self, number):
        """The status and its message, or "data" for a reply."""
        while number not in self._outcomes:
            self._receive()
        return self._outcomes[number]

    def _send(self):
        self._socket.sendall(self._h2.data_to_send())

    def _receive(self):
        data = self._socket.recv(1 << 16) or pytest.fail("the daemon closed the connection")
        for event in self._h2.receive_data(data):
            headers = dict(getattr(event, "headers", ()))
            if isinstance(event, h2.events.DataReceived):
                self._outcomes.setdefault(event.stream_id, "data")
            elif b"grpc-status" in headers:
                status = (
                    headers[b"grpc-status"].decode(),
                    headers.get(b"grpc-message", b"").decode(),
                )
                self._outcomes.setdefault(event.stream_id, status)
        self._send()


def look_up(daemon, count):
    with channel(daemon.listen) as opened:
        return stub(opened).BatchLookup(HashList(values=[bytes(32)] * count), timeout=60)


def test_one_caller_cannot_take_every_call(make_daemon, greedy):
    limits = {
        "services__api__grpc__load__MAX_CALLS": 120,
        "services__api__grpc__load__MAX_CALLS_PER_CALLER": 60,
    }
    daemon = make_daemon(command=serve_with(**limits))

    def watch(count, source):
        caller = Caller(greedy.dial(daemon.listen, source))
        return [caller.outcome(caller.start(WATCH, prefixed(b""))) for _ in range(count)]

    assert watch(60, "127.0.0.2") == ["data"] * 60
    assert watch(1, "127.0.0.2") == [(EXHAUSTED, "this caller has 60 calls in progress: end some")]
    assert not look_up(daemon, 1).entries
    assert watch(60, "127.0.0.3") == ["data"] * 60
    with pytest.raises(grpc.RpcError, match="120 calls are in progress"):
        look_up(daemon, 1)


def test_one_caller_s_stalled_requests_leave_room_for_large_ones(shared, greedy):
    caller, allowed = (
        Caller(greedy.dial(shared.listen)),
        load.MAX_BYTES_PER_CALLER // load.MAX_REQUEST_BYTES,
    )
    for _ in range(allowed + 1):
        last = caller.start(BATCH_LOOKUP, prefixed(b"", load.MAX_REQUEST_BYTES), end=False)
    assert caller.outcome(last) == (EXHAUSTED, "too many large requests at once: retry")
    assert caller.outcome(caller.start(BATCH_LOOKUP, prefixed(b""))) == "data"
    assert not look_up(shared, 2000).entries
    too_long = caller.start(BATCH_LOOKUP, prefixed(b"", load.MAX_REQUEST_BYTES + 1), end=False)
    assert "split it" in caller.outcome(too_long)[1]


def test_a_reply_that_is_never_read_counts_until_it_is_given_up(make_daemon, greedy):
    limits = {
        "services__api__grpc__host__SEND_SECONDS": 1,
        "services__api__grpc__load__MAX_BYTES_PER_CALLER": 50_000,
    }
    daemon = make_daemon(command=serve_with(**limits))
    request = prefixed(HashList(values=[bytes(32)] * 1000).SerializeToString())
    deaf, other = Caller(greedy.dial(daemon.listen), window=0), Caller(greedy.dial(daemon.listen))
    unread, refused = deaf.start(BATCH_LOOKUP, request), deaf.start(BATCH_LOOKUP, request)
    assert deaf.outcome(refused)[0] == EXHAUSTED
    assert deaf.outcome(unread) == (TOO_LATE, "the reply was not read within 1 s")
    assert other.outcome(other.start(BATCH_LOOKUP, request)) == "data"


def test_a_flood_of_lookups_gets_a_few_steps_a_turn(shared, greedy):
    """Counted, not timed: each lookup is one miss, and the bystander reads the counter."""
    request = prefixed(HashList(values=[bytes(32)] * 7000).SerializeToString())
    callers = [Caller(greedy.dial(shared.listen)) for _ in range(20)]
    (bystander,) = greedy.sessions(shared, 1)
    seen = [bystander.call(local.GetStats()).stats["misses"]]
    for caller in callers:
        caller.start(BATCH_LOOKUP, request[:-1], end=False)
    shared.freeze()
    for caller in callers:
        caller.finish(1, request[-1:])
    # All sent beforehand, so that no turn of the loop passes without one.
    bystander.send(*[local.GetStats()] * 3000)
    shared.thaw()
    seen += [bystander.reply().stats["misses"] for _ in range(3000)]
    steps = [after - before for before, after in pairwise(seen)]
    assert 0 < max(steps[1:]) <= 2 * STEPS_PER_TURN * 128
    assert all(caller.outcome(1) == "data" for caller in callers)


def test_the_admin_port_drops_a_caller_that_never_reads(make_daemon, greedy):
    daemon = make_daemon(command=serve_with(services__api__admin__server__REQUEST_SECONDS=2))
    deaf = greedy.dial(daemon.admin_listen)
    with pytest.raises((BrokenPipeError, ConnectionResetError)):
        while True:
            deaf.sendall(b"GET /status.js HTTP/1.1\r\nhost: x\r\n\r\n" * 1000)
    assert is_served(daemon)
    assert "Traceback" not in daemon.log


def test_the_admin_port_ends_a_request_that_drips_in(make_daemon, greedy):
    daemon = make_daemon(command=serve_with(services__api__admin__server__REQUEST_SECONDS=1))
    drip = greedy.dial(daemon.admin_listen)
    drip.sendall(b"GET /")

    def is_closed():
        try:
            return not drip.send(b"a", socket.MSG_NOSIGNAL)
        except OSError:
            return True

    wait_until(is_closed, "the connection to be closed", timeout=30)
    assert httpx.get(
        f"http://{daemon.admin_listen}/healthz", timeout=60, trust_env=False
    ).is_success
    assert is_served(daemon)
    assert "Traceback" not in daemon.log
    greedy.dial(daemon.admin_listen).sendall(b"GET /")
    assert daemon.stop() == 0


def test_probes_get_through_however_many_callers_hold_the_admin_port(make_daemon, greedy):
    daemon = make_daemon(command=serve_with(services__api__admin__server__REQUEST_SECONDS=600))
    held = []
    for count, source in enumerate(["127.0.0.2", "127.0.0.3"] * 64, 1):
        held.append(greedy.dial(daemon.admin_listen, source))
        held[-1].sendall(b"GET /" * (count % 2))
    for first in (4, 104):
        held += [greedy.dial(daemon.admin_listen, f"127.0.0.{first + n}") for n in range(100)]
        probe = httpx.get(f"http://{daemon.admin_listen}/readyz", timeout=60, trust_env=False)
        assert probe.status_code == 200
    for oldest in held[:-128]:
        with contextlib.suppress(ConnectionResetError):
            assert oldest.recv(1) == b""
    assert "Traceback" not in daemon.log
