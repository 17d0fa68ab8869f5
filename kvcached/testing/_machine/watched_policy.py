"""A policy that passes every call on, and checks its choices against the ledger."""

from collections.abc import Sequence

from kvcached.abc import Blocks, Policy, Tier, Use
from kvcached.testing._machine.blocks import BY_ADDRESS, Block
from kvcached.testing._machine.ledger import Ledger


class WatchedPolicy(Policy):
    def __init__(self, inner: Policy, blocks: Blocks, ledger: Ledger, coldest_first: bool) -> None:
        self._inner = inner
        self._blocks = blocks
        self._ledger = ledger
        self._coldest_first = coldest_first
        self.candidates: dict[Tier, dict[int, Block]] = {Tier.RAM: {}, Tier.SSD: {}}

    def offer(self, tier: Tier, block: int, now: float) -> None:
        assert block not in self.candidates[tier], "the policy was offered a block twice"
        self.candidates[tier][block] = BY_ADDRESS[self._blocks.address(block)]
        self._inner.offer(tier, block, now)

    def withdraw(self, tier: Tier, block: int) -> None:
        del self.candidates[tier][block]
        self._inner.withdraw(tier, block)

    def choose(self, tier: Tier, now: float) -> int | None:
        number, candidates = self._inner.choose(tier, now), self.candidates[tier]
        if number is None:
            assert not candidates, f"the policy chose none of {list(candidates.values())}"
            return None
        assert number in candidates, "the policy chose a block that is no candidate"
        if self._coldest_first:
            chosen = candidates[number]
            colder = [
                other for other in candidates.values() if self._ledger.is_colder(other, chosen)
            ]
            assert not colder, f"the policy chose {chosen}, but {colder} are colder"
        return number

    def streak(self, tier: Tier, block: int, limit: int) -> int:
        return self._inner.streak(tier, block, limit)

    def used(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        self._inner.used(use, run, missing, now)

    def forget(self, block: int) -> None:
        self._inner.forget(block)

    def tick(self, now: float) -> None:
        self._inner.tick(now)
