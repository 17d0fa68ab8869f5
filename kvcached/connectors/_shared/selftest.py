"""The start-up check that an engine's pages survive the copy path."""

import contextlib
import logging
import mmap
from collections.abc import Iterator, Sequence

import numpy
import torch

from kvcached.connectors import Unsupported
from kvcached.connectors._shared import cuda, driver
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.packing import reference
from kvcached.connectors._shared.packing.packer import Packer
from kvcached.connectors._shared.pages import TORCH, Pages

logger = logging.getLogger(__name__)

# Two blocks in pinned memory, each across two registrations, and one that is not pinned.
_BLOCKS = 3
_FILLER = 0xA5
_RARE = slice(250, None, 251)

Snapshot = dict[int, list[torch.Tensor]]
"""Each tensor's part of some pages, by page number, in host memory."""


class _Mismatch(Exception):
    pass


def self_test(memory: Pages, pages: Sequence[int]) -> None:
    """Pass patterns through up to four of `pages`, both ways, and leave them as they were.

    A way of copying that fails gives way to the next, with a warning. Raises `Unsupported` if
    plain torch copies fail too. If packing fails, blocks are stored plain, with a warning.
    It needs no daemon. Nothing else may use the pages meanwhile.
    """
    pages = list(dict.fromkeys(pages))
    # The first and the last, since addresses overflow at the far end.
    pages = pages[:2] + pages[2:][-2:]
    if not pages:
        raise ValueError("the self-test needs at least one page")
    memory.check(pages)
    with torch.inference_mode():
        original = _look(memory, pages)
        try:
            _find_a_way(memory, pages)
            if memory.wants_packing:
                _test_packing(memory, pages)
        finally:
            _fill(memory, original)
            _look(memory, pages[-1:])  # Waits for the device.


def _find_a_way(memory: Pages, pages: list[int]) -> None:
    while True:
        way = memory.way
        try:
            with _scratch_arena(memory, way) as (arena, offsets):
                for first in range(0, _BLOCKS, len(pages)):
                    _round_trip(memory, way, pages, arena, offsets[first : first + len(pages)])
        except Exception as error:  # Triton and the driver raise all kinds.
            if way == TORCH:
                raise Unsupported(
                    f"even plain torch copies of this engine's KV pages fail the self-test: {error}"
                ) from error
            memory.give_up(way, f"the self-test failed: {error}")
        else:
            memory.trust_only(way)
            logger.debug("kvcached's %r copies passed their self-test", way)
            return


def _round_trip(memory: Pages, way: str, pages: list[int], arena: Arena, places: list[int]) -> None:
    """Each direction is judged by torch's own indexing, so two faults cannot cancel out."""
    size, blocks = memory.block_bytes, numpy.frombuffer(arena.view, numpy.uint8)
    used = pages[::-1][: len(places)]
    second, first = _scribble(memory, pages, seed=2), _scribble(memory, pages, seed=1)

    def arena_with(snapshot: Snapshot) -> bytes:
        image = bytearray([_FILLER]) * len(blocks)
        for page, offset in zip(used, places, strict=True):
            image[offset : offset + size] = _block(snapshot[page])
        return bytes(image)

    blocks[:] = _FILLER
    memory.copy(way, used, arena, places, memory.fence(), to_pages=False)
    if blocks.tobytes() != arena_with(first):
        raise _Mismatch("saved blocks differ from their pages")
    arena.view[:] = arena_with(second)
    memory.copy(way, used, arena, places, memory.fence(), to_pages=True)
    for page, parts in _look(memory, pages).items():
        if _block(parts) != _block((second if page in used else first)[page]):
            raise _Mismatch("loaded pages differ from their blocks")


def _test_packing(memory: Pages, pages: list[int]) -> None:
    if not memory.packing_way:
        memory.give_up_packing("the packing code does not fit these pages, or their way of copying")
        return
    try:
        with _scratch_arena(memory, memory.way) as (arena, offsets):
            for first in range(0, _BLOCKS, len(pages)):
                _packed_round_trip(memory, pages, arena, offsets[first : first + len(pages)])
    except Exception as error:  # Triton and the driver raise all kinds.
        if memory.packing_way:  # Or it has given up by itself.
            memory.give_up_packing(f"the self-test failed: {error}")


def _packed_round_trip(memory: Pages, pages: list[int], arena: Arena, places: list[int]) -> None:
    """Packed blocks are judged by the reference, and unpacked ones by torch's own indexing."""
    form, used = memory.format, pages[::-1][: len(places)]
    assert form
    sizes, image = [form.bytes] * len(used), bytearray([_FILLER]) * len(arena.view)
    saved = _scribble(memory, pages, seed=3, packable=True)
    arena.view[:] = image
    for page, offset in zip(used, places, strict=True):
        packed = reference.pack(form, _block(saved[page]))
        assert packed, "the pattern does not pack"
        image[offset : offset + form.bytes] = packed
    is_packed = Packer(memory, memory.fence()).read(used, arena, places, sizes)
    if not is_packed or arena.view.tobytes() != image:
        raise _Mismatch("packed blocks differ from the reference's")
    noise = _scribble(memory, pages, seed=4)
    packer = Packer(memory, memory.fence())
    if packer.unfit(pages) != set(pages):
        raise _Mismatch("noise was taken to fit a packed block")
    count = packer.write(used, arena, places, sizes)
    for page, parts in _look(memory, pages).items():
        if count < len(used) or _block(parts) != _block((saved if page in used else noise)[page]):
            raise _Mismatch("unpacked pages differ from those that were packed")
    arena.view[places[0]] = _FILLER
    if packer.write(used, arena, places, sizes):
        raise _Mismatch("a malformed block was taken for a packed one")


@contextlib.contextmanager
def _scratch_arena(memory: Pages, way: str) -> Iterator[tuple[Arena, list[int]]]:
    """Shared memory that is pinned as the daemon's is, and where to put blocks in it."""
    half = max(1, memory.block_bytes // 2 // mmap.PAGESIZE) * mmap.PAGESIZE
    piece = 2 * half + 2 * mmap.PAGESIZE
    arena = Arena(memoryview(mmap.mmap(-1, (_BLOCKS + 2) * piece)), piece)
    offsets = [piece - half, 2 * piece - half, 3 * piece]
    if not memory.gpu or way == TORCH:
        yield arena, offsets
        return
    with cuda.on_device(memory.gpu):
        try:
            # Where memory cannot be pinned, the daemon's will not be either.
            with contextlib.suppress(driver.DriverError):
                for _ in range(_BLOCKS):
                    arena.pin_next_piece()
            yield arena, offsets
        finally:
            arena.retire()
            while arena.pieces:
                arena.unpin_last_piece()


def _scribble(memory: Pages, pages: list[int], seed: int, *, packable: bool = False) -> Snapshot:
    """Fill the pages with random bytes. They are read back, since layers may share memory."""
    draw = numpy.random.default_rng(seed)
    for page in pages:
        patterns = [draw.integers(0, 256, t.shape[1:], numpy.uint8) for t in memory.tensors]
        for pattern in patterns if packable else ():
            # Signs and six neighbouring magnitudes, but for a few values that stay noise.
            highs = pattern.reshape(-1)[1::2]
            exceptions = highs[_RARE].copy()
            highs[:] = highs & 0x80 | highs % 6 + 60
            highs[_RARE] = exceptions
        _fill(memory, {page: list(map(torch.from_numpy, patterns))})
    return _look(memory, pages)


def _look(memory: Pages, pages: list[int]) -> Snapshot:
    return {page: [t[page].to("cpu", copy=True) for t in memory.tensors] for page in pages}


def _fill(memory: Pages, snapshot: Snapshot) -> None:
    for page, parts in snapshot.items():
        for tensor, part in zip(memory.tensors, parts, strict=True):
            tensor[page].copy_(part)


def _block(parts: list[torch.Tensor]) -> bytes:
    return b"".join(part.numpy().tobytes() for part in parts)
