"""Copies on the SSD that nothing refers to any more, waiting to be deleted."""

import struct
from collections import deque

from kvcached.address import Address

_COPY = struct.Struct("=32sIqq")  # digest, layer, location, footprint
_CHUNK_BYTES = 1024 * _COPY.size


class Garbage:
    """A queue of packed bytes, which the collector does not walk when `clear` leaves a million."""

    def __init__(self) -> None:
        self._chunks: deque[bytearray] = deque()
        self._count = 0
        self.bytes = 0
        """They count against the SSD's cap, which bounds the queue."""

    def __len__(self) -> int:
        return self._count

    def add(self, address: Address, location: int, footprint: int) -> None:
        if not self._chunks or len(self._chunks[-1]) == _CHUNK_BYTES:
            self._chunks.append(bytearray())
        self._chunks[-1] += _COPY.pack(*address, location, footprint)
        self._count += 1
        self.bytes += footprint

    def take(self, limit: int) -> list[tuple[Address, int]]:
        """Up to `limit` of the oldest, each with its location."""
        taken: list[tuple[Address, int]] = []
        while self._chunks and len(taken) < limit:
            chunk, end = self._chunks[0], (limit - len(taken)) * _COPY.size
            for digest, layer, location, footprint in _COPY.iter_unpack(chunk[:end]):
                taken.append((Address(digest, layer), location))
                self.bytes -= footprint
            del chunk[:end]
            if not chunk:
                self._chunks.popleft()
        self._count -= len(taken)
        return taken
