"""Whose unsaved blocks a put or a read may drop for its room."""

from collections.abc import Iterator

from kvcached.block import Tier
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import UNRESERVED, Claim, Tenant


def awaits_ssd(store: Store, tenant: Tenant) -> bool:
    """Whether all that it holds fits its two reservations, once the SSD has written its part."""
    ram, ssd = tenant.ram, tenant.ssd
    if not (store.can_spill and ssd.reserved):
        return False
    unsaved = ram.held - store.saved.of(tenant).bytes
    return ssd.held + max(0, unsaved - ram.reserved) <= ssd.reserved


def awaiting_tenants(store: Store) -> list[Tenant]:
    """Those that keep a surplus in RAM only because it `awaits_ssd`, the smallest first."""
    waiting = (each for each in store.tenants.by_name.values() if awaits_ssd(store, each))
    surpluses = {each: each.surplus(Tier.RAM) for each in waiting}
    return sorted((each for each in surpluses if surpluses[each] > 0), key=surpluses.__getitem__)


def claims_of(store: Store, taker: Tenant | None, size: int) -> Iterator[Claim]:
    """In the order in which to try them, for a slot of `size` bytes.

    A tenant that `awaits_ssd` loses blocks only to its own puts, and only if nobody else can give
    way. But no other tenant may wait for the disk in RAM that is reserved for the taker.
    """
    if not store.tenants.is_on:
        yield UNRESERVED
        return
    yield Claim(spares=lambda tenant: awaits_ssd(store, tenant))
    if taker and taker.ram.held + taker.ram.coming + size <= taker.ram.reserved:
        yield UNRESERVED
    elif taker and awaits_ssd(store, taker):
        yield Claim(spares=lambda tenant: tenant is not taker and awaits_ssd(store, tenant))
