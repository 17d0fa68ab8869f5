"""An engine's KV tensors as pages, and the choice of how to copy them."""

import contextlib
import logging
import os
from collections.abc import Sequence

import torch

from kvcached import InvalidRequest, accel
from kvcached.connectors._shared import cuda, host, plain
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.cuda import DMA, KERNEL
from kvcached.connectors._shared.layout import Layout
from kvcached.wire.packed import format_of

logger = logging.getLogger(__name__)

HOST, TORCH = "host", "torch"
NATIVE, NUMPY, PACKING_KERNEL = "native", "numpy", "packing kernel"
WAY_VARIABLE = "KVCACHED_GPU_COPY"
# A DMA takes no multiprocessor from the engine, but has a cost for each run. vLLM's makers found
# the two ways level at 28 KiB on an H100. `make bench-gpu` measures it for this code.
MIN_DMA_RUN_BYTES = 32 << 10
# With shorter pieces, the packing kernels' table would be a large part of a block.
_MIN_PIECE_BYTES = 128

# Some connectors make new `Pages` for each request, and must not try these again.
_failed_ways: set[tuple[torch.device, str]] = set()


class Pages:
    """Tensors whose first dimension counts pages; the last must be dense.

    A block is page `i` of each tensor in turn, as bytes. `way` forces a way of copying on a GPU.
    With `pack`, blocks of bfloat16 are saved packed.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], way: str | None = None, *, pack: bool = False
    ) -> None:
        self.tensors = [tensor.detach().view(torch.uint8) for tensor in tensors]
        self.gpu = cuda.device_of(tensors)
        self.layout = Layout.of(self.tensors)
        self._count = min(tensor.shape[0] for tensor in tensors)
        self._device = tensors[0].device
        self.block_bytes = self.layout.block_bytes
        self.format = format_of(self.block_bytes)
        self.is_on_host = not self.gpu and all(tensor.is_cpu for tensor in tensors)
        if self.gpu:
            self._ways = _gpu_ways(self.layout, way or os.environ.get(WAY_VARIABLE))
        else:
            self._ways = [HOST] if self.is_on_host else []
        self.wants_packing = (
            pack
            and bool(self.format and self.format.stored_bytes(layers=1))
            and all(tensor.dtype == torch.bfloat16 for tensor in tensors)
        )

    @property
    def way(self) -> str:
        """How pages are copied now: `kernel`, `dma`, `host` or `torch`."""
        return next((way for way in self._ways if (self._device, way) not in _failed_ways), TORCH)

    @property
    def packing_way(self) -> str | None:
        """How saves are packed now: `native`, `numpy`, `packing kernel`, or not at all."""
        if not self.wants_packing or self.way == TORCH:
            return None
        if not self.gpu:
            way = NATIVE if accel.ENABLED else NUMPY
        elif self.layout.alignment == 16 and self.layout.piece_bytes >= _MIN_PIECE_BYTES:
            way = PACKING_KERNEL
        else:
            return None
        return None if (self._device, way) in _failed_ways else way

    @property
    def has_native_packing(self) -> bool:
        return accel.ENABLED and (self._device, NATIVE) not in _failed_ways

    def fence(self) -> object:
        """Marks the work that the calling thread has given the device. Copies wait for it."""
        if not self.gpu:
            return None
        with torch.cuda.device(self.gpu):
            return torch.cuda.current_stream(self.gpu).record_event()

    def write(
        self, pages: Sequence[int], arena: Arena, offsets: Sequence[int], fence: object
    ) -> None:
        """Fill `pages` from the blocks at `offsets`. The copy is complete on return."""
        self._copy_somehow(pages, arena, offsets, fence, to_pages=True)

    def read(
        self, pages: Sequence[int], arena: Arena, offsets: Sequence[int], fence: object
    ) -> None:
        """Fill the blocks at `offsets` from `pages`. The copy is complete on return."""
        self._copy_somehow(pages, arena, offsets, fence, to_pages=False)

    def zero(self, pages: Sequence[int], fence: object) -> None:
        zeros = Arena(memoryview(bytearray(self.block_bytes)))
        self._copy_somehow(pages, zeros, [0] * len(pages), fence, to_pages=True)

    def check(self, pages: Sequence[int]) -> None:
        """The copies follow bare addresses, so a wrong page would not fail by itself."""
        if pages and not 0 <= min(pages) <= max(pages) < self._count:
            raise IndexError(f"pages {min(pages)} to {max(pages)} are not all below {self._count}")

    def check_batch(
        self, pages: Sequence[int], arena: Arena, offsets: Sequence[int], size: int
    ) -> None:
        """`check`, and the same for blocks of `size` bytes."""
        if len(pages) != len(offsets):
            raise IndexError(f"{len(offsets)} blocks came with {len(pages)} pages")
        self.check(pages)
        if offsets and not 0 <= min(offsets) <= max(offsets) <= len(arena.view) - size:
            raise IndexError("a block lies outside the arena")

    def copy(
        self,
        way: str,
        pages: Sequence[int],
        arena: Arena,
        offsets: Sequence[int],
        fence: object,
        *,
        to_pages: bool,
    ) -> None:
        """Copy in this way and no other. The caller has checked the pages and the offsets."""
        if way == HOST:
            host.copy(self.layout, arena.view, offsets, pages, to_pages)
        elif way == TORCH:
            with cuda.side_stream(self.gpu, fence) if self.gpu else contextlib.nullcontext():
                plain.copy(self.tensors, arena.view, offsets, pages, to_pages)
        else:
            cuda.gpu(self.gpu).copy(way, self.layout, arena, offsets, pages, to_pages, fence)

    def trust_only(self, way: str) -> None:
        """Should this way fail later, go straight to plain copies and not to an untested one."""
        self._ways = [way]

    def give_up(self, way: str, reason: object) -> None:
        _failed_ways.add((self._device, way))
        logger.warning(
            "kvcached's %r copies do not work on %s, so it falls back to %s: %s",
            way,
            self._device,
            "plain torch copies, which are slower" if self.way == TORCH else repr(self.way),
            str(reason),
        )

    def give_up_packing(self, reason: object) -> None:
        if way := self.packing_way:
            _failed_ways.add((self._device, way))
        logger.warning(
            "kvcached cannot pack blocks on %s, so it stores them plain: %s",
            self._device,
            str(reason),
        )

    def _copy_somehow(
        self,
        pages: Sequence[int],
        arena: Arena,
        offsets: Sequence[int],
        fence: object,
        *,
        to_pages: bool,
    ) -> None:
        self.check_batch(pages, arena, offsets, self.block_bytes)
        if not pages:
            return
        while (way := self.way) != TORCH:
            try:
                return self.copy(way, pages, arena, offsets, fence, to_pages=to_pages)
            except Exception as error:  # Triton and the driver raise all kinds.
                self.give_up(way, error)
        self.copy(TORCH, pages, arena, offsets, fence, to_pages=to_pages)


def _gpu_ways(layout: Layout, forced: str | None) -> list[str]:
    if not forced:
        return [DMA, KERNEL] if layout.mean_run_bytes >= MIN_DMA_RUN_BYTES else [KERNEL, DMA]
    if forced not in (KERNEL, DMA, TORCH):
        raise InvalidRequest(f"{WAY_VARIABLE} must be kernel, dma or torch, not {forced!r}")
    return [forced]
