"""Evicts the leaf with the fewest expected hits for the room and time that it takes."""

from array import array
from collections.abc import Sequence

from kvcached.abc import Policy, PolicySettings, Tier, Use
from kvcached.core.learned.candidates import Candidates
from kvcached.core.learned.clock import Clock
from kvcached.core.learned.features import TERMS, Features
from kvcached.core.learned.hazard import HazardModel
from kvcached.core.learned.history import MAX_SEGMENTS, History
from kvcached.core.learned.request import Assembler, Request
from kvcached.core.learned.survival import Survival

# A segment whose blocks have all been reused keeps its row until that has been learned from.
_ROWS = 2 * MAX_SEGMENTS
# How long a request's put is awaited, before the blocks that it matched are judged without it.
_PUT_PATIENCE_TICKS = 32
_SCORING_BATCH = 256


class LearnedPolicy(Policy):
    """`used` keeps the books. Learning and scoring wait for `tick` and `choose` if they can."""

    def __init__(self, settings: PolicySettings) -> None:
        blocks, model = settings.blocks, HazardModel()
        self._clock = Clock()
        self._features = Features(model, self._clock)
        self._survival = Survival(model, self._clock, _ROWS, TERMS)
        self._history = History(blocks, self._survival, self._note_move)
        self._assembler = Assembler(blocks, self._history, self._begin_request)
        self._tiers = {
            tier: Candidates(self._survival.scores, blocks.last_used)
            for tier in (Tier.RAM, Tier.SSD)
        }
        self._blocks = blocks
        self._row_of = self._history.row_of
        self._unscored: dict[int, None] = {}

    def offer(self, tier: Tier, block: int, now: float) -> None:
        if not self._row_of[block]:
            self._welcome(block, now)
        self._tiers[tier].add(block, self._row_of[block])

    def withdraw(self, tier: Tier, block: int) -> None:
        self._tiers[tier].remove(block)

    def choose(self, tier: Tier, now: float) -> int | None:
        if self._unscored:
            self.tick(now)
        return self._tiers[tier].least(self._clock.requests)

    def streak(self, tier: Tier, block: int, limit: int) -> int:
        return self._history.rank_in_segment(block)

    def used(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        if not run:
            return
        for chain in self._assembler.chains(run):
            request = self._assembler.hear(use, chain, missing if chain[-1] == run[-1] else 0, now)
            if request is not None:
                self._watch(request, array("i", chain))

    def forget(self, block: int) -> None:
        self._history.drop(block)

    def tick(self, now: float) -> None:
        self._survival.learn()
        segments, unscored = self._history.segments, self._unscored
        rows: list[int] = []
        for _ in range(min(len(unscored), 16 * _SCORING_BATCH)):
            row = unscored.popitem()[0]
            if row in segments and segments[row].held:
                rows.append(row)
                if len(rows) == _SCORING_BATCH:
                    break
        if rows:
            self._survival.rescore(rows)

    def _welcome(self, block: int, now: float) -> None:
        """Count what a peer or a prefetch has just brought as put, or it would go first."""
        blocks = self._blocks
        arrived: dict[int, None] = {}
        while block and not self._row_of[block] and blocks.last_used(block) >= now:
            if block in arrived:
                break
            arrived[block], block = None, blocks.parent(block)
        self.used(Use.PUT, list(reversed(arrived)), 0, now)

    def _begin_request(self, now: float) -> None:
        self._clock.count_request(now)
        self._unscored.update(dict.fromkeys(self._survival.advance()))

    def _watch(self, request: Request, chain: "array[int]") -> None:
        patience = _PUT_PATIENCE_TICKS if request.missing else 0
        for segment, curves in self._features.describe(request):
            self._survival.watch(segment.row, curves, len(segment.blocks), patience)
            self._unscored.pop(segment.row, None)
            if not patience:
                self._unscored[segment.row] = None
            for candidates in self._tiers.values():
                candidates.note_renewal(segment.row)
        if request.previous and (curve := self._features.passed_by(request)) is not None:
            for segment in self._assembler.segments_left(request.previous.request):
                self._survival.amend(segment.row, curve)
                self._unscored[segment.row] = None
        self._history.trim()
        for candidates in self._tiers.values():
            candidates.note_adoption(chain)
            candidates.regroup(self._row_of)

    def _note_move(self, row: int) -> None:
        for candidates in self._tiers.values():
            candidates.note_move(row)
