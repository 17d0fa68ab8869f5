"""Bulk copies between the arena and callers' buffers, for slots that are pinned."""

from collections.abc import Sequence

from kvcached import accel
from kvcached.block import checksum
from kvcached.wire.local import HELD


def copy_in(arena: memoryview, offsets: Sequence[int], blocks: Sequence[memoryview]) -> list[int]:
    """Copy each block to its offset, except those `HELD`, and return the checksums."""
    if accel.ENABLED:
        return accel.native.copy_in(arena, offsets, blocks, HELD)
    sums = []
    for offset, block in zip(offsets, blocks, strict=False):
        if offset == HELD:
            sums.append(0)
        else:
            target = arena[offset : offset + len(block)]
            target[:] = block
            # Of the copy: the caller's buffer may be changing under us.
            sums.append(checksum(target))
    return sums


def copy_out(arena: memoryview, offsets: Sequence[int], targets: Sequence[memoryview]) -> None:
    if accel.ENABLED:
        accel.native.copy_out(arena, offsets, targets)
        return
    for offset, target in zip(offsets, targets, strict=True):
        target[:] = arena[offset : offset + len(target)]


def checksums(arena: memoryview, offsets: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The checksum of the block at each offset, and 0 for those `HELD`."""
    if accel.ENABLED:
        return accel.native.checksums(arena, offsets, sizes, HELD)
    return [
        0 if offset == HELD else checksum(arena[offset : offset + size])
        for offset, size in zip(offsets, sizes, strict=False)
    ]
