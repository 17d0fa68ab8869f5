"""`policy = "lru"`: the leaf that has gone unused the longest goes first."""

from collections.abc import Sequence

from kvcached.abc import Policy, PolicySettings, Tier, Use
from kvcached.core.flat import BlockHeap

# Keys that one choice corrects before it settles for nearly the coldest leaf.
_MAX_CORRECTIONS = 256


class LruPolicy(Policy):
    """Keeps each tier's leaves in a heap by their last use."""

    def __init__(self, settings: PolicySettings) -> None:
        self._parent = settings.blocks.parent
        self._last_used = settings.blocks.last_used
        self._leaves = {tier: BlockHeap(settings.blocks.capacity) for tier in (Tier.RAM, Tier.SSD)}

    def offer(self, tier: Tier, block: int, now: float) -> None:
        self._leaves[tier].set(block, self._last_used(block))

    def withdraw(self, tier: Tier, block: int) -> None:
        self._leaves[tier].discard(block)

    def choose(self, tier: Tier, now: float) -> int | None:
        leaves = self._leaves[tier]
        if not leaves:
            return None
        for _ in range(_MAX_CORRECTIONS):
            block, key = leaves.peek()
            # Descendants and clients' shared touches warm a leaf without a report.
            last_used = self._last_used(block)
            if last_used <= key:
                break
            leaves.set(block, last_used)
        return leaves.peek()[0]

    def streak(self, tier: Tier, block: int, limit: int) -> int:
        parent, last_used = self._parent, self._last_used
        coldest = last_used(block)
        for count in range(1, limit):
            if not (block := parent(block)) or last_used(block) > coldest:
                return count
        return limit

    def used(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        for tier, leaves in self._leaves.items():
            for block in self.among(tier, run):
                leaves.set(block, self._last_used(block))

    def among(self, tier: Tier, run: Sequence[int]) -> list[int]:
        """Those of `run` that are candidates."""
        leaves = self._leaves[tier]
        return list(leaves.among(run)) if leaves else []
