"""Which tier holds which block. Every change of that is one of `Store`'s transitions.

A transition takes a run of blocks, checks it against the tables in `states`, and keeps the victim
lists, the counters and the byte accounts right. A GPU may hold an address in any state.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import attrs

from kvcached.abc import Lease, Policy, PolicySettings, Use
from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, Tier, padded
from kvcached.core.catalog import Catalog, NewChain
from kvcached.core.flat import BlockQueue, blank, integers, scatter
from kvcached.core.garbage import Garbage
from kvcached.core.marks import ClearMarks
from kvcached.core.memory.arena import Arena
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
from kvcached.core.victims import Victims
from kvcached.stats import Counters
from kvcached.wire.local import MAX_GPU_ENTRIES
from kvcached.wire.table import IN_GPU, IN_RAM, IN_SSD, STORED, Layout, nearest_tier

MAX_TIER_BLOCKS = 1 << 24
_SHARED_USE_SECONDS = 0.1

Listener = Callable[[int, int, int], None]
"""Hears of an entry and its tiers before and after a change, while the entry can still be read."""


@attrs.frozen
class Limits:
    """How much each tier may hold."""

    ram_bytes: int
    ssd_bytes: int = 0
    ssd_ttl_seconds: float = 0
    gpu_blocks: int = MAX_GPU_ENTRIES

    @property
    def ram_blocks(self) -> int:
        return min(self.ram_bytes // PAGE_BYTES, MAX_TIER_BLOCKS)

    @property
    def ssd_blocks(self) -> int:
        return min(self.ssd_bytes // PAGE_BYTES, MAX_TIER_BLOCKS)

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
    ) -> None:
        """`ram` and `table` default to private memory that costs nothing until it is written."""
        self.limits = limits
        layout = limits.layout
        self.catalog = Catalog(layout, blank(layout.total_bytes) if table is None else table)
        self.arena = Arena(blank(limits.ram_bytes) if ram is None else ram, self.catalog)
        self.policy = policy(
            PolicySettings(self.catalog, limits.ram_bytes, limits.ssd_bytes, policy_options or {})
        )
        self.recency = Recency(self.catalog, limits.ssd_ttl_seconds)
        self._ram = StateColumn(RamState, RAM_MOVES, layout.capacity)
        self._disk = StateColumn(DiskState, DISK_MOVES, layout.capacity)
        self.ram_states = self._ram.states.toreadonly()
        self.ram_victims = Victims(Tier.RAM, self.catalog, self.policy, self.is_absent)
        self.ssd_victims = Victims(Tier.SSD, self.catalog, self.policy, self.is_absent)
        self.saved_in_ram = BlockQueue(layout.capacity)
        """Blocks whose RAM can be taken at no loss, least recently used first."""
        self.marks = ClearMarks()
        self.counters = Counters()
        self.footprint = footprint
        self.garbage = Garbage()
        self.listeners: list[Listener] = []
        self.ssd_listeners: list[Listener] = []
        """They hear only of blocks that reach or leave the SSD, so they cost a put nothing."""
        self.fetch_listeners: list[Callable[[Sequence[int], Tier], None]] = []
        """They hear of blocks that came into RAM from a lower tier, and from which."""
        self.use_listeners: list[Callable[[Use, Sequence[int], int, float], None]] = []
        """They hear what `Policy.used` hears."""
        self.peer_holds = peer_holds
        self.gpu_blocks = self.ram_blocks = self.ssd_blocks = self.ssd_bytes = 0
        self._gpu_holders = integers("I", layout.capacity)

    def is_absent(self, entry: int) -> bool:
        """Whether no tier and no peer holds it."""
        return not self.catalog.tiers[entry] and not self.peer_holds(self.catalog.address(entry))

    def is_pinned(self, block: int) -> bool:
        """Whether the slot of a block in RAM is in use."""
        return self.arena.is_pinned(self.catalog.pages[block])

    def locate(self, address: Address) -> tuple[Tier, int] | None:
        """The nearest local tier that holds an address, and its entry. It counts as no use."""
        catalog = self.catalog
        places = [
            (tier, entry)
            for entry in catalog.entries_of(address.digest)
            if catalog.covers(entry, address.layer) and (tier := nearest_tier(catalog.tiers[entry]))
        ]
        return min(places, default=None)

    def lease(self, block: int) -> Lease:
        """Pin a block that is in RAM, until `release`."""
        slot = self.catalog.pages[block]
        self.arena.pin(slot)
        return Lease(self.catalog.meta(block), self.arena.view(slot), slot * PAGE_BYTES)

    def release(self, lease: Lease) -> None:
        self.arena.unpin(lease.offset // PAGE_BYTES)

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
        if self.saved_in_ram.first:
            tiers = self.catalog.tiers
            self.saved_in_ram.extend(b for b in reversed(older) if tiers[b] & STORED == STORED)
        self.policy.used(use, run, missing, now)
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
        if parent:
            catalog.adopt(parent, block)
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
        self.saved_in_ram.extend(block for block in run if self.catalog.tiers[block] & IN_SSD)
        self._enter_ram(run, slots)

    def add_chain(self, chain: NewChain, parent: int, now: float) -> list[int]:
        """`describe` and `add_to_ram` for a chain that the catalog does not know at all."""
        run = self.catalog.enter_chain(chain, parent, now)
        self._ram.move(RamMove.ADD, run)
        self.arena.bind(chain.slots, run)
        self.marks.observe(chain.first_put_ns)
        self.ram_blocks += len(run)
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
        self.saved_in_ram.extend(run[::-1])
        self._enter_ram(run, slots)
        self.record_fetch(run, Tier.SSD)
        self.ram_victims.add(run, now)

    def record_fetch(self, run: Sequence[int], origin: Tier) -> None:
        for listener in self.fetch_listeners:
            listener(run, origin)

    def begin_save(self, run: Sequence[int]) -> None:
        """A write ends with `end_write`, or when its block is removed."""
        self._ram.move(RamMove.BEGIN_SAVE, run)

    def begin_spill(self, run: Sequence[int], now: float) -> None:
        """`begin_save` for victims that are to leave RAM once they are written."""
        self._ram.move(RamMove.BEGIN_SPILL, run)
        self.ram_victims.discard(run, now)

    def end_write(self, staying: Sequence[int], leaving: Sequence[int], now: float) -> None:
        """End writes, whether or not they reached the SSD, and evict the blocks that leave."""
        spared = [block for block in staying if self.ram_states[block] == RamState.SPILLING]
        self._ram.move(RamMove.END_WRITE, [*staying, *leaving])
        self.ram_victims.add(spared, now)
        self.evict(leaving, now)

    def evict(self, run: Sequence[int], now: float) -> None:
        """Take blocks out of RAM for their room. Those that the SSD lacks count as dropped."""
        self._ram.move(RamMove.EVICT, run)
        self.counters.ram_evictions += len(run)
        self.counters.dropped += self._leave_ram(run, now)

    def remove_from_ram(self, run: Sequence[int], now: float) -> None:
        """Take blocks out of RAM, even if they are pinned or being written."""
        self._ram.move(RamMove.REMOVE, run)
        self._leave_ram(run, now)

    def add_found(self, run: Sequence[int], locations: Sequence[int]) -> None:
        """List copies that start-up found on the SSD. `settle_found` must follow."""
        self._disk.move(DiskMove.FIND, run)
        self._enter_ssd(run, locations)

    def settle_found(self, run: Sequence[int], now: float) -> None:
        """Files come in any order, and only now is it known which blocks are leaves."""
        self._disk.move(DiskMove.SETTLE, run)
        self._settle_on_ssd(run, now)

    def add_to_ssd(self, run: Sequence[int], locations: Sequence[int], now: float) -> None:
        """List copies that were written, or whose disk is back in service."""
        self._disk.move(DiskMove.ADD, run)
        self._enter_ssd(run, locations)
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
        for block in run:
            self.recency.watch(block)

    def remove_from_ssd(
        self, run: Sequence[int], now: float, cause: DiskMove = DiskMove.REMOVE
    ) -> None:
        """Forget copies and have them deleted, unless they are only taken offline."""
        self._disk.move(cause, run)
        self.ssd_victims.discard(run, now)
        if cause is DiskMove.EVICT:
            self.counters.ssd_evictions += len(run)
        elif cause is DiskMove.EXPIRE:
            self.counters.expired += len(run)
        catalog, deletes, loading = (
            self.catalog,
            cause is not DiskMove.TAKE_OFFLINE,
            RamState.LOADING,
        )
        for block in run:
            size = catalog.sizes[block]
            if deletes:
                self.discard_copy(catalog.address(block), catalog.locations[block], size)
            if self.ram_states[block] == loading:
                self._ram.move(RamMove.CANCEL_LOAD, (block,))
            self.saved_in_ram.discard(block)
            self.recency.unwatch(block)
            self.ssd_blocks -= 1
            self.ssd_bytes -= self.footprint(size)
            self._remove(block, IN_SSD)

    def discard_copy(self, address: Address, location: int, size: int) -> None:
        """Have a copy deleted that the store does not list."""
        self.garbage.add(address, location, self.footprint(size))

    def remove(self, run: Sequence[int], now: float) -> None:
        """Take blocks out of RAM and SSD, whatever they are doing."""
        tiers = self.catalog.tiers
        self.remove_from_ram([block for block in run if tiers[block] & IN_RAM], now)
        self.remove_from_ssd([block for block in run if tiers[block] & IN_SSD], now)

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
            self._announce(entry, before)

    def remove_from_gpu(self, entry: int) -> None:
        self._gpu_holders[entry] -= 1
        if not self._gpu_holders[entry]:
            self.gpu_blocks -= 1
            self._remove(entry, IN_GPU)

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
        if not after:
            for child in catalog.children(entry):
                self.ram_victims.note_orphan(child)
                self.ssd_victims.note_orphan(child)
            catalog.discard_if_unused(entry)

    def _enter_ram(self, run: Sequence[int], slots: Sequence[int]) -> None:
        self.arena.bind(slots, run)
        scatter(self.catalog.pages, run, slots)  # Clients do not use them until the tiers say so.
        self.ram_blocks += len(run)
        self._toggle_ram(run)

    def _leave_ram(self, run: Sequence[int], now: float) -> int:
        """Returns how many of them had no other copy."""
        catalog = self.catalog
        self.ram_victims.discard(run, now)
        self.ram_blocks -= len(run)
        if len(run) > 1 and catalog.is_bare_tail(run):
            lost, forget = len(run), self.policy.forget
            self._toggle_ram(run)
            for block in run:
                forget(block)
            for scope, blocks in Counter(map(catalog.scope_numbers.__getitem__, run)).items():
                catalog.scopes.release(scope, blocks)
            catalog.discard_tail(run)
        else:
            discard = self.saved_in_ram.discard
            for block in run:
                discard(block)
            if lost := self._disk.count(DiskState.ABSENT, run):
                for block in run:
                    self._remove(block, IN_RAM)
            else:
                self._toggle_ram(run)
        # Only now that the generations have moved may the slots be reused.
        self.arena.unbind(list(map(catalog.pages.__getitem__, run)))
        return lost

    def _toggle_ram(self, run: Sequence[int]) -> None:
        tiers = self.catalog.tiers
        self.catalog.toggle(run, IN_RAM)
        for listener in self.listeners:
            for block in run:
                listener(block, (after := tiers[block]) ^ IN_RAM, after)

    def _enter_ssd(self, run: Sequence[int], locations: Sequence[int]) -> None:
        catalog = self.catalog
        for block, location in zip(run, locations, strict=True):
            catalog.locations[block] = location
            catalog.tiers[block] |= IN_SSD
            self.ssd_bytes += self.footprint(catalog.sizes[block])
        self.ssd_blocks += len(run)

    def _settle_on_ssd(self, run: Sequence[int], now: float) -> None:
        self.ssd_victims.add(run, now)
        for block in run:
            self.recency.watch(block)
            if (tiers := self.catalog.tiers[block]) & IN_RAM:
                self.saved_in_ram.append(block)
            self._announce(block, tiers ^ IN_SSD)

    def _announce(self, entry: int, before: int) -> None:
        after = self.catalog.tiers[entry]
        for listener in self.listeners:
            listener(entry, before, after)
        if (before ^ after) & IN_SSD:
            for listener in self.ssd_listeners:
                listener(entry, before, after)
