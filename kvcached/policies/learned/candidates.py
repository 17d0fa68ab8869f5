"""One tier's candidates, and which of them scores least."""

from collections.abc import Collection
from math import inf

import numpy as np

from kvcached.policies.learned.scores import Scores

# Scores drift with age, and the more there are, the older: many may be updated less often.
_ROWS_UPDATED_PER_REQUEST = 256
_HELD = 1000.0


class Candidates:
    """Leaves, grouped by the row of their segment."""

    def __init__(self, scores: Scores, rows: int) -> None:
        self._scores = scores
        self._row_of: dict[int, int] = {}
        self._leaves: dict[int, dict[int, None]] = {}
        self._ranks = np.full(rows, inf, np.float32)
        """The score of each row that has leaves."""
        self._is_held = np.zeros(rows, np.bool_)
        self._end = 1
        self._updated_at = 0
        self._least_row, self._least_score = 0, -inf

    def leaves(self, row: int) -> Collection[int]:
        return self._leaves.get(row, ())

    def add(self, block: int, row: int) -> None:
        self._row_of[block] = row
        if row in self._leaves:
            self._leaves[row][block] = None
            return
        self._leaves[row] = {block: None}
        if row == self._least_row:  # Most choices go on with the segment that was chosen last.
            self._ranks[row] = self._least_score
        else:
            self._end = max(self._end, row + 1)
            self.note_score(row)

    def remove(self, block: int) -> bool:
        """False if it was not here."""
        if not (row := self._row_of.pop(block, 0)):
            return False
        leaves = self._leaves[row]
        del leaves[block]
        if not leaves:
            del self._leaves[row]
            self._ranks[row] = inf
        return True

    def note_score(self, row: int) -> None:
        """The row's score has changed."""
        if row == self._least_row:
            self._least_row = 0
        if row in self._leaves:
            score = self._ranks[row] = self._scores.of(row) + _HELD * self._is_held.item(row)
            if score < self._least_score:
                self._least_row = 0

    def hold_row_of(self, block: int) -> bool:
        """Rank its row last, until `release_rows`. False if it is held already."""
        row = self._row_of[block]
        if self._is_held.item(row):
            return False
        self._is_held[row] = True
        self.note_score(row)
        return True

    def release_rows(self) -> None:
        self._is_held[:] = False
        self._update()

    def streak(self, block: int, most: int) -> int:
        """How many of the `most` blocks of its segment from `block` up rank alike."""
        return most

    def least(self, requests: int) -> int | None:
        if not self._leaves:
            return None
        if (requests - self._updated_at) * _ROWS_UPDATED_PER_REQUEST >= len(self._leaves):
            self._updated_at = requests
            self._update()
        if self._least_row not in self._leaves:
            self._least_row = int(self._ranks[: self._end].argmin())
            self._least_score = self._ranks.item(self._least_row)
        return next(iter(self._leaves[self._least_row]))

    def _update(self) -> None:
        rows = (self._ranks[: self._end] != inf).nonzero()[0]
        self._ranks[rows] = self._scores.of_all(rows) + _HELD * self._is_held.take(rows)
        self._least_row = 0
