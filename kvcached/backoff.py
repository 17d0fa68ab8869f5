"""Pauses between tries."""

import math

import attrs


@attrs.define
class BackOff:
    """Each pause is twice the last, up to a bound, until `reset` or a long time without one."""

    first_seconds: float
    longest_seconds: float
    forget_seconds: float = math.inf
    _seconds: float = attrs.field(default=0.0, init=False)
    _asked_at: float = attrs.field(default=0.0, init=False)

    def next_pause(self, now: float) -> float:
        if now - self._asked_at > self.forget_seconds:
            self.reset()
        self._seconds = min(max(2 * self._seconds, self.first_seconds), self.longest_seconds)
        self._asked_at = now
        return self._seconds

    def reset(self) -> None:
        self._seconds = 0.0
