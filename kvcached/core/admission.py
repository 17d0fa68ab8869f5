"""The one way into the store. `admit` decides; a put reserves room at once, then commits.

Nothing here waits.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, groupby
from typing import Self

import attrs
import numpy as np

from kvcached.abc import Use
from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, UNKNOWN_SCOPE, BlockMeta, Tier, check_shape, padded
from kvcached.core.catalog import NewChain, Times
from kvcached.core.entries import MIN_BULK_BLOCKS
from kvcached.core.memory.reclaim import Reclaimer
from kvcached.core.scopes import needs_ancestors
from kvcached.core.series import PutSeries
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import Tenant
from kvcached.core.tenancy.limits import make_ram_room
from kvcached.errors import InvalidRequest
from kvcached.wire.local import HELD
from kvcached.wire.record_columns import Records
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

MAX_RANGES_PER_DIGEST = 1024


@attrs.define
class Run:
    """Consecutive blocks of one chain, which ask to be admitted."""

    scope: Scope
    digests: Sequence[bytes]
    sizes: Sequence[int]
    first_put_ns: int
    layer: int = 0
    layers: int = 1
    parent: bytes | None = None
    any_size: bool = attrs.field(default=False, kw_only=True)
    """Whether a block that is held counts as held whatever its size, as a packed one does."""

    @classmethod
    def of(cls, meta: BlockMeta) -> Self:
        digest, layer = meta.address
        return cls(
            meta.scope, [digest], [meta.size], meta.first_put_ns, layer, meta.layers, meta.parent
        )


@attrs.define
class Put(Run):
    """One piece of a put."""

    series: PutSeries = attrs.field(factory=PutSeries, eq=False)
    caller: int = 0
    """A number for the process that puts, which has a fair share of the SSD's writes."""
    node: int | None = None
    """The NUMA node that its bytes come from."""
    last_use: float | None = None
    """Of blocks that a peer offers, which do not count as used now."""


class Admission:
    """Lets in blocks from puts, peers, files and the warm arena."""

    def __init__(self, store: Store, on_growth: Callable[[], None] = lambda: None) -> None:
        """`on_growth` is called when RAM has filled further, so that the evictor can start."""
        self._store = store
        self._on_growth = on_growth

    def admit(
        self, run: Run, now: float, *, count: int | None = None, replaces_unknown: bool = True
    ) -> dict[int, int] | None:
        """Decide on the first `count` blocks of `run`. None if they were cleared or are too old.

        Otherwise each position whose digest the catalog knows maps to the block that is held
        already, or to 0. Raises `InvalidRequest` if an address holds another shape.
        """
        store = self._store
        if store.marks.refuses(run.scope, run.first_put_ns):
            return None
        held = {}
        for at in store.catalog.known_positions(run.digests[:count]):
            shape = run.digests[at], run.layer, run.layers, None if run.any_size else run.sizes[at]
            try:
                held[at] = self._find_same(*shape)
            except InvalidRequest:
                if not replaces_unknown or run.scope == UNKNOWN_SCOPE:
                    raise
                self._remove_unknown_layers(run, at, now)
                held[at] = self._find_same(*shape)
        return held

    def admit_copy(self, meta: BlockMeta, tier: int, last_used: float, now: float) -> int:
        """`admit` for a copy that lies in `tier` already. Returns its block, or 0 if unwanted.

        The caller adds the block to that tier at once.
        """
        store, catalog = self._store, self._store.catalog
        try:
            held = self.admit(Run.of(meta), now, replaces_unknown=False)
        except InvalidRequest:
            return 0
        if held is None:
            return 0
        if block := held.get(0):
            if catalog.tiers[block] & tier:
                return 0
            if (catalog.checksums[block], catalog.scope(block)) == (meta.checksum, meta.scope):
                return block
            # Of two puts with different bytes the SSD's stays: a flush may have promised it.
            if tier == IN_RAM:
                return 0
            store.remove([block], now)
        parent = store.parent_entry(meta.parent, meta.address.layer)
        shape = meta.address, meta.layers, meta.size, meta.checksum
        return store.describe(*shape, parent, meta.scope, meta.first_put_ns, last_used)

    def admit_records(self, records: Records, drive: int, wall_ns: int, now: float) -> list[int]:
        """`admit_copy` for copies found on a drive, and add them. Returns their blocks, or 0s."""
        store = self._store
        last_uses = now - np.maximum(0, float(wall_ns) - records.rows["last_used_ns"]) / 1e9
        blocks = self._admit_together(
            records, last_uses, lambda part, uses: store.add_records(part, uses, now, drive)
        )
        for at in _unfilled(blocks):
            record = records.row(at)
            blocks[at] = self.admit_copy(record.meta, IN_SSD, last_uses[at], now)
            if blocks[at]:
                store.add_to_ssd([blocks[at]], [record.location], now, drive)
        return blocks

    def admit_warm(self, records: Records, last_uses: Sequence[float], now: float) -> list[int]:
        """`admit_records` for the warm arena, whose locations are slots with no owner.

        `Store.settle_in_ram` must follow.
        """
        store, blocks, slots = self._store, [0] * len(records), records.column("location")
        addresses = set(zip(records.column("digest"), records.column("layer"), strict=True))
        # A kill can leave two records of one slot, or of one block.
        if len(set(slots)) == len(addresses) == len(records):
            blocks = self._admit_together(records, np.array(last_uses), store.add_warm)
        for at in _unfilled(blocks):
            if not store.arena.owner(slots[at]):
                blocks[at] = self.admit_copy(records.row(at).meta, IN_RAM, last_uses[at], now)
            if blocks[at]:
                store.add_to_ram([blocks[at]], [slots[at]])
        return blocks

    def reserve(
        self, put: Put, now: float, *, earlier: Put | None = None, max_bytes: float = math.inf
    ) -> list[int]:
        """A pinned slot or `HELD` for each leading block that has room.

        Pass them to `commit` or `abort`. Raises `InvalidRequest` before it takes any room.
        `earlier` is the piece before this one, if that is reserved and not yet committed.
        The last slot is the one that reaches `max_bytes`.
        """
        store = self._store
        self._check(put)
        if (known := self.admit(put, now)) is None:
            return []
        held = [0] * len(put.digests)
        for at, block in known.items():
            held[at] = block
        put.series.add_piece(put.parent)
        store.recency.touch(filter(None, held), put.series.use_time(now))
        wanted = [size for block, size in zip(held, put.sizes, strict=True) if not block]
        if sum(wanted) + len(wanted) * PAGE_BYTES > max_bytes:
            del wanted[bisect_left(list(accumulate(map(padded, wanted), initial=0)), max_bytes) :]
        taken = iter(
            self._take_slots(wanted, put, now, lambda: self._lineage(put, held, earlier, now))
        )
        slots = []
        for block in held:
            if (slot := HELD if block else next(taken, None)) is None:
                break
            slots.append(slot)
        if len(slots) < len(held):
            store.broken.note_loss(put.digests[-1], now)
        self._on_growth()
        return slots

    def publish(
        self,
        put: Put,
        slots: Sequence[int],
        checksums: Sequence[int],
        now: float,
        *,
        from_peer: bool = False,
    ) -> int:
        """Make reserved blocks visible and return how many leading blocks are now held.

        `checksums` has an entry for each slot. The slots stay pinned until `abort`.
        """
        store = self._store
        # Another put may have taken an address since the reservation.
        if (known := self.admit(put, now, count=len(slots))) is None:
            return 0
        put.series.end_piece(put.parent)
        digests = put.digests[: len(slots)]
        self._on_growth()
        when = put.series.use_time(now) if put.last_use is None else put.last_use
        # Blocks after the last one that the catalog knows go in together, which is far quicker.
        start = max(known, default=-1) + 1
        if (
            len(digests) - start < MIN_BULK_BLOCKS
            or HELD in slots[start:]
            or len({put.parent, *digests}) <= len(digests)
        ):
            start = len(digests)
        held_before = store.held_bytes
        run, new = self._publish_singly(put, slots[:start], checksums, when)
        chain: list[int] = []
        if len(run) == start < len(digests):
            parent = run[-1] if run else store.parent_entry(put.parent, put.layer)
            part = slice(start, len(digests))
            columns = digests[part], put.sizes[part], slots[part], checksums[part]
            shared = put.layer, put.layers, put.scope, put.first_put_ns
            chain = store.add_chain(NewChain(*columns, *shared), parent, when)
            run += chain
        if from_peer:
            store.recency.touch(run, when)
            store.record_fetch(new + chain, Tier.REMOTE)
        else:
            store.record_use(Use.PUT, run, len(put.digests) - len(run), now, when, fresh=len(chain))
            store.counters.puts += len(new) + len(chain)
            store.counters.bytes_put += store.held_bytes - held_before
        if store.limits.ssd_bytes:
            store.priority.note_put(new + chain, put.caller)
        if put.parent and run and run[0] in (*new[:1], *chain[:1]):
            store.broken.wait_for_parent(run[0], put.parent, now)
        store.settle_in_ram(chain + new[::-1], now)
        return len(run)

    def publish_in_room(self, put: Put, slot: int, checksum: int, now: float) -> int:
        """`publish` for a put of one block, whose slot was taken before the put was known."""
        self._check(put)
        return self.publish(put, [slot], [checksum], now)

    def commit(
        self,
        put: Put,
        slots: Sequence[int],
        checksums: Sequence[int],
        now: float,
        *,
        from_peer: bool = False,
    ) -> int:
        """`publish`, then end the reservation, even if that raises."""
        try:
            return self.publish(put, slots, checksums, now, from_peer=from_peer)
        finally:
            self.abort(slots)

    def abort(self, slots: Sequence[int]) -> None:
        self._store.arena.unpin_all(slot for slot in slots if slot != HELD)
        self._on_growth()

    def take_room(
        self,
        size: int,
        count: int,
        now: float,
        keep: Container[int],
        *,
        may_drop: bool,
        scope: Scope | None = None,
    ) -> list[int]:
        """Up to `count` pinned slots for blocks from a lower tier. No block in `keep` gives way.

        Unless `may_drop`, they are made only of free room and of blocks that the SSD also holds.
        Without their `scope`, a tenant may go over its limit until its spiller has caught up.
        """
        tenant = self._tenant_of(scope) if scope else None
        if tenant and tenant.ram.room < count * padded(size):
            count = make_ram_room(
                self._store, tenant, size, count, now, keep, may_drop=may_drop, keeps_saved=True
            )
        room = Reclaimer(self._store, size, count, tenant=tenant)
        room.take_from_guests(now, lambda: keep)
        room.take_saved(now, keep)
        if may_drop:
            room.take_from_victims(now, keep)
        self._on_growth()
        return room.slots

    def _admit_together(
        self, records: Records, last_uses: Times, add: Callable[[Records, Times], list[int]]
    ) -> list[int]:
        """Add those that nothing can be in conflict with, which is far quicker than one by one.

        Returns their blocks, and 0 for each of the others.
        """
        store, blocks = self._store, np.zeros(len(records), np.intp)
        # A block must be in before a child that starts within its layers.
        if len(records) < MIN_BULK_BLOCKS or _have_nested_layers(records):
            return blocks.tolist()
        digests, is_plain = records.column("digest"), np.zeros(len(records), bool)
        is_plain[list(dict(zip(digests, range(len(records)), strict=True)).values())] = True
        is_plain[store.catalog.stored_positions(digests)] = False
        if not store.marks.is_empty:
            is_plain[
                list(map(store.marks.refuses, records.scopes, records.column("first_put_ns")))
            ] = False
        if is_plain.sum() >= MIN_BULK_BLOCKS:
            blocks[is_plain] = add(records.where(is_plain), last_uses[is_plain])
        return blocks.tolist()

    def _take_slots(
        self,
        sizes: list[int],
        put: Put,
        now: float,
        lineage: Callable[[], tuple[set[int], bool]],
    ) -> list[int]:
        store, tenant = self._store, self._tenant_of(put.scope)
        slots: list[int] = []
        found: list[tuple[set[int], bool]] = []

        def own() -> tuple[set[int], bool]:
            if not found:
                found.append(lineage())
            return found[0]

        for size, alike in groupby(sizes):
            count = allowed = len(list(alike))
            if tenant and tenant.ram.room < count * padded(size):
                keep, broken = own()
                allowed = make_ram_room(store, tenant, size, count, now, keep, may_drop=not broken)
            room = Reclaimer(store, size, allowed, put.node, tenant)
            room.take_from_guests(now, lambda: own()[0])
            room.take_saved(now)
            if room.missing:
                keep, broken = own()
                room.take_from_victims(now, keep, broken_only=broken)
            slots += room.slots
            if len(room.slots) < count:
                break
        return slots

    def _tenant_of(self, scope: Scope) -> Tenant | None:
        tenants = self._store.tenants
        return tenant if tenants.is_on and (tenant := tenants.named_by(scope)).number else None

    def _publish_singly(
        self, put: Put, slots: Sequence[int], checksums: Sequence[int], now: float
    ) -> tuple[list[int], list[int]]:
        """The leading blocks that are now held, and those of them that are new."""
        store = self._store
        run: list[int] = []
        new = []
        for digest, size, slot, checksum in zip(
            put.digests, put.sizes, slots, checksums, strict=False
        ):
            block = store.catalog.find(digest, put.layer)
            if not block:
                if slot == HELD:
                    break  # It was evicted meanwhile, and its descendants would be useless.
                parent = run[-1] if run else store.parent_entry(put.parent, put.layer)
                address = Address(digest, put.layer)
                block = store.describe(
                    address, put.layers, size, checksum, parent, put.scope, put.first_put_ns, now
                )
                store.add_to_ram([block], [slot])
                new.append(block)
            run.append(block)
        return run, new

    def _check(self, put: Put) -> None:
        if len(put.digests) != len(put.sizes):
            raise InvalidRequest(f"{len(put.digests)} digests came with {len(put.sizes)} blocks")
        for size in set(put.sizes):
            check_shape(put.layer, put.layers, size)
            if size > self._store.arena.capacity_bytes:
                raise InvalidRequest(
                    f"a block of {size} bytes is larger than the whole RAM tier "
                    f"({self._store.arena.capacity_bytes} bytes): raise kv.ram_gib"
                )
        distinct = len(set(put.digests))
        if distinct < len(put.digests) and distinct < len(
            {*zip(put.digests, put.sizes, strict=True)}
        ):
            raise InvalidRequest("one digest appears twice in a put, with different sizes")

    def _remove_unknown_layers(self, run: Run, position: int, now: float) -> None:
        """Blocks of an unknown scope come as single layers, so their shape proves nothing."""
        catalog = self._store.catalog
        covered = [
            entry
            for entry in catalog.entries_of(run.digests[position])
            if 0 <= catalog.first_layers[entry] - run.layer < run.layers
            and catalog.tiers[entry] & STORED
            and catalog.scope(entry) == UNKNOWN_SCOPE
        ]
        self._store.remove(covered, now)

    def _find_same(self, digest: bytes, layer: int, layers: int, size: int | None) -> int:
        """The stored block of exactly this shape, or 0. Raises if another one is in its way."""
        catalog = self._store.catalog
        entries = catalog.entries_of(digest)
        for entry in entries:
            first, count = catalog.first_layers[entry], catalog.layer_counts[entry]
            if catalog.tiers[entry] & STORED and first < layer + layers and layer < first + count:
                if (first, count) == (layer, layers) and size in (None, catalog.sizes[entry]):
                    return entry
                raise InvalidRequest(
                    f"digest {digest.hex()[:16]} already holds layers {first} to "
                    f"{first + count - 1} in {catalog.sizes[entry]} bytes, so it cannot take "
                    f"layers {layer} to {layer + layers - 1} in {size or 'any size'}: blocks are "
                    "immutable, and whatever changes their shape belongs in the scope"
                )
        if len(entries) >= MAX_RANGES_PER_DIGEST:
            raise InvalidRequest(
                f"digest {digest.hex()[:16]} has {MAX_RANGES_PER_DIGEST} layer ranges, which is "
                "the limit: store several layers as one block"
            )
        return 0

    def _lineage(
        self, put: Put, held: list[int], earlier: Put | None, now: float
    ) -> tuple[set[int], bool]:
        """The put's own blocks with their ancestors, and whether its chain is broken."""
        catalog, series = self._store.catalog, put.series
        series.protected.update(held)
        if earlier:
            known = catalog.known_positions(earlier.digests)
            series.protected.update(
                catalog.find(earlier.digests[at], earlier.layer) for at in known
            )
        if not needs_ancestors(put.scope):
            return series.protected, False
        parent = series.first_open_parent if earlier else put.parent
        return series.protected, series.extend(self._store, parent, (earlier or put).layer, now)


def _unfilled(blocks: list[int]) -> list[int]:
    return [] if all(blocks) else [at for at, block in enumerate(blocks) if not block]


def _have_nested_layers(records: Records) -> bool:
    """Whether a child's first layer is a later one of its parent, which is among them too."""
    if not records.rows["layer"].any():
        return False
    digests, parents, layers, counts = map(records.column, ("digest", "parent", "layer", "layers"))
    later = defaultdict(list)
    for digest, layer, count in zip(digests, layers, counts, strict=True):
        if count > 1:
            later[digest].append(range(layer + 1, layer + count))
    children = zip(parents, layers, strict=True)
    return any(layer in span for parent, layer in children for span in later.get(parent, ()))
