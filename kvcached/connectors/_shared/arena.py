"""Host memory that holds blocks, and how much of it CUDA has page-locked."""

import contextlib
import threading
from collections.abc import Iterator

from kvcached.connectors._shared import driver
from kvcached.libc import address_of, populate

# Registering holds a lock of the driver, and with it the engine's launches.
PIECE_BYTES = 256 << 20


class Arena:
    """It is pinned in pieces from its start. One thread pins and unpins, while any may copy."""

    def __init__(self, view: memoryview, piece_bytes: int | None = None) -> None:
        self.view = view
        self.address = address_of(view)
        self.piece_bytes = piece_bytes or PIECE_BYTES
        self.pinned_bytes = 0
        """How far copies may go straight to and from it."""
        self.is_addressable = True
        """Whether a kernel may do so too, and not only a DMA."""
        self.pieces: list[int] = []
        self._copies = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[int]:
        """`pinned_bytes`, which stay pinned inside this block."""
        with self._changed:
            self._copies += 1
            pinned = self.pinned_bytes
        try:
            yield pinned
        finally:
            with self._changed:
                self._copies -= 1
                self._changed.notify_all()

    def map_next_piece(self) -> None:
        """Take the page faults now, which `pin_next_piece` would take under the driver's lock."""
        populate(self.view, self.pinned_bytes, self._next_piece_bytes(), write=True)

    def pin_next_piece(self) -> None:
        address, size = self.address + self.pinned_bytes, self._next_piece_bytes()
        driver.register(address, size)
        self.pieces.append(address)
        self.is_addressable &= driver.is_addressable(address)
        self.pinned_bytes += size

    def retire(self) -> None:
        """Wait for the copies that rely on the pinning, and let no other begin to."""
        with self._changed:
            self.pinned_bytes = 0
            self._changed.wait_for(lambda: not self._copies)

    def unpin_last_piece(self) -> None:
        """Only after `retire`, and before the memory is unmapped."""
        driver.unregister(self.pieces.pop())

    def _next_piece_bytes(self) -> int:
        return min(self.piece_bytes, len(self.view) - self.pinned_bytes)
