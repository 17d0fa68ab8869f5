"""Moving a block for a compaction, so that a kill at any moment leaves it whole."""

from kvcached.block import PAGE_BYTES, padded
from kvcached.core.memory.arena import Arena
from kvcached.services.warm.cells import CellFile
from kvcached.wire.ledger import BlockCell, SlideCell


def slide(arena: Arena, cells: CellFile, number: int, block: BlockCell, target: int) -> None:
    """Move the block of cell `number` to `target`, which is lower if the two overlap."""
    move = SlideCell(block.slot, target, padded(block.size) // PAGE_BYTES, 0)
    if abs(move.source - target) >= move.length:
        arena.copy_pages(move.source, target, move.length)
        cells.replace(number, block._replace(slot=target).pack())
    else:
        _finish(arena, cells, move, number, block)


def resume_slide(arena: Arena, cells: CellFile) -> None:
    """Finish the move that the last daemon died in, if any, and mend `cells.found`."""
    move, found = cells.slide, cells.found
    if move and (move.source + move.length) * PAGE_BYTES <= arena.capacity_bytes:
        for position, (number, block) in enumerate(found):
            if isinstance(block, BlockCell) and block.slot == move.source:
                _finish(arena, cells, move, number, block)
                found[position] = number, block._replace(slot=move.target)
                break
    cells.record_slide(None)


def _finish(arena: Arena, cells: CellFile, move: SlideCell, number: int, block: BlockCell) -> None:
    # A step no longer than the distance overwrites only what has arrived, so it can be repeated.
    source, target, length, start = move
    step = source - target
    for done in range(start, length, step):
        cells.record_slide(SlideCell(source, target, length, done))
        arena.copy_pages(source + done, target + done, min(step, length - done))
    cells.replace(number, block._replace(slot=target).pack())
    cells.record_slide(None)
