"""Keeps the record of spells, trains the model on it, and has the model rate the segments."""

from collections import OrderedDict
from collections.abc import Callable
from math import isqrt

from kvcached.core.learned.clock import Clock
from kvcached.core.learned.features import LEFT_BEHIND, TRAITS
from kvcached.core.learned.hazard import MAX_BATCH, HazardModel
from kvcached.core.learned.history import ROWS
from kvcached.core.learned.scores import MAX_RATED, Scores
from kvcached.core.learned.segment import Segment
from kvcached.core.learned.spells import Spells

SPELLS = 2 * ROWS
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
        self._spells = Spells(clock, SPELLS, TRAITS)
        self._unrated: dict[int, Segment] = {}
        self._rated: OrderedDict[int, Segment] = OrderedDict()
        self._step_due_at = 1

    def protect(self, segment: Segment, born: float) -> None:
        """Rank a new segment above all that are rated, until `rate_soon`."""
        self._scores.protect(segment.row, born)
        self._on_score(segment.row)

    def rate_soon(self, segment: Segment) -> None:
        segment.is_protected = False
        self._unrated[segment.row] = segment

    def watch(self, segment: Segment, traits: list[float], weight: float, born: float) -> None:
        """Begin the segment's spell, or correct its description."""
        segment.spell = segment.spell or self._spells.take()
        segment.waiting = len(segment.blocks)
        self._spells.begin(segment.spell, traits, weight, born)

    def end(self, segment: Segment, unused: int) -> None:
        """Its spell is over, with that many blocks not reused."""
        if segment.spell:
            self._spells.end(segment.spell, max(0.0, 1 - unused / segment.waiting))
        if not len(segment.blocks):
            self._spells.release(segment.spell)
            self._unlist(segment)

    def resume(self, segment: Segment, left_behind: list[float] | None) -> None:
        """Begin another spell for the blocks that it still has, at their present age."""
        if not (segment.spell and len(segment.blocks)):
            return
        self.end(segment, len(segment.blocks))
        segment.spell, segment.waiting = self._spells.resume(segment.spell), len(segment.blocks)
        if left_behind:
            self._spells.traits[segment.spell, LEFT_BEHIND] = left_behind
            if not segment.is_protected:
                self.rate_soon(segment)

    def step(self, mean_turn: float) -> None:
        """Train a little, if that is due."""
        requests = self._clock.requests
        if requests < self._step_due_at or not self._spells.count:
            return
        period = min(1 + isqrt(requests // 256), _MAX_REQUESTS_PER_STEP)
        self._step_due_at = max(self._step_due_at, requests - _MAX_STEPS_OWED * period) + period
        self._model.train(self._spells.draw(MAX_BATCH), self._spells.count, mean_turn)
        for _ in range(min(len(self._rated), _REVIEWED_PER_STEP)):
            row, segment = self._rated.popitem(last=False)
            if self._is_held(segment):
                self._unrated[row] = segment

    def rate(self) -> None:
        """Rate a batch of the segments that wait for it."""
        if not (unrated := self._unrated):
            return
        batch = dict(unrated.popitem() for _ in range(min(len(unrated), MAX_RATED)))
        traits = self._spells.traits.take([segment.spell for segment in batch.values()], axis=0)
        self._scores.rate(list(batch), self._model.log_hazards(traits))
        for row, segment in batch.items():
            self._rated[row] = segment
            self._on_score(row)

    def _unlist(self, segment: Segment) -> None:
        self._unrated.pop(segment.row, None)
        self._rated.pop(segment.row, None)
