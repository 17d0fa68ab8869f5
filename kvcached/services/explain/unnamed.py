"""Figures for clients that name no engine and report no requests, from their matches and reads."""

import math

import attrs

from kvcached.abc import Use
from kvcached.address import Scope
from kvcached.services.explain.totals import Totals, is_first_rank, labels_of
from kvcached.wire.local import BENCH_MODEL

# One process of an engine may match while others read, so this holds for the whole node.
_MATCHING_SECONDS = 60.0


@attrs.define(eq=False)
class Caller:
    """One client, as the figures see it."""

    name: str = ""
    """Its engine's, or else its program's."""
    is_named: bool = False
    has_used_blocks: bool = False
    """Whether it has put, matched or read, which no operator's command does."""
    scope: Scope | None = None
    """Its latest of a first rank. It stands in for that of a prompt of which nothing is held."""
    has_later_rank: bool = False
    last_match: tuple[int, int] | None = None


class Unnamed:
    """Every layer and rank is asked about the same tokens, so only the first counts.

    Matches give the hit ratio, since they see a prompt's misses too. Reads do if nobody matches.
    """

    def __init__(self, totals: Totals, default_block_tokens: int) -> None:
        self._totals = totals
        self._default_block_tokens = default_block_tokens
        self._latest_scope: Scope | None = None
        self._matching_until = -math.inf

    def note_scope(self, caller: Caller, scope: Scope | None) -> bool:
        """Returns whether its tokens count. None is that of blocks which this node lacks."""
        if scope is None:
            return caller.scope is not None or not caller.has_later_rank
        if scope is not caller.scope:
            if scope.model == BENCH_MODEL:
                return False
            caller.has_used_blocks = True
            if not is_first_rank(scope):
                caller.has_later_rank = True
                return False
            caller.scope = self._latest_scope = scope
        return True

    def likely_scope(self, caller: Caller) -> tuple[Scope | None, int]:
        """With the tokens in its blocks."""
        scope = caller.scope or self._latest_scope
        return scope, scope.block_size if scope else self._default_block_tokens

    def count(
        self,
        caller: Caller,
        use: Use,
        scope: Scope | None,
        found: list[int],
        misses: int,
        now: float,
    ) -> None:
        """A match or a read. `scope` is None if this node holds none of the blocks found."""
        caller.has_used_blocks, is_match = True, use is Use.MATCH
        if not (found or misses) or not self.note_scope(caller, scope):
            return
        earlier, caller.last_match = caller.last_match, None
        if is_match:
            self._matching_until = now + _MATCHING_SECONDS
            # A scheduler asks again and again about a request that waits.
            caller.last_match = (found[-1], misses) if found and found[-1] else None
            if earlier and earlier == caller.last_match:
                return
        scope, tokens = self.likely_scope(caller)
        tally = self._totals.of(labels_of(scope, caller.name), now).tally
        if not is_match:
            tally.tokens_saved += len(found) * tokens
        if is_match or now > self._matching_until:
            tally.hit_tokens += len(found) * tokens
            tally.miss_tokens += misses * tokens
