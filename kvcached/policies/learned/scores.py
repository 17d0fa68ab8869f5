"""What each segment is worth at each age: its expected hits for each tick that it would stay."""

from math import log2

import numpy as np

from kvcached.policies.learned.ages import BINS, WIDTHS, Floats, Ints, positions
from kvcached.policies.learned.clock import Clock

MAX_RATED = 64
"""Rows at a time. With more, NumPy's matrix product would wake other threads."""
# The stays that are weighed, as the bins at which they would end.
_STAY_ENDS = np.minimum(
    np.arange(BINS) + np.array([[1], [2], [3], [4], [6], [8], [11], [15]]), BINS
)
_LATER = np.tri(BINS, BINS + 1)
# Above any score that the model can give. Among such rows, the oldest is least.
_PROTECTED = 200 - np.arange(BINS, dtype=np.float32)


class Scores:
    """Logarithms, kept as a curve over age for each row, so that time can pass at no cost."""

    def __init__(self, clock: Clock, rows: int) -> None:
        self._clock = clock
        self._curves = np.zeros((rows, BINS), np.float32)
        self._born = np.zeros(rows)

    def protect(self, row: int, born: float) -> None:
        """Rank the row above all that have been rated, until it is."""
        self._curves[row], self._born[row] = _PROTECTED, born

    def rate(self, rows: list[int], log_hazards: Floats) -> None:
        """From each age, a segment is taken to stay for as long as gives it the best score."""
        hazards = np.exp(np.minimum(np.maximum(log_hazards, -20.0, dtype=np.float64), 1.5))
        hits = np.exp(-hazards.cumsum(1)) * np.expm1(hazards)
        stays = hits / hazards * WIDTHS
        # Sums from each bin on. Sums up to it would round the last, tiny terms away.
        sums = _LATER.T @ np.concatenate((hits, stays)).T
        gains = sums[:BINS] - sums[_STAY_ENDS]
        best = (gains[..., : len(rows)] / gains[..., len(rows) :]).max(0)
        self._curves[rows] = np.log(best).T

    def of(self, row: int) -> float:
        position = min(2 * log2(1 + self._clock.ticks - self._born.item(row)), BINS - 1.001)
        start = int(position)
        first: float = self._curves.item(row, start)
        last: float = self._curves.item(row, start + 1)
        return first + (last - first) * (position - start)

    def of_all(self, rows: Ints) -> Floats:
        position = positions(self._clock.ticks - self._born.take(rows))
        start = position.astype(np.intp)
        cells = rows * BINS + start
        first, last = self._curves.take(cells), self._curves.take(cells + 1)
        scores: Floats = first + (last - first) * (position - start)
        return scores
