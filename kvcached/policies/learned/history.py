"""Which segment each block belongs to, and the ghosts of evicted blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

import numpy as np

from kvcached.abc.policy import Blocks
from kvcached.core.flat import integers
from kvcached.policies.learned.ages import Ints
from kvcached.policies.learned.segment import NOTHING, Fingerprints, Segment

MAX_SEGMENTS = 1 << 16
MAX_GHOSTS = 1 << 22
ROWS = MAX_SEGMENTS + 128
"""With room for what one report adds before `trim`. Row 0 is never used."""
_GHOSTS_PER_HELD_BLOCK = 16
_GHOSTS_ALWAYS_ALLOWED = 1 << 16


class History:
    """Segments in order of last use. The oldest go when there are too many, or too many ghosts.

    `on_move` is told the row of a segment that blocks have left. `on_end` is told of a segment
    whose wait is over, for all or some of its blocks, and how many of them have not been reused.
    """

    def __init__(
        self,
        blocks: Blocks,
        on_move: Callable[[int], None],
        on_end: Callable[[Segment, int], None],
    ) -> None:
        self.row_of = integers("I", blocks.capacity)
        """Each block's segment, or 0 for a block that has none."""
        self.segments: OrderedDict[int, Segment] = OrderedDict()
        self._position_of = integers("I", blocks.capacity)
        self._rows = np.frombuffer(self.row_of, np.uint32)
        self._positions = np.frombuffer(self._position_of, np.uint32)
        self._parent = blocks.parent
        self._on_move, self._on_end = on_move, on_end
        self._by_head: dict[int, Segment] = {}
        self._free_rows: list[int] = []
        self._held = self._remembered = 0

    def rank(self, block: int) -> int:
        """How many of its segment's blocks lead up to `block`, with itself."""
        return self._position_of[block] - self.segments[self.row_of[block]].taken + 1

    def count_known(self, run: Ints) -> int:
        """How many leading blocks have a segment; 0 if others that have one come after a gap."""
        rows = self._rows.take(run)
        known = int(np.count_nonzero(rows))
        return known if known in (0, len(run)) or not np.count_nonzero(rows[known:]) else 0

    def head(self, segment: Segment) -> int:
        """Its first block, or 0 if that is a ghost."""
        block: int = segment.blocks.item(0)
        is_held = self.row_of[block] == segment.row and self._position_of[block] == segment.taken
        return block if is_held else 0

    def ancestry(self, block: int) -> Iterator[tuple[Segment, int]]:
        """The segments from `block` up to its chain's head, with how many of each lead to it."""
        seen = set()
        while (row := self.row_of[block]) and row not in seen:
            seen.add(row)
            segment = self.segments[row]
            yield segment, self.rank(block)
            head = self.head(segment)
            block = self._parent(head) if head else 0

    def recognise(self, fingerprints: Fingerprints) -> tuple[Segment | None, int]:
        """The segment that begins as `fingerprints` does, and for how long the two agree."""
        segment = self._by_head.get(fingerprints.item(0))
        if segment is None:
            return None, 0
        common = min(len(fingerprints), len(segment.fingerprints))
        return segment, int(
            (fingerprints[:common] != segment.fingerprints[:common]).argmax()
        ) or common

    def create(self, request: int) -> Segment:
        row = self._free_rows.pop() if self._free_rows else len(self.segments) + 1
        segment = self.segments[row] = Segment(row, request, None, None, NOTHING, NOTHING)
        return segment

    def append(self, segment: Segment, fingerprints: Fingerprints, run: Ints) -> None:
        """Add blocks to the end of `segment`, with 0 for a ghost."""
        rows, first = self._rows, segment.taken + len(segment.blocks)
        if listed := int(np.count_nonzero(earlier := rows.take(run))):
            self._held -= listed
            for row in set(earlier.tolist()):
                self._on_move(row)
        if not len(segment.blocks):
            self._by_head[fingerprints.item(0)] = segment
        segment.fingerprints = np.concatenate((segment.fingerprints, fingerprints))
        segment.blocks = np.concatenate((segment.blocks, run))
        rows[run], self._positions[run] = segment.row, np.arange(first, first + len(run))
        self.row_of[0] = 0
        self._remembered += len(run)
        self._held += int(np.count_nonzero(run))

    def cut(self, segment: Segment, count: int) -> tuple[Fingerprints, Ints]:
        """Take the first `count` fingerprints and blocks out of `segment`, as reused."""
        taken = self._take_head(segment, count)
        self._on_end(segment, len(segment.blocks))
        return taken

    def hand_over(self, old: Segment, request: int) -> Segment:
        """`cut` all of a segment and `append` it to a new one, with no work for each block."""
        new = Segment(old.row, request, None, None, old.fingerprints, old.blocks, old.taken)
        old.fingerprints = old.blocks = NOTHING
        self._on_end(old, 0)
        self.segments[new.row] = self._by_head[new.fingerprints.item(0)] = new
        self.segments.move_to_end(new.row)
        return new

    def split_last(self, segment: Segment) -> Segment:
        """Give the last of its several blocks a segment of its own."""
        last, position = self.create(segment.request), segment.taken + len(segment.blocks) - 1
        last.fingerprints, last.blocks = (
            segment.fingerprints[-1:].copy(),
            segment.blocks[-1:].copy(),
        )
        segment.fingerprints, segment.blocks = segment.fingerprints[:-1], segment.blocks[:-1]
        self._by_head[last.fingerprints.item(0)] = last
        block = last.blocks.item(0)
        if self.row_of[block] == segment.row and self._position_of[block] == position:
            self.row_of[block], self._position_of[block] = last.row, 0
            self._on_move(segment.row)
        return last

    def drop(self, block: int) -> None:
        """Turn `block` into a ghost."""
        if self.row_of[block]:
            self.row_of[block] = 0
            self._held -= 1

    def trim(self) -> None:
        allowed = min(max(_GHOSTS_PER_HELD_BLOCK * self._held, _GHOSTS_ALWAYS_ALLOWED), MAX_GHOSTS)
        # Each report adds only a few segments, so a few removals keep up, and none takes long.
        for _ in range(32):
            if self._remembered - self._held <= allowed:
                break
            self._remove_oldest()
        while len(self.segments) > MAX_SEGMENTS:
            self._remove_oldest()

    def _remove_oldest(self) -> None:
        segment = next(iter(self.segments.values()))
        unused = len(segment.blocks)
        self._take_head(segment, unused)
        self._on_end(segment, unused)

    def _take_head(self, segment: Segment, count: int) -> tuple[Fingerprints, Ints]:
        fingerprints, run = segment.fingerprints[:count], segment.blocks[:count]
        # A ghost's number may since have gone to another block, even one of this segment.
        is_held = self._rows.take(run) == segment.row
        if np.count_nonzero(is_held):
            is_held &= self._positions.take(run) == np.arange(segment.taken, segment.taken + count)
        run = run * is_held
        self._rows[run] = 0
        self._held -= int(np.count_nonzero(is_held))
        self._remembered -= count
        # Copies, because a view would keep the whole of a long array alive.
        segment.fingerprints = segment.fingerprints[count:].copy()
        segment.blocks = segment.blocks[count:].copy()
        segment.taken += count
        if self._by_head.get(head := fingerprints.item(0)) is segment:
            del self._by_head[head]
        if len(segment.blocks):
            self._by_head[segment.fingerprints.item(0)] = segment
        else:
            del self.segments[segment.row]
            self._free_rows.append(segment.row)
        self._on_move(segment.row)
        return fingerprints, run
