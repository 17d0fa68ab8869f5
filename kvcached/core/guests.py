"""The blocks that only borrow this node's free RAM, in the order in which they give it back."""

import math
from collections.abc import Callable, Generator, Sequence

from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockHeap, floats, integers

FIRST_TO_GO = -math.inf
"""The date of a guest that a peer has read. It need not wait for those that need it."""
_MAX_TAIL_BLOCKS = 256
_OWN, _FOREIGN = 1, 2


class Guests:
    """Blocks that a peer has lodged here, and this node's own that it lodges with a peer.

    The least recently used goes first, but only after the guests that need it. No policy sees them.
    """

    def __init__(self, catalog: Catalog, is_broken: memoryview) -> None:
        self._catalog = catalog
        self._is_broken = is_broken
        self._kinds = integers("B", catalog.capacity)
        self._children = integers("I", catalog.capacity)
        self._last_uses = floats(catalog.capacity)
        self._leaves = BlockHeap(catalog.capacity)
        self.bytes = 0
        self.arriving_bytes = 0
        """Reserved for those that are being fetched."""
        self.unplaced: set[int] = set()
        """This node's own among them, which no peer has taken yet."""
        self.listeners: list[Callable[[Sequence[int], bool], None]] = []
        """They hear of blocks that a peer has lodged here (True), and of all adoptions (False)."""

    def __contains__(self, block: int) -> bool:
        return bool(self._kinds[block])

    @property
    def borrowed_bytes(self) -> int:
        return self.bytes + self.arriving_bytes

    @property
    def coldest(self) -> float | None:
        """The last use of the next to go."""
        return self._leaves.peek()[1] if self._leaves else None

    def is_copy(self, block: int) -> bool:
        return self._last_uses[block] == FIRST_TO_GO

    def is_foreign(self, block: int) -> bool:
        return self._kinds[block] == _FOREIGN

    def mark_foreign(self, run: Sequence[int]) -> None:
        """These guests are a peer's, so this node has promised nothing about them."""
        for block in run:
            self._kinds[block] = _FOREIGN
        for listener in self.listeners:
            listener(run, True)

    def add(self, run: Sequence[int], last_use: float) -> None:
        parents = list(filter(None, map(self._catalog.needs.__getitem__, run)))
        for block in run:
            self._kinds[block], self._last_uses[block] = _OWN, last_use
        for parent in parents:
            self._children[parent] += 1
        self.bytes += self._catalog.bytes_of(run)
        for block in {*run, *parents}:
            self.requeue(block)

    def discard(self, run: Sequence[int]) -> None:
        run = list(filter(self._kinds.__getitem__, run))
        parents = list(filter(None, map(self._catalog.needs.__getitem__, run)))
        for block in run:
            self._kinds[block] = 0
            self._leaves.discard(block)
        self.unplaced.difference_update(run)
        self.bytes -= self._catalog.bytes_of(run)
        for parent in parents:
            self._children[parent] -= 1
        for parent in filter(self._kinds.__getitem__, parents):
            self.requeue(parent)

    def date(self, run: Sequence[int], last_use: float) -> None:
        """Give the guests among `run` another place in the order."""
        for block in filter(self._kinds.__getitem__, run):
            self._last_uses[block] = last_use
            self.requeue(block)

    def requeue(self, block: int) -> None:
        if self._is_free(block, 0):
            self._leaves.set(block, self._rank(block))
        else:
            self._leaves.discard(block)

    def tails(
        self, wanted_bytes: Callable[[], float], spared: Callable[[int], bool], before: float
    ) -> Generator[list[int], None, None]:
        """Yield guests last used `before` that time, from a leaf up. The caller discards each list.

        Close this before any other change.
        """
        catalog, skipped = self._catalog, []
        try:
            while self._leaves and (wanted := wanted_bytes()) > 0:
                block, rank = self._leaves.peek()
                if rank >= before:
                    return
                tail: list[int] = []
                while wanted > 0 and self._may_follow(block, tail, rank) and not spared(block):
                    tail.append(block)
                    wanted -= catalog.bytes_of([block])
                    block = catalog.needs[block]
                if tail:
                    yield tail
                else:
                    self._leaves.discard(block)
                    skipped.append(block)
        finally:
            for block in skipped:
                self.requeue(block)

    def _may_follow(self, block: int, tail: list[int], rank: float) -> bool:
        if len(tail) == _MAX_TAIL_BLOCKS or not self._is_free(block, len(tail[:1])):
            return False
        is_alike = not tail or (block in self.unplaced) == (tail[0] in self.unplaced)
        return is_alike and self._rank(block) <= rank

    def _is_free(self, block: int, leaving_children: int) -> bool:
        is_needed = self._children[block] > leaving_children
        return bool(self._kinds[block]) and (not is_needed or self.is_copy(block))

    def _rank(self, block: int) -> float:
        return FIRST_TO_GO if self._is_broken[block] else self._last_uses[block]
