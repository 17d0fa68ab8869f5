"""What a store holds, and the accounts that every transition keeps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from kvcached.abc import Policy, PolicySettings, Use
from kvcached.address import Address, Scope
from kvcached.block import LARGE_SSD_TO_RAM, Tier, padded
from kvcached.core.catalog import Catalog, Times
from kvcached.core.eviction.broken import BrokenChains
from kvcached.core.eviction.priority import WritePriority
from kvcached.core.eviction.saved import SavedBlocks
from kvcached.core.eviction.victims import Victims
from kvcached.core.expected import Expected
from kvcached.core.flat import blank, integers
from kvcached.core.garbage import Garbage
from kvcached.core.guests import Guests
from kvcached.core.marks import ClearMarks
from kvcached.core.memory.arena import Arena, Carry
from kvcached.core.recency import Recency
from kvcached.core.states import (
    DISK_MOVES,
    RAM_MOVES,
    DiskState,
    RamState,
    StateColumn,
)
from kvcached.core.store.limits import Limits
from kvcached.core.tenancy.accounts import Tenants
from kvcached.stats import Counters, Loss
from kvcached.wire.record_columns import Records
from kvcached.wire.table import IN_GPU, STORED, nearest_tier

WRITING = (RamState.SAVING, RamState.SPILLING)
_FOR_ROOM = (Loss.RAM_FULL, Loss.SSD_TOO_SLOW, Loss.SSD_FULL, Loss.TENANT_LIMIT)

Listener = Callable[[int, int, int], None]
"""Hears of an entry and its tiers before and after a change, while the entry can still be read."""


class Holdings:
    """The state of a `Store`, the questions that it answers, and a block's first and last steps."""

    def __init__(
        self,
        limits: Limits,
        policy: Callable[[PolicySettings], Policy],
        *,
        policy_options: Mapping[str, object] | None = None,
        ram: memoryview | None = None,
        table: memoryview | None = None,
        footprint: Callable[[int], int] = padded,
        peer_holds: Callable[[Address], bool] = lambda address: False,
        carry: Carry | None = None,
    ) -> None:
        """`ram` and `table` default to private memory that costs nothing until it is written."""
        self.limits = limits
        layout = limits.layout
        self.catalog = Catalog(layout, blank(layout.total_bytes) if table is None else table)
        self.arena = Arena(blank(limits.ram_bytes) if ram is None else ram, self.catalog, carry)
        self.policy = policy(
            PolicySettings(self.catalog, limits.ram_bytes, limits.ssd_bytes, policy_options or {})
        )
        self.recency = Recency(self.catalog, limits.ssd_ttl_seconds)
        self._ram = StateColumn(RamState, RAM_MOVES, layout.capacity)
        self._disk = StateColumn(DiskState, DISK_MOVES, layout.capacity)
        self.ram_states = self._ram.states.toreadonly()
        self.broken = BrokenChains(self.catalog, self.is_absent, self._requeue)
        self.tenants = Tenants(self.catalog, self.footprint_of)
        shared = self.catalog, self.policy, self.broken.is_broken, self.tenants
        self.ram_victims = Victims(Tier.RAM, *shared, padded)
        self.ssd_victims = Victims(Tier.SSD, *shared, footprint)
        self.guests = Guests(self.catalog, self.broken.is_broken)
        self.saved = SavedBlocks(self.catalog, self.tenants)
        self.expected = Expected(self.catalog.sizes)
        self.priority = WritePriority(self.catalog)
        self.can_spill = limits.ssd_bytes > 0
        """False while the SSD is out of service."""
        self.may_gain_copies = False
        """True while a drive is being listed or is away, and so may hold any block unseen."""
        self._ssd_cap_bytes = limits.ssd_bytes
        self.marks = ClearMarks()
        self.counters = Counters()
        self.footprint = footprint
        self.garbage: defaultdict[int, Garbage] = defaultdict(Garbage)
        self.drive_bytes: Counter[int] = Counter()
        """Both by the number of the drive."""
        self._is_listing = False
        self.listeners: list[Listener] = []
        self.ssd_listeners: list[Callable[[Sequence[int], bool], None]] = []
        """They hear of blocks that have reached the SSD (true), or are leaving it."""
        self.fetch_listeners: list[Callable[[Sequence[int], Tier], None]] = []
        """They hear of blocks that came into RAM from a lower tier, and from which."""
        self.use_listeners: list[Callable[[Use, Sequence[int], int, float], None]] = []
        """They hear what `Policy.used` hears."""
        self.loss_listeners: list[Callable[[Sequence[int], Loss, float], None]] = []
        """They hear of blocks that are about to lose their last copy."""
        self.peer_holds = peer_holds
        self.gpu_blocks = self.ram_blocks = self.ssd_blocks = self.ssd_bytes = 0
        self.held_bytes = 0
        self.reclaimed_bytes = 0
        """What was asked for beyond RAM's free room, since RAM was last under its watermark."""
        self.writing_bytes = self.spilling_bytes = self.writing_footprint = 0
        """RAM in all writes and in those of victims, and what all will take on the SSD."""
        self._gpu_holders = integers("I", layout.capacity)

    def is_absent(self, entry: int) -> bool:
        """Whether no tier and no peer holds it."""
        return not self.catalog.tiers[entry] and not self.peer_holds(self.catalog.address(entry))

    def is_pinned(self, block: int) -> bool:
        """Whether the slot of a block in RAM is in use."""
        return self.arena.is_pinned(self.catalog.pages[block])

    def is_writing(self, block: int) -> bool:
        return self.ram_states[block] in WRITING

    def is_retained(self, block: int) -> bool:
        return self._disk.states[block] == DiskState.RETAINED

    @property
    def ssd_cap_bytes(self) -> int:
        """Under the limit while the SSD's file system has no more room."""
        return self._ssd_cap_bytes

    @ssd_cap_bytes.setter
    def ssd_cap_bytes(self, size: int) -> None:
        if size != self._ssd_cap_bytes:
            self._ssd_cap_bytes = size
            self.tenants.scale_ssd(size / max(1, self.limits.ssd_bytes))

    @property
    def has_large_ssd(self) -> bool:
        return self.ssd_cap_bytes > LARGE_SSD_TO_RAM * self.limits.ram_bytes

    def footprint_of(self, run: Sequence[int]) -> int:
        """What the blocks take on the SSD, or would."""
        sizes = list(map(self.catalog.sizes.__getitem__, run))
        is_uniform = sizes and sizes.count(sizes[0]) == len(sizes)
        return (
            len(sizes) * self.footprint(sizes[0]) if is_uniform else sum(map(self.footprint, sizes))
        )

    def settle(self, now: float) -> bool:
        """Spread uses up their chains and holes down them, for a bounded time. Says if done."""
        return self.recency.settle() & self.broken.settle(now)

    def locate(self, address: Address) -> tuple[Tier, int] | None:
        """The nearest local tier that holds an address, and its entry. It counts as no use."""
        catalog = self.catalog
        places = [
            (tier, entry)
            for entry in catalog.entries_of(address.digest)
            if catalog.covers(entry, address.layer) and (tier := nearest_tier(catalog.tiers[entry]))
        ]
        return min(places, default=None)

    def describe(
        self,
        address: Address,
        layers: int,
        size: int,
        checksum: int,
        parent: int,
        scope: Scope,
        first_put_ns: int,
        last_used: float,
    ) -> int:
        """Number a block that is not stored yet. The caller adds it to RAM or SSD at once."""
        catalog = self.catalog
        block = catalog.entry_at(*address)
        catalog.generations[block] += 1
        catalog.layer_counts[block], catalog.sizes[block] = layers, size
        catalog.generations[block] += 1
        catalog.checksums[block], catalog.first_puts[block] = checksum, first_put_ns
        catalog.scope_numbers[block] = catalog.scopes.acquire(scope)
        catalog.touches[block], catalog.tokens[block] = last_used, block + catalog.next_serial()
        if self.tenants.is_on:
            self.tenants.assign([block])
        if parent:
            catalog.adopt(parent, block)
        self.broken.note_arrival(block)
        self.held_bytes += padded(size)
        self.marks.observe(first_put_ns)
        return block

    def parent_entry(self, digest: bytes | None, layer: int) -> int:
        """The entry to pass to `describe` as the parent, made if need be."""
        if digest is None:
            return 0
        return self.catalog.find(digest, layer) or self.catalog.entry_at(digest, layer)

    def _describe_records(self, records: Records, last_uses: Times) -> list[int]:
        """`describe` for many, but for their parents: `Catalog.adopt_all` must follow."""
        run = self.catalog.enter_records(records, last_uses)
        if self.tenants.is_on:
            self.tenants.assign(run)
        self.held_bytes += self.catalog.bytes_of(run)
        self.marks.observe(int(records.rows["first_put_ns"].max()))
        return run

    def _remove(self, entry: int, tier: int) -> None:
        catalog = self.catalog
        before = catalog.tiers[entry]
        after = before & ~tier
        # A GPU's report changes no bytes, so it need not disturb a read of them.
        step = tier != IN_GPU
        catalog.generations[entry] += step
        catalog.tiers[entry] = after
        catalog.generations[entry] += step
        self._announce(entry, before)
        if before & STORED and not after & STORED:
            self.policy.forget(entry)
            catalog.scopes.release(catalog.scope_numbers[entry])
            catalog.disown(entry)
        if not after & STORED and catalog.first_children[entry]:
            self.broken.note_change(entry)
        elif not after:
            catalog.discard_if_unused(entry)

    def _lose(
        self, run: Sequence[int], now: float, cause: Loss, *, may_return: bool = False
    ) -> None:
        """Account for blocks whose last copy is about to go."""
        if cause in _FOR_ROOM and self.broken.is_broken[run[0]]:
            cause = Loss.BROKEN_CHAIN
        if self.tenants.is_on and cause in (*_FOR_ROOM, Loss.BROKEN_CHAIN):
            self.tenants.count_evicted(run)
        self.held_bytes -= (size := self.catalog.bytes_of(run))
        self.counters.lost_bytes[cause] += 0 if may_return else size
        self.broken.note_departure(run, now)
        for listener in self.loss_listeners:
            listener(run, cause, now)

    def _requeue(self, block: int) -> None:
        self.ram_victims.requeue(block)
        self.ssd_victims.requeue(block)
        self.guests.requeue(block)

    def _discard_tail(self, tail: Sequence[int]) -> None:
        catalog, forget = self.catalog, self.policy.forget
        for block in tail:
            forget(block)
        scopes = list(map(catalog.scope_numbers.__getitem__, tail))
        for scope in dict.fromkeys(scopes):
            catalog.scopes.release(scope, scopes.count(scope))
        catalog.discard_tail(tail)

    def _announce(self, entry: int, before: int) -> None:
        after = self.catalog.tiers[entry]
        for listener in self.listeners:
            listener(entry, before, after)
