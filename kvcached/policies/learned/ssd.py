"""The SSD's candidates. The score of one that RAM holds too says nothing of what its copy is worth.

Such doubles go first, because that loses no block, but last during a flush, which needs them.
"""

from kvcached.abc import PolicySettings
from kvcached.block import LARGE_SSD_TO_RAM
from kvcached.policies.learned.candidates import Candidates
from kvcached.policies.learned.scores import Scores

# Each takes a few microseconds.
_MAX_LOOKED_AT_PER_CHOICE = 512


class SsdCandidates(Candidates):
    """The SSD's leaves, with those that RAM also holds ranked apart."""

    def __init__(self, scores: Scores, rows: int, settings: PolicySettings) -> None:
        super().__init__(scores, rows)
        self._blocks = settings.blocks
        # On a large SSD, the room that doubles take is not worth writing them again.
        self._doubles_go_first = settings.ssd_bytes <= LARGE_SSD_TO_RAM * settings.ram_bytes
        self._suspects: dict[int, None] = {}
        """Candidates that may be in RAM."""
        self._is_holding = False

    def add(self, block: int, row: int) -> None:
        super().add(block, row)
        if self._doubles_go_first:
            self._suspects[block] = None

    def remove(self, block: int) -> bool:
        self._suspects.pop(block, None)
        return super().remove(block)

    def note_read(self, row: int) -> None:
        """The segment has been brought into RAM."""
        if self._doubles_go_first and self.leaves(row):
            self._suspects.update(dict.fromkeys(self.leaves(row)))

    def least(self, requests: int) -> int | None:
        if self._blocks.is_flushing:
            return self._least_unless_in_ram(requests)
        if self._is_holding:
            self._is_holding = False
            self.release_rows()
        for _ in range(min(len(self._suspects), _MAX_LOOKED_AT_PER_CHOICE)):
            block = next(reversed(self._suspects))
            if self._blocks.is_in_ram(block):
                return block
            self._suspects.popitem()
        return super().least(requests)

    def streak(self, block: int, most: int) -> int:
        """How many of the `most` blocks from `block` up are doubles if it is one, or else are not.

        RAM gives a chain up from its end, so the ancestors of a double are mostly doubles too.
        """
        is_in_ram, parent = self._blocks.is_in_ram, self._blocks.parent
        is_double = is_in_ram(block)
        if not (is_double or self._is_holding):
            return most
        for count in range(1, most):
            if is_in_ram(block := parent(block)) != is_double:
                return count
        return most

    def _least_unless_in_ram(self, requests: int) -> int | None:
        self._is_holding = True
        for _ in range(_MAX_LOOKED_AT_PER_CHOICE):
            block = super().least(requests)
            if block is None or not self._blocks.is_in_ram(block) or not self.hold_row_of(block):
                break
        return block
