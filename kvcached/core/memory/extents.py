"""The arena's free pages: best fit, with neighbours merged as they are freed."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping


class FreeExtents:
    """Runs of free pages, indexed by their start, their end and their length."""

    def __init__(self, pages: int) -> None:
        self.free_pages = 0
        self._pages = pages
        self._length_from: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self._starts_of: dict[int, dict[int, None]] = {}
        self._lengths: list[int] = []
        if pages:
            self._add(0, pages)

    def length_at(self, page: int) -> int:
        """The length of the extent that starts at `page`, or 0."""
        return self._length_from.get(page, 0)

    def largest_first(self) -> Iterator[int]:
        for length in reversed(self._lengths):
            yield from self._starts_of[length]

    def take(self, length: int, count: int, node: int | None = None) -> range:
        """The first pages of up to `count` runs of `length`, all from the extent that fits best.

        `node` matters only to `NodeExtents`.
        """
        position = bisect_left(self._lengths, length)
        if position == len(self._lengths):
            return range(0)
        start = next(reversed(self._starts_of[self._lengths[position]]))
        whole = self.take_whole(start)
        taken = min(count, whole // length) * length
        if taken < whole:
            self._add(start + taken, whole - taken)
        return range(start, start + taken, length)

    def take_whole(self, start: int) -> int:
        """Take the extent at `start` and return its length."""
        length = self._length_from.pop(start)
        del self._start_before[start + length]
        starts = self._starts_of[length]
        if next(reversed(starts)) == start:
            starts.popitem()  # Unlike `del`, this leaves no gap for the next `reversed` to skip.
        else:
            del starts[start]
        if not starts:
            del self._starts_of[length], self._lengths[bisect_left(self._lengths, length)]
        self.free_pages -= length
        return length

    def give(self, start: int, length: int) -> None:
        if start + length in self._length_from:
            length += self.take_whole(start + length)
        if start in self._start_before:
            start = self._start_before[start]
            length += self.take_whole(start)
        self._add(start, length)

    def _add(self, start: int, length: int) -> None:
        self._length_from[start] = length
        self._start_before[start + length] = start
        if length not in self._starts_of:
            self._starts_of[length] = {}
            insort(self._lengths, length)
        self._starts_of[length][start] = None
        self.free_pages += length


class NodeExtents(FreeExtents):
    """Also lists the free pages of each NUMA node. A run may still lie across two nodes."""

    def __init__(self, pages: int, nodes: Mapping[int, range]) -> None:
        self._nodes = {node: (span, FreeExtents(0)) for node, span in nodes.items()}
        self._reaching_into: dict[int, int] = {}
        """For a node whose first page is free, where that page's extent starts."""
        super().__init__(pages)

    def take(self, length: int, count: int, node: int | None = None) -> range:
        """From `node` if it has room, and otherwise from anywhere."""
        if node is None or node not in self._nodes:
            return super().take(length, count)
        span, own = self._nodes[node]
        if not (run := own.take(length, count)):
            return super().take(length, count)
        own.give(run.start, run.stop - run.start)  # It goes with the whole extent, below.
        start = self._reaching_into[node] if run.start == span.start else run.start
        end = start + self.take_whole(start)
        if start < run.start:
            self._add(start, run.start - start)
        if run.stop < end:
            self._add(run.stop, end - run.stop)
        return run

    def take_whole(self, start: int) -> int:
        length = super().take_whole(start)
        for span, own in self._nodes.values():
            if start < span.stop and span.start < start + length:
                own.take_whole(max(start, span.start))
        return length

    def _add(self, start: int, length: int) -> None:
        super()._add(start, length)
        for node, (span, own) in self._nodes.items():
            first, end = max(start, span.start), min(start + length, span.stop)
            if first < end:
                own.give(first, end - first)
                if first == span.start:
                    self._reaching_into[node] = start
