"""Copies to and from a GPU's pages, with one launch a batch, on streams apart from the engine's."""

import contextlib
import math
import mmap
import operator
import threading
from collections.abc import Iterator, Sequence
from itertools import compress
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from kvcached.connectors._shared import driver, host
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.layout import Layout
from kvcached.wire.packed import Format

KERNEL, DMA = "kernel", "dma"

# While one load waits for the GIL, the other keeps the bus busy. More would only take
# multiprocessors from the engine.
_LOAD_LANES = 2
# Each grows for a batch that needs more.
_FLAG_BYTES = 4096
_TABLE_BYTES = 256 << 10
_BOUNCE_BYTES = 16 << 20


class Packing(NamedTuple):
    """A way of copying: by the packing kernels, to or from blocks of `size` bytes.

    With a size of 0, a save only finds the pages that would not fit.
    """

    form: Format
    size: int


Way = str | Packing


class Gpu:
    """The lanes that all copies on one device share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lanes: dict[bool, SimpleQueue[_Lane]] = {True: SimpleQueue(), False: SimpleQueue()}
        with on_device(device):
            for to_pages in [True] * _LOAD_LANES + [False]:
                self._lanes[to_pages].put(_Lane(device, to_pages))

    def copy(
        self,
        way: Way,
        layout: Layout,
        arena: Arena,
        offsets: Sequence[int],
        pages: Sequence[int],
        to_pages: bool,
        fence: object,
    ) -> set[int]:
        """Copy after `fence`. Nothing is in flight on return, even after an error.

        Returns the pages that did not fit a packed block, or whose packed block was malformed.
        """
        lane, failed = self._lanes[to_pages].get(), set[int]()
        try:
            with on_device(self._device), torch.cuda.stream(lane.stream), arena.in_use() as reach:
                if fence is not None:
                    lane.stream.wait_event(fence)
                if way != DMA and not arena.is_addressable:
                    reach = 0
                last = reach - _block_bytes(way, layout)
                if max(offsets) > last:
                    beyond = list(map(last.__lt__, offsets))
                    failed |= lane.bounce(way, layout, arena, *_select(beyond, offsets, pages))
                    offsets, pages = _select(list(map(operator.not_, beyond)), offsets, pages)
                if offsets:
                    failed |= lane.run(
                        way, layout, arena.address, arena.piece_bytes, offsets, pages
                    )
            return failed
        finally:
            self._lanes[to_pages].put(lane)


class _Lane:
    """A stream for one direction, and the buffers of the one batch that is on it."""

    def __init__(self, device: torch.device, to_pages: bool) -> None:
        self.stream = torch.cuda.Stream(device)
        self._device = device
        self._to_pages = to_pages
        # A copy may wait for a whole step of the engine, so its thread sleeps rather than spins.
        self._finished = torch.cuda.Event(blocking=True)
        self._allocate_tables(_TABLE_BYTES)
        self._bounce = Arena(_page_locked(_BOUNCE_BYTES))
        self._flags = Arena(_page_locked(_FLAG_BYTES))

    def run(
        self,
        way: Way,
        layout: Layout,
        base: int,
        piece_bytes: int,
        offsets: Sequence[int],
        pages: Sequence[int],
    ) -> set[int]:
        """Copy blocks that lie in page-locked memory, and wait for the end."""
        flags: Sequence[int] = ()
        try:
            if isinstance(way, Packing):
                flags = self._launch_packing(way, layout, base, offsets, pages)
            elif way == DMA:
                descriptors = layout.descriptors(base, piece_bytes, offsets, pages)
                driver.copy_batch(descriptors, self._to_pages, self.stream.cuda_stream)
            else:
                self._launch_kernel(layout, base, offsets, pages)
        finally:
            self._finished.record(self.stream)
            self._finished.synchronize()
        return set(compress(pages, flags))

    def bounce(
        self, way: Way, layout: Layout, arena: Arena, offsets: list[int], pages: list[int]
    ) -> set[int]:
        """Copy blocks that are not page-locked, by way of a buffer that is."""
        block_bytes, failed = _block_bytes(way, layout), set[int]()
        stride = -(-block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if stride > len(self._bounce.view):
            self._bounce = Arena(_page_locked(stride))
        base, size = self._bounce.address, len(self._bounce.view)
        flat, step = Layout.flat(base, stride, block_bytes), size // stride
        for first in range(0, len(pages), step):
            part = offsets[first : first + step]
            rows, places = range(len(part)), range(0, len(part) * stride, stride)
            if self._to_pages:
                host.copy(flat, arena.view, part, rows, True)
            failed |= self.run(way, layout, base, size, places, pages[first : first + step])
            if not self._to_pages:
                host.copy(flat, arena.view, part, rows, False)
        return failed

    def _launch_kernel(
        self, layout: Layout, base: int, offsets: Sequence[int], pages: Sequence[int]
    ) -> None:
        from kvcached.connectors._shared import kernel  # Triton may be missing.

        self._upload(kernel.table_of(layout, base, offsets, pages, self._to_pages))
        kernel.launch(self._table, layout, math.gcd(layout.alignment, base, *offsets))

    def _launch_packing(
        self, way: Packing, layout: Layout, base: int, offsets: Sequence[int], pages: Sequence[int]
    ) -> memoryview:
        """Returns a byte for each block, which the kernel sets if that block fails."""
        from kvcached.connectors._shared.packing import kernels

        if way.size and math.gcd(16, base, *offsets) < 16:
            raise ValueError("a packed block does not start on a multiple of 16 bytes")
        if len(pages) > len(self._flags.view):
            self._flags = Arena(_page_locked(2 * len(pages)))
        flags = self._flags.view[: len(pages)]
        flags[:] = bytes(len(pages))
        self._upload(kernels.table_of(layout, *way, base, offsets, pages, self._flags.address))
        kernels.launch(self._table, layout, self._to_pages)
        return flags

    def _upload(self, table: bytes) -> None:
        """Read from the host, each lookup in a kernel's table would wait for the bus."""
        if len(table) > len(self._staging.view):
            self._allocate_tables(2 * len(table))
        self._staging.view[: len(table)] = table
        stream = self.stream.cuda_stream
        driver.upload(self._table.data_ptr(), self._staging.address, len(table), stream)

    def _allocate_tables(self, size: int) -> None:
        # On this stream, or torch could give memory that the engine's queued work still uses.
        with torch.cuda.stream(self.stream):
            self._table = torch.empty(size // 8, dtype=torch.int64, device=self._device)
        self._staging = Arena(_page_locked(size))


_gpus: dict[torch.device, Gpu] = {}
_making_gpu = threading.Lock()


def gpu(device: torch.device) -> Gpu:
    """The first call for a device allocates its lanes."""
    with _making_gpu:
        if device not in _gpus:
            _gpus[device] = Gpu(device)
        return _gpus[device]


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    """The one GPU that holds all of `tensors`, if there is one."""
    on_one_gpu = tensors[0].is_cuda and len({tensor.device for tensor in tensors}) == 1
    return tensors[0].device if on_one_gpu else None


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Without this, a new thread's calls would make a context on GPU 0."""
    with torch.cuda.device(device), driver.on_device(device.index):
        yield


@contextlib.contextmanager
def side_stream(device: torch.device, fence: Any) -> Iterator[None]:
    """Run torch's own operations after `fence`, beside the engine's, and wait for their end."""
    with torch.cuda.device(device):
        if device not in _side_streams:
            _side_streams[device] = torch.cuda.Stream(device)
        with torch.cuda.stream(stream := _side_streams[device]):
            if fence is not None:
                stream.wait_event(fence)
            try:
                yield
            finally:
                stream.synchronize()


_side_streams: dict[torch.device, Any] = {}


def _block_bytes(way: Way, layout: Layout) -> int:
    return way.size if isinstance(way, Packing) else layout.block_bytes


def _page_locked(size: int) -> memoryview:
    return memoryview(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy())


def _select(
    chosen: list[bool], offsets: Sequence[int], pages: Sequence[int]
) -> tuple[list[int], list[int]]:
    return list(compress(offsets, chosen)), list(compress(pages, chosen))
