"""Which tier holds which block. Every change of that is one of `Store`'s transitions.

A transition takes a run of blocks, checks it against the tables in `states`, and keeps the victim
lists, the counters and the byte accounts right. A GPU may hold an address in any state.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import groupby, takewhile

import attrs

from kvcached.abc import Policy, PolicySettings, Use
from kvcached.address import Address, Scope
from kvcached.block import LARGE_SSD_TO_RAM, PAGE_BYTES, Tier, padded
from kvcached.core.catalog import Catalog, NewChain
from kvcached.core.eviction.broken import BrokenChains
from kvcached.core.eviction.priority import WritePriority
from kvcached.core.eviction.saved import SavedBlocks
from kvcached.core.eviction.victims import Victims
from kvcached.core.expected import Expected
from kvcached.core.flat import blank, integers, scatter
from kvcached.core.garbage import Garbage
from kvcached.core.guests import Guests
from kvcached.core.marks import ClearMarks
from kvcached.core.memory.arena import Arena, Carry
from kvcached.core.recency import Recency
from kvcached.core.states import (
    DISK_MOVES,
    RAM_MOVES,
    DiskMove,
    DiskState,
    RamMove,
    RamState,
    StateColumn,
)
from kvcached.core.tenancy.accounts import Tenants
from kvcached.stats import Counters, Loss
from kvcached.wire.local import MAX_GPU_ENTRIES
from kvcached.wire.record import Record
from kvcached.wire.table import IN_GPU, IN_RAM, IN_SSD, STORED, Layout, nearest_tier

MAX_TIER_BLOCKS = 1 << 29
# A tier has entries for this many blocks of one page, or for all its bytes in blocks of this size.
_SMALL_BLOCKS, _USUAL_BLOCK_BYTES = 1 << 24, 64 << 10
_SHARED_USE_SECONDS = 0.1
_WRITING = (RamState.SAVING, RamState.SPILLING)
_FOR_ROOM = (Loss.RAM_FULL, Loss.SSD_TOO_SLOW, Loss.SSD_FULL, Loss.TENANT_LIMIT)

Listener = Callable[[int, int, int], None]
"""Hears of an entry and its tiers before and after a change, while the entry can still be read."""


def _max_blocks(size: int) -> int:
    return min(size // PAGE_BYTES, max(_SMALL_BLOCKS, size // _USUAL_BLOCK_BYTES), MAX_TIER_BLOCKS)


@attrs.frozen
class Limits:
    """How much each tier may hold."""

    ram_bytes: int
    ssd_bytes: int = 0
    ssd_ttl_seconds: float = 0
    gpu_blocks: int = MAX_GPU_ENTRIES

    @property
    def ram_blocks(self) -> int:
        return _max_blocks(self.ram_bytes)

    @property
    def ssd_blocks(self) -> int:
        return _max_blocks(self.ssd_bytes)

    @property
    def layout(self) -> Layout:
        # Each stored block may need a placeholder for its parent.
        return Layout.for_entries(2 * (self.ram_blocks + self.ssd_blocks + 1) + self.gpu_blocks)


class Store:
    """The blocks that one node holds. It does no I/O and never waits: time is passed in."""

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
        self.ssd_listeners: list[Listener] = []
        """They hear only of blocks that reach or leave the SSD, so they cost a put nothing."""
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
        return self.ram_states[block] in _WRITING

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

    def record_use(
        self,
        use: Use,
        run: Sequence[int],
        missing: int,
        now: float,
        when: float | None = None,
        *,
        fresh: int = 0,
    ) -> None:
        """Count a run of stored blocks as used, at `when` if the report is late.

        Its last `fresh` blocks are from `add_chain`, which has given them their time.
        """
        older = run[: len(run) - fresh + 1] if fresh else run
        self.recency.touch(older, now if when is None else when)
        self.policy.used(use, run, missing, now)
        self.adopt(run, now)
        if self.saved.bytes:
            tiers = self.catalog.tiers
            self.revive([b for b in reversed(older) if tiers[b] & STORED == STORED], now)
        if run and use is Use.GET:
            self.priority.favour(run[-1])
            if self.expected.size_bytes:
                self.expected.discard(run)
        for listener in self.use_listeners:
            listener(use, run, missing, now)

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

    def add_to_ram(self, run: Sequence[int], slots: Sequence[int]) -> None:
        """Make the bytes in reserved slots visible. `settle_in_ram` must follow."""
        self._ram.move(RamMove.ADD, run)
        if saved := [block for block in run if self.catalog.tiers[block] & IN_SSD]:
            self.saved.add(saved)
        self._enter_ram(run, slots)

    def add_chain(self, chain: NewChain, parent: int, now: float) -> list[int]:
        """`describe` and `add_to_ram` for a chain that the catalog does not know at all."""
        run = self.catalog.enter_chain(chain, parent, now)
        self._ram.move(RamMove.ADD, run)
        self.arena.bind(chain.slots, run)
        self._own_in_ram(run)
        self.marks.observe(chain.first_put_ns)
        self.broken.note_arrival(run[0])
        self.ram_blocks += len(run)
        self.held_bytes += self.catalog.bytes_of(run)
        for listener in self.listeners:
            for block in run:
                listener(block, 0, IN_RAM)
        return run

    def settle_in_ram(self, run: Sequence[int], now: float) -> None:
        """Make new blocks victims. A policy must have heard of their put before that."""
        self._ram.move(RamMove.SETTLE, run)
        self.ram_victims.add(run, now)

    def begin_load(self, run: Sequence[int]) -> None:
        """A load ends with `end_load`, or when its block leaves the SSD."""
        self._ram.move(RamMove.BEGIN_LOAD, run)

    def end_load(self, run: Sequence[int], slots: Sequence[int], now: float) -> None:
        """Make blocks visible that were read from the SSD into reserved slots."""
        self._ram.move(RamMove.END_LOAD, run)
        # Each new time means a walk up the chain, so the pieces of one long read share theirs.
        shared = self.catalog.touches[self.catalog.parents[run[0]]]
        self.recency.touch(run, shared if 0 < now - shared < _SHARED_USE_SECONDS else now)
        self.counters.promotions += len(run)
        self.saved.add(run[::-1])
        self._enter_ram(run, slots)
        self.record_fetch(run, Tier.SSD)
        self.ram_victims.add(run, now)

    def record_fetch(self, run: Sequence[int], origin: Tier) -> None:
        for listener in self.fetch_listeners:
            listener(run, origin)

    def begin_save(self, run: Sequence[int], now: float) -> None:
        """A write ends with `end_write`, or when its block is removed."""
        self.adopt(run, now)
        self._ram.move(RamMove.BEGIN_SAVE, run)
        self._count_writes(run, 1)
        self.priority.note_write(run, now)

    def begin_spill(self, run: Sequence[int], now: float) -> None:
        """`begin_save` for victims, which go on standby once they are written."""
        self._ram.move(RamMove.BEGIN_SPILL, run)
        self._count_writes(run, 1)
        self.priority.note_write(run, now)
        self.ram_victims.discard(run, now)

    def end_write(self, run: Sequence[int], used: Container[int], now: float) -> None:
        """End writes, whether or not they reached the SSD. Those `used` meanwhile are kept."""
        states, tiers = self.ram_states, self.catalog.tiers
        spills = [block for block in run if states[block] == RamState.SPILLING]
        self._count_writes(run, -1)
        self._ram.move(RamMove.END_WRITE, run)
        self.ram_victims.add([b for b in spills if b in used or not tiers[b] & IN_SSD], now)
        self.stand_by([b for b in spills if b not in used and tiers[b] & IN_SSD], now)

    def stand_by(self, run: Sequence[int], now: float) -> None:
        """Line up victims that the SSD holds to be the next that give way."""
        self._ram.move(RamMove.STAND_BY, run)
        self.ram_victims.discard(run, now)
        self.saved.stand_by(run)

    def revive(self, run: Sequence[int], now: float) -> None:
        """Of the blocks in both tiers, make these the last to give way, and end their standby."""
        if revived := self.saved.use(run):
            self._ram.move(RamMove.REVIVE, revived)
            self.ram_victims.add(revived, now)

    def make_guests(self, run: Sequence[int], last_use: float, now: float) -> None:
        """Let blocks that only RAM holds stay for as long as nothing else wants their room."""
        self._ram.move(RamMove.MAKE_GUEST, run)
        self.ram_victims.discard(run, now)
        self.guests.add(run, last_use)
        if self.tenants.is_on:
            self.tenants.count_ram(run, -1)
            self.tenants.disown(run)

    def adopt(self, run: Sequence[int], now: float) -> None:
        """Make the guests among `run`, and those that it needs, this node's own."""
        if not (self.guests.bytes and run):
            return
        is_guest, catalog = self.guests.__contains__, self.catalog
        found = dict.fromkeys(filter(is_guest, run))
        for parent in set(map(catalog.needs.__getitem__, run)):
            for block in takewhile(is_guest, catalog.requirements(parent)):
                if block in found:
                    break
                found[block] = None
        if adopted := list(found):
            self._ram.move(RamMove.ADOPT, adopted)
            self.guests.discard(adopted)
            self._own_in_ram(adopted)
            self.ram_victims.add(adopted, now)
            for listener in self.guests.listeners:
                listener(adopted, False)

    def evict_guests(self, run: Sequence[int], now: float) -> None:
        """Those that no peer has taken yet count as dropped."""
        self._ram.move(RamMove.EVICT_GUEST, run)
        self.counters.ram_evictions += len(run)
        if run[0] in self.guests.unplaced:
            self.counters.dropped += self._leave_ram(run, now, self._shortage)
        else:
            self._leave_ram(run, now, Loss.GUEST)

    def evict(self, run: Sequence[int], now: float, cause: Loss | None = None) -> None:
        """Take blocks out of RAM for their room. Those that the SSD lacks count as dropped."""
        self._ram.move(RamMove.EVICT, run)
        if not cause or not (self.limits.ssd_bytes or cause is Loss.TENANT_LIMIT):
            cause = self._shortage
        self.counters.ram_evictions += len(run)
        self.counters.dropped += self._leave_ram(run, now, cause)

    def remove_from_ram(self, run: Sequence[int], now: float, cause: Loss = Loss.CLEARED) -> None:
        """Take blocks out of RAM, even if they are pinned or being written."""
        self._count_writes(run, -1)
        self._ram.move(RamMove.REMOVE, run)
        self._leave_ram(run, now, cause)

    def begin_listing(self) -> None:
        """Files come in any order. So no chain is broken, and none has a leaf, until the last."""
        self._is_listing = self.broken.is_paused = True

    def end_listing(self) -> None:
        """`settle_listed` must follow, for every block on the SSD."""
        self._is_listing = self.broken.is_paused = False

    def settle_listed(self, run: Sequence[int], now: float) -> None:
        self.broken.note_listed(run)
        self.ssd_victims.offer_leaves(run, now)

    def add_records(
        self, records: Sequence[Record], last_uses: Sequence[float], now: float, drive: int
    ) -> list[int]:
        """`describe` and `add_to_ssd` for many, of which no tier holds any digest."""
        run = self.catalog.enter_records(records, last_uses)
        if self.tenants.is_on:
            self.tenants.assign(run)
        self.held_bytes += self.catalog.bytes_of(run)
        self.marks.observe(max(record.first_put_ns for record in records))
        self._enter_ssd(run, [record.location for record in records], drive)
        self.catalog.adopt_all(run, records)
        for block in () if self._is_listing else run:
            self.broken.note_arrival(block)
        self._settle_on_ssd(run, now)
        return run

    def add_to_ssd(
        self, run: Sequence[int], locations: Sequence[int], now: float, drive: int = 0
    ) -> None:
        """List copies that were written or found, or whose drive is back in service."""
        self._enter_ssd(run, locations, drive)
        self._settle_on_ssd(run, now)

    def retain(self, run: Sequence[int], now: float) -> None:
        """Exempt copies on the SSD from eviction and from its time to live."""
        self._disk.move(DiskMove.RETAIN, run)
        self.ssd_victims.discard(run, now)
        for block in run:
            self.recency.unwatch(block)

    def end_retention(self, run: Sequence[int], now: float) -> None:
        self._disk.move(DiskMove.RELEASE, run)
        self.ssd_victims.add(run, now)
        self.recency.watch(run)

    def remove_from_ssd(
        self,
        run: Sequence[int],
        now: float,
        move: DiskMove = DiskMove.REMOVE,
        cause: Loss = Loss.SSD_FAILED,
    ) -> None:
        """Forget copies and have them deleted, unless they are only taken offline."""
        self._disk.move(move, run)
        self.ssd_victims.discard(run, now)
        if move is DiskMove.EVICT:
            self.counters.ssd_evictions += len(run)
            cause = cause if cause is Loss.TENANT_LIMIT else Loss.SSD_FULL
        elif move is DiskMove.EXPIRE:
            self.counters.expired += len(run)
            cause = Loss.EXPIRED
        catalog, deletes = self.catalog, move != DiskMove.TAKE_OFFLINE
        if in_ram := [block for block in run if catalog.tiers[block] & IN_RAM]:
            self.revive(in_ram, now)
            self.saved.discard(in_ram)
            if move is DiskMove.EVICT and (self.has_large_ssd or cause is Loss.TENANT_LIMIT):
                self.priority.reject(in_ram, now)
        if lost := [block for block in run if not catalog.tiers[block] & IN_RAM]:
            self._lose(lost, now, cause, may_return=not deletes)
        states, loading = self.ram_states, RamState.LOADING
        self._ram.move(RamMove.CANCEL_LOAD, [block for block in lost if states[block] == loading])
        self._leave_drives(run, deletes)
        if len(run) > 1 and catalog.is_bare_tail(run, IN_SSD):
            catalog.toggle(run, IN_SSD)
            for listener in (*self.listeners, *self.ssd_listeners):
                for block in run:
                    listener(block, IN_SSD, 0)
            self._discard_tail(run)
        else:
            for block in run:
                self._remove(block, IN_SSD)

    def discard_copy(self, address: Address, location: int, size: int, drive: int) -> None:
        """Have a copy deleted that the store does not list."""
        self.garbage[drive].add([address.pack()], [location], self.footprint(size))

    def remove(self, run: Sequence[int], now: float, cause: Loss = Loss.CLEARED) -> None:
        """Take blocks out of RAM and SSD, whatever they are doing."""
        tiers = self.catalog.tiers
        self.remove_from_ram([block for block in run if tiers[block] & IN_RAM], now, cause)
        self.remove_from_ssd([block for block in run if tiers[block] & IN_SSD], now, cause=cause)

    def add_to_gpu(self, entry: int, size: int, now: float) -> None:
        """One more engine holds this address."""
        catalog = self.catalog
        self._gpu_holders[entry] += 1
        before = catalog.tiers[entry]
        if not before & STORED:
            catalog.sizes[entry], catalog.touches[entry] = size, now
        if not before & IN_GPU:
            catalog.tiers[entry] = before | IN_GPU
            self.gpu_blocks += 1
            if self.broken.bytes:
                self.broken.note_change(entry)
            self._announce(entry, before)

    def remove_from_gpu(self, entry: int) -> None:
        self._gpu_holders[entry] -= 1
        if not self._gpu_holders[entry]:
            self.gpu_blocks -= 1
            self._remove(entry, IN_GPU)

    @property
    def _shortage(self) -> Loss:
        """Why a block is lost that gives up its RAM now."""
        if not self.limits.ssd_bytes:
            return Loss.RAM_FULL
        return Loss.SSD_TOO_SLOW if self.can_spill else Loss.SSD_FAILED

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

    def _count_writes(self, run: Sequence[int], sign: int) -> None:
        states, bytes_of, spilling = self.ram_states, self.catalog.bytes_of, RamState.SPILLING
        if writing := [block for block in run if states[block] in _WRITING]:
            self.writing_bytes += sign * bytes_of(writing)
            self.spilling_bytes += sign * bytes_of([b for b in writing if states[b] == spilling])
            self.writing_footprint += sign * self.footprint_of(writing)
            if self.tenants.is_on:
                self.tenants.count_writes(writing, sign)

    def _own_in_ram(self, run: Sequence[int]) -> None:
        if self.tenants.is_on:
            self.tenants.assign(run)
            self.tenants.count_ram(run, 1)

    def _enter_ram(self, run: Sequence[int], slots: Sequence[int]) -> None:
        self.arena.bind(slots, run)
        scatter(self.catalog.pages, run, slots)  # Clients do not use them until the tiers say so.
        self.ram_blocks += len(run)
        if self.tenants.is_on:
            self.tenants.count_ram(run, 1)
        self._toggle_ram(run)

    def _leave_ram(self, run: Sequence[int], now: float, cause: Loss) -> int:
        """Returns how many of them had no other copy."""
        catalog = self.catalog
        self.ram_victims.discard(run, now)
        if self.guests.bytes:
            self.guests.discard(run)
        if self.tenants.is_on:
            self.tenants.count_ram(run, -1)
        self.ram_blocks -= len(run)
        if len(run) > 1 and catalog.is_bare_tail(run, IN_RAM):
            lost = len(run)
            self._lose(run, now, cause)
            self._toggle_ram(run)
            self._discard_tail(run)
        else:
            unsaved = [block for block in run if not catalog.tiers[block] & IN_SSD]
            if (lost := len(unsaved)) < len(run):
                self.saved.discard(saved := [b for b in run if catalog.tiers[b] & IN_SSD])
                self._toggle_ram(saved)
            if unsaved:
                self._lose(unsaved, now, cause)
            for block in unsaved:
                self._remove(block, IN_RAM)
        # Only now that the generations have moved may the slots be reused.
        self.arena.unbind(list(map(catalog.pages.__getitem__, run)))
        return lost

    def _discard_tail(self, tail: Sequence[int]) -> None:
        catalog, forget = self.catalog, self.policy.forget
        for block in tail:
            forget(block)
        for scope, blocks in Counter(map(catalog.scope_numbers.__getitem__, tail)).items():
            catalog.scopes.release(scope, blocks)
        catalog.discard_tail(tail)

    def _leave_drives(self, run: Sequence[int], deletes: bool) -> None:
        catalog, unwatch = self.catalog, self.recency.unwatch
        sizes, drives, locations = catalog.sizes, catalog.drives, catalog.locations
        for (drive, size), alike in groupby(run, lambda block: (drives[block], sizes[block])):
            blocks, footprint = list(alike), self.footprint(size)
            self.ssd_bytes -= footprint * len(blocks)
            self.drive_bytes[drive] -= footprint * len(blocks)
            if deletes:
                places = [locations[block] for block in blocks]
                self.garbage[drive].add(map(catalog.packed_address, blocks), places, footprint)
        for block in run:
            unwatch(block)
        self.ssd_blocks -= len(run)
        if self.tenants.is_on:
            self.tenants.count_ssd(run, -1)

    def _toggle_ram(self, run: Sequence[int]) -> None:
        tiers = self.catalog.tiers
        self.catalog.toggle(run, IN_RAM)
        for listener in self.listeners:
            for block in run:
                listener(block, (after := tiers[block]) ^ IN_RAM, after)

    def _enter_ssd(self, run: Sequence[int], locations: Sequence[int], drive: int) -> None:
        self._disk.move(DiskMove.ADD, run)
        catalog = self.catalog
        places, drives, tiers = catalog.locations, catalog.drives, catalog.tiers
        for block, location in zip(run, locations, strict=True):
            places[block], drives[block] = location, drive
            tiers[block] |= IN_SSD
        footprint = self.footprint_of(run)
        self.ssd_bytes += footprint
        self.drive_bytes[drive] += footprint
        self.ssd_blocks += len(run)

    def _settle_on_ssd(self, run: Sequence[int], now: float) -> None:
        self.adopt(run, now)
        if self.tenants.is_on:
            self.tenants.count_ssd(run, 1)
        self.ssd_victims.add(run, now, offers=not self._is_listing)
        tiers = self.catalog.tiers
        self.saved.add([block for block in run if tiers[block] & IN_RAM])
        self.recency.watch(run)
        for listener in (*self.listeners, *self.ssd_listeners):
            for block in run:
                listener(block, (after := tiers[block]) ^ IN_SSD, after)

    def _announce(self, entry: int, before: int) -> None:
        after = self.catalog.tiers[entry]
        for listener in self.listeners:
            listener(entry, before, after)
        if (before ^ after) & IN_SSD:
            for listener in self.ssd_listeners:
                listener(entry, before, after)
