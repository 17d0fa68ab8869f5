"""One tier's leaves among tenants, in front of a policy that knows nothing of them.

A leaf that a reservation covers is *parked*: the policy is not offered it, so no choice has to pass
over it. Once its tenant has a surplus, each choice offers its coldest parked leaf again.
"""

from kvcached.abc import Policy, Tier
from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockHeap
from kvcached.core.tenancy.accounts import Claim, Tenants

MAX_PARKED_PER_CHOICE = 16
"""Past this, a choice goes by age alone. The next ones park the rest."""
_MAX_CORRECTIONS = 64


class _Heaps(dict[int, BlockHeap]):
    """Leaves by their last use, for each tenant's number."""

    def __init__(self, catalog: Catalog) -> None:
        self._touches = catalog.touches
        self.any = BlockHeap(catalog.capacity)
        """It is empty, but says whether any of them has a block."""

    def __missing__(self, number: int) -> BlockHeap:
        return self.setdefault(number, self.any.sibling())

    def coldest(self, number: int) -> int:
        if not (heap := self[number]):
            return 0
        for _ in range(_MAX_CORRECTIONS):
            block, key = heap.peek()
            if self._touches[block] <= key:
                break
            heap.set(block, self._touches[block])
        return heap.peek()[0]


class TenantOrder:
    """Stands between `Victims` and the policy while there are tenants."""

    def __init__(self, tier: Tier, catalog: Catalog, policy: Policy, tenants: Tenants) -> None:
        self._tier = tier
        self._catalog = catalog
        self._policy = policy
        self._tenants = tenants
        self._leaves = _Heaps(catalog)
        self._parked = _Heaps(catalog)
        self._policy_choice: int | None = None

    def is_parked(self, block: int) -> bool:
        return block in self._parked.any

    def track(self, block: int) -> None:
        """Note a leaf, which the policy may have been offered before there were tenants."""
        self._leaves[self._tenants.of(block).number].set(block, self._catalog.touches[block])

    def offer(self, block: int, now: float) -> None:
        self.track(block)
        if self._tenants.of(block).surplus(self._tier) > 0:
            self._policy.offer(self._tier, block, now)
        else:
            self._park(block)

    def withdraw(self, block: int) -> None:
        number = self._tenants.of(block).number
        self._leaves[number].discard(block)
        if self.is_parked(block):
            self._parked[number].discard(block)
        else:
            self._policy.withdraw(self._tier, block)

    def choose(self, now: float, claim: Claim) -> int | None:
        """The next leaf that `claim` covers: the policy's choice, or failing that the coldest."""
        tier, tenants = self._tier, self._tenants
        for number, parked in self._parked.items():
            if parked and claim.covers(tenants.by_number[number], tier):
                parked.discard(leaf := self._parked.coldest(number))
                self._policy.offer(tier, leaf, now)
        for _ in range(MAX_PARKED_PER_CHOICE):
            block = self._policy_choice = self._policy.choose(tier, now)
            # A policy may give up copies of RAM's blocks first, which a limit keeps from returning.
            if block and claim.only and tier is Tier.SSD and self._catalog.is_in_ram(block):
                break
            if block is None or claim.covers(tenants.of(block), tier):
                return block
            if claim.only:
                break
            self._policy.withdraw(tier, block)
            self._park(block)
        self._policy_choice = None
        covered = (n for n, tenant in tenants.by_number.items() if claim.covers(tenant, tier))
        leaves = filter(None, map(self._leaves.coldest, covered))
        return min(leaves, key=self._catalog.last_used, default=None)

    def streak(self, block: int, limit: int) -> int:
        """`Policy.streak`, which may be asked only about the policy's own choice."""
        if block == self._policy_choice:
            return self._policy.streak(self._tier, block, limit)
        needs, touches = self._catalog.needs, self._catalog.touches
        coldest = touches[block]
        for count in range(1, limit):
            if not (block := needs[block]) or touches[block] > coldest:
                return count
        return limit

    def _park(self, block: int) -> None:
        self._parked[self._tenants.of(block).number].set(block, self._catalog.touches[block])
