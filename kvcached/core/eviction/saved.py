"""The blocks in RAM that the SSD also holds, whose room can be taken at no loss."""

from collections.abc import Iterator, Sequence
from itertools import chain

from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockQueue


class SavedBlocks:
    """In the order in which they give way: those on standby, then the least recently used."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._active = BlockQueue(catalog.capacity)
        self.standby = BlockQueue(catalog.capacity)
        """Victims that the policy has given up, in that order. They stay until RAM is needed."""
        self.bytes = self.standby_bytes = 0

    def __iter__(self) -> Iterator[int]:
        return chain(self.standby, self._active)

    def add(self, run: Sequence[int]) -> None:
        self._active.extend(run)
        self.bytes += self._catalog.bytes_of(run)

    def discard(self, run: Sequence[int]) -> None:
        self._leave_standby(list(filter(self.standby.__contains__, run)))
        for block in run:
            self._active.discard(block)
        self.bytes -= self._catalog.bytes_of(run)

    def stand_by(self, run: Sequence[int]) -> None:
        for block in run:
            self._active.discard(block)
        self.standby.extend(run)
        self.standby_bytes += self._catalog.bytes_of(run)

    def use(self, run: Sequence[int]) -> list[int]:
        """Put blocks last. Returns those of them that were on standby."""
        revived = [*dict.fromkeys(filter(self.standby.__contains__, run))]
        self._leave_standby(revived)
        self._active.extend(run)
        return revived

    def _leave_standby(self, run: list[int]) -> None:
        for block in run:
            self.standby.discard(block)
        self.standby_bytes -= self._catalog.bytes_of(run)
