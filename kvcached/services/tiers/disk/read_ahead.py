"""Keeping the SSD busy ahead of one read."""

from collections import deque
from collections.abc import Sequence

from kvcached.address import Address
from kvcached.core.catalog import Catalog
from kvcached.services.tiers.disk.loader import Loader

MAX_BYTES = 128 << 20
_MAX_BLOCKS = 384


class ReadAhead:
    """A window that slides along the addresses, and looks each one up once."""

    def __init__(
        self, catalog: Catalog, loader: Loader, addresses: Sequence[Address], max_bytes: int
    ) -> None:
        self._catalog = catalog
        self._loader = loader
        self._addresses = addresses
        self._room = max_bytes
        self._sizes: deque[int] = deque()
        self._end = 0
        self._blocks: set[int] = set()
        """Those that entered the window. Making room spares them."""

    def slide_to(self, position: int) -> None:
        """Start to load what now comes into the window, as far as there is room."""
        sizes, find, size_of = self._sizes, self._catalog.find, self._catalog.sizes
        for _ in range(min(len(sizes), position - (self._end - len(sizes)))):
            self._room += sizes.popleft()
        self._end, entering = max(self._end, position), []
        for address in self._addresses[self._end : position + _MAX_BLOCKS]:
            if self._room <= 0:
                break
            entering.append(block := find(*address))
            sizes.append(size := size_of[block])
            self._room -= size
        self._end += len(entering)
        self._blocks.update(entering)
        self._loader.start(entering, keep=self._blocks)

    def start_over(self, position: int) -> None:
        """For when a block in the window found no room, or has been evicted since."""
        self._room += sum(self._sizes)
        self._sizes.clear()
        self._blocks.clear()
        self._end = position
        self.slide_to(position)
