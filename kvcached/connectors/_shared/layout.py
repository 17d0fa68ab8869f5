"""Where each byte of a block lies in an engine's pages, as a table that any copier can follow."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy
import torch
from numpy.typing import NDArray

Table = NDArray[numpy.int64]

MAX_CHUNK_BYTES = 8 << 10
_MAX_ALIGNMENT = 16


class Layout:
    """A block as runs: stretches of bytes that are contiguous in the pages too.

    Each row of `runs` has a run's address in page 0, the distance from one page to the next, the
    run's offset in the block, and its length. All are in bytes.
    """

    def __init__(self, runs: Table) -> None:
        self.runs = runs
        self.block_bytes = int(runs[:, 3].sum())
        self.mean_run_bytes = self.block_bytes // len(runs)
        self.alignment = math.gcd(_MAX_ALIGNMENT, int(numpy.bitwise_or.reduce(runs, axis=None)))
        self.chunk_bytes = min(MAX_CHUNK_BYTES, 1 << (self.mean_run_bytes - 1).bit_length())

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> Self:
        """For tensors of bytes whose first dimension counts pages."""
        starts, sizes = zip(
            *(_page_runs(t.shape[1:], t.stride()[1:]) for t in tensors), strict=True
        )
        columns = [t.data_ptr() for t in tensors], [t.stride(0) for t in tensors], sizes
        address, stride, length = numpy.repeat(columns, list(map(len, starts)), axis=1)
        address += numpy.concatenate(starts)
        # Engines often carve neighbouring layers from one allocation.
        goes_on = (address[1:] == address[:-1] + length[:-1]) & (stride[1:] == stride[:-1])
        heads = numpy.flatnonzero(numpy.append(True, ~goes_on))
        length = numpy.add.reduceat(length, heads)
        offset = length.cumsum() - length
        return cls(numpy.stack([address[heads], stride[heads], offset, length], axis=1))

    @classmethod
    def flat(cls, address: int, stride: int, block_bytes: int) -> Self:
        """For pages that each hold a block in one piece."""
        return cls(numpy.array([[address, stride, 0, block_bytes]], numpy.int64))

    @functools.cached_property
    def chunks(self) -> Table:
        """`runs`, cut into rows of at most `chunk_bytes`."""
        return self._cut(self.chunk_bytes)

    @functools.cached_property
    def piece_bytes(self) -> int:
        """The largest power of two, up to `MAX_CHUNK_BYTES`, that divides every run."""
        return math.gcd(MAX_CHUNK_BYTES, int(numpy.bitwise_or.reduce(self.runs[:, 3])))

    @functools.cached_property
    def pieces(self) -> Table:
        """The address and the stride of each `piece_bytes` of a block."""
        return numpy.ascontiguousarray(self._cut(self.piece_bytes)[:, :2])

    def descriptors(
        self, base: int, piece_bytes: int, offsets: Sequence[int], pages: Sequence[int]
    ) -> Table:
        """Host addresses, page addresses and lengths, in three rows, for blocks from `base` on.

        No copy crosses a multiple of `piece_bytes`: a DMA cannot span two registrations.
        """
        blocks = numpy.array([offsets, pages, [1] * len(pages)], numpy.int64)
        address, stride, offset, length = self.runs.T
        # One product, because NumPy gives up the GIL for each operation on a large array.
        factors = numpy.zeros((3, 3, len(self.runs)), numpy.int64)
        factors[0, 0], factors[0, 2] = 1, base + offset
        factors[1, 1], factors[1, 2] = stride, address
        factors[2, 2] = length
        copies: Table = (blocks.T @ factors).reshape(3, -1)
        starts = blocks[0] % piece_bytes
        crossing = numpy.flatnonzero(starts + self.block_bytes > piece_bytes)
        suspects = (crossing[:, None] * len(self.runs) + numpy.arange(len(self.runs))).ravel()
        while len(suspects):
            room = piece_bytes - (copies[0, suspects] - base) % piece_bytes
            is_long = copies[2, suspects] > room
            cut, room = suspects[is_long], room[is_long]
            rest = copies[:, cut] + numpy.outer([1, 1, -1], room)
            copies[2, cut] = room
            suspects = copies.shape[1] + numpy.arange(len(cut))
            if len(cut):
                copies = numpy.concatenate([copies, rest], axis=1)
        return numpy.ascontiguousarray(copies)

    def _cut(self, most_bytes: int) -> Table:
        counts = -(-self.runs[:, 3] // most_bytes)
        rows = self.runs.repeat(counts, axis=0)
        firsts = (counts.cumsum() - counts).repeat(counts)
        skipped = (numpy.arange(len(rows)) - firsts) * most_bytes
        rows[:, 0] += skipped
        rows[:, 2] += skipped
        rows[:, 3] = numpy.minimum(rows[:, 3] - skipped, most_bytes)
        return rows


@functools.lru_cache(64)
def _page_runs(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Table, int]:
    """Where each run of one page starts, in the order of its elements, and their one length."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    length = 1
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    starts = numpy.zeros(1 if length else 0, numpy.int64)
    for size, stride in axes:
        starts = numpy.add.outer(starts, numpy.arange(size) * stride).ravel()
    return starts, length
