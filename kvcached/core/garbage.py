"""Copies on the SSD that nothing refers to any more, waiting to be deleted."""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

from kvcached.address import Address

_COPY = struct.Struct("<32sIqq")  # digest, layer, location, footprint
_pack_copy = struct.Struct("<36sqq").pack
_CHUNK_BYTES = 1024 * _COPY.size


class Garbage:
    """A queue of packed bytes, which the collector does not walk when `clear` leaves a million."""

    def __init__(self) -> None:
        self._chunks: deque[bytearray] = deque()
        self._count = 0
        self.bytes = 0
        """They count against the SSD's cap, which bounds the queue."""
        self.on_arrival: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        return self._count

    def add(self, addresses: Iterable[bytes], locations: Sequence[int], footprint: int) -> None:
        """Copies of one footprint, by their packed addresses."""
        if not self._chunks or len(self._chunks[-1]) >= _CHUNK_BYTES:
            self._chunks.append(bytearray())
        self._chunks[-1] += b"".join(map(_pack_copy, addresses, locations, repeat(footprint)))
        self._count += len(locations)
        self.bytes += footprint * len(locations)
        self.on_arrival()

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
