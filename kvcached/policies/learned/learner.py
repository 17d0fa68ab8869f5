"""Keeps the record of intervals, trains the model on it, and has the model rate the segments."""

from collections import OrderedDict
from collections.abc import Callable
from math import isqrt

from kvcached.policies.learned.clock import Clock
from kvcached.policies.learned.features import LEFT_BEHIND, TRAITS
from kvcached.policies.learned.hazard import MAX_BATCH, HazardModel
from kvcached.policies.learned.history import ROWS
from kvcached.policies.learned.intervals import Intervals
from kvcached.policies.learned.scores import MAX_RATED, Scores
from kvcached.policies.learned.segment import Segment

INTERVALS = 2 * ROWS
# A new model has most to gain from each step, so they start often and then come further apart.
_MAX_REQUESTS_PER_STEP = 4
_MAX_STEPS_OWED = 64
# With each step, this many segments come up to be rated again by the better model.
_REVIEWED_PER_STEP = 24


class Learner:
    """`on_score` is told the row of each segment whose score has changed."""

    def __init__(
        self,
        clock: Clock,
        scores: Scores,
        is_held: Callable[[Segment], object],
        on_score: Callable[[int], None],
    ) -> None:
        self._clock = clock
        self._scores = scores
        self._is_held, self._on_score = is_held, on_score
        self._model = HazardModel()
        self._intervals = Intervals(clock, INTERVALS, TRAITS)
        self._unrated: dict[int, Segment] = {}
        self._rated: OrderedDict[int, Segment] = OrderedDict()
        self._step_due_at = 1

    @property
    def batches_to_rate(self) -> int:
        """How many full ones wait."""
        return len(self._unrated) // MAX_RATED

    def protect(self, segment: Segment, born: float) -> None:
        """Rank a new segment above all that are rated, until `rate_soon`."""
        self._scores.protect(segment.row, born)
        self._on_score(segment.row)

    def rate_soon(self, segment: Segment) -> None:
        segment.is_protected = False
        self._unrated[segment.row] = segment

    def watch(self, segment: Segment, traits: list[float], weight: float, born: float) -> None:
        """Begin the segment's interval, or correct its description."""
        segment.interval = segment.interval or self._intervals.take()
        segment.waiting = len(segment.blocks)
        self._intervals.begin(segment.interval, traits, weight, born)

    def end(self, segment: Segment, unused: int) -> None:
        """Its interval is over, with that many blocks not reused."""
        if segment.interval:
            self._intervals.end(segment.interval, max(0.0, 1 - unused / segment.waiting))
        if not len(segment.blocks):
            self._intervals.release(segment.interval)
            self._unlist(segment)

    def resume(self, segment: Segment, left_behind: list[float] | None) -> None:
        """Begin another interval for the blocks that it still has, at their present age."""
        if not (segment.interval and len(segment.blocks)):
            return
        self.end(segment, len(segment.blocks))
        segment.interval, segment.waiting = (
            self._intervals.resume(segment.interval),
            len(segment.blocks),
        )
        if left_behind:
            self._intervals.traits[segment.interval, LEFT_BEHIND] = left_behind
            if not segment.is_protected:
                self.rate_soon(segment)

    def step(self, mean_turn: float) -> None:
        """Train a little, if that is due."""
        requests = self._clock.requests
        if requests < self._step_due_at or not self._intervals.count:
            return
        period = min(1 + isqrt(requests // 256), _MAX_REQUESTS_PER_STEP)
        self._step_due_at = max(self._step_due_at, requests - _MAX_STEPS_OWED * period) + period
        self._model.train(self._intervals.draw(MAX_BATCH), self._intervals.count, mean_turn)
        for _ in range(min(len(self._rated), _REVIEWED_PER_STEP)):
            row, segment = self._rated.popitem(last=False)
            if self._is_held(segment):
                self._unrated[row] = segment

    def rate(self) -> None:
        """Rate a batch of the segments that wait for it."""
        if not (unrated := self._unrated):
            return
        batch = dict(unrated.popitem() for _ in range(min(len(unrated), MAX_RATED)))
        traits = self._intervals.traits.take(
            [segment.interval for segment in batch.values()], axis=0
        )
        self._scores.rate(list(batch), self._model.log_hazards(traits))
        for row, segment in batch.items():
            self._rated[row] = segment
            self._on_score(row)

    def _unlist(self, segment: Segment) -> None:
        self._unrated.pop(segment.row, None)
        self._rated.pop(segment.row, None)
