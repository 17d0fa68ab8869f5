"""The invariants of tenants and of guests, judged by the ledger's own account of the blocks."""

import math
from collections.abc import Iterator, Sequence

from kvcached.block import padded
from kvcached.core.states import RamState
from kvcached.core.tenancy.accounts import Share, Tenant
from kvcached.stats import Loss
from kvcached.testing._machine.blocks import BY_ADDRESS, Block
from kvcached.testing._machine.node import Node
from kvcached.wire.table import IN_RAM, IN_SSD

_LEAVING = (RamState.SPILLING, RamState.STANDBY)


class Shares:
    """It lasts for one run of the node."""

    def __init__(self, node: Node, tiers: dict[Block, int]) -> None:
        self._node = node
        self._tiers = tiers
        self.guests: set[Block] = set()
        self.under_ssd_limit: set[str] = set()
        """The tenants that were so at the last check, with their writes in flight."""
        node.store.guests.listeners.append(self._notice_adoption)

    def tenant_of(self, block: Block) -> Tenant | None:
        return None if block in self.guests else self._node.store.tenants.by_name.get(block.tenant)

    def blocks_of(self, tenant: Tenant, tier: int) -> set[Block]:
        return {
            b for b, tiers in self._tiers.items() if tiers & tier and self.tenant_of(b) is tenant
        }

    def held(self, tenant: Tenant, tier: int) -> int:
        measure = padded if tier == IN_RAM else self._node.store.footprint
        return sum(measure(block.size) for block in self.blocks_of(tenant, tier))

    def reserved_in_ram(self) -> set[Block]:
        """The blocks of the tenants that are within their reservations."""
        tenants = self._node.store.tenants.by_name.values()
        within = (each for each in tenants if self.held(each, IN_RAM) <= each.ram.reserved)
        return {block for tenant in within for block in self.blocks_of(tenant, IN_RAM)}

    def evictable_guests(self, keep: set[Block]) -> set[Block]:
        store, parents = self._node.store, {block.parent for block in self._tiers}
        return {b for b in self.guests - keep - parents if not store.is_pinned(self._entry(b))}

    def judge_eviction(self, block: Block, tier: int, cause: Loss) -> Iterator[str]:
        """A usable block, which the ledger still lists, is losing its last copy for room."""
        tenant = self.tenant_of(block)
        if cause is Loss.TENANT_LIMIT:
            if not tenant or _share(tenant, tier).limit == math.inf:
                yield f"{block} went for a limit, and has none"
        elif tenant:
            coming = tenant.ssd.coming if tier == IN_SSD else 0
            if self.held(tenant, tier) + coming <= _share(tenant, tier).reserved:
                yield f"{block} was evicted from within its tenant's reservation"

    def check(self, reserved_bytes: dict[str, int]) -> None:
        """`reserved_bytes` is what each tenant's puts have reserved."""
        self._check_guests()
        store, was_under, self.under_ssd_limit = self._node.store, self.under_ssd_limit, set()
        for name, tenant in store.tenants.by_name.items():
            in_ram = self.blocks_of(tenant, IN_RAM)
            staying = [b for b in in_ram if store.ram_states[self._entry(b)] not in _LEAVING]
            writing = [b for b in in_ram if store.is_writing(self._entry(b))]
            counted = {
                "RAM": (tenant.ram.held, self.held(tenant, IN_RAM)),
                "SSD": (tenant.ssd.held, self.held(tenant, IN_SSD)),
                "staying bytes": (tenant.staying_bytes, _bytes(staying)),
                "writes": (tenant.writing_bytes, _bytes(writing)),
                "files to come": (tenant.ssd.coming, sum(store.footprint(b.size) for b in writing)),
            }
            for what, (theirs, ours) in counted.items():
                assert theirs == ours, f"the tenant {name} has {ours} of {what}, not {theirs}"
            saved = {self._block(entry) for entry in store.saved.of(tenant)}
            assert saved == in_ram & self.blocks_of(tenant, IN_SSD), "a saved block is misfiled"
            # A reservation may be older than its tenant's place in the config.
            assert 0 <= tenant.ram.coming <= reserved_bytes.get(name, 0), "a reservation leaked"
            if not self._node.is_ssd_away:
                is_under = tenant.ssd.held <= tenant.ssd.limit
                assert is_under or name not in was_under, f"{name} went over its limit on the SSD"
                if tenant.ssd.room >= 0:
                    self.under_ssd_limit.add(name)

    def _check_guests(self) -> None:
        store = self._node.store
        entries = set(map(self._entry, self.guests))
        listed = {e for e in range(1, store.catalog.end) if store.ram_states[e] == RamState.GUEST}
        assert entries == listed, "a guest was written or kept, and never adopted"
        assert all(self._tiers[block] == IN_RAM for block in self.guests), "a guest is on the SSD"
        assert store.guests.bytes == _bytes(list(self.guests)), "the guests are miscounted"
        assert store.guests.unplaced <= entries, "an unplaced block is no guest"

    def _entry(self, block: Block) -> int:
        return self._node.store.catalog.find(*block.address)

    def _block(self, entry: int) -> Block:
        return BY_ADDRESS[self._node.store.catalog.address(entry)]

    def _notice_adoption(self, run: Sequence[int], is_lodged: bool) -> None:
        self.guests.difference_update(map(self._block, run))


def _share(tenant: Tenant, tier: int) -> Share:
    return tenant.ram if tier == IN_RAM else tenant.ssd


def _bytes(blocks: list[Block]) -> int:
    return sum(padded(block.size) for block in blocks)
