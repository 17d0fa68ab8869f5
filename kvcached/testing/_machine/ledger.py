"""An account of the node that is kept apart from it, and the invariants that hold between steps."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

import attrs
import trio

from kvcached.abc import Tier, checksum
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.eviction.broken import PARENT_WAIT_SECONDS
from kvcached.core.states import RamState
from kvcached.stats import Loss
from kvcached.testing._machine.blocks import BY_ADDRESS, Block
from kvcached.testing._machine.node import Node
from kvcached.testing._machine.shares import Shares
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

TIER_BITS = {Tier.RAM: IN_RAM, Tier.SSD: IN_SSD}
# Ages pass through nanoseconds of wall time at a restart.
_CLOCK_ERROR = 1e-3
_FOR_ROOM = {IN_RAM: (Loss.RAM_FULL, Loss.SSD_TOO_SLOW), IN_SSD: (Loss.SSD_FULL,)}
_UNCOUNTED = (Loss.BROKEN_CHAIN, Loss.GUEST)


@attrs.frozen
class Hold:
    """A pinned slot: a reader's, or a reservation."""

    block: Block
    slot: int
    clears: int
    is_reservation: bool = False


@attrs.frozen
class Departure:
    block: Block
    tier: int
    was_last_copy: bool
    is_cleared: bool
    may_be_expired: bool
    ssd_may_be_full: bool
    may_be_set_aside: bool
    was_guest: bool
    cause: Loss | None
    """As the store gave it, for a last copy."""


class Ledger:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.clears: Counter[str] = Counter()
        self.holds: list[Hold] = []
        self.tiers: dict[Block, int] = {}
        self.departures: list[Departure] = []
        """Those since the last `check`."""
        self.on_gpu: set[Block] = set()
        self.in_use: set[Block] = set()
        """Those of the put or the read under way, with their ancestors."""
        self._causes: dict[int, Loss] = {}
        self._came_at: dict[Block, float] = {}
        self._faults: list[str] = []
        # When each block was last used lies between these two.
        self.used_since: dict[Block, float] = defaultdict(lambda: -math.inf)
        self.unused_since: dict[Block, float] = defaultdict(lambda: -math.inf)

    def attach(self) -> None:
        """Follow a node that has just started."""
        store = self._node.store
        self.tiers = self._contents()
        self.shares = Shares(self._node, self.tiers)
        self.holds, self.departures, self.on_gpu = [], [], set()
        self._counted = attrs.evolve(store.counters)
        self._causes, self._came_at = {}, {}
        store.loss_listeners.append(
            lambda run, cause, _: self._causes.update(dict.fromkeys(run, cause))
        )
        store.listeners.append(self._observe)

    def payload(self, block: Block) -> bytes:
        return block.payload(self.clears[block.scope.model])

    def held_in(self, tier: int) -> set[Block]:
        return {block for block, tiers in self.tiers.items() if tiers & tier}

    def note_use(self, blocks: Iterable[Block], when: float) -> None:
        for used in blocks:
            for block in used.lineage():
                if block not in self.tiers:
                    break
                self.used_since[block] = max(when, self.used_since[block])

    def note_possible_use(self, run: Sequence[Block], when: float) -> None:
        for block in run[-1].lineage():
            self.unused_since[block] = when

    def may_be_expired(self, block: Block) -> bool:
        ttl = self._node.config.ttl_seconds
        return ttl > 0 and self.used_since[block] + ttl <= trio.current_time() + _CLOCK_ERROR

    def is_expired(self, block: Block) -> bool:
        ttl = self._node.config.ttl_seconds
        return ttl > 0 and self.unused_since[block] + ttl < trio.current_time() - _CLOCK_ERROR

    def is_colder(self, block: Block, than: Block) -> bool:
        return self.unused_since[block] + _CLOCK_ERROR < self.used_since[than]

    def leaves(self, tier: Tier) -> set[Block]:
        held = self.held_in(TIER_BITS[tier])
        if tier is Tier.RAM:
            held = {block for block in held if self._ram_state(block) != RamState.STANDBY}
            held -= self.shares.guests
        return held - {block.parent for block in held}

    def orphan_above(self, block: Block) -> Block | None:
        """The block, or the nearest of its ancestors, whose parent is absent."""
        while block.parent in self.tiers:
            block = block.parent
        return block if block.parent and block.parent not in self.on_gpu else None

    def needed_by_pins(self) -> set[Block]:
        """The unsaved blocks in RAM that a block which is pinned or being read needs."""
        store, needed = self._node.store, set[Block]()
        for block, tiers in self.tiers.items():
            is_pinned = tiers & IN_RAM and store.is_pinned(store.catalog.find(*block.address))
            if is_pinned or self._ram_state(block) == RamState.LOADING:
                needed.update(takewhile(self.tiers.__contains__, block.lineage()))
        return {block for block in needed if self.tiers[block] == IN_RAM}

    def check(self) -> None:
        faults, self._faults = self._faults, []
        assert not faults, faults[0]
        assert self.tiers == self._contents(), "a block came or went unannounced"
        self._check_bytes()
        self._check_holds()
        self._check_counters()
        self._check_usable_bytes()
        self._check_departures()
        reserved: Counter[str] = Counter()
        for hold in self.holds:
            reserved[hold.block.tenant] += padded(hold.block.size) * hold.is_reservation
        self.shares.check(reserved)

    def _contents(self) -> dict[Block, int]:
        catalog = self._node.store.catalog
        return {
            BY_ADDRESS[catalog.address(entry)]: catalog.tiers[entry] & STORED
            for entry in range(1, catalog.end)
            if catalog.tiers[entry] & STORED
        }

    def _observe(self, entry: int, before: int, after: int) -> None:
        store = self._node.store
        block = BY_ADDRESS[store.catalog.address(entry)]
        cause = self._causes.pop(entry) if before & STORED and not after & STORED else None
        is_for_room = cause in (*_FOR_ROOM[IN_RAM], *_FOR_ROOM[IN_SSD], Loss.TENANT_LIMIT)
        if cause and is_for_room and not self.orphan_above(block):
            self._faults += self.shares.judge_eviction(block, before & STORED, cause)
        self.tiers[block] = after & STORED
        if after & STORED and not before & STORED:
            self._came_at[block] = trio.current_time()
        if lost := before & ~after & STORED:
            if (is_for_room or cause is Loss.GUEST) and not self.orphan_above(block):
                self._judge_eviction(block, lost, cause)
            # Whatever RAM holds may be on its way to the SSD, in pages of any footprint.
            coming = store.arena.used_bytes // PAGE_BYTES * store.footprint(PAGE_BYTES)
            needed = store.ssd_bytes + store.footprint(block.size) + coming
            is_near_limit = False
            if tenant := self.shares.tenant_of(block):
                own = self.shares.held(tenant, IN_SSD) + store.footprint(block.size)
                is_near_limit = own + tenant.ssd.coming > tenant.ssd.limit
            self.departures.append(
                Departure(
                    block,
                    lost,
                    was_last_copy=not after & STORED,
                    is_cleared=store.catalog.checksums[entry] != checksum(self.payload(block)),
                    may_be_expired=self.may_be_expired(block),
                    ssd_may_be_full=needed > 0.95 * store.ssd_cap_bytes or is_near_limit,
                    may_be_set_aside=lost == IN_SSD and self._node.is_ssd_away,
                    was_guest=block in self.shares.guests,
                    cause=cause,
                )
            )
        if after & ~before & IN_RAM:  # a promotion is a use, however long after its read it lands
            for used in block.lineage():
                self.unused_since[used] = max(self.unused_since[used], trio.current_time())
        if not after & STORED:
            del self.tiers[block]
            self.shares.guests.discard(block)
            self.used_since.pop(block, None)

    def _ram_state(self, block: Block) -> int:
        store = self._node.store
        return store.ram_states[store.catalog.find(*block.address)]

    def _is_surely_useless(self, block: Block) -> bool:
        orphan = self.orphan_above(block)
        waited = trio.current_time() - self._came_at.get(orphan or block, -math.inf)
        return orphan is not None and waited > PARENT_WAIT_SECONDS

    def _judge_eviction(self, block: Block, tier: int, cause: Loss | None) -> None:
        """A usable block is losing its last copy for the sake of room."""
        store = self._node.store
        # While a drive is away it may hold the block, so the guests below it may be of use yet.
        held = self.tiers.keys() - (self.shares.guests if store.may_gain_copies else ())
        if children := [other for other in held if other.parent is block]:
            self._faults.append(f"evicting {block} cut a hole above {children}")
        if cause not in _FOR_ROOM[tier] or block in self.shares.guests:
            return
        spared = self.in_use | self.shares.guests
        for other, tiers in self.tiers.items():
            if tiers == tier and other not in spared and self._is_surely_useless(other):  # noqa: SIM102
                if tier == IN_SSD or not store.is_pinned(store.catalog.find(*other.address)):
                    self._faults.append(f"{block} was evicted, and the useless {other} was kept")

    def _check_usable_bytes(self) -> None:
        store = self._node.store
        while not store.broken.settle(trio.current_time()):
            pass
        stats = self._node.tiers.stats()
        held, least, most = (
            sum(padded(block.size) for block in self.tiers if not is_left_out(block))
            for is_left_out in (lambda _: False, self.orphan_above, self._is_surely_useless)
        )
        assert stats.held_bytes == held, "the bytes held are miscounted"
        assert least <= stats.usable_bytes <= most, "the usable bytes are miscounted"

    def _check_bytes(self) -> None:
        catalog, arena = self._node.store.catalog, self._node.store.arena
        for block, tiers in self.tiers.items():
            entry, payload = catalog.find(*block.address), self.payload(block)
            assert catalog.checksums[entry] == checksum(payload), f"cleared, but {block} is here"
            if tiers & IN_RAM:
                stored = bytes(arena.view(catalog.pages[entry])[: block.size])
                assert stored == payload, f"RAM holds the wrong bytes for {block}"

    def _check_holds(self) -> None:
        store = self._node.store
        for hold in self.holds:
            block = hold.block
            stored = bytes(store.arena.view(hold.slot)[: block.size])
            assert stored == block.payload(hold.clears), f"the pinned bytes of {block} changed"
            if not hold.is_reservation and hold.clears == self.clears[block.scope.model]:
                assert self.tiers.get(block, 0) & IN_RAM, f"pinned, but {block} left RAM"

    def _check_counters(self) -> None:
        node, disk = self._node, self._node.disk
        stats, in_ram, on_ssd = node.tiers.stats(), self.held_in(IN_RAM), self.held_in(IN_SSD)
        counts = stats.hot_blocks, stats.warm_blocks, stats.cold_blocks
        assert counts == (len(self.on_gpu), len(in_ram), len(on_ssd)), "the counts are wrong"
        assert stats.ssd_used_bytes == sum(disk.footprint(block.size) for block in on_ssd)
        assert stats.ram_used_bytes <= node.config.ram_bytes, "RAM is over its cap"
        if node.config.ssd_bytes:
            assert disk.used_bytes <= node.config.ssd_bytes, "the SSD is over its cap"
        if not node.is_at_rest:
            return
        catalog = node.store.catalog
        pinned = {hold.slot: padded(hold.block.size) for hold in self.holds}
        assert node.store.arena.pinned_bytes == sum(pinned.values()), "a pin leaked"
        slots = {catalog.pages[catalog.find(*b.address)]: padded(b.size) for b in in_ram} | pinned
        assert stats.ram_used_bytes == sum(slots.values()), "RAM's use is not that of its blocks"
        if node.config.ssd_bytes and not node.is_ssd_away:
            copies = sorted(address for address, _ in disk.copies)
            assert copies == sorted(b.address for b in on_ssd), "the disk holds other blocks"

    def _check_departures(self) -> None:
        now, then = attrs.evolve(self._node.store.counters), self._counted
        departures, self.departures, self._counted = self.departures, [], now

        def check_counted(count: int, gone: list[Departure], what: str) -> None:
            owed = [
                each.block
                for each in gone
                if not (each.is_cleared or each.may_be_set_aside or each.cause in _UNCOUNTED)
            ]
            assert len(owed) <= count <= len(gone), f"{owed} {what}, but {count} were counted"

        dropped = [gone for gone in departures if gone.tier == IN_RAM and gone.was_last_copy]
        check_counted(now.dropped - then.dropped, dropped, "were dropped")
        from_ssd = [gone for gone in departures if gone.tier == IN_SSD]
        expired, failed = now.expired - then.expired, now.read_failures - then.read_failures
        evicted = now.ssd_evictions - then.ssd_evictions
        check_counted(expired + failed + evicted, from_ssd, "left the SSD")
        names, harmed = [gone.block for gone in from_ssd], self._node.disk.harmed
        assert expired <= sum(gone.may_be_expired for gone in from_ssd), f"{names} expired early"
        early = [g.block for g in departures if g.cause is Loss.EXPIRED and not g.may_be_expired]
        assert not early, f"{early} expired early"
        assert evicted <= sum(gone.ssd_may_be_full for gone in from_ssd), (
            f"{names} were evicted from an SSD with room"
        )
        assert failed <= sum(block.address in harmed for block in names), (
            f"the SSD lost or damaged one of {names}, with no fault injected"
        )
