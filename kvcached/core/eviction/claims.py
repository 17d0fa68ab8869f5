"""Whose unsaved blocks a put or a read may drop for its room."""

from collections.abc import Iterator

from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import UNRESERVED, Claim, Tenant


def awaits_ssd(store: Store, tenant: Tenant) -> bool:
    """Whether all that it holds fits its two reservations, once the SSD has written its part."""
    ram, ssd = tenant.ram, tenant.ssd
    if not (store.can_spill and ssd.reserved):
        return False
    unsaved = ram.held - store.saved.of(tenant).bytes
    return ssd.held + max(0, unsaved - ram.reserved) <= ssd.reserved


def claims_of(store: Store, taker: Tenant | None, size: int) -> Iterator[Claim]:
    """In the order in which to try them, for a slot of `size` bytes.

    A flood that outruns the disk thus drops its own blocks. But RAM that is reserved for the taker
    is its own, and no other tenant may wait for the disk in it.
    """
    if not store.tenants.is_on:
        yield UNRESERVED
        return
    yield Claim(spares=lambda tenant: tenant is not taker and awaits_ssd(store, tenant))
    if taker and taker.ram.held + taker.ram.coming + size <= taker.ram.reserved:
        yield UNRESERVED
