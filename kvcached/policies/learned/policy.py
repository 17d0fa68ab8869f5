"""Evicts the leaf with the fewest expected hits for the room and time that it takes."""

from collections.abc import Sequence

from kvcached.abc import Policy, PolicySettings, Tier, Use
from kvcached.policies.learned.candidates import Candidates
from kvcached.policies.learned.clock import Clock
from kvcached.policies.learned.features import Features, left_behind
from kvcached.policies.learned.history import ROWS, History
from kvcached.policies.learned.learner import Learner
from kvcached.policies.learned.request import Assembler, Request
from kvcached.policies.learned.scores import Scores
from kvcached.policies.learned.ssd import SsdCandidates
from kvcached.policies.learned.unfinished import Unfinished
from kvcached.policies.lru import LruPolicy

# Each takes a few tenths of a millisecond.
_STEPS_PER_TICK, _RATINGS_PER_TICK = 3, 6
_GUESSES_PER_CHOICE = 8


class LearnedPolicy(Policy):
    """`used` keeps the books. Training and rating wait for `tick` and `choose`.

    Blocks that belong to no segment, the strays, go first, in LRU order.
    """

    def __init__(self, settings: PolicySettings) -> None:
        blocks = self._blocks = settings.blocks
        clock = self._clock = Clock()
        scores = Scores(clock, ROWS)
        self._ssd = SsdCandidates(scores, ROWS, settings)
        self._tiers = {Tier.RAM: Candidates(scores, ROWS), Tier.SSD: self._ssd}
        self._strays = LruPolicy(settings)
        self._moved: set[int] = set()
        self._learner = Learner(clock, scores, lambda s: self._history.head(s), self._note_score)
        self._history: History = History(blocks, self._moved.add, self._learner.end)
        self._assembler = Assembler(
            blocks, self._history, clock, self._learner.protect, self._describe
        )
        self._unfinished = Unfinished(clock)
        self._features = Features(clock)
        self._row_of = self._history.row_of
        self._guessable: dict[int, Request] = {}
        """Requests that have put only some of their blocks, to be rated if a choice comes first."""
        self._upkept_at: float | None = None
        # It is called for every block, so it takes no detour.
        self.forget = self._history.drop  # type: ignore[method-assign]

    def offer(self, tier: Tier, block: int, now: float) -> None:
        if not self._row_of[block]:
            self._welcome(block, now)
        if row := self._row_of[block]:
            self._tiers[tier].add(block, row)
        else:
            self._strays.offer(tier, block, now)

    def withdraw(self, tier: Tier, block: int) -> None:
        if not self._tiers[tier].remove(block):
            self._strays.withdraw(tier, block)

    def choose(self, tier: Tier, now: float) -> int | None:
        # The choices of one batch share a time, and between them do one piece of upkeep.
        if now != self._upkept_at:
            self._upkept_at = now
            for _ in range(min(len(self._guessable), _GUESSES_PER_CHOICE)):
                request = self._guessable.popitem()[1]
                if self._unfinished.guess_length(request):
                    self._rate_soon(request)
            self._learner.step(self._features.mean_turn)
            self._learner.rate()
            # Each rank brings segments of its own, and one that waits is ranked by a stale score.
            for _ in range(min(self._learner.batches_to_rate, _RATINGS_PER_TICK)):
                self._learner.rate()
        return self._strays.choose(tier, now) or self._tiers[tier].least(self._clock.requests)

    def streak(self, tier: Tier, block: int, limit: int) -> int:
        if self._row_of[block]:
            return self._tiers[tier].streak(block, min(self._history.rank(block), limit))
        return self._strays.streak(tier, block, limit)

    def used(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        if not run:
            if use == Use.MATCH and missing:
                self._unfinished.expect(missing)
            return
        assembler = self._assembler
        if request := assembler.repeated(use, run[-1], missing):
            self._follow(request, (), now)
            return
        for chain in assembler.chains(run):
            request = assembler.hear(use, chain, missing if chain[-1] == run[-1] else 0, now)
            self._follow(request, chain, now)

    def tick(self, now: float) -> None:
        for _ in range(_STEPS_PER_TICK):
            self._learner.step(self._features.mean_turn)
        for _ in range(_RATINGS_PER_TICK):
            self._learner.rate()

    def _welcome(self, block: int, now: float) -> None:
        """Count what a peer or a prefetch has just brought as put, or it would go first."""
        blocks = self._blocks
        arrived: dict[int, None] = {}
        while block and not self._row_of[block] and blocks.last_used(block) >= now:
            if block in arrived:
                break
            arrived[block], block = None, blocks.parent(block)
        self.used(Use.PUT, list(reversed(arrived)), 0, now)

    def _follow(self, request: Request, added: Sequence[int], now: float) -> None:
        if request.use == Use.GET:
            for segment, _ in request.parts:
                self._ssd.note_read(segment.row)
        if request.is_finished:
            return
        if self._unfinished.update(request):
            self._finish(request)
        elif request.puts and request.parts[-1][0].is_protected:
            self._guessable[request.number], self._upkept_at = request, None
        for overdue in self._unfinished.overdue():
            self._finish(overdue)
        self._history.trim()
        self._regroup(added, now)

    def _finish(self, request: Request) -> None:
        request.is_finished, self._upkept_at = True, None
        self._guessable.pop(request.number, None)
        self._assembler.split_tail(request)
        self._rate_soon(request)
        rest, request.fork, traits = request.fork, None, left_behind(request)
        while rest:
            self._learner.resume(rest, traits)
            rest = rest.following if traits and request.blocks > request.known_blocks else None

    def _rate_soon(self, request: Request) -> None:
        self._describe(request)
        for segment, _ in request.parts:
            if len(segment.blocks):
                self._learner.rate_soon(segment)

    def _describe(self, request: Request) -> None:
        request.is_described, earlier = True, None
        for segment, traits, weight in self._features.describe(request):
            self._learner.watch(segment, traits, weight, request.ticks)
            if earlier:
                earlier.following = segment
            earlier = segment

    def _regroup(self, chain: Sequence[int], now: float) -> None:
        """Put the candidates whose segment has changed under their new one."""
        for tier, candidates in self._tiers.items():
            moved = self._strays.among(tier, chain)
            for row in self._moved:
                moved += candidates.leaves(row)
            for block in moved:
                self.withdraw(tier, block)
                if row := self._row_of[block]:
                    candidates.add(block, row)
                else:
                    self._strays.offer(tier, block, now)
        self._moved.clear()

    def _note_score(self, row: int) -> None:
        for candidates in self._tiers.values():
            candidates.note_score(row)
