"""Finding the blocks that an engine's other ranks hold for the same tokens.

A request needs all of them, so they should stay or go together. Their digests have nothing in
common. But their scopes differ only in `rank`, they lie equally deep in their chains, and they were
put and used at about the same times. A wrong guess only evicts a block that is just as cold.
"""

from collections.abc import Iterator

from kvcached.core.catalog import Catalog
from kvcached.core.flat import integers

_WINDOW_NS = 2 * 10**9
_MAX_USED_APART_SECONDS = 2.0
_MAX_SEARCHED_LEAVES = 128


class RankIndex:
    """One tier's leaves whose scope names a rank, by family, depth and time of their put."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._families = catalog.scopes.families
        # Each key has a ring of leaves, oldest first, in columns that the collector does not walk.
        self._oldest: dict[int, int] = {}
        self._keys = integers("q", catalog.capacity)
        self._next = integers("I", catalog.capacity)
        self._previous = integers("I", catalog.capacity)
        self._depths = integers("I", catalog.capacity)
        self._depth_tokens = integers("Q", catalog.capacity)
        """A depth is known if this is still its block's token."""

    def add(self, leaf: int) -> None:
        if self._catalog.scope_numbers[leaf] in self._families:
            key = self._keys[leaf] = self._key(leaf, 0)
            first = self._oldest.setdefault(key, leaf)
            last = leaf if first == leaf else self._previous[first]
            self._next[last], self._previous[leaf] = leaf, last
            self._next[leaf], self._previous[first] = first, leaf

    def discard(self, leaf: int) -> None:
        if after := self._next[leaf]:
            before, key = self._previous[leaf], self._keys[leaf]
            self._next[before], self._previous[after] = after, before
            self._next[leaf] = 0
            if after == leaf:
                del self._oldest[key]
            elif self._oldest[key] == leaf:
                self._oldest[key] = after

    def others(self, leaf: int) -> list[int]:
        """For each other rank that has one, the leaf that was most likely put with `leaf`."""
        catalog = self._catalog
        scopes, first_puts, touches = catalog.scope_numbers, catalog.first_puts, catalog.touches
        if not self._next[leaf] or catalog.scopes.ranks(scopes[leaf]) == 1:
            return []
        found = [
            other
            for window in (-1, 0, 1)
            for other in self._ring(self._key(leaf, window))
            if scopes[other] != scopes[leaf]
            and touches[other] - touches[leaf] <= _MAX_USED_APART_SECONDS
        ]
        found.sort(key=lambda other: abs(first_puts[other] - first_puts[leaf]), reverse=True)
        return list({scopes[other]: other for other in found}.values())

    def _ring(self, key: int) -> Iterator[int]:
        leaf = first = self._oldest.get(key, 0)
        for _ in range(_MAX_SEARCHED_LEAVES if first else 0):
            yield leaf
            if (leaf := self._next[leaf]) == first:
                return

    def _key(self, leaf: int, window: int) -> int:
        family = self._families[self._catalog.scope_numbers[leaf]]
        window += self._catalog.first_puts[leaf] // _WINDOW_NS
        return hash((family, self._depth(leaf), window))

    def _depth(self, block: int) -> int:
        parents, tokens, known = self._catalog.parents, self._catalog.tokens, self._depth_tokens
        unknown = []
        while block and known[block] != tokens[block]:
            unknown.append(block)
            block = parents[block]
        depth = self._depths[block]
        for block in reversed(unknown):
            depth += 1
            self._depths[block], known[block] = depth, tokens[block]
        return depth
