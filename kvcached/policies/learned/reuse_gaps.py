"""How long a conversation, or a shared prefix, takes to come back."""

from math import log2

from msgspec import Struct

# The least weight of the latest gap in each average.
_USUAL_RATE, _MEAN_RATE, _SPREAD_RATE = 0.2, 0.08, 0.15


class ReuseGaps(Struct, gc=False, frozen=True):
    """Gaps are in octaves of ticks. They mean nothing until there has been a return."""

    began: float
    returns: int = 0
    last_gap: float = 0.0
    usual_gap: float = 0.0
    """It moves toward the recent median, so that one long pause does not upset it."""
    mean_gap: float = 0.0
    spread: float = 1.0

    def after(self, ticks: float) -> "ReuseGaps":
        """With one more return, which took that long."""
        gap, returns = log2(1 + ticks), self.returns + 1
        if returns == 1:
            return ReuseGaps(self.began, 1, gap, gap, gap)
        error = gap - self.usual_gap
        return ReuseGaps(
            self.began,
            returns,
            gap,
            self.usual_gap + max(-1.0, min(error, 1.0)) * max(1 / returns, _USUAL_RATE),
            self.mean_gap + (gap - self.mean_gap) * max(1 / returns, _MEAN_RATE),
            self.spread + (abs(error) - self.spread) * max(1 / self.returns, _SPREAD_RATE),
        )
