"""The one-call `get_into` gives what the general path gives, or leaves the call to it."""

import time

import numpy as np
import pytest

from kvcached import InvalidRequest, Unavailable
from kvcached.client import reading
from tests.local.blocks import KIB, chain
from tests.support import wait_until


@pytest.fixture
def stored(daemon):
    cache, (scope, digests, blocks) = daemon.client(timeout=2), chain("m", 3)
    assert cache.put(scope, digests, blocks, layers=4, layer=8) == 3
    return cache, digests, blocks


def test_a_plain_hit_is_served_and_counted_without_the_general_path(stored, monkeypatch):
    cache, digests, blocks = stored
    whole, layer = [np.zeros((2, KIB), np.uint16) for _ in digests], [bytearray(KIB)]
    cache.stats()
    monkeypatch.delattr(reading, "read")
    started = time.monotonic()
    assert cache.get_into(digests, whole, first_layer=8) == 3
    assert cache.get_into(digests[:1], layer, layer=10) == 1
    assert [array.tobytes() for array in whole] == blocks
    assert layer[0] == blocks[0][2 * KIB : 3 * KIB]
    assert cache.stats().hits == 4
    assert all(
        started <= when <= time.monotonic() for when in cache._link.latest.mapping._touches[1:4]
    )


@pytest.mark.parametrize(
    "buffers",
    [
        [bytes(4 * KIB)],
        [bytearray(4 * KIB + 1)],
        [],
        [None],
        [np.zeros((64, 64), np.uint8, order="F")],
        [np.zeros(8 * KIB, np.uint8)[::2]],
    ],
    ids=["read-only", "too long", "too few", "no buffer", "by columns", "with gaps"],
)
def test_wrong_buffers_still_get_their_error(stored, buffers):
    cache, digests, _ = stored
    with pytest.raises(InvalidRequest):
        cache.get_into(digests[:1], buffers, first_layer=8)


def test_other_arguments_and_misses_take_the_general_path(stored):
    cache, digests, blocks = stored
    buffers = [bytearray(4 * KIB) for _ in digests]
    assert cache.get_into(map(bytearray, digests), iter(buffers), first_layer=8) == 3
    assert buffers == blocks
    assert cache.get_into([digests[0], bytes(32), digests[2]], buffers, first_layer=8) == 1
    assert cache.get_into(digests, buffers, first_layer=9) == 0
    with pytest.raises(InvalidRequest):
        cache.get_into(digests, buffers, first_layer=-1)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_daemon_without_signs_of_life_serves_no_hit(daemon, stored, fault):
    cache, digests, _ = stored
    buffers, mapping = [bytearray(4 * KIB) for _ in digests], cache._link.latest.mapping
    getattr(daemon, fault)()
    wait_until(lambda: fault == "kill" or not mapping.is_beating(), "the heartbeat to lapse")
    assert mapping.hits.fill(digests, buffers, None, 8) is None
    with pytest.raises(Unavailable):
        cache.get_into(digests, buffers, first_layer=8)
