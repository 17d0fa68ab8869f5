"""Copies between blocks and pages that are both in host memory."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy
from numpy.typing import NDArray

from kvcached import accel
from kvcached.connectors._shared.layout import Layout
from kvcached.libc import address_of

# NumPy gathers into a temporary array of this size, and scatters from there.
_STEP_BYTES = 16 << 20


def copy(
    layout: Layout, arena: memoryview, offsets: Sequence[int], pages: Sequence[int], to_pages: bool
) -> None:
    """Copy the block at each offset to or from the page beside it. The caller checks bounds."""
    if accel.ENABLED:
        accel.native.copy_pages(arena, offsets, pages, layout.runs.data, to_pages)
        return
    step, chunks = max(1, _STEP_BYTES // layout.block_bytes), layout.chunks
    for length in numpy.unique(chunks[:, 3]).tolist():
        address, stride, offset, _ = chunks[chunks[:, 3] == length].T
        in_arena = numpy.add.outer(offsets, address_of(arena) + offset)
        in_pages = numpy.multiply.outer(pages, stride) + address
        sources, targets = (in_arena, in_pages) if to_pages else (in_pages, in_arena)
        source, sources = _items_at(sources, length)
        target, targets = _items_at(targets, length)
        for first in range(0, len(pages), step):
            target[targets[first : first + step]] = source[sources[first : first + step]]


def _items_at(addresses: NDArray[Any], length: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """An array with an item of `length` bytes at every address, and the indexes of `addresses`.

    It spans separate allocations and the holes between them, so only those items may be touched.
    """
    first = int(addresses.min())
    interface = {
        "version": 3,
        "data": (first, False),
        "typestr": f"|V{length}",
        "shape": (int(addresses.max()) - first + 1,),
        "strides": (1,),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface)), addresses - first
