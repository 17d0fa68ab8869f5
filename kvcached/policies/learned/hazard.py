"""An online model of when a run of blocks is used again.

For each bin of age it gives the logarithm of the hazard: the rate of reuse in that bin, given none
before it. That is the sum of a curve for all traffic, one that a small neural network draws from
the segment's traits, two centred on its usual and its last gap, and a level for each label.
"""

from typing import NamedTuple

import numpy as np

from kvcached.policies.learned.ages import BINS, STARTS, WIDTHS, Floats, Ints
from kvcached.policies.learned.features import GAPS, LABEL_VALUES, LABELS, NUMBERS
from kvcached.policies.learned.intervals import Batch

MAX_BATCH = 128
"""With more, NumPy's matrix products would wake other threads."""
_HIDDEN = 24
# Steps shrink as the model settles, but only so far, or it could not follow a change.
_FIRST_STEP, _LEAST_STEP, _SETTLING_STEPS = 0.01, 0.0025, 250
# How many intervals it takes to outweigh the belief that a weight should stay as it began.
_PRIOR_INTERVALS = 10
_SCALE_MEMORY_STEPS = 100
# Single steps are noisy, so predictions use the weights averaged over this many.
_AVERAGED_STEPS = 100
_MAX_LOG_HAZARD = 2.0
_DIRECT_SCALE, _LABEL_SCALE = 0.6, 0.15


def _waves(count: int, length: float, scale: float) -> Floats:
    """Cosines, of which a random mix is a curve of about that scale, smooth over `length` bins."""
    order = np.arange(count)[:, None]
    heights = np.sqrt((5 - 2.5 * (order == 0)) * length / BINS)
    heights *= np.exp(-((np.pi * order * length / BINS) ** 2) / 4)
    waves: Floats = scale * heights * np.cos(np.pi * order * (np.arange(BINS) + 0.5) / BINS)
    return waves.astype(np.float32)


_LEVEL = np.ones((1, BINS), np.float32)
_COMMON_SHAPES = np.vstack(
    [2 * _LEVEL, _waves(4, 12, 3.5), _waves(11, 3.5, 1.2), _waves(BINS - 4, 1, 0.6)]
)
_OWN_SHAPES = np.vstack([_LEVEL, _waves(8, 4, 0.35)])
# Two curves end to end, and a last cell that is always 0.
_GAP_SHAPES = np.pad(np.kron(np.eye(2, dtype=np.float32), _waves(18, 1.5, 0.8)), ((0, 0), (0, 1)))
# For each curve and gap, the cell in which each age lies.
_GAP_CELLS = np.full((2, BINS + 1, BINS), 2 * BINS)
_GAP_CELLS[0, :BINS] = np.clip(np.arange(BINS) - np.arange(BINS)[:, None] + BINS // 2, 4, BINS - 4)
_GAP_CELLS[1, :BINS] = _GAP_CELLS[0, :BINS] + BINS
_CURVES = np.array([[0], [1]])
# Until it has learned better, the model expects reuse to fade with age, which ranks as LRU does.
_PRIOR = (np.log(WIDTHS / 64) - 0.8 * np.log(1 + STARTS / 8)).astype(np.float32)


class _Weights(NamedTuple):
    first: Floats
    """From the inputs to the hidden units, and then straight to the shapes."""
    second: Floats
    common: Floats
    reuse_gaps: Floats
    labels: Floats


_SHAPES = [
    (NUMBERS.stop, _HIDDEN + len(_OWN_SHAPES)),
    (_HIDDEN, len(_OWN_SHAPES)),
    (len(_COMMON_SHAPES),),
    (len(_GAP_SHAPES),),
    (LABEL_VALUES,),
]
_SIZES = np.array([np.prod(shape) for shape in _SHAPES])
_ENDS = _SIZES.cumsum()
# One conversation's turns share their traits, so together they say little about those. They say
# more about reuse gaps, and each counts in full for the common curve.
_REDUNDANCY = np.array([1, 1, 0, 0.5, 1], np.float32)


def _named(flat: Floats) -> _Weights:
    return _Weights(*map(np.reshape, np.split(flat, _ENDS[:-1]), _SHAPES))


class HazardModel:
    """Fitted by RMSProp to the Poisson likelihood of the waits and reuses that it is shown."""

    def __init__(self) -> None:
        self._initial = np.zeros(_ENDS[-1], np.float32)
        hidden = _named(self._initial).first[:, :_HIDDEN]
        hidden[:] = np.random.default_rng(0).normal(0, 1 / 6, hidden.shape)
        self._latest, self._averaged = self._initial.copy(), self._initial.copy()
        self._gradient, self._squares = np.zeros((2, _ENDS[-1]), np.float32)
        self._views = [_named(flat) for flat in (self._latest, self._averaged, self._gradient)]
        self._steps = 0

    def log_hazards(self, traits: Floats) -> Floats:
        return _forward(self._views[1], traits)[0]

    def train(self, batch: Batch, intervals: int, mean_turn: float) -> None:
        """Take one step on a batch that was drawn from that many intervals."""
        weights, _, gradient = self._views
        log_hazards, hidden, cells = _forward(weights, batch.traits)
        errors = batch.waited * np.exp(np.minimum(log_hazards, _MAX_LOG_HAZARD)) - batch.reused
        errors /= len(errors)
        by_shape = errors @ _OWN_SHAPES.T
        by_unit = (by_shape @ weights.second.T) * (hidden > 0)
        gradient.first[:] = batch.traits[:, NUMBERS].T @ np.hstack(
            (by_unit, _DIRECT_SCALE * by_shape)
        )
        gradient.second[:] = hidden.T @ by_shape
        gradient.common[:] = _COMMON_SHAPES @ errors.sum(0)
        flat = errors.ravel().astype(np.float64)
        by_cell = [np.bincount(curve.ravel(), flat, 2 * BINS + 1) for curve in cells]
        gradient.reuse_gaps[:] = _GAP_SHAPES @ (by_cell[0] + by_cell[1])
        labels = batch.traits[:, LABELS].astype(np.intp)
        by_label = (_LABEL_SCALE * by_shape[:, 0]).repeat(labels.shape[1])
        gradient.labels[:] = np.bincount(labels.ravel(), by_label, LABEL_VALUES)
        pulls = _PRIOR_INTERVALS / (intervals + 10) * (1 + mean_turn) ** _REDUNDANCY
        self._step(pulls.repeat(_SIZES))

    def _step(self, pull: Floats) -> None:
        self._steps += 1
        latest, gradient, squares = self._latest, self._gradient, self._squares
        gradient += pull * (latest - self._initial)
        # The small constant also keeps idle weights' squares from fading into slow subnormals.
        squares += (gradient * gradient + 1e-12 - squares) / min(self._steps, _SCALE_MEMORY_STEPS)
        step = max(_FIRST_STEP / (1 + self._steps / _SETTLING_STEPS) ** 0.5, _LEAST_STEP)
        latest -= step * gradient / np.sqrt(squares)
        self._averaged += (latest - self._averaged) / min(1 + self._steps / 6, _AVERAGED_STEPS)


def _forward(weights: _Weights, traits: Floats) -> tuple[Floats, Floats, Ints]:
    """The log hazards, the hidden units, and the cells used of the reuse gaps' curves."""
    first = traits[:, NUMBERS] @ weights.first
    hidden = np.maximum(first[:, :_HIDDEN], 0)
    mix = hidden @ weights.second + _DIRECT_SCALE * first[:, _HIDDEN:]
    mix[:, 0] += _LABEL_SCALE * weights.labels.take(traits[:, LABELS].astype(np.intp)).sum(1)
    cells = _GAP_CELLS[_CURVES, traits[:, GAPS].T.astype(np.intp)]
    by_gap = (weights.reuse_gaps @ _GAP_SHAPES).take(cells)
    common = weights.common @ _COMMON_SHAPES + _PRIOR
    return mix @ _OWN_SHAPES + common + by_gap[0] + by_gap[1], hidden, cells
