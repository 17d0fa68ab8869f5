"""Containers of block numbers in flat memory.

They hold no Python objects, so a million blocks cost the collector nothing, and they never resize,
so no insertion stalls. Pages that are never written take no memory.
"""

import copy
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Self

import numpy as np

from kvcached.libc import MAP_NORESERVE

MIN_VECTOR_ITEMS = 32
"""For fewer, a loop is quicker than NumPy."""
MAX_SIBLINGS = 256


def blank(size: int) -> memoryview:
    """Zeroed private memory that is paid for only as it is written."""
    return memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | MAP_NORESERVE))[:size]


def integers(kind: Literal["B", "I", "q", "Q"], length: int) -> memoryview:
    return blank(length * {"B": 1, "I": 4}.get(kind, 8)).cast(kind)


def floats(length: int) -> "memoryview[float]":
    return blank(length * 8).cast("d")


def scatter(column: memoryview, at: Sequence[int], values: Sequence[int]) -> None:
    """Set `column[at[i]]` to `values[i]`."""
    if len(at) < MIN_VECTOR_ITEMS:
        for index, value in zip(at, values, strict=True):
            column[index] = value
    else:
        np.asarray(column)[np.fromiter(at, np.intp)] = np.fromiter(values, np.intp)


class BlockQueue:
    """An ordered set of blocks with O(1) append and removal."""

    def __init__(self, capacity: int) -> None:
        self._next = integers("I", capacity + MAX_SIBLINGS)
        self._previous = integers("I", capacity + MAX_SIBLINGS)
        self._end = 0
        """The number that closes the ring, and is no block's."""

    def sibling(self, number: int) -> Self:
        """An empty queue in the same memory. A block may be in one of them, and is `in` all."""
        other = copy.copy(self)
        end = other._end = len(self._next) - MAX_SIBLINGS + number
        self._next[end] = self._previous[end] = end
        return other

    def __contains__(self, block: int) -> bool:
        return self._next[self._previous[block]] == block

    def __iter__(self) -> Iterator[int]:
        """Oldest first. Only blocks that have been yielded may be discarded meanwhile."""
        block = self._next[end := self._end]
        while block != end:
            following = self._next[block]
            yield block
            block = following

    @property
    def first(self) -> int:
        """The oldest block, or 0."""
        block: int = self._next[self._end]
        return 0 if block == self._end else block

    def append(self, block: int) -> None:
        """Put `block` last, wherever it was."""
        self.discard(block)
        last = self._previous[end := self._end]
        self._next[last] = self._previous[end] = block
        self._previous[block], self._next[block] = last, end

    def extend(self, blocks: Iterable[int]) -> None:
        following, previous = self._next, self._previous
        end = self._end
        for block in blocks:
            before = previous[block]
            if following[before] == block:
                after = following[before] = following[block]
                previous[after] = before
            last = previous[block] = previous[end]
            following[block] = end
            following[last] = previous[end] = block

    def take(self, count: int) -> list[int]:
        """Remove the oldest, up to `count`."""
        following, previous = self._next, self._previous
        taken: list[int] = []
        block = following[end := self._end]
        while block != end and len(taken) < count:
            taken.append(block)
            after = following[block]
            following[block] = previous[block] = 0
            block = after
        following[end], previous[block] = block, end
        return taken

    def discard(self, block: int) -> None:
        before = self._previous[block]
        if self._next[before] == block:
            after = self._next[block]
            self._next[before], self._previous[after] = after, before
            self._previous[block] = self._next[block] = 0

    def discard_all(self, blocks: Iterable[int]) -> list[int]:
        """Returns those that were here."""
        following, previous = self._next, self._previous
        found = []
        for block in blocks:
            if following[before := previous[block]] == block:
                after = following[before] = following[block]
                previous[after] = before
                previous[block] = following[block] = 0
                found.append(block)
        return found


class BlockHeap:
    """A min-heap of blocks in which any block's key can be changed or removed."""

    def __init__(self, capacity: int) -> None:
        # Positions count from 1, so that 0 means "not here".
        self._blocks = integers("I", capacity + 1)
        self._keys = floats(capacity + 1)
        self._positions = integers("I", capacity)
        self._count = 0

    def sibling(self) -> "BlockHeap":
        """An empty heap with the same positions. A block may be in one of them, and is `in` all."""
        other = BlockHeap(len(self._positions))
        other._positions = self._positions
        return other

    def __len__(self) -> int:
        return self._count

    def __contains__(self, block: int) -> bool:
        return self._positions[block] != 0

    def among(self, blocks: Iterable[int]) -> Iterator[int]:
        """Those of `blocks` that are here."""
        return filter(self._positions.__getitem__, blocks)

    def peek(self) -> tuple[int, float]:
        """The block with the smallest key, and that key. The heap must not be empty."""
        return self._blocks[1], self._keys[1]

    def set(self, block: int, key: float) -> None:
        position = self._positions[block]
        if not position:
            position = self._count = self._count + 1
        self._place(block, key, position)

    def add(self, blocks: Iterable[int], block_keys: "memoryview[float]") -> None:
        """`set` for blocks that are not here yet, with a column of keys."""
        heap, keys, positions = self._blocks, self._keys, self._positions
        for block in blocks:
            key, hole = block_keys[block], self._count + 1
            self._count = hole
            while (above := hole >> 1) and keys[above] > key:
                moved = heap[hole] = heap[above]
                keys[hole], positions[moved], hole = keys[above], hole, above
            heap[hole], keys[hole], positions[block] = block, key, hole

    def discard(self, block: int) -> None:
        position = self._positions[block]
        if position:
            self._positions[block] = 0
            last = self._count
            self._count -= 1
            if position != last:
                self._place(self._blocks[last], self._keys[last], position)

    def _place(self, block: int, key: float, hole: int) -> None:
        blocks, keys, positions, count = self._blocks, self._keys, self._positions, self._count
        while True:
            other = hole >> 1
            if not (other and keys[other] > key):
                other = hole << 1
                if other < count and keys[other + 1] < keys[other]:
                    other += 1
                if other > count or keys[other] >= key:
                    break
            moved = blocks[hole] = blocks[other]
            keys[hole], positions[moved] = keys[other], hole
            hole = other
        blocks[hole], keys[hole], positions[block] = block, key, hole
