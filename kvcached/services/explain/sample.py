"""A sample of the blocks in order of their last use, including those that the cache has lost.

Blocks are chosen by their hash, so a block is either always in the sample or never, as in SHARDS
(Waldspurger et al., FAST 2015). A block's depth is the bytes that were used since it was: a cache
that evicts the least recently used holds it as long as it is at least that large.
"""

from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from kvcached.services.explain.hashes import hashes_of
from kvcached.wire.local import MAX_CHAIN_BLOCKS

MAX_SAMPLED_BLOCKS = 8192

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]


class BlockSample:
    """A log of uses, in which a block's earlier entry is blanked when it is used again."""

    def __init__(self) -> None:
        self.scale = 1
        """One block in this many is sampled."""
        length = 2 * MAX_SAMPLED_BLOCKS + MAX_CHAIN_BLOCKS + 1
        # Slot 0 stays blank, and stands for a block that is not in the log.
        self._keys = np.zeros(length, np.uint64)
        self._sizes = np.zeros(length)
        """0 for a block that was asked for, and has never been stored."""
        self._stored_at = np.zeros(length)
        self._slots: dict[int, int] = {}
        self._end = 1

    @property
    def is_due_for_trim(self) -> bool:
        return self._end > 2 * MAX_SAMPLED_BLOCKS

    def use(self, digests: bytes, held: int, size: int, when: float) -> tuple[Indexes, Floats]:
        """The positions of a chain's sampled blocks, and their depths at `when`: inf if unknown.

        Its first `held` blocks, of `size` bytes, are stored even if no put of them was seen.
        """
        positions, keys, slots = self._choose(digests)
        sizes, stored_at = self._sizes[slots], self._stored_at[slots]
        depths = np.full(len(keys), np.inf)
        # The request's own put may have come before its report.
        is_known = (sizes > 0) & (stored_at < when)
        if len(known := slots[is_known]):
            later = np.cumsum(self._sizes[self._end - 1 : known.min() - 1 : -1])
            depths[is_known] = later[self._end - 1 - known] * self.scale
        sizes[(sizes == 0) & (positions < held)] = size
        self._keys[slots] = self._sizes[slots] = 0
        # Tail first, since a cache gives up a block only after those that follow it.
        self._append(keys[::-1], sizes[::-1], stored_at[::-1])
        return positions, depths

    def store(self, digests: bytes, sizes: Floats, times: Floats) -> None:
        """Blocks were put. Those that a request has asked for keep their place."""
        positions, keys, slots = self._choose(digests)
        sizes, times = sizes[positions], times[positions]
        is_awaited = (slots > 0) & (self._sizes[slots] == 0)
        self._sizes[slots[is_awaited]] = sizes[is_awaited]
        self._stored_at[slots[is_awaited]] = times[is_awaited]
        if len(new := np.flatnonzero(slots == 0)):
            new = new[np.sort(np.unique(keys[new], return_index=True)[1])]
            self._append(keys[new], sizes[new], times[new])

    def trim(self, max_depth: float) -> None:
        """Close the gaps, forget what lies deeper than `max_depth`, and thin the rest to fit."""
        keys, sizes = self._keys[: self._end], self._sizes[: self._end]
        is_kept = (keys != 0) & (np.cumsum(sizes[::-1])[::-1] * self.scale <= max_depth)
        is_kept[: -MAX_SAMPLED_BLOCKS // 2] &= sizes[: -MAX_SAMPLED_BLOCKS // 2] > 0
        if self.scale > 1 and np.count_nonzero(is_kept) < MAX_SAMPLED_BLOCKS // 32:
            # The blocks have become far larger, and a sample cannot be made denser.
            self.scale, is_kept[:] = 1, False
        while np.count_nonzero(is_kept) > MAX_SAMPLED_BLOCKS:
            self.scale *= 2
            is_kept &= self._is_sampled(keys)
        kept = np.flatnonzero(is_kept)
        columns = keys[kept], sizes[kept], self._stored_at[kept]
        self._slots, self._end = {}, 1
        self._append(*columns)

    def _choose(self, digests: bytes) -> tuple[Indexes, NDArray[np.uint64], Indexes]:
        hashes = hashes_of(digests)
        positions = np.flatnonzero(self._is_sampled(hashes))
        keys = hashes[positions]
        slots = np.fromiter(map(self._slots.get, keys.tolist(), repeat(0)), np.intp, len(keys))
        return positions, keys, slots

    def _is_sampled(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        is_sampled: NDArray[np.bool_] = hashes & np.uint64(self.scale - 1) == 0
        return is_sampled

    def _append(self, keys: NDArray[np.uint64], sizes: Floats, stored_at: Floats) -> None:
        start, self._end = self._end, self._end + len(keys)
        self._keys[start : self._end] = keys
        self._sizes[start : self._end] = sizes
        self._stored_at[start : self._end] = stored_at
        self._slots.update(zip(keys.tolist(), range(start, self._end), strict=True))
