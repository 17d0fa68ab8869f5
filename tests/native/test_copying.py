"""The native copies against the Python ones."""

import mmap
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.block import checksum, padded
from kvcached.client.copying import copy_in, copy_out
from kvcached.wire.local import HELD
from tests.native.paths import in_python

# A batch with a block of this size takes the vector path.
LARGE = 4 << 20
NOISE = memoryview(random.Random(1).randbytes(2 * LARGE))
SIZES = st.integers(0, 5000) | st.sampled_from([240, 241, 1024, 1025, 65536, LARGE, LARGE + 63])


def arena(size=4 * LARGE):
    return memoryview(mmap.mmap(-1, size))


@given(st.lists(st.tuples(SIZES, st.integers(0, 99), st.sampled_from([0, 0, 1, HELD])), max_size=5))
def test_both_paths_copy_in_alike(shapes):
    offsets, blocks, end = [], [], 0
    for size, start, shift in shapes:
        offsets.append(HELD if shift == HELD else end + shift)
        blocks.append(NOISE[start : start + size])
        end += padded(size + 1)
    ours, theirs = arena(end + 1), arena(end + 1)
    assert copy_in(ours, offsets, blocks) == in_python(copy_in, theirs, offsets, blocks)
    assert bytes(ours) == bytes(theirs)


def test_the_fused_checksum_is_xxh3_at_every_length():
    blocks = [NOISE[size : 2 * size] for size in range(3200)]
    memory, offsets = arena(), range(0, 4096 * len(blocks), 4096)
    assert copy_in(memory, offsets, blocks) == [checksum(block) for block in blocks]
    assert bytes(memory[: 4096 * len(blocks)]) == b"".join(
        bytes(block).ljust(4096, b"\0") for block in blocks
    )


@given(st.lists(st.tuples(SIZES, st.integers(0, 99), st.integers(0, 70)), max_size=4))
def test_copy_out_fills_its_targets_and_nothing_else(shapes):
    frames = [bytearray(size + margin + 64) for size, _, margin in shapes]
    targets = [memoryview(it)[shape[2] : -64] for it, shape in zip(frames, shapes, strict=True)]
    copy_out(NOISE, [offset for _, offset, _ in shapes], targets)
    for frame, (size, offset, margin) in zip(frames, shapes, strict=True):
        assert frame == bytes(margin) + NOISE[offset : offset + size] + bytes(64)


@pytest.mark.parametrize("size", [1 << 19, (1 << 20) + 100])
def test_the_checksum_is_of_the_copy_when_the_source_changes(size):
    source, memory, done = arena(size), arena(), threading.Event()

    def scribble():
        while not done.is_set():
            for start in (0, 7):
                copy_out(NOISE, [start], [source])

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        for _ in range(200):
            assert copy_in(memory, [0], [source]) == [checksum(memory[:size])]
    finally:
        done.set()
        thread.join()


def test_a_block_may_come_from_the_arena_itself():
    memory = arena()
    memory[: len(NOISE)] = NOISE
    assert copy_in(memory, [4096], [memory[: len(NOISE)]]) == [checksum(NOISE)]
    assert bytes(memory[4096 : 4096 + len(NOISE)]) == bytes(NOISE)


@pytest.mark.parametrize("offset", [4093, 4097, 2**64 - 1, 2**64, -2])
def test_an_offset_outside_the_arena_copies_nothing(offset):
    memory, block = arena(4096), memoryview(bytearray(b"data"))
    with pytest.raises((ValueError, OverflowError)):
        copy_in(memory, [0, offset], [block, block])
    with pytest.raises((ValueError, OverflowError)):
        copy_out(memory, [0, offset], [block, block])
    assert (bytes(memory), bytes(block)) == (bytes(4096), b"data")


def test_read_only_memory_is_not_written():
    with pytest.raises(BufferError):
        copy_in(NOISE, [0], [NOISE[:4]])
    with pytest.raises(BufferError):
        copy_out(NOISE, [0], [NOISE[:4]])


def test_a_batch_large_enough_for_several_threads_is_copied_exactly():
    size, count = (256 << 10) + 64, 96
    noise = memoryview(random.Random(1).randbytes(size + count))
    blocks = [noise[start : start + size] for start in range(count)]
    arena = memoryview(mmap.mmap(-1, count * padded(size)))
    offsets = [HELD, *range(padded(size), len(arena), padded(size))]
    assert copy_in(arena, offsets, blocks) == [0, *map(checksum, blocks[1:])]
    apart = [bytearray(size) for _ in blocks[1:]]
    copy_out(arena, offsets[1:], list(map(memoryview, apart)))
    assert apart == list(map(bytes, blocks[1:]))
    copy_out(arena, offsets[1:], [memoryview(apart[0])] * len(apart))
    assert apart[0] == bytes(blocks[-1])
