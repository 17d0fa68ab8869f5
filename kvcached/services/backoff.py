"""Pauses between tries."""

import math

import attrs
import trio


@attrs.define
class BackOff:
    """Each pause is twice the last, up to a bound, until none has been needed for a while."""

    first_seconds: float
    longest_seconds: float
    forget_seconds: float
    _seconds: float = attrs.field(default=0.0, init=False)
    _asked_at: float = attrs.field(default=-math.inf, init=False)

    def next_pause(self) -> float:
        now = trio.current_time()
        is_forgotten = now - self._asked_at > self.forget_seconds
        doubled = min(2 * self._seconds, self.longest_seconds)
        self._seconds, self._asked_at = self.first_seconds if is_forgotten else doubled, now
        return self._seconds
