"""Time in a unit that suits the traffic, whether requests come every hour or every millisecond."""

from math import log2

from msgspec import Struct

_WARM_UP_REQUESTS = 64
_MEMORY_REQUESTS = 512
# One quiet night must not redefine the usual interval.
_MAX_INTERVALS_PER_GAP = 64
# A tick keeps its length while the mean interval stays between these multiples of it.
_FEWEST_TICKS, _MOST_TICKS = 1 / 8, 32
# Every request moves the clock a little, so that order counts even when no time passes.
_TICKS_PER_REQUEST = 0.01
_MEMORY_RETURNS = 256
# By how many octaves counting requests must foretell gaps better, to replace the seconds wholly.
_CLEAR_LEAD = 0.04


class Wait(Struct, gc=False, frozen=True):
    """A stretch of time by both measures."""

    seconds: float
    requests: int


class Clock:
    """Counts ticks. A tick starts as the mean time between requests, and seldom changes.

    People and tools keep their own pace whatever the load, so what was learned in one unit is
    worth more than a unit that follows every swing. But clients that queue behind one another
    come back in turn, however long each took, and for them the clock goes by requests.
    """

    def __init__(self) -> None:
        self.requests = 0
        self.ticks = 0.0
        self._tick_seconds = 0.0
        self.seconds = 0.0
        self._interval = 0.0
        self._lead_of_requests, self._returns = 0.0, _MEMORY_RETURNS // 8

    def compare(self, one: Wait, following: Wait) -> None:
        """Learn from two successive waits of one conversation which measure is the steadier."""
        if self._interval > 1e-9:
            seconds = (following.seconds + self._interval) / (one.seconds + self._interval)
            requests = (following.requests + 1) / (one.requests + 1)
            lead = min(abs(log2(seconds)), 1.5) - min(abs(log2(requests)), 1.5)
            self._returns = min(self._returns + 1, _MEMORY_RETURNS)
            self._lead_of_requests += (lead - self._lead_of_requests) / self._returns

    def count_request(self, now: float) -> None:
        gap = max(0.0, now - self.seconds) if self.requests else 0.0
        self.seconds = max(now, self.seconds) if self.requests else now
        self.requests += 1
        is_warm = self.requests > _WARM_UP_REQUESTS and self._interval > 1e-9
        usual = min(gap, _MAX_INTERVALS_PER_GAP * self._interval) if is_warm else gap
        self._interval += (usual - self._interval) / min(self.requests, _MEMORY_REQUESTS)
        fits = (
            _FEWEST_TICKS * self._tick_seconds < self._interval < _MOST_TICKS * self._tick_seconds
        )
        if not (is_warm and fits):
            self._tick_seconds = self._interval
        gap += (self._interval - gap) * min(max(self._lead_of_requests / _CLEAR_LEAD, 0), 1)
        self.ticks += _TICKS_PER_REQUEST + (
            gap / self._tick_seconds if self._interval > 1e-9 else 1
        )
