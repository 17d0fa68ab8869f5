"""Which stored blocks no request can use, because an ancestor that they need is absent."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, islice

import numpy as np

from kvcached.block import padded
from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockQueue, integers
from kvcached.wire.table import STORED

PARENT_WAIT_SECONDS = 10.0
"""The pieces of a prompt may come in any order, so a new block's parent has this long to follow."""
_MAX_LOST_DIGESTS = 4096
_BLOCKS_PER_STEP = 1024
_RECHECKS_PER_ROUND = 256


class BrokenChains:
    """Marks the blocks below a hole. A change spreads down its chains when `settle` is called."""

    def __init__(
        self, catalog: Catalog, is_absent: Callable[[int], bool], on_change: Callable[[int], None]
    ) -> None:
        self._catalog = catalog
        self._is_absent = is_absent
        self._on_change = on_change
        self._to_check = BlockQueue(catalog.capacity)
        self._parentless = BlockQueue(catalog.capacity)
        """Blocks whose parent this node lacks. A peer may gain or lose it without notice."""
        self._waiting: OrderedDict[int, float] = OrderedDict()
        """New blocks, and until when each waits for its parent."""
        self._lost: OrderedDict[bytes, float] = OrderedDict()
        """The last digests of runs that were just evicted or refused, and so will not follow."""
        self.is_broken = integers("B", catalog.capacity)
        self.bytes = 0
        self.is_paused = False
        """While any absent parent may yet be found on the SSD, nothing is marked."""

    def note_arrival(self, block: int) -> None:
        """A block is about to be stored, perhaps as the first of a new chain."""
        parent = self._catalog.needs[block]
        if parent and (self.is_broken[parent] or not self._catalog.tiers[parent] & STORED):
            self._to_check.append(block)
        if self.bytes:
            self.note_change(block)

    def note_listed(self, run: Sequence[int]) -> None:
        """Blocks came in any order, and by now so have all the parents that will."""
        blocks = np.fromiter(run, np.intp, len(run))
        parents = np.asarray(self._catalog.needs)[blocks]
        is_absent = np.asarray(self._catalog.tiers)[parents] & STORED == 0
        self._to_check.extend(blocks[(parents != 0) & is_absent].tolist())

    def note_change(self, entry: int) -> None:
        """An entry has come or gone, which may mend or break its children."""
        self._to_check.extend(self._catalog.children(entry))

    def note_departure(self, run: Sequence[int], now: float) -> None:
        """Blocks are about to lose their last copy."""
        self.note_loss(self._catalog.digest(run[0]), now)
        for block in filter(self.is_broken.__getitem__, run) if self.bytes else ():
            self._mark(block, False)

    def note_loss(self, digest: bytes, now: float) -> None:
        self._lost[digest] = now + PARENT_WAIT_SECONDS
        if len(self._lost) > _MAX_LOST_DIGESTS:
            self._lost.popitem(last=False)

    def may_follow(self, parent: bytes, now: float) -> bool:
        """Whether an absent parent could be a piece of the same prompt that is still to come."""
        return self._lost.get(parent, now) <= now

    def wait_for_parent(self, block: int, parent: bytes, now: float) -> None:
        """A put began with this new block."""
        self._waiting.pop(block, None)
        is_here = self._catalog.tiers[self._catalog.parents[block]] & STORED
        if not is_here and self.may_follow(parent, now):
            self._waiting[block] = now + PARENT_WAIT_SECONDS

    def wait_for_directory(self, run: Sequence[int], now: float) -> None:
        """These are about to go because a peer has read them, which its listing may not say yet."""
        leaving = set(run)
        for child in chain.from_iterable(map(self._catalog.children, run)):
            if child not in leaving:
                self._waiting.pop(child, None)
                self._waiting[child] = now + PARENT_WAIT_SECONDS

    def recheck(self) -> None:
        """Have `settle` ask the peers' directory again about a few absent parents."""
        self._to_check.extend(islice(self._parentless, _RECHECKS_PER_ROUND))

    def settle(self, now: float, limit: int = _BLOCKS_PER_STEP) -> bool:
        """Bring up to `limit` marks up to date, and say if that was all."""
        if self.is_paused:
            return True
        for _ in range(limit):
            if block := self._to_check.first:
                self._to_check.discard(block)
            elif self._waiting and next(iter(self._waiting.values())) <= now:
                block = self._waiting.popitem(last=False)[0]
            else:
                return True
            self._check(block)
        return False

    def _check(self, block: int) -> None:
        tiers, parent = self._catalog.tiers, self._catalog.needs[block]
        if parent and not tiers[parent] & STORED:
            self._parentless.append(block)
            is_broken = block not in self._waiting and self._is_absent(parent)
        else:
            self._parentless.discard(block)
            is_broken = bool(self.is_broken[parent])
        if is_broken != self.is_broken[block]:
            self._mark(block, is_broken)
            self.note_change(block)

    def _mark(self, block: int, is_broken: bool) -> None:
        self.is_broken[block] = is_broken
        self.bytes += padded(self._catalog.sizes[block]) * (1 if is_broken else -1)
        self._on_change(block)
