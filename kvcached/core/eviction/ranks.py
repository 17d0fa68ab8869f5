"""Finding the blocks that an engine's other ranks hold for the same tokens.

A request needs all of them, so they should stay or go together. Their digests have nothing in
common. But their scopes differ only in `rank`, they lie equally deep in chains that were equally
long, and they were put and used at about the same times. A wrong guess only evicts a block that
no policy could tell apart from the right one.
"""

from itertools import chain

from kvcached.core.catalog import Catalog
from kvcached.core.flat import integers

_WINDOW_NS = 2 * 10**9
_MAX_USED_APART_SECONDS = 2.0
_MAX_SEARCHED_LEAVES = 64
_MAX_RECENT_FAMILIES = 256


class RankIndex:
    """One tier's leaves whose scope names a rank, by family, depth and time of their put."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._families = catalog.scopes.families
        # Each key has a ring of leaves, oldest first, in columns that the collector does not walk.
        self._oldest: dict[int, int] = {}
        self._latest_puts: dict[int, dict[int, int]] = {}
        """For the families that have lately put, when each of their scopes last did."""
        self._keys = integers("q", catalog.capacity)
        self._next = integers("I", catalog.capacity)
        self._previous = integers("I", catalog.capacity)
        self._depths = integers("I", catalog.capacity)
        self._depth_tokens = integers("Q", catalog.capacity)
        """A depth is known if this is still its block's token."""
        self._lost_below = integers("I", catalog.capacity)
        """How many blocks have been given up from the end of its chain."""

    def add(self, leaf: int) -> None:
        if self._catalog.scope_numbers[leaf] in self._families:
            key = self._keys[leaf] = self._key(leaf, 0)
            first = self._oldest.setdefault(key, leaf)
            last = leaf if first == leaf else self._previous[first]
            self._next[last], self._previous[leaf] = leaf, last
            self._next[leaf], self._previous[first] = first, leaf
            self._note_put(leaf)

    def discard(self, leaf: int) -> None:
        if after := self._next[leaf]:
            before, key = self._previous[leaf], self._keys[leaf]
            self._next[before], self._previous[after] = after, before
            self._next[leaf] = 0
            if after == leaf:
                del self._oldest[key]
            elif self._oldest[key] == leaf:
                self._oldest[key] = after

    def is_ahead(self, leaf: int, now: float) -> bool:
        """Whether another rank may still be about to put the same tokens."""
        catalog = self._catalog
        if not self._next[leaf] or now - catalog.touches[leaf] > _MAX_USED_APART_SECONDS:
            return False
        latest = self._latest_puts.get(self._families[catalog.scope_numbers[leaf]], {})
        return any(0 < catalog.first_puts[leaf] - put < 4 * _WINDOW_NS for put in latest.values())

    def note_tail(self, tail: list[int]) -> None:
        """These blocks, from a leaf up, are about to go."""
        if self._next[tail[0]] and (parent := self._catalog.needs[tail[-1]]):
            self._lost_below[parent] = self._lost_below[tail[0]] + len(tail)

    def others(self, leaf: int) -> list[int]:
        """For each other rank that has one, the leaf that was most likely put with `leaf`."""
        catalog = self._catalog
        scopes, first_puts, touches = catalog.scope_numbers, catalog.first_puts, catalog.touches
        if not self._next[leaf] or catalog.scopes.ranks(scopes[leaf]) == 1:
            return []
        starts = leaf, *(self._oldest.get(self._key(leaf, window), 0) for window in (-1, 1))
        alike: dict[int, list[int]] = {}
        for other in chain.from_iterable(map(self._around, starts)):
            is_as_long = self._lost_below[other] == self._lost_below[leaf]
            # Clients write these times, so one may be NaN.
            if is_as_long and not touches[other] - touches[leaf] > _MAX_USED_APART_SECONDS:
                alike.setdefault(scopes[other], []).append(other)

        def nearest(leaves: list[int], to: int) -> int:
            return min(leaves, key=lambda other: abs(first_puts[other] - first_puts[to]))

        own = alike.pop(scopes[leaf])
        found = (nearest(leaves, leaf) for leaves in alike.values())
        return [other for other in found if nearest(own, other) == leaf]

    def _note_put(self, leaf: int) -> None:
        scope, families = self._catalog.scope_numbers[leaf], self._latest_puts
        latest = families[self._families[scope]] = families.pop(self._families[scope], {})
        latest[scope] = max(latest.get(scope, 0), self._catalog.first_puts[leaf])
        if len(families) > _MAX_RECENT_FAMILIES:
            del families[next(iter(families))]
        if len(latest) > self._catalog.scopes.ranks(scope):
            del latest[min(latest, key=latest.__getitem__)]

    def _around(self, start: int) -> set[int]:
        """A leaf and its neighbours in their ring, or nothing for 0."""
        found, after, before = {start}, self._next[start], self._previous[start]
        while after not in found and len(found) < _MAX_SEARCHED_LEAVES:
            found.update((after, before))
            after, before = self._next[after], self._previous[before]
        return found - {0}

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
            self._lost_below[block] = 0
            self._depths[block], known[block] = depth, tokens[block]
        return depth
