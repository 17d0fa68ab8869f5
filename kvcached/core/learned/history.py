"""Which segment each block belongs to, and the ghosts of evicted blocks."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator

from kvcached.abc.policy import Blocks
from kvcached.core.flat import integers
from kvcached.core.learned.segment import Past, Segment
from kvcached.core.learned.survival import Survival

MAX_SEGMENTS = 1 << 16
MAX_GHOSTS = 1 << 22
_GHOSTS_PER_HELD_BLOCK = 16
_GHOSTS_ALWAYS_ALLOWED = 1 << 16


class History:
    """Segments in order of last use. The oldest go when there are too many, or too many ghosts.

    `moved` is told the row of each segment that blocks have been cut from.
    """

    def __init__(self, blocks: Blocks, survival: Survival, moved: Callable[[int], None]) -> None:
        self.row_of = integers("I", blocks.capacity)
        """Each block's segment, or 0 for a block that has none."""
        self.segments: OrderedDict[int, Segment] = OrderedDict()
        self.held_bytes = 0
        self._position = integers("I", blocks.capacity)
        self._blocks = blocks
        self._survival = survival
        self._moved = moved
        self._by_head: dict[int, Segment] = {}
        self._held = 0
        self._remembered = 0

    def ancestry(self, block: int) -> Iterator[tuple[Segment, int]]:
        """The segments from `block` up to its chain's head, with how many of each lead to it."""
        seen = set()
        while (row := self.row_of[block]) and row not in seen:
            seen.add(row)
            segment = self.segments[row]
            yield segment, self._position[block] - segment.taken + 1
            head = segment.blocks[0]
            block = self._blocks.parent(head) if head else 0

    def rank_in_segment(self, block: int) -> int:
        """How many of its segment's blocks lead up to `block`, with itself."""
        row = self.row_of[block]
        return self._position[block] - self.segments[row].taken + 1 if row else 1

    def recognise(self, fingerprints: "array[int]", start: int) -> tuple[Segment | None, int]:
        """The segment that begins with `fingerprints[start]`, and for how long the two agree."""
        segment = self._by_head.get(fingerprints[start])
        if segment is None:
            return None, 0
        # Digests are chained, so two runs that agree at one position agree before it.
        known = segment.fingerprints
        agreed, limit = 1, min(len(known), len(fingerprints) - start)
        while agreed < limit:
            middle = (agreed + limit + 1) // 2
            if known[middle - 1] == fingerprints[start + middle - 1]:
                agreed = middle
            else:
                limit = middle - 1
        return segment, agreed

    def create(self, depth: int, block_bytes: int, past: Past) -> Segment:
        segment = Segment(self._survival.allocate(), depth, block_bytes, past)
        self.segments[segment.row] = segment
        return segment

    def append(self, segment: Segment, fingerprints: "array[int]", run: "array[int]") -> None:
        """Add blocks to the end of `segment`. They may still be listed in another."""
        if not segment.blocks:
            self._by_head[fingerprints[0]] = segment
        row, row_of, position_of = segment.row, self.row_of, self._position
        first = segment.taken + len(segment.blocks)
        segment.fingerprints += fingerprints
        segment.blocks += run
        for position, block in enumerate(run, first):
            if row_of[block] and block:
                self.drop(block)
            row_of[block] = row
            position_of[block] = position
        row_of[0] = 0
        self._remembered += len(run)
        self._count_held(segment, len(run) - run.count(0))
        self.segments.move_to_end(row)

    def cut(self, segment: Segment, count: int) -> tuple["array[int]", "array[int]"]:
        """Take the first `count` fingerprints and blocks out of `segment`, as reused."""
        fingerprints, run = segment.fingerprints[:count], segment.blocks[:count]
        del segment.fingerprints[:count], segment.blocks[:count]
        segment.taken += count
        segment.depth += count
        self._remembered -= count
        self._count_held(segment, run.count(0) - count)
        row_of = self.row_of
        for block in run:
            row_of[block] = 0
        if self._by_head.get(fingerprints[0]) is segment:
            del self._by_head[fingerprints[0]]
        if segment.blocks:
            self._by_head[segment.fingerprints[0]] = segment
        else:
            del self.segments[segment.row]
        self._survival.reuse(segment.row, len(segment.blocks))
        self._moved(segment.row)
        return fingerprints, run

    def remove(self, segment: Segment) -> tuple["array[int]", "array[int]"]:
        """Take everything out of `segment`, and learn nothing from it."""
        taken = self.cut(segment, len(segment.blocks))
        self._survival.discard(segment.row)
        return taken

    def drop(self, block: int) -> None:
        """Turn `block` into a ghost."""
        row = self.row_of[block]
        if row:
            segment = self.segments[row]
            segment.blocks[self._position[block] - segment.taken] = self.row_of[block] = 0
            self._count_held(segment, -1)

    def trim(self) -> None:
        allowed = min(max(_GHOSTS_PER_HELD_BLOCK * self._held, _GHOSTS_ALWAYS_ALLOWED), MAX_GHOSTS)
        # Each request adds only a few segments, so a few removals keep up, and none takes long.
        for _ in range(32):
            if self._remembered - self._held <= allowed:
                break
            self.remove(next(iter(self.segments.values())))
        while len(self.segments) > MAX_SEGMENTS:
            self.remove(next(iter(self.segments.values())))

    def _count_held(self, segment: Segment, change: int) -> None:
        segment.held += change
        self._held += change
        self.held_bytes += change * segment.block_bytes
