"""Puts requests back together from the matches, gets and puts that the daemon hears of."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from zlib import crc32

import numpy as np

from kvcached.abc.policy import Blocks, Use
from kvcached.core.steps import Steps
from kvcached.policies.learned.ages import Ints
from kvcached.policies.learned.clock import Clock
from kvcached.policies.learned.history import History
from kvcached.policies.learned.segment import Fingerprints, Past, Segment

MAX_OPEN_REQUESTS = 1024
_MAX_SEGMENTS_PER_REQUEST = 64
_MAX_SEARCHED_REQUESTS = 128


class Request(Steps):
    """One engine request, as far as it has been heard."""

    def __init__(self, use: Use, clock: Clock, block_tokens: int, scope: int) -> None:
        super().__init__(use)
        self.number = self.heard_at = clock.requests
        self.ticks, self.seconds = clock.ticks, clock.seconds
        self.block_tokens = block_tokens
        self.scope = scope
        self.origin = 0
        """The fingerprint at which its shared prefix ends."""
        self.parts: list[tuple[Segment, Past | None]] = []
        """Its segments, head first, each with its past before this request; None if it is new."""
        self.blocks = 0
        self.known_blocks = 0
        self.previous: Past | None = None
        """The past of its last known block."""
        self.fork: Segment | None = None
        """The segment that this block was taken from."""
        self.tip_fingerprint = 0
        self.puts = 0
        self.awaits_get = False
        """It has matched blocks that it has yet to read."""
        self.expected_blocks = 0
        """Its whole length, while more of it is expected."""
        self.may_repeat_more = False
        """What it lacks so far may be ghosts, which a match cannot tell from new blocks."""
        self.is_described = self.is_finished = False

    def can_add(self, past: Past | None) -> bool:
        """Whether blocks with that past belong in its last segment."""
        parts = self.parts
        if parts and not len(parts[-1][0].blocks):  # Later requests have taken all of it.
            parts[:] = [part for part in parts if len(part[0].blocks)]
        return bool(parts) and (
            _alike(parts[-1][1], past) or len(parts) >= _MAX_SEGMENTS_PER_REQUEST
        )


class Assembler:
    """Decides which request each report belongs to, and moves the blocks into its segments.

    `on_segment` is told of each new segment. `describe` must give a past to all of a request's.
    """

    def __init__(
        self,
        blocks: Blocks,
        history: History,
        clock: Clock,
        on_segment: Callable[[Segment, float], None],
        describe: Callable[[Request], None],
    ) -> None:
        self._blocks = blocks
        self._history = history
        self._clock = clock
        self._on_segment, self._describe = on_segment, describe
        self._open: OrderedDict[int, Request] = OrderedDict()

    def repeated(self, use: Use, last: int, missing: int) -> Request | None:
        """The request that has already told of a run which ends in `last`, if there is one."""
        row = self._history.row_of[last]
        user = self._open.get(self._history.segments[row].request) if row else None
        if user is None:
            return None
        is_latest = user.number == self._clock.requests
        if not user.is_repeated_by(use, last, missing, is_latest=is_latest):
            return None
        user.use = use
        user.awaits_get &= use == Use.MATCH or (use == Use.GET and last != user.tip)
        return user

    def chains(self, listed: Sequence[int]) -> Iterator["array[int]"]:
        """The blocks, split wherever one does not follow its predecessor."""
        start, run = 0, array("q", listed)
        if len(run) > 1 and not self._blocks.is_chain(run):
            for end in range(1, len(run)):
                if self._blocks.parent(run[end]) != run[end - 1]:
                    yield run[start:end]
                    start = end
        yield run[start:]

    def hear(self, use: Use, run: "array[int]", missing: int, now: float) -> Request:
        """The request that the chain `run` begins or extends."""
        history, last = self._history, run[-1]
        numbers = np.frombuffer(run, np.int64)
        known, anchor = history.count_known(numbers), self._blocks.parent(run[0])
        request: Request | None = None
        reused: list[tuple[Segment, int]] = []
        for segment, count in history.ancestry(run[known - 1] if known else anchor):
            user = self._open.get(segment.request)
            is_tip = user and segment.blocks.item(count - 1) == user.tip
            if user and is_tip and user.is_continued_by(use, anchor):
                request = user
                break
            reused.append((segment, count))
        if use == Use.PUT and anchor and not (known or history.row_of[anchor]):
            request = self._ending_in(anchor)
        request = request or self._begin(use, last, now)
        request.use, request.missing, request.tip = use, missing, last
        for segment, count in reversed(reused):
            self._add_known(request, segment, count)
        if known < len(run):
            fingerprints = np.frombuffer(self._blocks.fingerprints(run[known:]), np.int64)
            self._add_put(request, fingerprints, numbers[known:])
        request.puts += use == Use.PUT
        request.awaits_get = use == Use.MATCH
        request.tip_fingerprint = request.parts[-1][0].fingerprints.item(-1)
        request.is_described = request.is_finished = False
        return request

    def split_tail(self, request: Request) -> None:
        """The last block gets a segment of its own: it often holds what the next turn rewrites."""
        segment, past = request.parts[-1]
        is_crowded = len(request.parts) >= _MAX_SEGMENTS_PER_REQUEST
        if past is None and len(segment.blocks) > 1 and not is_crowded:
            self._add_part(request, self._history.split_last(segment), None)

    def _ending_in(self, evicted: int) -> Request | None:
        """The recent request whose last block so far has gone before its next put came."""
        [fingerprint] = self._blocks.fingerprints([evicted])
        recent = islice(reversed(self._open.values()), _MAX_SEARCHED_REQUESTS)
        return next((r for r in recent if r.tip_fingerprint == fingerprint), None)

    def _begin(self, use: Use, block: int, now: float) -> Request:
        self._clock.count_request(now)
        scope = self._blocks.scope(block)
        request = Request(use, self._clock, scope.block_size, crc32(scope.root))
        self._open[request.number] = request
        if len(self._open) > MAX_OPEN_REQUESTS:
            oldest = self._open.popitem(last=False)[1]
            if not oldest.is_described:
                self._describe(oldest)
        return request

    def _add_put(self, request: Request, fingerprints: Fingerprints, run: Ints) -> None:
        """Add blocks that have no segment: first the ghosts that have come back, then the new."""
        while len(run):
            segment, count = self._history.recognise(fingerprints)
            if segment is None or segment.request == request.number:
                request.may_repeat_more = False
                request.blocks += len(run)
                self._extend(request, None, fingerprints, run)
                return
            self._add_known(request, segment, count, run[:count])
            fingerprints, run = fingerprints[count:], run[count:]

    def _add_known(
        self, request: Request, segment: Segment, count: int, returned: Ints | None = None
    ) -> None:
        """Take blocks from the head of `segment`. Ghosts have `returned` under new numbers."""
        if segment.past is None and segment.request in self._open:
            self._describe(self._open[segment.request])
        past = request.previous = segment.past
        if past and past.forks > 1:
            request.origin = segment.fingerprints.item(count - 1)
        if returned is None and count == len(segment.blocks) and not request.can_add(past):
            self._add_part(request, self._history.hand_over(segment, request.number), past)
        else:
            fingerprints, run = self._history.cut(segment, count)
            self._extend(request, past, fingerprints, run if returned is None else returned)
        request.fork = segment
        rest = segment if len(segment.blocks) else segment.following
        request.may_repeat_more = bool(rest and len(rest.blocks) and not self._history.head(rest))
        request.known_blocks += count
        request.blocks += count

    def _extend(
        self, request: Request, past: Past | None, fingerprints: Fingerprints, run: Ints
    ) -> None:
        if request.can_add(past):
            request.parts[-1] = request.parts[-1][0], past
        else:
            self._add_part(request, self._history.create(request.number), past)
        self._history.append(request.parts[-1][0], fingerprints, run)

    def _add_part(self, request: Request, segment: Segment, past: Past | None) -> None:
        request.parts.append((segment, past))
        self._on_segment(segment, request.ticks)


def _alike(one: Past | None, other: Past | None) -> bool:
    if one is None or other is None:
        return one is other
    return (
        one.visit.number == other.visit.number
        and one.uses.bit_length() == other.uses.bit_length()
        and one.forks.bit_length() == other.forks.bit_length()
    )
