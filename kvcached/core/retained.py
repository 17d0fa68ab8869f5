"""Blocks that are promised a place on the SSD until a stated time.

Such a block is neither among the SSD's victims nor watched for its time to live. Until the SSD has
it, its RAM is pinned.
"""

from typing import NamedTuple

from kvcached.core.flat import BlockHeap, floats
from kvcached.core.store import Store
from kvcached.wire.table import IN_SSD, STORED


class Term(NamedTuple):
    """Monotonic seconds, with 0 for none."""

    until: float = 0.0
    own_until: float = 0.0
    """That of the retained prefix that ends in this block. Longer ones may keep it past this."""


class Retained:
    """The terms of retained blocks, ordered by their end."""

    def __init__(self, store: Store) -> None:
        self.bytes = 0
        """The room that they take on the SSD, or will."""
        self._store = store
        self._ends = BlockHeap(store.catalog.capacity)
        self._until = floats(store.catalog.capacity)
        self._own_until = floats(store.catalog.capacity)
        self._pinned_slots: dict[int, int] = {}
        self._now = 0.0
        self._is_listening = False

    def __len__(self) -> int:
        return len(self._ends)

    def __contains__(self, block: int) -> bool:
        return block in self._ends

    @property
    def next_end(self) -> float:
        return self._ends.peek()[1] if self._ends else float("inf")

    def term(self, block: int) -> Term:
        return Term(self._until[block], self._own_until[block])

    def footprint(self, block: int) -> int:
        return self._store.footprint(self._store.catalog.sizes[block])

    def needed_until(self, block: int) -> float:
        """How long the retained prefixes that end in or go on from `block` need it."""
        children = map(self._until.__getitem__, self._store.catalog.children(block))
        return max(self._own_until[block], max(children, default=0.0))

    def set(self, block: int, term: Term, now: float) -> None:
        """Keep a stored block for `term`. One that is over makes it an ordinary block again."""
        store, self._now = self._store, now
        is_saved = store.catalog.tiers[block] & IN_SSD
        if term.until <= now:
            if self._discard(block) and is_saved:
                store.end_retention([block], now)
            return
        if not self._is_listening:  # Listening costs every block, retained or not.
            self._is_listening = True
            store.listeners.append(self._notice_change)
        if block not in self._ends:
            self.bytes += self.footprint(block)
            if is_saved:
                self._store.retain([block], self._now)
            else:
                slot = self._pinned_slots[block] = store.catalog.pages[block]
                store.arena.pin(slot)
        self._ends.set(block, term.until)
        self._until[block], self._own_until[block] = term

    def expire(self, now: float, limit: int) -> bool:
        """End up to `limit` terms that are over, and say whether more are."""
        for _ in range(limit):
            if self.next_end > now:
                break
            self.set(self._ends.peek()[0], Term(), now)
        return self.next_end <= now

    def _unpin(self, block: int) -> None:
        if block in self._pinned_slots:
            self._store.arena.unpin(self._pinned_slots.pop(block))

    def _discard(self, block: int) -> bool:
        if block not in self._ends:
            return False
        self._ends.discard(block)
        self._until[block] = self._own_until[block] = 0.0
        self.bytes -= self.footprint(block)
        self._unpin(block)
        return True

    def _notice_change(self, block: int, before: int, after: int) -> None:
        if block not in self._ends:
            return
        if after & ~before & IN_SSD:
            self._store.retain([block], self._now)
            self._unpin(block)
        elif before & ~after & IN_SSD or not after & STORED:
            # It was cleared, or its file was found damaged.
            self._discard(block)
