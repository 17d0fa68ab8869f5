"""The conformance check for an eviction policy."""

import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import attrs

from kvcached.abc import Address, Policy, PolicySettings, Tier, Use
from kvcached.address import Scope
from kvcached.testing._samples import SCOPE

_TIERS = (Tier.RAM, Tier.SSD)
_CAPACITY = 48
_STEPS = 4000


@attrs.define
class _Block:
    address: Address
    parent: int
    size: int
    last_used: float
    tiers: set[Tier]


class _Forest:
    """Implements `Blocks`, and calls the policy as the daemon would."""

    capacity = _CAPACITY
    is_flushing = False

    def __init__(self) -> None:
        self.known: dict[int, _Block] = {}
        self.offered: dict[Tier, set[int]] = {tier: set() for tier in _TIERS}

    def is_in_ram(self, block: int) -> bool:
        return Tier.RAM in self.known[block].tiers

    def address(self, block: int) -> Address:
        return self.known[block].address

    def parent(self, block: int) -> int:
        return self.known[block].parent

    def size(self, block: int) -> int:
        return self.known[block].size

    def scope(self, block: int) -> Scope:
        return SCOPE

    def last_used(self, block: int) -> float:
        return self.known[block].last_used

    def is_chain(self, run: Sequence[int]) -> bool:
        return all(self.parent(child) == parent for parent, child in pairwise(run))

    def fingerprints(self, run: Sequence[int]) -> "array[int]":
        return array("q", (hash(self.address(block)) for block in run))

    def use(self, policy: Policy, use: Use, last: int, now: float) -> None:
        run = [last]
        while self.parent(run[0]):
            run.insert(0, self.parent(run[0]))
        for block in run:
            self.known[block].last_used = now
        policy.used(use, [block for block in run if self.known[block].tiers], 0, now)

    def leave(self, policy: Policy, tier: Tier, block: int, now: float) -> None:
        self.known[block].tiers.remove(tier)
        self.offer_leaves(policy, now)
        if not self.known[block].tiers:
            policy.forget(block)
        # A number is free once no tier holds its block and no other block names it.
        while unused := {n for n, entry in self.known.items() if not entry.tiers} - {
            entry.parent for entry in self.known.values()
        }:
            del self.known[min(unused)]

    def offer_leaves(self, policy: Policy, now: float) -> None:
        for tier, offered in self.offered.items():
            held = {block for block, entry in self.known.items() if tier in entry.tiers}
            leaves = held - {self.parent(block) for block in held}
            for block in sorted(offered - leaves):
                policy.withdraw(tier, block)
            for block in sorted(leaves - offered):
                policy.offer(tier, block, now)
            self.offered[tier] = leaves


def check_policy(
    factory: Callable[[PolicySettings], Policy], *, options: Mapping[str, object] | None = None
) -> None:
    """Check that a policy chooses among its candidates. How well it chooses is not judged."""
    dice, forest, now = random.Random(0), _Forest(), 1000.0
    policy = factory(PolicySettings(forest, 16 << 16, 32 << 16, options or {}))
    assert isinstance(policy, Policy), "the factory must return a Policy"
    for step in range(_STEPS):
        now += dice.choice((0, 0.001, 1, 600))
        held = [block for block, entry in forest.known.items() if entry.tiers]
        free = sorted(set(range(1, _CAPACITY)) - set(forest.known))
        action, tier = dice.random(), dice.choice(_TIERS)
        forest.is_flushing = step // 100 % 7 == 6
        filling = step // 250 % 2 == 0
        if action < (0.4 if filling else 0.1) and free:
            at_start_up = step < 20
            forest.known[free[0]] = _Block(
                Address(dice.randbytes(32)),
                dice.choice([0, *held[-3:]]),
                dice.choice((1, 1 << 16, 1 << 18)),
                now,
                {tier if at_start_up else Tier.RAM},
            )
            if not at_start_up:
                forest.use(policy, Use.PUT, free[0], now)
        elif action < 0.5 and held:
            forest.use(policy, dice.choice(list(Use)), dice.choice(held), now)
            forest.known[dice.choice(held)].tiers.add(tier)
        elif action < 0.55:
            policy.used(Use.MATCH, [], 3, now)
            policy.tick(now)
        elif action < 0.6 and held:  # expired, cleared or lost, whatever the policy thinks
            block = dice.choice(held)
            forest.leave(policy, min(forest.known[block].tiers), block, now)
        elif (victim := _choose(policy, forest, tier, now)) is not None:
            forest.leave(policy, tier, victim, now)
        forest.offer_leaves(policy, now)
        _choose(policy, forest, tier, now)  # a choice that the daemon does not act on


def _choose(policy: Policy, forest: _Forest, tier: Tier, now: float) -> int | None:
    block, offered = policy.choose(tier, now), forest.offered[tier]
    assert block in offered if offered else block is None, (
        f"choose gave {block}, and the candidates in {tier.name} are {sorted(offered)}"
    )
    if block is not None:
        assert policy.streak(tier, block, 8) >= 1, "a streak counts the chosen block too"
    return block
