"""Copies between the arena and the bytes of packs, which run in threads."""

from collections.abc import Sequence

import numpy as np

from kvcached import accel
from kvcached.block import checksum

_SKIP_NONE = -1


def land(arena: memoryview, offsets: Sequence[int], blocks: Sequence[memoryview]) -> list[int]:
    """Copy each block to its offset, and return their checksums."""
    if accel.ENABLED:
        return accel.native.copy_in(arena, offsets, blocks, _SKIP_NONE)
    for offset, block in zip(offsets, blocks, strict=True):
        _copy(arena[offset : offset + len(block)], block)
    return list(map(checksum, blocks))


def gather(arena: memoryview, offsets: Sequence[int], targets: Sequence[memoryview]) -> None:
    for offset, target in zip(offsets, targets, strict=True):
        _copy(target, arena[offset : offset + len(target)])


def _copy(target: memoryview, source: memoryview) -> None:
    """numpy lets go of the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
