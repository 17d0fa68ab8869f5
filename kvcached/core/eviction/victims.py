"""The order in which a tier gives blocks up: those of broken chains, then the policy's leaves.

Here a block's parent is only the one that it needs, so a block that needs none is a leaf wherever
it lies.
"""

import math
from collections.abc import Callable, Generator, Sequence
from itertools import filterfalse, takewhile

import numpy as np

from kvcached.abc import Policy, Tier
from kvcached.core.catalog import Catalog
from kvcached.core.entries import Indexes
from kvcached.core.eviction.ranks import RankIndex
from kvcached.core.flat import BlockQueue, integers
from kvcached.core.tenancy.accounts import UNRESERVED, Claim, Tenants
from kvcached.core.tenancy.order import TenantOrder
from kvcached.wire.table import STORED

Predicate = Callable[[int], bool]

MAX_TAIL_BLOCKS = 256
MAX_DEFERRED_LEAVES = 32
_MIN_COUNTED_AT_ONCE = 64
_ABSENT, _INNER, _OFFERED = range(3)


class Victims:
    """One tier's blocks that could be evicted. A block on its way out is not among them."""

    def __init__(
        self,
        tier: Tier,
        catalog: Catalog,
        policy: Policy,
        is_broken: memoryview,
        tenants: Tenants,
        footprint: Callable[[int], int],
    ) -> None:
        """`footprint` gives the room that a block of a size takes in this tier."""
        self._tier = tier
        self._catalog = catalog
        self._policy = policy
        self._is_broken = is_broken
        self._states = integers("B", catalog.capacity)
        self._children = integers("I", catalog.capacity)
        self._broken = BlockQueue(catalog.capacity)
        self._ranks = RankIndex(catalog)
        self._tenants = tenants
        self._footprint = footprint
        self._order: TenantOrder | None = None

    def __contains__(self, block: int) -> bool:
        return self._states[block] != _ABSENT

    def is_parked(self, block: int) -> bool:
        """Whether it is a leaf that the policy is not offered, for its tenant's sake."""
        return bool(self._order and self._order.is_parked(block))

    def follow_tenants(self) -> None:
        """There may be tenants now, or none any more. `track_leaves` must see the older blocks."""
        if not self._tenants.is_on:
            self._order = None
        elif not self._order:
            self._order = TenantOrder(self._tier, self._catalog, self._policy, self._tenants)

    def track_leaves(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if self._order and self._states[block] == _OFFERED:
                self._order.track(block)

    def add(self, blocks: Sequence[int], now: float, *, offers: bool = True) -> None:
        """They may come in any order. The policy is offered only those that end up as leaves.

        Unless it `offers`, that is left to `offer_leaves`.
        """
        states, children, needs = self._states, self._children, self._catalog.needs
        if self._order and self._tier is Tier.RAM:
            self._tenants.count_staying(blocks, 1)
        if len(blocks) >= _MIN_COUNTED_AT_ONCE:
            self._add_at_once(np.fromiter(blocks, np.intp, len(blocks)), now, offers)
            return
        for block in blocks:
            states[block] = _INNER
            if parent := needs[block]:
                children[parent] += 1
                if states[parent] == _OFFERED:
                    self._withdraw(parent)
        self._broken.extend(filter(self._is_broken.__getitem__, blocks))
        if offers:
            self.offer_leaves(blocks, now)

    def offer_leaves(self, blocks: Sequence[int], now: float) -> None:
        for block in filterfalse(self._children.__getitem__, blocks):
            self._offer_if_leaf(block, now)

    def discard(self, blocks: Sequence[int], now: float) -> None:
        """Some may be absent already, but none is named twice."""
        states, children, needs = self._states, self._children, self._catalog.needs
        has_broken, parents = self._broken.first, []
        if self._order and self._tier is Tier.RAM:
            self._tenants.count_staying(list(filter(states.__getitem__, blocks)), -1)
        if len(blocks) >= _MIN_COUNTED_AT_ONCE:
            self._discard_at_once(np.fromiter(blocks, np.intp, len(blocks)), now)
            return
        for block in filter(states.__getitem__, blocks):
            if states[block] == _OFFERED:
                self._withdraw(block)
            states[block] = _ABSENT
            if has_broken:
                self._broken.discard(block)
            if parent := needs[block]:
                children[parent] -= 1
                parents.append(parent)
        for parent in filter(states.__getitem__, parents):
            self._offer_if_leaf(parent, now)

    def requeue(self, block: int) -> None:
        """The block's chain has been broken, or mended."""
        if block in self and self._is_broken[block]:
            self._broken.append(block)
        else:
            self._broken.discard(block)

    def choices(
        self,
        now: float,
        spared: Predicate,
        deferred: Predicate | None = None,
        *,
        broken_only: bool = False,
        past_spared: bool = False,
        claim: Claim = UNRESERVED,
    ) -> Generator[int, None, None]:
        """Yield victims, each of which the caller discards. Close this before any other change.

        A few `deferred` leaves let others go first, if those are at least half as old. So do those
        whose other ranks are still to come. With `past_spared`, the ancestors of spared leaves come
        last, for a caller that loses none. Broken chains are of no use, so no reservation covers
        them.
        """
        skipped: list[int] = []
        waiting: list[int] = []
        last_used, may_defer = self._catalog.touches, True

        def should_wait(leaf: int) -> bool:
            if waiting and 2 * last_used[leaf] > last_used[waiting[0]] + now:
                return True
            return bool(deferred and deferred(leaf)) or self._ranks.is_ahead(leaf, now)

        try:
            while (block := 0 if claim.only else self._broken.first) or not broken_only:
                if block:
                    if spared(block):
                        self._broken.discard(block)
                        skipped.append(block)
                    else:
                        yield block
                    continue
                block = self._next_leaf(now, claim)
                if waiting and (not block or len(waiting) == MAX_DEFERRED_LEAVES):
                    self._put_back(waiting, now)
                    may_defer = False
                elif not block:
                    break
                elif (is_spared := spared(block)) or (may_defer and should_wait(block)):
                    self._withdraw(block)
                    (skipped if is_spared else waiting).append(block)
                else:
                    yield block
            for block in self._ancestors_coldest_first(skipped) if past_spared else ():
                is_covered = block in self and claim.covers(self._tenants.of(block), self._tier)
                if is_covered and not spared(block):
                    yield block
        finally:
            self._put_back(skipped + waiting, now)

    def tails(
        self, choice: int, wanted_bytes: float, spared: Predicate, limit: int = MAX_TAIL_BLOCKS
    ) -> list[list[int]]:
        """One of `choices` with the ancestors that would follow it, and as much of each other rank.

        Each list starts at a leaf, and its blocks have one size and lie in the same tiers. Together
        they end as soon as they reach `wanted_bytes` or `limit`, or use up their tenant's surplus.
        """
        if self._states[choice] != _OFFERED or self._is_broken[choice]:
            return [[choice]]
        leaves = [choice, *filterfalse(spared, self._ranks.others(choice))]
        row_bytes = self._catalog.bytes_of(leaves)
        length = math.ceil(min(wanted_bytes / row_bytes, limit / len(leaves)))
        if length <= 1 or self._children[self._catalog.needs[choice]] != 1:
            length = 1
        elif self._order:
            length = self._order.streak(choice, self._within_surplus(leaves, length))
        else:
            length = self._policy.streak(self._tier, choice, length)
        tails = [self._tail(leaf, length, spared) for leaf in leaves]
        for tail in tails:
            self._ranks.note_tail(tail)
        return tails

    def _add_at_once(self, at: Indexes, now: float, offers: bool) -> None:
        states, children = np.asarray(self._states), np.asarray(self._children)
        states[at] = _INNER
        parents = self._parents_of(at)
        np.add.at(children, parents, np.uint32(1))
        for parent in dict.fromkeys(parents[states[parents] == _OFFERED].tolist()):
            self._withdraw(parent)
        self._broken.extend(at[np.asarray(self._is_broken)[at] != 0].tolist())
        if offers:
            self.offer_leaves(at[children[at] == 0].tolist(), now)

    def _discard_at_once(self, at: Indexes, now: float) -> None:
        states = np.asarray(self._states)
        at = at[states[at] != _ABSENT]
        for block in at[states[at] == _OFFERED].tolist():
            self._withdraw(block)
        states[at] = _ABSENT
        if self._broken.first:
            self._broken.discard_all(at.tolist())
        parents = self._parents_of(at)
        np.subtract.at(np.asarray(self._children), parents, np.uint32(1))
        self.offer_leaves(parents[states[parents] != _ABSENT].tolist(), now)

    def _parents_of(self, at: Indexes) -> Indexes:
        parents = np.asarray(self._catalog.needs)[at]
        return parents[parents != 0].astype(np.intp)  # type: ignore[no-any-return]

    def _within_surplus(self, leaves: list[int], length: int) -> int:
        surplus = self._tenants.of(leaves[0]).surplus(self._tier)
        row_bytes = sum(self._footprint(self._catalog.sizes[leaf]) for leaf in leaves)
        # With none, the choice was made in spite of the reservation.
        return math.ceil(min(length, surplus / row_bytes)) if surplus > 0 else length

    def _tail(self, leaf: int, length: int, spared: Predicate) -> list[int]:
        catalog, states = self._catalog, self._states
        needs, sizes, tiers = catalog.needs, catalog.sizes, catalog.tiers
        first_children, siblings = catalog.first_children, catalog.next_siblings
        tail, child, size, held = [leaf], leaf, sizes[leaf], tiers[leaf] & STORED
        for _ in range(length - 1):
            block = needs[child]
            if not states[block] or first_children[block] != child or siblings[child]:
                break
            if sizes[block] != size or tiers[block] & STORED != held or spared(block):
                break
            if self._order and self._tenants.of(block) is not self._tenants.of(leaf):
                break
            tail.append(child := block)
        return tail

    def _next_leaf(self, now: float, claim: Claim) -> int:
        order = self._order
        block = order.choose(now, claim) if order else self._policy.choose(self._tier, now)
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

    def _put_back(self, passed_over: list[int], now: float) -> None:
        for block in passed_over:
            self.requeue(block)
            self._offer_if_leaf(block, now)
        passed_over.clear()

    def _offer_if_leaf(self, block: int, now: float) -> None:
        if self._states[block] == _INNER and not self._children[block]:
            self._states[block] = _OFFERED
            if self._order:
                self._order.offer(block, now)
            else:
                self._policy.offer(self._tier, block, now)
            self._ranks.add(block)

    def _withdraw(self, block: int) -> None:
        self._states[block] = _INNER
        if self._order:
            self._order.withdraw(block)
        else:
            self._policy.withdraw(self._tier, block)
        self._ranks.discard(block)
