"""What the model is told about each segment of a request: a row of numbers, its traits.

Each is centred near 0 and scaled. The larger its scale, the less evidence it takes for the model to
rely on it.
"""

from collections.abc import Iterator
from math import log2, sqrt

from kvcached.abc import Use
from kvcached.policies.learned.ages import BINS
from kvcached.policies.learned.clock import Clock, Wait
from kvcached.policies.learned.request import Request
from kvcached.policies.learned.reuse_gaps import ReuseGaps
from kvcached.policies.learned.segment import Past, Segment, Visit

_LENGTH_BANDS, _FRESH_BANDS = 10, 8
LABEL_VALUES = 256
# The columns of the traits: numbers first, then the positions of things in the model's tables.
NUMBERS = slice(28 + _LENGTH_BANDS + _FRESH_BANDS)
LEFT_BEHIND = slice(4)
GAPS = slice(NUMBERS.stop, NUMBERS.stop + 2)
"""The age bins of the usual gap and of the last, or `BINS` for none."""
LABELS = slice(GAPS.stop, GAPS.stop + 2)
TRAITS = LABELS.stop

# A segment is a prefix that others use too, the conversation so far, new, or the last block.
_SHARED, _HISTORY, _NEW, _TAIL = range(4)
_KINDS = [[0.0] * 4 + [1.5 * (kind == other) for other in range(4)] for kind in range(4)]
_NO_BANDS = [0.0] * (_LENGTH_BANDS + _FRESH_BANDS)
# Lengths are counted in a unit that gives the mean request this many, up to a limit.
_UNITS_PER_REQUEST, _MAX_UNIT_TOKENS = 8, 512
_POPULAR_FORKS = 32
_TURN_RATE = 0.3
_MEAN_MEMORY = 20_000


class _Mean:
    def __init__(self) -> None:
        self.value, self._count = 0.0, 0

    def add(self, value: float) -> None:
        self._count = min(self._count + 1, _MEAN_MEMORY)
        self.value += (value - self.value) / self._count


class Features:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._gap, self._tokens, self._turn = _Mean(), _Mean(), _Mean()

    @property
    def mean_turn(self) -> float:
        """How many requests of its own conversation the usual request comes after."""
        return self._turn.value

    def describe(self, request: Request) -> Iterator[tuple[Segment, list[float], float]]:
        """Give the request's segments their new past. Yields each one's traits and weight."""
        self._tokens.add(request.blocks * request.block_tokens)
        unit_tokens = min(self._tokens.value / _UNITS_PER_REQUEST, _MAX_UNIT_TOKENS)
        shape = _Shape(request, request.block_tokens / unit_tokens)
        if request.is_finished:
            self._turn.add(shape.visit.turn)
            if shape.earlier and shape.earlier.visit.wait and shape.visit.wait:
                self._clock.compare(shape.earlier.visit.wait, shape.visit.wait)
        for segment, before in request.parts:
            if not len(segment.blocks):
                continue
            kind = shape.kind(segment, before)
            uses, forks = (before.uses, before.forks) if before else (0, 0)
            forks += before is not None and (kind == _SHARED or not shape.is_next_turn)
            source = before or shape.earlier
            reuse_gaps = ReuseGaps(request.ticks)
            if source:
                reuse_gaps = source.reuse_gaps.after(max(0.0, request.ticks - source.visit.ticks))
            segment.past = Past(shape.visit, uses + 1, forks, reuse_gaps)
            size = len(segment.blocks) * shape.unit
            traits = [
                *_KINDS[kind],
                *shape.numbers,
                0.3 * log2(1 + uses),
                0.3 * log2(1 + forks),
                0.8 * (log2(1 + size) - 2),
                *(_NO_BANDS if kind == _TAIL else shape.bands),
                *self._timing(reuse_gaps, request.ticks, is_typical=forks < _POPULAR_FORKS),
                *shape.labels,
            ]
            # Long segments hold most hits. A prefix that everyone uses is never at risk.
            yield segment, traits, sqrt(1 + size) / (1 + forks / 16)

    def _timing(self, reuse_gaps: ReuseGaps, ticks: float, *, is_typical: bool) -> list[float]:
        """Six numbers, then `GAPS`."""
        if not reuse_gaps.returns:
            return [0.0] * 6 + [BINS] * 2
        if is_typical:
            self._gap.add(reuse_gaps.last_gap)
        typical = self._gap.value
        return [
            1.5,
            0.2 * (log2(1 + max(0.0, ticks - reuse_gaps.began)) - typical - 3),
            0.5 * (reuse_gaps.last_gap - typical),
            0.5 * (reuse_gaps.usual_gap - typical),
            0.5 * (reuse_gaps.mean_gap - typical),
            reuse_gaps.spread - 1,
            min(round(2 * reuse_gaps.usual_gap), BINS - 1),
            min(round(2 * reuse_gaps.last_gap), BINS - 1),
        ]


def left_behind(request: Request) -> list[float] | None:
    """`LEFT_BEHIND` for the rest of the earlier request that this one branches off.

    An edit, a retry or a summary of the history leaves a branch that is seldom used again.
    Branching off a popular prefix says nothing of its other users.
    """
    fork = request.previous
    if fork is None or fork.forks >= _POPULAR_FORKS:
        return None
    if request.blocks == request.known_blocks:
        return None if request.missing else [0.0, 0.0, 0.0, 2.0]
    is_deep = 2 * request.known_blocks > fork.visit.blocks
    return [5.0, 5.0 * is_deep, 2.5 * min(fork.forks.bit_length(), 3), 0.0]


class _Shape:
    """What all the segments of a request have in common."""

    def __init__(self, request: Request, unit: float) -> None:
        self._request = request
        self.unit = unit
        """The length of one block."""
        known, previous = request.known_blocks, request.previous
        blocks = request.blocks
        if request.use != Use.PUT or not request.is_finished:
            blocks = max(blocks, request.expected_blocks)
        if previous and request.may_repeat_more and blocks > request.blocks:
            known = max(known, min(blocks, previous.visit.blocks))
        length, fresh = log2(1 + blocks * unit), log2(1 + (blocks - known) * unit)
        goes_on = previous and known >= 2 and 2 * known > previous.visit.blocks
        self.earlier = previous if goes_on else None
        """The past of the conversation that it goes on with."""
        self.is_next_turn = False
        turn, growth, rewriting, origin = 0, 0.0, 0.0, request.origin
        against_earlier, wait = [0.0] * 6, None
        if self.earlier:
            last = self.earlier.visit
            wait = Wait(max(0.0, request.seconds - last.seconds), abs(request.number - last.number))
            lost = max(0, last.blocks - known)
            # The next turn may rewrite the end of this one, so it need not repeat all of it.
            if lost * min(unit, 1) <= 1:
                self.is_next_turn, origin = True, last.origin
            turn, rate = last.turn + 1, _TURN_RATE if last.turn else 1
            growth = last.growth + rate * (fresh - last.growth)
            rewriting = last.rewriting + rate * (min(lost, 2) - last.rewriting)
            against_earlier = [
                1.5 * self.is_next_turn,
                0.4 * log2(1 + turn),
                1.6 * (fresh - 1.5),
                0.7 * (growth - 1.5),
                1.3 * log2(1 + lost * unit),
                1.3 * (rewriting - 1),
            ]
        self.visit = Visit(
            request.number,
            request.ticks,
            request.seconds,
            wait,
            blocks,
            turn,
            origin,
            growth,
            rewriting,
        )
        self.numbers = [
            *against_earlier,
            1.1 * (fresh - 2),
            0.8 * (length - 4),
            0.35 * (log2(1 + known * unit) - 2),
            2.5 * (blocks == known),
            1.5 * bool(self.earlier),
        ]
        self.bands = _bands(length, _LENGTH_BANDS, 0.9)
        # What a later turn adds tells what it is: a tool's result, say, or a person's reply.
        self.bands += _bands(fresh, _FRESH_BANDS, 2.5 if self.earlier else 0.6)
        half = LABEL_VALUES // 2
        self.labels = origin % half, half + request.scope % half

    def kind(self, segment: Segment, before: Past | None) -> int:
        request = self._request
        if before is None:
            is_last = request.is_finished and segment is request.parts[-1][0]
            return _TAIL if is_last and len(segment.blocks) == 1 else _NEW
        is_latest = request.previous and before.visit.number == request.previous.visit.number
        return _HISTORY if is_latest and (self.is_next_turn or before.forks < 2) else _SHARED


def _bands(octaves: float, count: int, scale: float) -> list[float]:
    """The value shared out between the two nearest of `count` octaves, from the first up."""
    bands = [0.0] * count
    band, beyond = divmod(min(max(octaves - 1, 0), count - 1.001), 1)
    bands[int(band) : int(band) + 2] = scale * (1 - beyond), scale * beyond
    return bands
