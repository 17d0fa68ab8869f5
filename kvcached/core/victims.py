"""The order in which a tier gives blocks up.

Most blocks are useless without their ancestors. So blocks of broken chains go first, then leaves in
the policy's order, and blocks with descendants only when every leaf must be spared. Here a block's
parent is only the one that it needs, so a block that needs none is a leaf wherever it lies.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import filterfalse, takewhile

from kvcached.abc import Policy, Tier
from kvcached.block import padded
from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockQueue, integers

_ABSENT, _INNER, _OFFERED = range(3)
_MAX_TAIL_BLOCKS = 256
_FIRST_TAIL_BLOCKS = 4


class Victims:
    """One tier's blocks that could be evicted. A block on its way out is not among them."""

    def __init__(
        self, tier: Tier, catalog: Catalog, policy: Policy, is_absent: Callable[[int], bool]
    ) -> None:
        self._tier = tier
        self._catalog = catalog
        self._policy = policy
        self._is_absent = is_absent
        self._states = integers("B", catalog.capacity)
        self._children = integers("I", catalog.capacity)
        self._orphans = BlockQueue(catalog.capacity)
        self._due_next = 0
        """It goes right after its child, so the policy need not be offered it."""

    def __contains__(self, block: int) -> bool:
        return self._states[block] != _ABSENT

    def add(self, blocks: Sequence[int], now: float) -> None:
        """They may come in any order. The policy is offered only those that end up as leaves."""
        states, children = self._states, self._children
        needs, tiers = self._catalog.needs, self._catalog.tiers
        for block in blocks:
            states[block] = _INNER
            if parent := needs[block]:
                children[parent] += 1
                if states[parent] == _OFFERED:
                    self._withdraw(parent)
                if not tiers[parent]:
                    self._orphans.append(block)
        for block in filterfalse(children.__getitem__, blocks):
            self._offer_if_leaf(block, now)

    def discard(self, blocks: Sequence[int], now: float) -> None:
        states, children, needs = self._states, self._children, self._catalog.needs
        has_orphans, bereft = self._orphans.first, []
        for block in filter(states.__getitem__, blocks):
            if states[block] == _OFFERED:
                self._withdraw(block)
            states[block] = _ABSENT
            if has_orphans:
                self._orphans.discard(block)
            if parent := needs[block]:
                children[parent] -= 1
                bereft.append(parent)
        for parent in filter(states.__getitem__, bereft):
            if parent != self._due_next:
                self._offer_if_leaf(parent, now)

    def note_orphan(self, block: int) -> None:
        if block in self and self._catalog.needs[block]:
            self._orphans.append(block)

    def in_order(
        self, now: float, spared: Callable[[int], bool], *, broken_only: bool = False
    ) -> Generator[int, None, None]:
        """Yield victims, each of which the caller discards. Close this before any other change."""
        limit = _FIRST_TAIL_BLOCKS
        with closing(self.choices(now, spared, broken_only=broken_only)) as choices:
            try:
                for choice in choices:
                    *tail, last = self._tail(choice, limit, spared)
                    for block in tail:
                        self._due_next = self._catalog.needs[block]
                        yield block
                    self._due_next = 0
                    yield last
                    limit = min(2 * len(tail) + _FIRST_TAIL_BLOCKS, _MAX_TAIL_BLOCKS)
            finally:
                unoffered, self._due_next = self._due_next, 0
                self._offer_if_leaf(unoffered, now)

    def tail(self, choice: int, wanted_bytes: float, spared: Callable[[int], bool]) -> list[int]:
        """One of `choices`, then the ancestors that would follow it, until they free enough."""
        sizes = self._catalog.sizes
        size = sizes[choice]
        tail = self._tail(choice, math.ceil(wanted_bytes / padded(size)), spared)
        return list(takewhile(lambda block: sizes[block] == size, tail))

    def _tail(self, choice: int, limit: int, spared: Callable[[int], bool]) -> list[int]:
        states, children, needs = self._states, self._children, self._catalog.needs
        tail, block = [choice], needs[choice]
        if limit > 1 and states[choice] == _OFFERED and states[block] and children[block] == 1:
            for _ in range(
                self._policy.streak(self._tier, choice, min(limit, _MAX_TAIL_BLOCKS)) - 1
            ):
                if not states[block] or children[block] != 1 or spared(block):
                    break
                tail.append(block)
                block = needs[block]
        return tail

    def choices(
        self, now: float, spared: Callable[[int], bool], *, broken_only: bool = False
    ) -> Generator[int, None, None]:
        """As `in_order`, for a caller that discards each one's whole `tail` at once."""
        orphans: list[int] = []
        leaves: list[int] = []
        try:
            while True:
                if block := self._next_orphan():
                    if spared(block):
                        self._orphans.discard(block)
                        orphans.append(block)
                        continue
                elif broken_only or not (block := self._next_leaf(now)):
                    break
                elif spared(block):
                    self._withdraw(block)
                    leaves.append(block)
                    continue
                yield block
            for block in self._ancestors_coldest_first(leaves):
                if block in self and not spared(block):
                    yield block
        finally:
            for block in orphans:
                self.note_orphan(block)
            for block in leaves:
                self._offer_if_leaf(block, now)

    def _next_orphan(self) -> int:
        # The parent may have come since the block was queued, here or on a peer.
        while (block := self._orphans.first) and not self._is_absent(self._catalog.needs[block]):
            self._orphans.discard(block)
        return block

    def _next_leaf(self, now: float) -> int:
        block = self._policy.choose(self._tier, now)
        if block is not None and self._states[block] != _OFFERED:
            raise RuntimeError(f"{type(self._policy).__name__} chose a block that was not offered")
        return block or 0

    def _ancestors_coldest_first(self, leaves: list[int]) -> list[int]:
        found: dict[int, None] = {}
        for leaf in leaves:
            above = self._catalog.requirements(self._catalog.needs[leaf])
            for block in takewhile(lambda block: block in self and block not in found, above):
                found[block] = None
        return sorted(found, key=self._catalog.last_used)

    def _offer_if_leaf(self, block: int, now: float) -> None:
        if self._states[block] == _INNER and not self._children[block]:
            self._states[block] = _OFFERED
            self._policy.offer(self._tier, block, now)

    def _withdraw(self, block: int) -> None:
        if self._states[block] == _OFFERED:
            self._states[block] = _INNER
            self._policy.withdraw(self._tier, block)
