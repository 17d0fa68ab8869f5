"""Blocks that were brought into RAM for a read which has yet to use them."""

from collections.abc import Iterable, Sequence

_EXPECT_SECONDS = 10.0


class Expected:
    """A set of blocks whose room no fetch takes.

    A block fresh from the SSD is the cheapest one to evict, so without this, fetches would evict
    each other. One that nobody reads is forgotten after one to two `_EXPECT_SECONDS`.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        """`sizes` is the catalog's column."""
        self._sizes = sizes
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._aged_at = 0.0
        self.size_bytes = 0

    def __contains__(self, block: object) -> bool:
        return block in self._newer or block in self._older

    def add(self, blocks: Sequence[int], now: float) -> None:
        self.age(now)
        self.discard(blocks)
        added = {block: self._sizes[block] for block in blocks}
        self._newer.update(added)
        self.size_bytes += sum(added.values())

    def discard(self, blocks: Iterable[int]) -> None:
        newer, older = self._newer, self._older
        self.size_bytes -= sum([newer.pop(block, 0) or older.pop(block, 0) for block in blocks])

    def age(self, now: float) -> None:
        """Forget the blocks that have waited too long."""
        if (seconds := now - self._aged_at) >= _EXPECT_SECONDS:
            self._older = self._newer if seconds < 2 * _EXPECT_SECONDS else {}
            self._newer, self._aged_at = {}, now
            self.size_bytes = sum(self._older.values())
