"""How many tokens the whole engine prefills in a second, which turns hits into time saved."""

import time
from collections import deque

from kvcached.connectors._shared.prefill import MIN_TOKENS, PrefillRate

_HALF_LIFE_SECONDS = 30.0
_MAX_SPANS = 1024


class Rates(PrefillRate):
    """One request's rate, and the engine's, which is always measured.

    Prefills that share a step each see a part of the engine's rate. So their tokens are added up,
    over the time in which any of them ran.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(enabled)
        self._spans: deque[tuple[float, float]] = deque(maxlen=_MAX_SPANS)
        self._tokens = self._seconds = 0.0

    @property
    def engine_tokens_per_sec(self) -> float | None:
        return self._tokens / self._seconds if self._seconds else None

    def observe(self, tokens: int, seconds: float) -> None:
        """A prefill has just ended."""
        super().observe(tokens, seconds)
        if tokens < MIN_TOKENS or seconds <= 0:
            return
        end = time.monotonic()
        start, counted = end - seconds, 0.0
        while self._spans and self._spans[-1][1] > start:
            earlier_start, earlier_end = self._spans.pop()
            start, counted = min(start, earlier_start), counted + earlier_end - earlier_start
        self._spans.append((start, end))
        added = end - start - counted
        kept = 0.5 ** (added / _HALF_LIFE_SECONDS)
        self._tokens, self._seconds = self._tokens * kept + tokens, self._seconds * kept + added
