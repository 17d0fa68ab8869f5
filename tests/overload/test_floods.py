"""Clients of the block socket that flood it, stop halfway or never read."""

import contextlib
import select

import pytest

from kvcached.services.api.callers import STEPS_PER_TURN
from kvcached.services.api.local.share import MAX_UNFINISHED_BYTES
from kvcached.wire import local
from tests.overload.greedy import HELLO, is_served, serve_with
from tests.support import wait_until

ONE_MISS = local.Uses([(local.MATCH, [], 1, 0, 0.0)])


def test_a_flood_on_many_connections_gets_a_few_steps_a_turn(shared, greedy):
    """Counted, not timed: each flooded report is one miss, and the bystander reads the counter."""
    flooders, (bystander,) = greedy.sessions(shared, 200), greedy.sessions(shared, 1)
    start = bystander.call(local.GetStats()).stats["match_misses"]
    shared.freeze()
    for each in flooders:
        each.send(*[ONE_MISS] * 50)
    bystander.send(*[local.GetStats()] * 20)
    shared.thaw()
    seen = [bystander.reply().stats["match_misses"] - start for _ in range(20)]
    assert 0 < seen[-1] <= 2 * STEPS_PER_TURN * 20
    wait_until(
        lambda: bystander.call(local.GetStats()).stats["match_misses"] == start + 200 * 50,
        "every report to be counted",
    )


def test_a_report_too_long_for_one_step_is_refused(shared, greedy):
    (client,) = greedy.sessions(shared, 1)
    report = local.Uses([(local.GET, [1] * local.MAX_REPORTED_BLOCKS, 0, 0, 0.0)] * 2)
    client.send(report)
    assert client.call(local.Ping()) == local.Done()
    report.runs.append((local.GET, [1], 0, 0, 0.0))
    assert "split it" in client.call(report).text
    assert client.reply() is None


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        ((local.MAX_MESSAGE_BYTES + 1).to_bytes(4, "little"), "exceeds 1048576"),
        (local.pack(local.Match([bytes(32)] * (local.MAX_BATCH + 1), 0)), "length <= 1024"),
    ],
    ids=["bytes", "digests"],
)
def test_a_message_over_its_limit_is_refused_with_that_limit(shared, greedy, sent, complaint):
    (client,) = greedy.sessions(shared, 1)
    client.socket.sendall(sent)
    assert complaint in client.reply().text


def test_half_sent_messages_take_bounded_memory(make_daemon, greedy):
    daemon = make_daemon(command=serve_with(services__api__local__channel__MESSAGE_SECONDS=600))
    allowed = MAX_UNFINISHED_BYTES // local.MAX_MESSAGE_BYTES
    clients = greedy.sessions(daemon, allowed + 16)
    nearly_all = local.MAX_MESSAGE_BYTES.to_bytes(4, "little") + bytes(local.MAX_MESSAGE_BYTES - 4)
    for each in clients:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            each.socket.sendall(nearly_all)

    def refused():
        readable = select.poll()
        for each in clients:
            readable.register(each.socket, select.POLLIN)
        ready = dict(readable.poll(0))
        return [each for each in clients if each.socket.fileno() in ready]

    wait_until(lambda: len(refused()) >= 16, "the excess to be refused")
    assert len(refused()) < 32
    assert all("half-sent messages" in each.reply().text for each in refused())
    assert is_served(daemon)


def test_clients_that_stall_are_disconnected_and_idle_ones_are_not(make_daemon, greedy):
    quick = {f"services__api__local__channel__{name}_SECONDS": 2 for name in ("MESSAGE", "SEND")}
    daemon = make_daemon(command=serve_with(**quick))
    idle, halfway, deaf, silent = greedy.connect(daemon, 4)
    for each in (idle, halfway, deaf):
        each.send(HELLO)
    halfway.socket.sendall(local.pack(local.Ping()) + local.pack(local.Ping())[:-1])
    deaf.send(*[local.GetStats()] * 5000)
    assert is_served(daemon)

    assert "no whole message came within 2 s" in silent.reply().text
    assert [type(halfway.reply()) for _ in range(3)] == [local.Welcome, local.Done, local.Failed]
    with daemon.client(timeout=60) as cache:
        wait_until(lambda: cache.stats().clients == 2, "the deaf client to be disconnected")
    assert len(list(iter(deaf.reply, None))) < 5000
    assert isinstance(idle.reply(), local.Welcome)
    assert idle.call(local.Ping()) == local.Done()
