"""Giving up the last copies of blocks, each only after those that need it."""

from collections.abc import Callable, Container, Generator
from contextlib import closing
from itertools import chain

from kvcached.core.eviction.victims import Predicate
from kvcached.core.states import DiskMove, RamState
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import UNRESERVED, Claim, Tenant
from kvcached.stats import Loss
from kvcached.wire.table import IN_RAM, IN_SSD

MAX_DEPENDANTS = 1024
"""A block that more need than this stays until they have gone."""
TRIM_SLACK = 0.01
"""Trimming a little past the SSD's cap lets the next writes start with no wait for a deletion."""


def drop_from_ram(
    store: Store,
    now: float,
    wanted_bytes: Callable[[], float],
    keep: Container[int] = (),
    *,
    least_bytes: Callable[[], float] = lambda: 0,
    broken_only: bool = False,
    claim: Claim = UNRESERVED,
) -> Generator[int, None, None]:
    """Evict victims, except `keep`, a few at a time, and yield how many each time.

    None goes until enough are found to make `least_bytes`, because fewer would be of no use.
    While the SSD is in service, the victims that it should get a chance to save go last: those
    that its blocks need, those that were used again, and those of callers that it has neglected.
    """
    victims, priority, catalog = store.ram_victims, store.priority, store.catalog
    is_pinned, slots = store.arena.is_pinned, catalog.pages

    def is_in_use(block: int) -> bool:
        return block in keep or is_pinned(slots[block])

    def is_spared(leaf: int) -> bool:
        if is_in_use(leaf) or (below := dependants(store, leaf, keep)) is None:
            return True
        return bool(below) and not claim.only and _is_reserved_on_ssd(store, below)

    def is_deferred(leaf: int) -> bool:
        if catalog.tiers[leaf] & IN_SSD:
            return False
        if priority.is_underserved(leaf):
            priority.note_neglect(now)
            return True
        return catalog.is_needed(leaf) or priority.is_favoured(leaf)

    def ends_tail(block: int) -> bool:
        return is_in_use(block) or priority.is_favoured(block)

    store.settle(now)
    deferred: Predicate | None = is_deferred if store.can_spill else None
    cause = Loss.TENANT_LIMIT if claim.only else None
    choices = victims.choices(now, is_spared, deferred, broken_only=broken_only, claim=claim)
    with closing(choices):
        found: list[list[int]] = []
        found_bytes, ends = 0, ends_tail if deferred else is_in_use
        for choice in choices:
            tails = victims.tails(choice, max(1, wanted_bytes() - found_bytes), ends)
            found_bytes += sum(map(catalog.bytes_of, tails))
            if found_bytes < least_bytes():
                victims.discard([*chain(*tails)], now)
                found += tails
                continue
            victims.add([*chain(*found)], now)
            yield sum(drop_tail(store, tail, now, keep, cause) for tail in found + tails)
            found, found_bytes = [], 0
        victims.add([*chain(*found)], now)


def _is_reserved_on_ssd(store: Store, run: list[int]) -> bool:
    if not store.tenants.is_on:
        return False
    saved = [block for block in run if store.catalog.tiers[block] & IN_SSD]
    owners = (tenant for tenant, _ in store.tenants.split(saved))
    return any(0 < tenant.ssd.held <= tenant.ssd.reserved for tenant in owners)


def drop_tail(
    store: Store, tail: list[int], now: float, keep: Container[int] = (), cause: Loss | None = None
) -> int:
    """Evict one of `Victims.tails` from RAM after its dependants, and count the blocks."""
    # It may have gone already, as a dependant of another.
    if tail[0] not in store.ram_victims or (below := dependants(store, tail[0], keep)) is None:
        return 0
    if below:
        store.remove(below[::-1], now, Loss.BROKEN_CHAIN)
    store.evict(tail, now, cause)
    return len(below) + len(tail)


def dependants(store: Store, block: int, keep: Container[int] = ()) -> list[int] | None:
    """The blocks that evicting `block` from RAM would leave useless. None if one must stay."""
    catalog, states = store.catalog, store.ram_states
    if not catalog.is_needed(block) or catalog.tiers[block] & IN_SSD:
        return []
    if store.broken.is_broken[block] or store.may_gain_copies:
        return []
    if store.peer_holds(catalog.address(block)):
        return []
    found = [block]
    for parent in found:
        for child in filter(catalog.needs.__getitem__, catalog.children(parent)):
            pins = store.arena.pins(catalog.pages[child]) if catalog.tiers[child] & IN_RAM else 0
            # A write's own pin does not count, or a stalled disk would hold all of RAM.
            is_read = states[child] == RamState.LOADING or pins > store.is_writing(child)
            if is_read or child in keep or store.is_retained(child) or len(found) > MAX_DEPENDANTS:
                return None
            found.append(child)
    return found[1:]


def trim_ssd(
    store: Store, now: float, wanted_bytes: float, max_blocks: int, *, only: Tenant | None = None
) -> int:
    """Evict a few victims from the SSD, and count them. None goes that a block in RAM needs.

    With `only`, they are that tenant's, for its limit.
    """
    evicted = _trim(store, now, wanted_bytes, max_blocks, Claim(only))
    is_overfull = (
        store.ssd_bytes > store.ssd_cap_bytes or store.ssd_blocks > store.limits.ssd_blocks
    )
    if evicted or only or not (is_overfull and store.tenants.is_on):
        return evicted
    # The cap comes before reservations, which others' retained blocks may leave no room for.
    wanted_bytes = min(wanted_bytes, max(1, store.ssd_bytes - store.ssd_cap_bytes))
    return _trim(store, now, wanted_bytes, max_blocks, Claim(ignores_reservations=True))


def _trim(store: Store, now: float, wanted_bytes: float, max_blocks: int, claim: Claim) -> int:
    cause = Loss.TENANT_LIMIT if claim.only else Loss.SSD_FULL
    victims, catalog = store.ssd_victims, store.catalog
    evicted, target_bytes = 0, store.ssd_bytes - wanted_bytes

    def is_spared(leaf: int) -> bool:
        if catalog.tiers[leaf] & IN_RAM:
            # It would only be written again. A large SSD remembers what it has turned away.
            return store.ram_states[leaf] == RamState.STANDBY and not store.has_large_ssd
        return not store.broken.is_broken[leaf] and catalog.is_needed(leaf)

    store.settle(now)
    with closing(victims.choices(now, is_spared, claim=claim)) as choices:
        for choice in choices:
            size = catalog.sizes[choice]
            # `tails` counts in pages of RAM, and a file also has a header.
            files = (store.ssd_bytes - target_bytes) / store.footprint(size)
            wanted = files * catalog.bytes_of([choice])
            for tail in victims.tails(choice, wanted, lambda _: False, max_blocks - evicted):
                if not is_spared(tail[0]):
                    evicted += len(tail)
                    store.remove_from_ssd(tail, now, DiskMove.EVICT, cause)
            if store.ssd_bytes <= target_bytes or evicted >= max_blocks:
                break
    return evicted
