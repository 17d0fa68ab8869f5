"""One process takes all that it can of RAM and of the daemon's tables."""

import sys
from collections import Counter

import pytest

from kvcached.block import PAGE_BYTES
from kvcached.services.api.local import share
from kvcached.wire import local
from tests.local.blocks import MIB, chain, scope_of
from tests.overload.greedy import is_served, serve_with
from tests.support import wait_until

RAM = 64 * MIB
SCOPE = scope_of("greedy")


def reserve(first, count, size):
    digests = [number.to_bytes(32) for number in range(first, first + count)]
    return local.Reserve(SCOPE.pack(), digests, [size] * count, 0, 1, None)


def pin(digests, *, lasting):
    return local.Pin(digests, 0, True, False, lasting, 30)


@pytest.mark.parametrize("size", [1, PAGE_BYTES + 1, MIB])
def test_reservations_stop_at_the_share_of_a_process(shared, greedy, size):
    clients = greedy.sessions(shared, 4)
    for number in range(20):
        last = clients[number % 4].call(reserve(number * 1024, 1024, size))
    assert last.offsets == []
    assert shared.client().stats().reserved_bytes == RAM * share.RAM_FRACTION
    assert is_served(shared)


def test_a_block_larger_than_the_share_can_still_be_put_and_viewed(shared):
    scope, digests, blocks = chain("huge", 1, 56 * MIB)
    with shared.client(timeout=60) as cache:
        assert cache.put(scope, digests, blocks) == 1
        with cache.view(digests) as views:
            assert views == blocks


def test_views_of_many_clients_stop_at_the_share_of_their_process(shared, greedy):
    scope, digests, blocks = chain("m", 56, MIB)
    assert shared.client(timeout=60).put(scope, digests, blocks) == 56
    clients = greedy.sessions(shared, 4)
    viewed = [clients[n % 4].call(pin([digest], lasting=True)) for n, digest in enumerate(digests)]
    assert [len(reply.places) for reply in viewed] == [1] * 48 + [0] * 8
    assert clients[0].call(pin(digests[-1:], lasting=False)).places[0][2] == MIB
    assert is_served(shared)


def test_reads_that_never_end_are_refused_soon_past_the_share(shared, greedy):
    scope, digests, blocks = chain("m", 896, MIB // 16)
    assert shared.client(timeout=60).put(scope, digests, blocks) == 896
    (client,) = greedy.sessions(shared, 1)
    done = 0
    while isinstance(reply := client.call(pin(digests[done:], lasting=False)), local.Pinned):
        done += len(reply.places)
        assert done <= 768 + share.MAX_EXCESS_READS
    assert (reply.fault, "reads in progress" in reply.text) == (local.Fault.UNAVAILABLE, True)
    assert is_served(shared)
    client.send(local.Release(1))
    assert isinstance(client.call(pin(digests, lasting=False)), local.Pinned)


@pytest.mark.parametrize(("blocks", "tickets"), [(0, 300), (1000, 10)])
def test_tickets_that_take_no_ram_are_bounded_too(make_daemon, greedy, blocks, tickets):
    limits = {
        "services__api__local__share__MAX_TICKETS": 300,
        "services__api__local__share__MAX_TICKET_BLOCKS": 10_000,
    }
    daemon = make_daemon(command=serve_with(**limits))
    request = reserve(0, blocks, 1)
    assert daemon.client(timeout=60).put(SCOPE, request.digests, [b"x"] * blocks) == blocks
    first, second = greedy.sessions(daemon, 2)
    assert Counter(map(type, first.calls([request] * tickets))) == {local.Reserved: tickets}
    assert "open views and puts" in second.call(request).text
    assert is_served(daemon)
    assert isinstance(first.calls([local.Commit(1, [0] * blocks), request])[1], local.Reserved)


def test_one_client_gets_half_of_the_gpu_entries(make_daemon):
    daemon = make_daemon(command=serve_with(services__api__local__session__GPU_FRACTION=1 / 1024))
    _, digests, _ = chain("m", 1500, 1)
    with daemon.client(timeout=60) as first, daemon.client(timeout=60) as second:
        assert first.report_gpu(digests, size=4096) == 1024
        assert second.report_gpu(digests[1024:], size=4096) == 476


# Flushes and prefetches of layer 0 wait for the file `resume`.
STALLED_DISK = """
import os, sys, trio
from kvcached.services.reader import Reader
from kvcached.services.tiers.manager import TierManager

async def stall(self, addresses, *_):
    if isinstance(addresses, list) and addresses[0].layer:
        print("prefetching layer", addresses[0].layer, flush=True)
        return
    while not os.path.exists("resume"):
        await trio.sleep(0.05)

Reader.prefetch = TierManager.flush = stall
from kvcached.cli import main
sys.exit(main())
"""


def test_a_stalled_disk_fills_only_one_process_s_part_of_the_queues(make_daemon, greedy):
    daemon = make_daemon(command=[sys.executable, "-c", STALLED_DISK, "serve"])
    flooder, *flushers = greedy.sessions(daemon, share.MAX_LONG_REQUESTS + 2)
    flooder.send(*[local.Prefetch([bytes(32)], 0)] * 2000)
    for each in flushers[1:]:
        each.send(local.Flush(0.3))
        assert each.socket.recv(64)  # It is told that the work has begun.
    assert "calls such as flush" in flushers[0].call(local.Flush(60)).text
    assert flooder.call(local.Ping()) == local.Done()

    (other,) = greedy.sessions(daemon, 1)
    other.send(local.Prefetch([bytes(32)], 7))
    assert other.call(local.Clear(60, None)) == local.Done(0)
    (daemon.folder / "resume").touch()
    wait_until(lambda: "prefetching layer 7" in daemon.log, "the other process's prefetch")
    wait_until(lambda: flushers[0].call(local.Flush(60)) == local.Done(), "room for a flush")
