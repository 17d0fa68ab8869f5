"""Nothing that was made from a reservation can change a block once it is stored."""

import ctypes

import numpy
import pytest

from kvcached import InvalidRequest, Scope
from tests.support import Daemon, wait_until

WRITERS = {
    "slice": lambda buffer: buffer[:8],
    "cast": lambda buffer: buffer.cast("I"),
    "numpy.frombuffer": lambda buffer: numpy.frombuffer(buffer, numpy.uint8)[:8],
    "numpy.ndarray": lambda buffer: numpy.ndarray(8, numpy.uint8, buffer),
    "ctypes": lambda buffer: (ctypes.c_ubyte * 8).from_buffer(buffer),
}


@pytest.fixture(scope="module")
def client():
    with Daemon(ssd_gib=0) as daemon:
        yield daemon.client()


def reserve(client, model):
    scope = Scope(model=model, dtype="", block_size=1)
    return scope.digests([1]), client.reserve(scope, scope.digests([1]), [64])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_commit_refuses_until_the_writer_is_gone(client, kind):
    digests, reservation = reserve(client, kind)
    with reservation as room:
        writer = WRITERS[kind](room.buffers[0])
        with pytest.raises(InvalidRequest, match="still lives"):
            room.commit()
        assert client.match(digests) == 0
        room.buffers[0][:] = bytes(64)
        writer[0] = 7
        cycle = [writer]
        cycle.append(cycle)
        del writer, cycle
        assert room.commit() == 1
    assert client.get(digests) == [b"\7" + bytes(63)]


def test_a_loop_variable_is_no_obstacle_and_cannot_write_afterwards(client):
    digests, reservation = reserve(client, "loop")
    with reservation as room:
        for buffer in room.buffers:
            buffer[:] = bytes(64)
        assert room.commit() == 1
        with pytest.raises(ValueError, match="released"):
            buffer[0] = 1
    assert client.get(digests) == [bytes(64)]


def test_abandoned_room_stays_reserved_while_it_can_be_written(client):
    with reserve(client, "abandoned")[1] as room:
        writer = room.buffers[0][:8]
    assert client.stats().reserved_bytes
    del writer
    wait_until(lambda: client.stats().reserved_bytes == 0)
