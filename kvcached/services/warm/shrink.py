"""Fitting a warm arena into a smaller `kv.ram_gib`, in place, since RAM may not hold two.

Each step leaves the ledger true of the old size, and the header changes last. So after a kill the
next daemon starts over with what is left. The file keeps its length and only gives up the pages
past the end: the last daemon's clients may still read there, which a shorter file would kill.
"""

import logging
import mmap
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import trio

from kvcached.block import PAGE_BYTES, padded
from kvcached.core.memory.arena import Arena
from kvcached.libc import MAP_NORESERVE
from kvcached.services.warm.cells import CellFile
from kvcached.services.warm.slides import slide
from kvcached.wire.ledger import BlockCell

logger = logging.getLogger(__name__)

Extent = tuple[int, int]
"""A first page, and a size in bytes."""


def map_whole(path: Path) -> mmap.mmap:
    with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
        # On hugetlbfs, a reservation would take back the pages that were given up.
        return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | MAP_NORESERVE)


async def shrink(old: Arena, cells: CellFile, pages: int, leased: Iterable[Extent]) -> None:
    """Leave in the first `pages` of `old` the most useful blocks, and mend `cells.found`.

    Nothing is written to `leased` extents, which clients of the last daemon still use.
    """
    blocks = {number: cell for number, cell in cells.found if isinstance(cell, BlockCell)}
    fixed = {slot: min(size // PAGE_BYTES, pages - slot) for slot, size in leased if slot < pages}
    parents = _parents(blocks)
    ranked, room, count = _most_useful_first(blocks, parents), pages - sum(fixed.values()), 0
    for number in ranked:
        slot, length = blocks[number].slot, _pages(blocks[number])
        if fixed.get(slot) != length and (room := room - length) < 0:
            break
        count += 1
    # Children go first, so that a kill leaves no block without its parent.
    cells.remove(reversed(ranked[count:]))
    kept = {number: blocks[number] for number in ranked[:count]}

    for number, target in _moves(kept, pages, fixed, old.capacity_bytes // PAGE_BYTES):
        slide(old, cells, number, kept[number], target)
        kept[number] = kept[number]._replace(slot=target)
        await trio.lowlevel.checkpoint()

    # Leases may have cut the room into pieces too small for some.
    left_out: dict[int, None] = {}
    for number, block in kept.items():
        if block.slot + _pages(block) > pages or parents.get(number) in left_out:
            left_out[number] = None
    cells.remove(reversed(left_out))
    kept = {number: block for number, block in kept.items() if number not in left_out}
    cells.found = [
        (n, kept.get(n, cell)) for n, cell in cells.found if n in kept or n not in blocks
    ]
    logger.info("warm RAM: %d of %d blocks fit the new kv.ram_gib", len(kept), len(blocks))


def release_pages(path: Path, start_bytes: int, leased: Iterable[Extent]) -> None:
    """Give back the file's memory from `start_bytes` on, except for `leased` extents."""
    try:
        if path.stat().st_size <= start_bytes:
            return
        with map_whole(path) as memory:
            for slot, size in [*sorted(leased), (len(memory) // PAGE_BYTES, 0)]:
                start_bytes += -start_bytes % mmap.PAGESIZE
                length = min(slot * PAGE_BYTES, len(memory)) - start_bytes
                if length >= mmap.PAGESIZE:
                    memory.madvise(mmap.MADV_REMOVE, start_bytes, length - length % mmap.PAGESIZE)
                start_bytes = max(start_bytes, slot * PAGE_BYTES + size)
    except OSError as error:
        logger.warning("cannot give back what %s has past kv.ram_gib: %s", path, error.strerror)


def _pages(block: BlockCell) -> int:
    return padded(block.size) // PAGE_BYTES


def _parents(blocks: dict[int, BlockCell]) -> dict[int, int]:
    """The cell of each block's parent, where the arena holds that."""
    by_address = {tuple(block.address): number for number, block in blocks.items()}
    found = ((n, by_address.get((b.parent, b.address.layer))) for n, b in blocks.items())
    return {number: parent for number, parent in found if parent}


def _most_useful_first(blocks: dict[int, BlockCell], parents: dict[int, int]) -> list[int]:
    """The most recently used prefixes, each from its head. So any cut leaves no hole."""
    ranked: dict[int, None] = {}
    for latest in sorted(blocks, key=lambda number: blocks[number].latest_ns, reverse=True):
        prefix: dict[int, None] = {}
        number: int | None = latest
        while number and number not in ranked and number not in prefix:
            prefix[number], number = None, parents.get(number)
        ranked.update(dict.fromkeys(reversed(prefix)))
    return list(ranked)


def _moves(
    kept: dict[int, BlockCell], pages: int, fixed: dict[int, int], old_pages: int
) -> Iterator[tuple[int, int]]:
    """Each block to move and its new first page, which is free by the time that it is yielded.

    Blocks from past the end fill the gaps, from the front. Where the next is too large for a gap,
    the block behind the gap slides down. So blocks of one size move only if they must.
    """
    outside = {n: b for n, b in kept.items() if pages < b.slot + _pages(b) <= old_pages}
    # One that straddles the end goes first, or its own pages would count as a gap.
    waiting = deque(sorted(outside, key=lambda number: kept[number].slot >= pages))
    inside = [(b.slot, _pages(b), n) for n, b in kept.items() if b.slot + _pages(b) <= pages]
    standing = [each for each in inside if each[0] not in fixed]
    standing += [(slot, length, 0) for slot, length in fixed.items()]
    free = 0
    for slot, length, number in [*sorted(standing), (pages, 0, 0)]:
        while waiting and free + (needed := _pages(kept[waiting[0]])) <= slot:
            yield waiting.popleft(), free
            free += needed
        if not waiting:
            return
        if number and free < slot:
            yield number, free
            free += length
        else:
            free = max(free, slot + length)
