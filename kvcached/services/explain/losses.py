"""Remembers which blocks this node lost, when and why."""

from typing import NamedTuple

import numpy as np

from kvcached.address import DIGEST_BYTES
from kvcached.services.explain.hashes import hashes_of
from kvcached.stats import Loss

MAX_LOSSES = 1 << 21
REFUSED = None
"""In place of a `Loss`, for a block that a put offered when there was no room."""

_WAYS = 4
_BATCH_BLOCKS = 2048
_KINDS = (REFUSED, *Loss)
# An entry is one word: milliseconds, then the kind of loss, then a tag from the digest's hash.
_TAG_BITS, _KIND_BITS = 22, 4
_TIME_SHIFT = _TAG_BITS + _KIND_BITS
_TAG_MASK, _KIND_MASK = (1 << _TAG_BITS) - 1, (1 << _KIND_BITS) - 1
_MAX_MILLISECONDS = (1 << 64 - _TIME_SHIFT) - 1


class Lost(NamedTuple):
    kind: Loss | None
    when: float


class LossTable:
    """A set-associative table in which a new loss replaces the oldest of its set.

    Losses are entered in batches, so that a put into a full cache pays only for a list's append.
    """

    def __init__(self, blocks: int) -> None:
        """It has room for a few times `blocks`, and for at most `MAX_LOSSES`."""
        self._sets = min(1 << blocks.bit_length(), MAX_LOSSES // _WAYS)
        # Written now, or each of the first batches would wait for thousands of new pages.
        self._entries = np.full((self._sets, _WAYS), 0, np.uint64)
        self._start: float | None = None
        self._waiting: list[bytes] = []
        self._stamps: list[int] = []
        self._waiting_bytes = 0

    def add(self, digests: bytes, kind: Loss | None, now: float) -> None:
        """`digests` are joined."""
        if self._start is None:
            self._start = now
        # From 1, since an entry of 0 is empty.
        milliseconds = min(max(int((now - self._start) * 1000), 0) + 1, _MAX_MILLISECONDS)
        self._stamps.append(milliseconds << _TIME_SHIFT | _KINDS.index(kind) << _TAG_BITS)
        self._waiting.append(digests)
        self._waiting_bytes += len(digests)
        if self._waiting_bytes >= _BATCH_BLOCKS * DIGEST_BYTES:
            self._enter_waiting()

    def find(self, digests: list[bytes]) -> list[list[Lost]]:
        """The known losses of each digest, latest first."""
        if self._start is None:
            return [[] for _ in digests]
        self._enter_waiting()
        return [
            [
                Lost(
                    _KINDS[entry >> _TAG_BITS & _KIND_MASK],
                    self._start + (entry >> _TIME_SHIFT) / 1000,
                )
                for entry in sorted(self._entries[hashed % self._sets].tolist(), reverse=True)
                if entry and entry & _TAG_MASK == hashed >> 64 - _TAG_BITS
            ]
            for hashed in hashes_of(b"".join(digests)).tolist()
        ]

    def _enter_waiting(self) -> None:
        if not self._waiting:
            return
        hashes = hashes_of(b"".join(self._waiting))
        counts = [len(digests) // DIGEST_BYTES for digests in self._waiting]
        entries = np.repeat(np.array(self._stamps, np.uint64), counts)
        entries |= hashes >> np.uint64(64 - _TAG_BITS)
        sets = (hashes & np.uint64(self._sets - 1)).astype(np.intp)
        self._waiting, self._stamps, self._waiting_bytes = [], [], 0
        # Two of one batch may choose the same place. The one that was overwritten chooses again.
        for _ in range(_WAYS):
            ways = self._entries[sets].argmin(axis=1)
            self._entries[sets, ways] = entries
            if not (overwritten := self._entries[sets, ways] != entries).any():
                return
            sets, entries = sets[overwritten], entries[overwritten]
