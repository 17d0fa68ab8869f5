"""A long put goes in pieces that overlap in time."""

import pytest

from kvcached import InvalidRequest
from kvcached.client import writing
from tests.local.blocks import KIB, chain
from tests.support import wait_until

PIECE = writing._MAX_PIECE_BLOCKS


def at_piece(number, action, monkeypatch):
    copy_in, copies = writing.copy_in, iter(range(1000))

    def interrupted(*arguments):
        if next(copies) == number:
            action()
        return copy_in(*arguments)

    monkeypatch.setattr(writing, "copy_in", interrupted)


def await_no_reservation(daemon):
    watcher = daemon.client()
    wait_until(lambda: not watcher.stats().reserved_bytes, "the reservations to end")


def test_one_longer_than_ram_keeps_its_start_and_displaces_other_chains(make_daemon):
    daemon = make_daemon(ram_gib=1 / 256, ssd_gib=0, ram_high_watermark=1.0)
    cache, other, long = daemon.client(), chain("other", 1024), chain("long", 1500)
    assert cache.put(*other) == 1024
    assert cache.put(*long) == 1024
    assert cache.get(long[1]) == long[2][:1024] + [None] * 476
    await_no_reservation(daemon)


@pytest.mark.parametrize("piece", [0, 1, 3])
def test_a_clear_during_it_leaves_none_of_it(daemon, monkeypatch, piece):
    cache, (scope, digests, blocks) = daemon.client(), chain("m", 4 * PIECE)
    at_piece(piece, daemon.client().clear, monkeypatch)
    assert cache.put(scope, digests, blocks) == 0
    assert cache.get(digests) == [None] * len(digests)
    await_no_reservation(daemon)


@pytest.mark.parametrize("piece", [1, 2, 3])
def test_a_refused_piece_keeps_those_before_it(daemon, piece):
    cache, (scope, digests, blocks) = daemon.client(), chain("m", 4 * PIECE)
    assert cache.put(scope, [digests[piece * PIECE]], [bytes(8 * KIB)]) == 1
    with pytest.raises(InvalidRequest, match="immutable"):
        cache.put(scope, digests, blocks)
    assert cache.get(digests[: piece * PIECE]) == blocks[: piece * PIECE]
    await_no_reservation(daemon)


@pytest.mark.parametrize(("piece", "pieces"), [(0, 1), (0, 3), (2, 3)])
def test_an_interrupted_one_leaves_no_reservation(daemon, monkeypatch, piece, pieces):
    def interrupt():
        raise KeyboardInterrupt

    cache, put = daemon.client(), chain("m", pieces * PIECE)
    at_piece(piece, interrupt, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        cache.put(*put)
    await_no_reservation(daemon)
    assert cache.put(*put) == pieces * PIECE
    assert cache.get(put[1]) == put[2]
