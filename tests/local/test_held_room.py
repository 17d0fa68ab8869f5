"""Room that a client holds in advance of its small puts."""

import math
import time

import pytest

from kvcached import InvalidRequest
from kvcached.client import room, writing
from kvcached.client.runs import session_of
from kvcached.wire import local
from tests.local.blocks import KIB, MIB, chain
from tests.support import wait_until

SIZE = 64 * KIB


@pytest.fixture(autouse=True)
def never_idle(monkeypatch):
    monkeypatch.setattr(room, "IDLE_SECONDS", math.inf)


def earn_room(cache):
    for token in range(9):
        assert cache.put(*chain("earning", 1, SIZE, token)) == 1
    assert 0 < cache.stats().reserved_bytes <= local.MAX_ROOM_BYTES


def test_a_run_of_small_puts_takes_a_round_trip_each_and_idle_room_goes_back(cache, monkeypatch):
    earn_room(cache)
    session, trips = session_of(cache), []
    real = session.exchange
    monkeypatch.setattr(session, "exchange", lambda *args: trips.append(1) or real(*args))
    scope, digests, blocks = chain("m", 40, SIZE)
    for parent, digest, block in zip([None, *digests], digests, blocks, strict=False):
        assert cache.put(scope, [digest], [block], parent=parent) == 1
    assert len(trips) == 40
    assert cache.put(scope, digests[:1], [bytes(SIZE)]) == 1
    with pytest.raises(InvalidRequest, match="immutable"):
        cache.put(scope, digests[:1], blocks[:1], layers=2)
    assert cache.get(digests) == blocks
    monkeypatch.setattr(room, "IDLE_SECONDS", 0)
    wait_until(lambda: not cache.stats().reserved_bytes, "the room to go back")
    assert cache.stats().ram_used_bytes == 49 * SIZE


def test_a_clear_covers_only_the_puts_that_began_before_it(cache, monkeypatch):
    earn_room(cache)
    real, models = writing.copy_in, ["m", "other"]

    def copy_during_a_clear(*args):
        cache.clear(models.pop(0))
        return real(*args)

    monkeypatch.setattr(writing, "copy_in", copy_during_a_clear)
    scope, digests, blocks = chain("m", 1, SIZE)
    assert (cache.put(scope, digests, blocks), cache.get(digests)) == (0, [None])
    assert (cache.put(scope, digests, blocks), cache.get(digests)) == (1, blocks)


def test_room_is_bounded_and_goes_with_its_client(cache, shared_daemon):
    others = [shared_daemon.client(timeout=30) for _ in range(3)]
    ask = local.HoldRoom(SIZE, None)
    counts = [len(session_of(each).call(ask, local.Room).slots) for each in others for _ in "12"]
    assert counts == [16, 0, 4, 0, 0, 0]
    for each in others:
        each.close()
    wait_until(lambda: not cache.stats().ram_used_bytes, "the room to go back")


def test_held_room_evicts_nothing_and_no_later_daemon_reuses_it(make_daemon, tmp_path):
    daemon = make_daemon(ssd_gib=0, ram_path=tmp_path / "arena", ram_high_watermark=0.5)
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("m", 127, 256 * KIB)
    assert cache.put(scope, digests, blocks) == 127
    session = session_of(cache)
    lock, arena = session.hold(), session.mapping.arena
    (ticket, at), *slots = session.call(local.HoldRoom(SIZE, None), local.Room).slots
    assert (len(slots), cache.stats().dropped) == (3, 0)
    wrong_size = local.Reserve(scope.pack(), [bytes(32)], [2 * SIZE], 0, 1, None)
    with pytest.raises(InvalidRequest, match="size"):
        session.call(local.PutInRoom(ticket, wrong_size, 0, time.monotonic()), local.Done)

    later = daemon.restart(kill=True, ram_high_watermark=0.9).client(timeout=30)
    scope, more, fresh = chain("later", 4 * MIB // SIZE, SIZE)
    assert later.put(scope, more, fresh) == len(more)
    for _, at in slots:
        arena[at : at + SIZE] = bytes(SIZE)
    assert later.get(digests + more) == blocks + fresh
    del lock
