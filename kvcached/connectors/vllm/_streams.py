"""The scheduler's map of what the ranks store, and of what other engines' ranks may have stored."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kvcached.connectors.vllm._groups import Group, Kind
from kvcached.connectors.vllm._messages import RankLayout, Stream


class Streams:
    """Fixed once the ranks have introduced themselves. Any thread may read it."""

    def __init__(
        self, groups: Sequence[Group], ranks: Sequence[RankLayout], alignment: int, lookahead: int
    ) -> None:
        self.groups = {group.id: group for group in groups}
        self.alignment = alignment
        """A hit's length is a multiple of this."""
        self.lookahead = lookahead
        """How many tokens after a block its KV depends on, which a draft model's does."""
        self.step = math.gcd(*(group.block_size for group in groups))
        """Every group's blocks end on multiples of this."""
        ranks = sorted(ranks, key=lambda each: each.rank)
        self.fields: dict[Stream, dict[str, Any]] = {}
        self.holders: dict[Stream, list[int]] = defaultdict(list)
        """The ranks that compute each of `own`."""
        self.of_rank = {each.rank: self._in_order(each.own) for each in ranks}
        for each in ranks:
            for sharding in (each.own, *each.others.values()):
                self.fields |= sharding
            for stream in each.own:
                self.holders[stream].append(each.rank)
        self.own = self._in_order(self.holders)
        """What this engine saves. Like each of `others`, it starts with full attention."""
        self.others: list[list[Stream]] = []
        """The same KV as engines with other numbers of ranks save it."""
        for size in sorted(set.intersection(*(set(each.others) for each in ranks))):
            other = self._in_order({stream for each in ranks for stream in each.others[size]})
            if other != self.own and other not in self.others:
                self.others.append(other)

    def group(self, stream: Stream) -> Group:
        return self.groups[stream.group]

    def full(self, streams: Iterable[Stream]) -> list[Stream]:
        """Those of full attention, of which a hit needs every block."""
        return [each for each in streams if self.group(each).kind is Kind.FULL]

    def tails(self, streams: Iterable[Stream]) -> list[Stream]:
        """Those of windows and states, of which a hit needs only the last blocks."""
        return [each for each in streams if self.group(each).kind is not Kind.FULL]

    def aligned(self, tokens: int) -> int:
        return max(tokens, 0) // self.alignment * self.alignment

    def reusable(self, tokens: int) -> int:
        """The longest hit for a prompt. Its last token must be computed, to give the next one."""
        return self.aligned(tokens - max(1, self.lookahead))

    def _in_order(self, streams: Iterable[Stream]) -> list[Stream]:
        return sorted(streams, key=lambda each: (self.group(each).kind is not Kind.FULL, each))
