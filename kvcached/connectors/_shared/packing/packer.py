"""Copies between pages and blocks of which some are packed and some plain."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress

from kvcached import accel
from kvcached.connectors._shared import cuda
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.layout import Layout
from kvcached.connectors._shared.packing import reference
from kvcached.connectors._shared.pages import NATIVE, NUMPY, PACKING_KERNEL, Pages
from kvcached.errors import FormatError
from kvcached.wire.packed import Format

# Where packing is not fused into the copy, plain blocks pass through a buffer of this size.
_STAGING_BYTES = 16 << 20


class Packer:
    """One load's or save's copies, after its `fence`. Any engine loads both kinds of block."""

    def __init__(self, memory: Pages, fence: object) -> None:
        self._memory = memory
        self._fence = fence
        self._form = memory.format
        self.plain_bytes = plain = memory.block_bytes
        self.loadable_sizes = range(
            min(plain, self._form.bytes) if self._form else plain, plain + 1
        )

    def size_to_save(self, layers: int) -> int:
        """Of a block that is not `unfit`."""
        form = self._form if self._memory.packing_way else None
        return (form and layers > 0 and form.stored_bytes(layers)) or self.plain_bytes

    def unfit(self, pages: Sequence[int]) -> set[int]:
        """The pages that must be stored plain. It reads them, and copies nothing."""
        return self._pack(pages, Arena(memoryview(bytearray(1))), [0] * len(pages), 0)

    def read(
        self, pages: Sequence[int], arena: Arena, offsets: Sequence[int], sizes: Sequence[int]
    ) -> bool:
        """Fill the blocks at `offsets` from `pages`. Returns whether each fitted in its size."""
        packed, plain = self._parted(pages, offsets, sizes)
        if packed[0] and self._pack(packed[0], arena, packed[1], min(sizes)):
            return False
        self._memory.read(plain[0], arena, plain[1], self._fence)
        return True

    def write(
        self, pages: Sequence[int], arena: Arena, offsets: Sequence[int], sizes: Sequence[int]
    ) -> int:
        """Fill `pages` from the blocks at `offsets`. Returns how many precede a malformed one."""
        packed, plain = self._parted(pages, offsets, sizes)
        self._memory.write(plain[0], arena, plain[1], self._fence)
        malformed = self._unpack(packed[0], arena, packed[1]) if packed[0] else set()
        return [*map(malformed.__contains__, pages), True].index(True)

    def _parted(
        self, pages: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[tuple[list[int], list[int]]]:
        """The pages and the offsets of the packed blocks, and those of the plain ones."""
        if len(pages) != len(offsets):
            raise IndexError(f"{len(offsets)} blocks came with {len(pages)} pages")
        is_packed = list(map(self.plain_bytes.__gt__, sizes))
        return [
            (list(compress(pages, chosen)), list(compress(offsets, chosen)))
            for chosen in (is_packed, list(map(operator.not_, is_packed)))
        ]

    def _pack(
        self, pages: Sequence[int], arena: Arena, offsets: Sequence[int], size: int
    ) -> set[int]:
        """Returns the pages that did not fit. With a `size` of 0 it only finds those."""
        memory, form = self._memory, self._form
        assert form
        memory.check_batch(pages, arena, offsets, size)
        way, runs = memory.packing_way, memory.layout.runs.data
        if way == NATIVE and size:
            return set(accel.native.pack_pages(arena.view, offsets, pages, runs, size))
        if way == NATIVE:
            return set(accel.native.unfit_pages(pages, runs))
        if way == NUMPY:
            return set(self._pack_staged(form, pages, arena, offsets, size))
        failed = self._launch(cuda.Packing(form, size), pages, arena, offsets, to_pages=False)
        return set(pages) if failed is None else failed

    def _unpack(self, pages: Sequence[int], arena: Arena, offsets: Sequence[int]) -> set[int]:
        """Returns the pages of malformed blocks."""
        memory, form = self._memory, self._form
        assert form
        memory.check_batch(pages, arena, offsets, form.bytes)
        if memory.is_on_host and memory.has_native_packing:
            runs = memory.layout.runs.data
            return set(accel.native.unpack_pages(arena.view, offsets, pages, runs))
        failed = self._launch(cuda.Packing(form, form.bytes), pages, arena, offsets, to_pages=True)
        return set(self._unpack_staged(form, pages, arena, offsets)) if failed is None else failed

    def _launch(
        self,
        packing: cuda.Packing,
        pages: Sequence[int],
        arena: Arena,
        offsets: Sequence[int],
        *,
        to_pages: bool,
    ) -> set[int] | None:
        """The pages that failed, or None if the kernel cannot be used."""
        memory = self._memory
        if not (memory.gpu and memory.packing_way == PACKING_KERNEL):
            return None
        try:
            gpu = cuda.gpu(memory.gpu)
            return gpu.copy(packing, memory.layout, arena, offsets, pages, to_pages, self._fence)
        except Exception as error:  # Triton and the driver raise all kinds.
            memory.give_up_packing(error)
            return None

    def _pack_staged(
        self, form: Format, pages: Sequence[int], arena: Arena, offsets: Sequence[int], size: int
    ) -> Iterator[int]:
        for span, staging, places in self._steps(len(pages)):
            self._memory.read(pages[span], staging, places, self._fence)
            for page, offset, at in zip(pages[span], offsets[span], places, strict=True):
                packed = reference.pack(form, staging.view[at : at + self.plain_bytes])
                if packed is None:
                    yield page
                elif size:
                    arena.view[offset : offset + size] = packed.ljust(size, b"\0")

    def _unpack_staged(
        self, form: Format, pages: Sequence[int], arena: Arena, offsets: Sequence[int]
    ) -> Iterator[int]:
        size = self.plain_bytes
        for span, staging, places in self._steps(len(pages)):
            if self._memory.has_native_packing:
                runs, rows = Layout.flat(staging.address, size, size).runs.data, range(len(places))
                malformed = set(accel.native.unpack_pages(arena.view, offsets[span], rows, runs))
            else:
                malformed = set(range(len(places)))
                for row, (offset, at) in enumerate(zip(offsets[span], places, strict=True)):
                    with suppress(FormatError):
                        staging.view[at : at + size] = reference.unpack(form, arena.view[offset:])
                        malformed.remove(row)
            self._memory.write(pages[span], staging, places, self._fence)
            yield from map(pages[span].__getitem__, malformed)

    def _steps(self, count: int) -> Iterator[tuple[slice, Arena, range]]:
        """Parts of a batch, each with a buffer and its blocks' offsets in that."""
        size = self.plain_bytes
        step = max(1, min(count, _STAGING_BYTES // size))
        staging = Arena(memoryview(bytearray(step * size)))
        for first in range(0, count, step):
            end = min(first + step, count)
            yield slice(first, end), staging, range(0, (end - first) * size, size)
