"""The record that the model learns from: for how long segments waited, and whether in vain."""

from typing import NamedTuple

import numpy as np

from kvcached.core.flat import integers
from kvcached.policies.learned.ages import BINS, STARTS, WIDTHS, Floats, positions
from kvcached.policies.learned.clock import Clock

_BORN, _SINCE, _UNTIL, _SHARE = range(4)
# Draws lean toward recent intervals by this power, so that a change of workload is soon learned.
_RECENCY = 2
# A batch is picked by weight from this many times as many intervals.
_CHOICE = 4
# A reuse after no time at all would call for an infinite rate.
_LEAST_WAIT_BINS = 0.3


class Batch(NamedTuple):
    traits: Floats
    waited: Floats
    """For each interval and age bin, how much of the bin it was seen to wait through."""
    reused: Floats
    """And the share of its blocks that came back in that bin."""


class Intervals:
    """A ring of intervals, in order of their start.

    An interval is a stretch of time in which a segment waits with the same traits. One that has not
    ended counts for as long as it has lasted, so nothing is assumed about its future. Slot 0 is
    never used, and callers must hold far fewer slots than there are.
    """

    def __init__(self, clock: Clock, slots: int, traits: int) -> None:
        self.traits = np.zeros((slots, traits), np.float32)
        self.count = 0
        """How many slots have been written."""
        self._facts = np.zeros((slots, 4))
        self._weights = np.zeros(slots)
        self._is_held = integers("B", slots)
        self._held_flags = np.frombuffer(self._is_held, np.bool_)
        self._clock = clock
        self._latest = 0
        self._dice = np.random.default_rng(0)

    def take(self) -> int:
        """The slot of the oldest interval that nobody holds."""
        slot = self._latest + 1
        while slot == len(self._facts) or self._is_held[slot]:
            slot = 1 if slot == len(self._facts) else self._pass_held(slot)
        self._latest, self._is_held[slot] = slot, True
        self.count = max(self.count, slot)
        return slot

    def begin(self, slot: int, traits: list[float], weight: float, born: float) -> None:
        self.traits[slot] = traits
        self._facts[slot], self._weights[slot] = (born, born, np.inf, 0), weight

    def resume(self, ended: int) -> int:
        """Trade an ended interval for one like it that waits from now on, at the same age."""
        slot = self.take()
        self.release(ended)
        self.traits[slot], self._weights[slot] = self.traits[ended], self._weights[ended]
        self._facts[slot] = self._facts.item(ended, _BORN), self._clock.ticks, np.inf, 0
        return slot

    def end(self, slot: int, share: float) -> None:
        """That share of the blocks has come back. A later call corrects the share, not the time."""
        self._facts[slot, _UNTIL] = min(self._facts.item(slot, _UNTIL), self._clock.ticks)
        self._facts[slot, _SHARE] = share

    def release(self, slot: int) -> None:
        """Its interval, which must have ended, stays on record until the ring comes round."""
        self._is_held[slot] = False

    def draw(self, size: int) -> Batch:
        back = (self.count * self._spread(_CHOICE * size) ** _RECENCY).astype(np.intp)
        slots = (self._latest - 1 - back) % self.count + 1
        sums = self._weights.take(slots).cumsum()
        slots = slots.take(sums.searchsorted(self._spread(size) * sums[-1]), mode="clip")
        born, since, until, share = self._facts.take(slots, axis=0).T
        first, last = since - born, np.minimum(until, self._clock.ticks) - born
        waited = np.minimum(last[:, None], STARTS + WIDTHS) - np.maximum(first[:, None], STARTS)
        reused = np.zeros((size, BINS), np.float32)
        reused[np.arange(size), positions(last).astype(np.intp)] = share * (last >= first)
        waited = np.maximum(waited / WIDTHS, _LEAST_WAIT_BINS * reused, dtype=np.float32)
        return Batch(self.traits.take(slots, axis=0), waited, reused)

    def _spread(self, count: int) -> Floats:
        """Evenly spaced between 0 and 1, from a random start."""
        return (np.arange(count) + self._dice.random()) / count

    def _pass_held(self, slot: int) -> int:
        """Step over a run of held slots.

        Their intervals forget the wait so far. Those that began with them and ended are being
        overwritten, and the survivors alone would say that nothing ever comes back.
        """
        flags = self._held_flags[slot : slot + 256]
        end = slot + (int(flags.argmin()) or len(flags))
        self._facts[slot:end, _SINCE] = self._clock.ticks
        return end
