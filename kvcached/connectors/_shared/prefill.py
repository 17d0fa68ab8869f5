"""How fast the engine prefills, which decides whether a slow tier is worth loading from."""

MIN_TOKENS = 256
"""Shorter runs show the fixed cost of a step, not a rate."""
_WEIGHT_OF_LATEST = 0.25


class PrefillRate:
    """A moving average. `tokens_per_sec` is None until measured, and always if not `enabled`."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self.tokens_per_sec: float | None = None

    def observe(self, tokens: int, seconds: float) -> None:
        if self._enabled and tokens >= MIN_TOKENS and seconds > 0:
            latest = tokens / seconds
            earlier = self.tokens_per_sec or latest
            self.tokens_per_sec = earlier + _WEIGHT_OF_LATEST * (latest - earlier)
