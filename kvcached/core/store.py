"""Which tier holds which block. Every change of that happens in this file.

    from          call               to
    nowhere       describe, then add_to_ram (a put) or add_to_ssd (a disk that is back)
    nowhere       add_found          SSD, at start-up
    nowhere       add_chain          RAM, many blocks at once
    RAM           add_to_ssd         RAM and SSD
    SSD           add_to_ram         RAM and SSD
    SSD           promote            RAM and SSD, many blocks at once
    RAM and SSD   evict_saved        SSD, many blocks at once
    RAM and SSD   remove_from_*      the other one
    RAM, or SSD   remove_from_*      nowhere
    RAM           evict_tail         SSD or nowhere, many blocks at once

A GPU may hold the address in any of these states.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import attrs

from kvcached.abc import Lease, Policy, PolicySettings, Use
from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, BlockMeta, Tier, padded
from kvcached.core.catalog import Catalog, NewChain
from kvcached.core.flat import BlockQueue, blank, integers
from kvcached.core.garbage import Garbage
from kvcached.core.marks import ClearMarks
from kvcached.core.memory.arena import Arena
from kvcached.core.recency import Recency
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
    def __init__(
        self,
        limits: Limits,
        policy: Callable[[PolicySettings], Policy],
        *,
        policy_options: Mapping[str, object] | None = None,
        ram: memoryview | None = None,
        table: memoryview | None = None,
        footprint: Callable[[int], int] = padded,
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
        self.on_fetched: Callable[[Sequence[int], Tier], None] = lambda blocks, origin: None
        self.use_listeners: list[Callable[[Use, Sequence[int], int, float], None]] = []
        """They hear what `Policy.used` hears."""
        self.peer_holds: Callable[[Address], bool] = lambda address: False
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
        catalog.touches[block] = last_used
        if parent:
            catalog.adopt(parent, block)
        self.marks.observe(first_put_ns)
        return block

    def describe_found(self, meta: BlockMeta, last_used: float) -> int:
        """`describe` for a block from an earlier run."""
        parent = self.parent_entry(meta.parent, meta.address.layer)
        shape = meta.address, meta.layers, meta.size, meta.checksum
        return self.describe(*shape, parent, meta.scope, meta.first_put_ns, last_used)

    def add_found(self, meta: BlockMeta, location: int, last_used: float) -> int:
        """The half of `add_to_ssd` that start-up needs at once. `settle_found` must follow."""
        catalog, block = self.catalog, self.describe_found(meta, last_used)
        catalog.locations[block], catalog.tiers[block] = location, IN_SSD
        self.ssd_blocks += 1
        self.ssd_bytes += self.footprint(meta.size)
        return block

    def settle_found(self, blocks: Sequence[int], now: float) -> None:
        """Files come in any order, and only now is it known which blocks are leaves."""
        self.ssd_victims.add_all(blocks, now)
        for block in blocks:
            self.recency.watch(block)
            self._announce(block, 0)

    def parent_entry(self, digest: bytes | None, layer: int) -> int:
        """The entry to pass to `describe` as the parent, made if need be."""
        if digest is None:
            return 0
        return self.catalog.find(digest, layer) or self.catalog.entry_at(digest, layer)

    def add_to_ram(self, block: int, slot: int) -> None:
        """Make the bytes in `slot` visible. The caller then adds the block to `ram_victims`."""
        catalog = self.catalog
        before = catalog.tiers[block]
        self.arena.bind(slot, block)
        catalog.generations[block] += 1
        catalog.pages[block], catalog.tiers[block] = slot, before | IN_RAM
        catalog.generations[block] += 1
        self.ram_blocks += 1
        if before & IN_SSD:
            self.saved_in_ram.append(block)
        self._announce(block, before)

    def add_chain(self, chain: NewChain, parent: int, now: float) -> list[int]:
        """`describe` and `add_to_ram` for a whole chain."""
        blocks = self.catalog.enter_chain(chain, parent, now)
        self.arena.bind_all(chain.slots, blocks)
        self.marks.observe(chain.first_put_ns)
        self.ram_blocks += len(blocks)
        for listener in self.listeners:
            for block in blocks:
                listener(block, 0, IN_RAM)
        return blocks

    def promote(self, blocks: Sequence[int], slots: Sequence[int], now: float) -> None:
        """`add_to_ram` for blocks that were read from the SSD. They become victims too."""
        # Each new time means a walk up the chain, so the pieces of one long read share theirs.
        shared = self.catalog.touches[self.catalog.parents[blocks[0]]]
        self.recency.touch(blocks, shared if 0 < now - shared < _SHARED_USE_SECONDS else now)
        self.arena.bind_all(slots, blocks)
        pages = self.catalog.pages
        for block, slot in zip(blocks, slots, strict=True):
            pages[block] = slot  # Clients do not use it until the tiers say so.
        self.ram_blocks += len(blocks)
        self.counters.promotions += len(blocks)
        self.saved_in_ram.extend(blocks[::-1])
        self._flip_ram(blocks)
        self.on_fetched(blocks, Tier.SSD)
        self.ram_victims.add_all(blocks, now)

    def evict_saved(self, blocks: Sequence[int], now: float) -> None:
        """`evict_from_ram` for blocks that the SSD also holds."""
        self.ram_victims.discard_all(blocks, now)
        discard = self.saved_in_ram.discard
        for block in blocks:
            discard(block)
        self.ram_blocks -= len(blocks)
        self.counters.ram_evictions += len(blocks)
        self._flip_ram(blocks)
        # Only now that the generations have moved may the slots be reused.
        self.arena.unbind_all(map(self.catalog.pages.__getitem__, blocks))

    def remove_from_ram(self, block: int, now: float) -> None:
        self.ram_victims.discard(block, now)
        self.saved_in_ram.discard(block)
        self.ram_blocks -= 1
        slot = self.catalog.pages[block]
        self._remove(block, IN_RAM)
        # Only now that the generation has moved may the slot be reused.
        self.arena.unbind_all((slot,))

    def evict_from_ram(self, block: int, now: float) -> None:
        self.counters.ram_evictions += 1
        self.counters.dropped += not self.catalog.tiers[block] & IN_SSD
        self.remove_from_ram(block, now)

    def evict_tail(self, tail: Sequence[int], now: float) -> None:
        """`evict_from_ram` for all that `ram_victims.tail` returned."""
        catalog = self.catalog
        self.ram_victims.discard_all(tail, now)
        if len(tail) == 1 or not catalog.is_bare_tail(tail):
            for block in tail:
                self.evict_from_ram(block, now)
            return
        self.counters.ram_evictions += len(tail)
        self.counters.dropped += len(tail)
        self.ram_blocks -= len(tail)
        generations, tiers = catalog.generations, catalog.tiers
        for block in tail:
            generations[block] = odd = generations[block] + 1
            tiers[block] = 0
            generations[block] = odd + 1
        for listener in self.listeners:
            for block in tail:
                listener(block, IN_RAM, 0)
        forget = self.policy.forget
        for block in tail:
            forget(block)
        for scope, blocks in Counter(map(catalog.scope_numbers.__getitem__, tail)).items():
            catalog.scopes.release(scope, blocks)
        catalog.discard_tail(tail)
        self.arena.unbind_all(map(catalog.pages.__getitem__, tail))

    def add_to_ssd(self, block: int, location: int, now: float) -> None:
        catalog = self.catalog
        before = catalog.tiers[block]
        catalog.locations[block], catalog.tiers[block] = location, before | IN_SSD
        self.ssd_blocks += 1
        self.ssd_bytes += self.footprint(catalog.sizes[block])
        self.ssd_victims.add(block, now)
        self.recency.watch(block)
        if before & IN_RAM:
            self.saved_in_ram.append(block)
        self._announce(block, before)

    def remove_from_ssd(self, block: int, now: float) -> None:
        catalog = self.catalog
        self.discard_copy(catalog.address(block), catalog.locations[block], catalog.sizes[block])
        self.overlook_ssd_copy(block, now)

    def overlook_ssd_copy(self, block: int, now: float) -> None:
        """`remove_from_ssd`, but the copy stays on the disk, and the caller answers for it."""
        self.ssd_victims.discard(block, now)
        self.saved_in_ram.discard(block)
        self.recency.unwatch(block)
        self.ssd_blocks -= 1
        self.ssd_bytes -= self.footprint(self.catalog.sizes[block])
        self._remove(block, IN_SSD)

    def discard_copy(self, address: Address, location: int, size: int) -> None:
        self.garbage.add(address, location, self.footprint(size))

    def remove(self, block: int, now: float) -> None:
        """Take a block out of RAM and SSD."""
        tiers = self.catalog.tiers[block]
        if tiers & IN_RAM:
            self.remove_from_ram(block, now)
        if tiers & IN_SSD:
            self.remove_from_ssd(block, now)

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

    def _flip_ram(self, blocks: Sequence[int]) -> None:
        generations, tiers, listeners = self.catalog.generations, self.catalog.tiers, self.listeners
        for block in blocks:
            before = tiers[block]
            generations[block] = odd = generations[block] + 1
            tiers[block] = after = before ^ IN_RAM
            generations[block] = odd + 1
            for listener in listeners:
                listener(block, before, after)

    def _announce(self, entry: int, before: int) -> None:
        after = self.catalog.tiers[entry]
        for listener in self.listeners:
            listener(entry, before, after)
        if (before ^ after) & IN_SSD:
            for listener in self.ssd_listeners:
                listener(entry, before, after)
