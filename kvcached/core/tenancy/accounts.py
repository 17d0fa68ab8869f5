"""Whose each block is, and how much of each tier every configured tenant holds and may hold."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import attrs

from kvcached.address import Scope
from kvcached.block import Tier
from kvcached.core.catalog import Catalog
from kvcached.core.flat import MAX_SIBLINGS, integers, scatter

MAX_RESERVED_RAM = 0.9
"""Reads from lower tiers pass through RAM, so not all of it can be promised."""

Quotas = Mapping[str, tuple[float, float]]
"""Each tenant's `reserved` and `limit`, as fractions of a tier."""


@attrs.define
class Share:
    """One tenant's part of one tier, in bytes."""

    reserved: int = 0
    limit: float = math.inf
    held: int = 0
    coming: int = 0
    """In RAM its puts' reservations, and on the SSD its writes in flight."""

    @property
    def room(self) -> float:
        return self.limit - self.held - self.coming


@attrs.define(eq=False)
class Tenant:
    """Number 0 stands for guests and all tenants that are not configured, and keeps no accounts."""

    number: int
    ram: Share = attrs.field(factory=Share)
    ssd: Share = attrs.field(factory=Share)
    promised_ssd_bytes: float = 0
    """Its reservation on an SSD that has all of its room."""
    staying_bytes: int = 0
    """The part of its RAM that has not been chosen to leave."""
    writing_bytes: int = 0
    evicted_bytes: int = 0
    """Of its blocks that lost their last copy for lack of room."""
    refused_bytes: int = 0
    """Of the blocks that its puts did not store, because of its limit."""
    writes_resume_at: float = -math.inf
    """The SSD has refused its coldest block, so writing ahead passes it over until then."""

    def surplus(self, tier: Tier) -> float:
        """How much of it may be chosen to make room for others."""
        share = self.ram if tier is Tier.RAM else self.ssd
        if not share.reserved:
            return math.inf
        size = self.staying_bytes if tier is Tier.RAM else share.held + share.coming
        return size - share.reserved


class Claim(NamedTuple):
    """Whose blocks an eviction may take. By default, all that no reservation covers."""

    only: Tenant | None = None
    """It is at its limit, and gives up its own."""
    spares: Callable[[Tenant], bool] = lambda tenant: False
    ignores_reservations: bool = False

    def covers(self, tenant: Tenant, tier: Tier) -> bool:
        if self.only:
            return tenant is self.only
        return self.ignores_reservations or (tenant.surplus(tier) > 0 and not self.spares(tenant))


UNRESERVED = Claim()


class Tenants:
    """The store keeps these accounts while `is_on`, and otherwise spends nothing on them."""

    def __init__(self, catalog: Catalog, footprint_of: Callable[[Sequence[int]], int]) -> None:
        self._catalog = catalog
        self._footprint_of = footprint_of
        self._owners = integers("B", catalog.capacity)
        self._reservations: dict[int, tuple[Tenant, int]] = {}
        """By their slots."""
        self.nobody = Tenant(0)
        self.by_number = {0: self.nobody}
        """With those that have left the config, until their blocks have been handed over."""
        self.by_name: dict[str, Tenant] = {}
        self.limited: list[Tenant] = []
        self.is_on = False
        self._ssd_scale = 1.0
        self.on_growth: Callable[[Tenant], None] = lambda tenant: None
        """Hears of each tenant that has taken more RAM."""

    def configure(
        self, quotas: Quotas, ram_bytes: float, ssd_bytes: float, watermark: float
    ) -> None:
        """Only `Handover` calls this, because blocks may change hands."""
        promised = sum(reserved for reserved, _ in quotas.values())
        scale = min(1.0, min(watermark, MAX_RESERVED_RAM) / (promised or 1))
        for name in self.by_name.keys() - quotas.keys():
            gone = self.by_name.pop(name)
            for share in (gone.ram, gone.ssd):
                share.reserved, share.limit = 0, math.inf
        for name, (reserved, limit) in quotas.items():
            if not (tenant := self.by_name.get(name)):
                number = min(set(range(MAX_SIBLINGS)) - self.by_number.keys())
                tenant = self.by_name[name] = self.by_number[number] = Tenant(number)
            tenant.ram.reserved = int(reserved * scale * ram_bytes)
            tenant.promised_ssd_bytes = reserved * ssd_bytes
            tenant.ram.limit = int(limit * ram_bytes) if limit < 1 else math.inf
            tenant.ssd.limit = int(limit * ssd_bytes) if limit < 1 else math.inf
        self.limited = [each for each in self.by_name.values() if each.ram.limit < math.inf]
        self.is_on = len(self.by_number) > 1
        self.scale_ssd(self._ssd_scale)

    def scale_ssd(self, scale: float) -> None:
        """The SSD has only this part of its room, so reservations shrink with it."""
        self._ssd_scale = scale
        for tenant in self.by_name.values():
            tenant.ssd.reserved = int(scale * tenant.promised_ssd_bytes)

    def forget_departed(self) -> None:
        """Those that have left the config own no block any more."""
        self.by_number = {each.number: each for each in (self.nobody, *self.by_name.values())}
        self.is_on = bool(self.by_name)

    def named_by(self, scope: Scope) -> Tenant:
        return self.by_name.get(scope.fields.get("tenant", ""), self.nobody)

    def of(self, block: int) -> Tenant:
        return self.by_number[self._owners[block]]

    def split(self, run: Sequence[int]) -> list[tuple[Tenant, Sequence[int]]]:
        """The run in stretches that each have one owner."""
        if not self.is_on:
            return [(self.nobody, run)]
        stretches = groupby(run, self._owners.__getitem__)
        return [(self.by_number[number], list(part)) for number, part in stretches]

    def assign(self, run: Sequence[int]) -> None:
        """Give blocks that are in no account to the tenants that their scopes name."""
        catalog = self._catalog
        for number, alike in groupby(run, catalog.scope_numbers.__getitem__):
            blocks = list(alike)
            owner = self.named_by(catalog.scopes[number])
            scatter(self._owners, blocks, [owner.number] * len(blocks))

    def disown(self, run: Sequence[int]) -> None:
        scatter(self._owners, run, [0] * len(run))

    def count_ram(self, run: Sequence[int], sign: int) -> None:
        for tenant, part in self._accounted(run):
            tenant.ram.held += sign * self._catalog.bytes_of(part)
            if sign > 0:
                self.on_growth(tenant)

    def count_staying(self, run: Sequence[int], sign: int) -> None:
        for tenant, part in self._accounted(run):
            tenant.staying_bytes += sign * self._catalog.bytes_of(part)

    def count_ssd(self, run: Sequence[int], sign: int) -> None:
        for tenant, part in self._accounted(run):
            tenant.ssd.held += sign * self._footprint_of(part)

    def count_writes(self, run: Sequence[int], sign: int) -> None:
        for tenant, part in self._accounted(run):
            tenant.writing_bytes += sign * self._catalog.bytes_of(part)
            tenant.ssd.coming += sign * self._footprint_of(part)

    def count_evicted(self, run: Sequence[int]) -> None:
        for tenant, part in self._accounted(run):
            tenant.evicted_bytes += self._catalog.bytes_of(part)

    def begin_reservations(self, tenant: Tenant, slots: Sequence[int], slot_bytes: int) -> None:
        self._reservations.update(dict.fromkeys(slots, (tenant, slot_bytes)))
        tenant.ram.coming += slot_bytes * len(slots)

    def end_reservations(self, slots: Sequence[int]) -> None:
        """These slots have got their blocks, or are free."""
        for slot in filter(self._reservations.__contains__, slots) if self._reservations else ():
            tenant, size = self._reservations.pop(slot)
            tenant.ram.coming -= size

    def report(self, ram_bytes: int, ssd_bytes: int) -> dict[str, dict[str, int]]:
        """`Stats.tenants`, given the sizes of the tiers."""
        return {
            name: {
                "ram_used_bytes": tenant.ram.held,
                "ram_reserved_bytes": tenant.ram.reserved,
                "ram_limit_bytes": int(min(tenant.ram.limit, ram_bytes)),
                "ssd_used_bytes": tenant.ssd.held,
                "ssd_reserved_bytes": tenant.ssd.reserved,
                "ssd_limit_bytes": int(min(tenant.ssd.limit, ssd_bytes)),
                "evicted_bytes": tenant.evicted_bytes,
                "refused_bytes": tenant.refused_bytes,
            }
            for name, tenant in sorted(self.by_name.items())
        }

    def _accounted(self, run: Sequence[int]) -> Iterator[tuple[Tenant, Sequence[int]]]:
        return (each for each in self.split(run) if each[0].number)
