"""Letting blocks into RAM: reserve room at once, then commit. Nothing here waits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, groupby
from typing import Self

import attrs

from kvcached.abc import Use
from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, BlockMeta, Tier, check_shape, padded
from kvcached.core.catalog import MIN_BULK_BLOCKS, NewChain
from kvcached.core.memory.reclaim import Reclaimer
from kvcached.core.series import PutSeries
from kvcached.core.store import Store
from kvcached.errors import InvalidRequest
from kvcached.wire.legacy import LEGACY_SCOPE
from kvcached.wire.local import HELD
from kvcached.wire.table import STORED

MAX_RANGES_PER_DIGEST = 1024


@attrs.frozen
class Put:
    """Consecutive blocks of one chain."""

    scope: Scope
    digests: Sequence[bytes]
    sizes: Sequence[int]
    first_put_ns: int
    layer: int = 0
    layers: int = 1
    parent: bytes | None = None
    series: PutSeries = attrs.field(factory=PutSeries, eq=False)

    @classmethod
    def of(cls, meta: BlockMeta) -> Self:
        digest, layer = meta.address
        return cls(
            meta.scope, [digest], [meta.size], meta.first_put_ns, layer, meta.layers, meta.parent
        )


class Admission:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.on_growth: Callable[[], None] = lambda: None
        """Called when RAM has filled further, so that the evictor can start at once."""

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
        held = self._find_held(put, store.catalog.known_positions(put.digests), now)
        if store.marks.refuses(put.scope, put.first_put_ns):
            return []
        put.series.add_piece(put.parent)
        store.recency.touch(filter(None, held), put.series.use_time(now))
        wanted = [size for block, size in zip(held, put.sizes, strict=True) if not block]
        if sum(wanted) + len(wanted) * PAGE_BYTES > max_bytes:
            del wanted[bisect_left(list(accumulate(map(padded, wanted), initial=0)), max_bytes) :]
        taken = iter(self._take_slots(wanted, now, lambda: self._lineage(put, held, earlier)))
        slots = []
        for block in held:
            if (slot := HELD if block else next(taken, None)) is None:
                break
            slots.append(slot)
        self.on_growth()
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
        if store.marks.refuses(put.scope, put.first_put_ns):
            return 0
        put.series.end_piece(put.parent)
        digests = put.digests[: len(slots)]
        known = store.catalog.known_positions(digests)
        # Another put may have taken an address since the reservation.
        self._find_held(put, known, now)
        self.on_growth()
        when = put.series.use_time(now)
        # Blocks after the last one that the catalog knows go in together, which is far quicker.
        start = known[-1] + 1 if known else 0
        if (
            len(digests) - start < MIN_BULK_BLOCKS
            or HELD in slots[start:]
            or len({put.parent, *digests}) <= len(digests)
        ):
            start = len(digests)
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
            store.recency.touch(run, now)
            store.on_fetched(new + chain, Tier.REMOTE)
        else:
            store.record_use(Use.PUT, run, len(put.digests) - len(run), now, when, fresh=len(chain))
            store.counters.puts += len(new) + len(chain)
        if chain:
            store.ram_victims.add_all(chain, now)
        for block in reversed(new):
            store.ram_victims.add(block, now)
        return len(run)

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
        self.on_growth()

    def take_spare_room(self, size: int, now: float, keep: Container[int] = ()) -> int | None:
        """A pinned slot made of free room and of blocks that the SSD also holds, except `keep`."""
        room = Reclaimer(self._store, size, 1)
        room.take_spare(now, keep)
        self.on_growth()
        return room.slots[0] if room.slots else None

    def take_room(self, size: int, now: float, keep: Container[int]) -> int | None:
        """A pinned slot made by dropping victims, except `keep`."""
        room = Reclaimer(self._store, size, 1)
        room.take_from_victims(now, keep)
        return room.slots[0] if room.slots else None

    def _take_slots(
        self, sizes: list[int], now: float, lineage: Callable[[], tuple[set[int], bool]]
    ) -> list[int]:
        slots: list[int] = []
        protected: set[int] | None = None
        broken = False
        for size, alike in groupby(sizes):
            room = Reclaimer(self._store, size, len(list(alike)))
            room.take_spare(now)
            if room.missing:
                if protected is None:
                    protected, broken = lineage()
                room.take_from_victims(now, protected, broken_only=broken)
            slots += room.slots
            if room.missing:
                break
        return slots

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
                store.add_to_ram(block, slot)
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

    def _find_held(self, put: Put, known: list[int], now: float) -> list[int]:
        held = [0] * len(put.digests)
        for at in known:
            held[at] = self.make_way(put, at, now)
        return held

    def make_way(self, put: Put, position: int, now: float) -> int:
        """`find_same` for one block of a put, to which layers from release 0.3.1 give way.

        That release cuts a block into its layers, so their shape proves nothing.
        """
        store, catalog, digest = self._store, self._store.catalog, put.digests[position]
        shape = digest, put.layer, put.layers, put.sizes[position]
        try:
            return self.find_same(*shape)
        except InvalidRequest:
            if put.scope == LEGACY_SCOPE:
                raise
        for entry in catalog.entries_of(digest):
            is_covered = 0 <= catalog.first_layers[entry] - put.layer < put.layers
            if (
                is_covered
                and catalog.tiers[entry] & STORED
                and catalog.scope(entry) == LEGACY_SCOPE
            ):
                store.remove(entry, now)
        return self.find_same(*shape)

    def find_same(self, digest: bytes, layer: int, layers: int, size: int) -> int:
        """The stored block of exactly this shape, or 0. Raises if another one is in its way."""
        catalog = self._store.catalog
        entries = catalog.entries_of(digest)
        for entry in entries:
            first, count = catalog.first_layers[entry], catalog.layer_counts[entry]
            if catalog.tiers[entry] & STORED and first < layer + layers and layer < first + count:
                if (first, count, catalog.sizes[entry]) == (layer, layers, size):
                    return entry
                raise InvalidRequest(
                    f"digest {digest.hex()[:16]} already holds layers {first} to "
                    f"{first + count - 1} in {catalog.sizes[entry]} bytes, so it cannot take "
                    f"layers {layer} to {layer + layers - 1} in {size}: blocks are immutable, "
                    "and whatever changes their shape belongs in the scope"
                )
        if len(entries) >= MAX_RANGES_PER_DIGEST:
            raise InvalidRequest(
                f"digest {digest.hex()[:16]} has {MAX_RANGES_PER_DIGEST} layer ranges, which is "
                "the limit: store several layers as one block"
            )
        return 0

    def _lineage(self, put: Put, held: list[int], earlier: Put | None) -> tuple[set[int], bool]:
        """The put's own blocks with their ancestors, and whether its chain is broken."""
        catalog, series = self._store.catalog, put.series
        series.protected.update(held)
        if earlier:
            known = catalog.known_positions(earlier.digests)
            series.protected.update(
                catalog.find(earlier.digests[at], earlier.layer) for at in known
            )
        parent = series.first_open_parent if earlier else put.parent
        return series.protected, series.extend(self._store, parent, (earlier or put).layer)
