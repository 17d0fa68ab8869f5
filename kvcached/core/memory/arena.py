"""Slots in the RAM tier's memory: who owns each, who has pinned it, and making gaps meet.

A slot is named by its first page. It lives while a block owns it or anyone has it pinned, so a
block can be cleared under a reader, and a reservation is just a pinned slot with no owner yet.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvcached.block import PAGE_BYTES
from kvcached.core.catalog import Catalog
from kvcached.core.flat import integers, scatter
from kvcached.core.memory.extents import FreeExtents, NodeExtents
from kvcached.core.memory.residue import Residue
from kvcached.core.states import SLOT_MOVES, SlotMove, SlotState, StateColumn

# Bounds on one compaction, which runs inside a put. Past them the put evicts more instead.
_COMPACTION_STARTS = 16
_COMPACTION_SLOTS = 512
_COMPACTION_PAGES = (64 << 20) // PAGE_BYTES

Carry = Callable[[int, int, int], None]
"""Moves a block's bytes from one slot to the one that it now owns, given their length in pages."""


class Arena:
    """The allocator of the RAM tier. It knows blocks only as the owners of slots."""

    def __init__(self, memory: memoryview, catalog: Catalog, carry: Carry | None = None) -> None:
        self.memory = memory
        self._catalog = catalog
        self._pages = len(memory) // PAGE_BYTES
        self._extents = FreeExtents(self._pages)
        self._lengths = integers("I", self._pages)
        self._owners = integers("I", self._pages)
        self._states = StateColumn(SlotState, SLOT_MOVES, self._pages)
        self._pins: dict[int, int] = {}
        self._residue: Residue | None = None
        self.capacity_bytes = self._pages * PAGE_BYTES
        self.slots = self.pinned_bytes = 0
        self.numa_nodes = 1
        self.carry = carry or self.copy_pages
        self.on_settled: Callable[[Sequence[int]], None] | None = None
        """Hears of slots that get their blocks or are freed, either of which ends a reservation."""

    @property
    def free_bytes(self) -> int:
        return self._extents.free_pages * PAGE_BYTES

    @property
    def used_bytes(self) -> int:
        return self.capacity_bytes - self._extents.free_pages * PAGE_BYTES

    def view(self, slot: int) -> memoryview:
        return self.memory[slot * PAGE_BYTES : (slot + self._lengths[slot]) * PAGE_BYTES]

    def owner(self, slot: int) -> int:
        return self._owners[slot]

    def is_pinned(self, slot: int) -> bool:
        return slot in self._pins

    def pins(self, slot: int) -> int:
        return self._pins.get(slot, 0)

    def could_fit(self, size: int, count: int) -> int:
        """How many of `count` slots would fit between the pinned ones if all else were evicted."""
        length, pins = -(-size // PAGE_BYTES), len(self._pins)
        unpinned = self._pages - self.pinned_bytes // PAGE_BYTES
        # Each stretch between two pins wastes less than one slot.
        if unpinned - (pins + 1) * (length - 1) >= count * length:
            return count
        return min(count, int((self._stretches()[1] // length).sum()))

    def unowned_slots(self) -> set[int]:
        """Those of reservations, and of blocks that were removed under a reader."""
        return {slot for slot in self._pins if not self._owners[slot]}

    def track_residue(self, *, is_reused: bool) -> Residue:
        """From now on, note the pages that are freed; with `is_reused`, those free now too."""
        self._residue = Residue(self.memory)
        for start in self._extents.largest_first() if is_reused else ():
            self._residue.add(start, self._extents.length_at(start))
        return self._residue

    def divide(self, nodes: Mapping[int, range]) -> None:
        """Tell an empty arena which offsets lie on each NUMA node."""
        assert not self.slots
        spans = {n: range(s.start // PAGE_BYTES, s.stop // PAGE_BYTES) for n, s in nodes.items()}
        spans = {node: span for node, span in spans.items() if span}
        if len(spans) > 1:
            self._extents, self.numa_nodes = NodeExtents(self._pages, spans), len(spans)

    def allocate(self, size: int, count: int, node: int | None = None) -> list[int]:
        """Up to `count` new slots, each pinned once. They are on `node` while it has room."""
        length = -(-size // PAGE_BYTES)
        slots: list[int] = []
        while len(slots) < count and (run := self._extents.take(length, count - len(slots), node)):
            slots += run
            if self._residue:
                self._residue.hand_out(run, size)
        self._open(slots, length)
        return slots

    def claim(self, extents: set[tuple[int, int]]) -> set[tuple[int, int]]:
        """In an empty arena, make slots at given pages with given sizes, each pinned once.

        Returns those that lie inside the arena and overlap no earlier one.
        """
        claimed = set()
        by_length = defaultdict(list)
        end = 0
        self._extents.take_whole(0)
        for extent in sorted(extents):
            slot, length = extent[0], extent[1] // PAGE_BYTES
            if end <= slot < slot + length <= self._pages:
                if end < slot:
                    self._extents.give(end, slot - end)
                end = slot + length
                by_length[length].append(slot)
                claimed.add(extent)
        if end < self._pages:
            self._extents.give(end, self._pages - end)
        for length, slots in by_length.items():
            self._open(slots, length)
        return claimed

    def pin(self, slot: int) -> None:
        pins = self._pins.get(slot, 0)
        self._pins[slot] = pins + 1
        if not pins:
            self.pinned_bytes += self._lengths[slot] * PAGE_BYTES

    def unpin(self, slot: int) -> None:
        self.unpin_all((slot,))

    def unpin_all(self, slots: Iterable[int]) -> None:
        pins, lengths, owners = self._pins, self._lengths, self._owners
        pages, unowned = 0, []
        for slot in slots:
            if left := pins.pop(slot) - 1:
                pins[slot] = left
            else:
                pages += lengths[slot]
                if not owners[slot]:
                    unowned.append(slot)
        self.pinned_bytes -= pages * PAGE_BYTES
        if unowned:
            self._free(unowned)

    def bind(self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        self._states.move(SlotMove.BIND, slots)
        scatter(self._owners, slots, blocks)
        if self.on_settled:
            self.on_settled(slots)

    def unbind(self, slots: Sequence[int]) -> None:
        self._states.move(SlotMove.UNBIND, slots)
        owners, pins, unpinned = self._owners, self._pins, []
        for slot in slots:
            owners[slot] = 0
            if slot not in pins:
                unpinned.append(slot)
        self._free(unpinned)

    def compact(self, size: int) -> bool:
        """Move a few blocks to open a gap of `size` bytes. False if that costs too much.

        This is what lets room move between block sizes without evicting warm neighbours.
        """
        wanted = -(-size // PAGE_BYTES)
        best: tuple[int, int] | None = None
        budget = _COMPACTION_PAGES
        for start in islice(self._extents.largest_first(), _COMPACTION_STARTS):
            if plan := self._plan(start, wanted, budget):
                end, budget = plan
                best = start, end
        if best:
            self._slide(*best)
            return True
        starts, lengths = self._stretches()
        widest = int(starts[lengths.argmax()])
        gaps = islice(self._extents.largest_first(), _COMPACTION_STARTS)
        return any(self._evacuate(start, wanted) for start in [*gaps, widest])

    def copy_pages(self, source: int, target: int, length: int) -> None:
        moving = self.memory[source * PAGE_BYTES : (source + length) * PAGE_BYTES]
        self.memory[target * PAGE_BYTES : (target + length) * PAGE_BYTES] = moving

    def _stretches(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The first page and the length of each stretch between pinned slots."""
        pinned = np.sort(np.fromiter(self._pins, np.intp, len(self._pins)))
        starts = np.concatenate(([0], pinned + np.asarray(self._lengths)[pinned]))
        return starts, np.concatenate((pinned, [self._pages])) - starts

    def _open(self, slots: list[int], length: int) -> None:
        self._states.move(SlotMove.RESERVE, slots)
        scatter(self._lengths, slots, [length] * len(slots))
        self._pins.update(dict.fromkeys(slots, 1))
        self.slots += len(slots)
        self.pinned_bytes += len(slots) * length * PAGE_BYTES

    def _free(self, slots: list[int]) -> None:
        """A chain's slots mostly lie side by side, and then go back as one extent."""
        self._states.move(SlotMove.FREE, slots)
        if self.on_settled:
            self.on_settled(slots)
        lengths = self._lengths
        start = end = 0
        for slot in sorted(slots):
            if slot != end:
                if end:
                    self._give(start, end - start)
                start = slot
            end = slot + lengths[slot]
        if end:
            self._give(start, end - start)
        self.slots -= len(slots)

    def _give(self, start: int, length: int) -> None:
        self._extents.give(start, length)
        if self._residue:
            self._residue.add(start, length)

    def _plan(self, start: int, wanted: int, budget: int) -> tuple[int, int] | None:
        """Where the stretch from `start` with `wanted` free pages ends, and the pages to move."""
        page, free, moved = start, 0, 0
        for _ in range(_COMPACTION_SLOTS):
            gap = self._extents.length_at(page)
            page, free = page + gap, free + gap
            if free >= wanted:
                return page, moved
            if page == self._pages or page in self._pins:
                return None
            moved += self._lengths[page]
            page += self._lengths[page]
            if moved >= budget:
                return None
        return None

    def _slide(self, start: int, end: int) -> None:
        source = target = start
        while source < end:
            if self._extents.length_at(source):
                source += self._extents.take_whole(source)
            else:
                length = self._move(source, target)
                source, target = source + length, target + length
        self._give(target, end - target)

    def _evacuate(self, start: int, wanted: int) -> bool:
        """Empty `wanted` pages from `start` into gaps elsewhere, which pins cannot hinder."""
        extents, end = self._extents, start
        gaps: list[int] = []
        slots: list[int] = []
        while end - start < wanted:
            if end == self._pages or end in self._pins or len(slots) == _COMPACTION_SLOTS:
                return False
            (gaps if (gap := extents.length_at(end)) else slots).append(end)
            end += gap or self._lengths[end]
        if sum(map(self._lengths.__getitem__, slots)) > _COMPACTION_PAGES:
            return False
        taken = [(gap, extents.take_whole(gap)) for gap in gaps]
        targets: list[tuple[int, int]] = []
        for slot in slots:
            if not (target := extents.take(self._lengths[slot], 1)):
                for extent in taken + targets:
                    extents.give(*extent)
                return False
            targets.append((target.start, target.step))
        for slot, (target_page, _) in zip(slots, targets, strict=True):
            self._move(slot, target_page)
        self._give(start, end - start)
        return True

    def _move(self, source: int, target: int) -> int:
        """Move a block to pages that are out of the free extents, and return its length."""
        catalog, block, length = self._catalog, self._owners[source], self._lengths[source]
        self._states.move(SlotMove.SLIDE_OUT, (source,))
        self._states.move(SlotMove.SLIDE_IN, (target,))
        self._owners[source] = 0
        self._owners[target], self._lengths[target] = block, length
        if self._residue:
            self._residue.discard(target, length)
        catalog.generations[block] += 1
        self.carry(source, target, length)
        catalog.pages[block] = target
        catalog.generations[block] += 1
        return length
