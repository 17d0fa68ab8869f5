"""`kv.max_age_secs`: removing every block before it is that old.

Clients read RAM without asking, so blocks go a little early and hits check nothing. Each round
earns a time, `safe_until`, before which no block that is left expires. If the next round is late,
as after a freeze, the heartbeat lapses at that time and requests wait for `caught_up`.
"""

import math
from collections.abc import Callable

import numpy as np
import trio

from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.stats import Loss
from kvcached.wire.table import STORED

# Blocks go at most this much early, and never before half their time.
_LEAD_SECONDS = 2.0
_ROUNDS_PER_LEAD = 4
# A peer's clock may be ahead by this share of the limit.
_SKEW_SHARE = 0.1
_GROUP_ENTRIES = 1024
_REMOVALS_PER_STEP = 64
_UNKNOWN, _NONE = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class Expiry:
    """The task that enforces the age limit."""

    def __init__(
        self,
        store: Store,
        wall_ns: Callable[[], int],
        on_expiring: Callable[[list[int]], None] = lambda run: None,
    ) -> None:
        """`on_expiring` hears of blocks just before they are removed."""
        self._store = store
        self._wall_ns = wall_ns
        self.max_age_seconds = 0.0
        self.safe_until = math.inf
        """On the event loop's clock."""
        self._on_expiring = on_expiring
        self.after_round: list[Callable[[], None]] = []
        self._clock_offset_ns = self._configurations = 0
        # For each group of catalog entries, a time that none of its first puts is before.
        self._oldest = np.empty(store.catalog.capacity // _GROUP_ENTRIES + 1, np.int64)
        self._changed, self._progress = Pulse(), Pulse()

    def configure(self, max_age_seconds: float) -> None:
        """Takes effect at once. 0 is no limit."""
        store = self._store
        if max_age_seconds and not self.max_age_seconds:
            self._oldest[:] = _NONE
            self._oldest[: store.catalog.end // _GROUP_ENTRIES + 1] = _UNKNOWN
            self._clock_offset_ns = -round(trio.current_time() * 1e9)
            store.listeners.append(self._notice_change)
        elif self.max_age_seconds and not max_age_seconds:
            store.listeners.remove(self._notice_change)
        self.max_age_seconds = max_age_seconds
        self._configurations += 1
        if max_age_seconds:
            self.safe_until = -math.inf
            self._move_cutoff()
        else:
            self.safe_until = math.inf
            store.marks.expired_ns = store.marks.plausible_ns = None
        self._changed.fire()
        self._progress.fire()

    def now_ns(self) -> int:
        """Unix time, but never behind a known stamp and never slower than the monotonic clock.

        So neither a clock that is set back nor a peer's that is ahead lengthens a block's life.
        """
        elapsed_ns = round(trio.current_time() * 1e9)
        known_ns = max(self._wall_ns(), self._store.marks.latest_ns)
        self._clock_offset_ns = max(self._clock_offset_ns, known_ns - elapsed_ns)
        return elapsed_ns + self._clock_offset_ns

    async def caught_up(self) -> None:
        """Return once the catalog has no block that had expired at the call."""
        called_at = trio.current_time()
        while self.safe_until <= called_at:
            await self._progress.wait()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            while not self.max_age_seconds:
                await self._changed.wait()
            began, lead, configurations = (
                trio.current_time(),
                self._lead_seconds,
                self._configurations,
            )
            await self._remove_through(self._move_cutoff())
            if configurations == self._configurations:
                self.safe_until = began + lead
                self._progress.fire()
                for listener in self.after_round:
                    listener()
                with trio.move_on_at(began + lead / _ROUNDS_PER_LEAD):
                    await self._changed.wait()

    @property
    def _lead_seconds(self) -> float:
        return min(_LEAD_SECONDS, self.max_age_seconds / 2)

    def _move_cutoff(self) -> int:
        """From now on, what the round removes cannot come in from a put, a file or a peer."""
        cutoff_ns = self.now_ns() - int((self.max_age_seconds - self._lead_seconds) * 1e9)
        self._store.marks.expired_ns = cutoff_ns
        skew_seconds = self._lead_seconds + self.max_age_seconds * _SKEW_SHARE
        self._store.marks.plausible_ns = self._wall_ns() + int(skew_seconds * 1e9)
        return cutoff_ns

    def _notice_change(self, block: int, before: int, after: int) -> None:
        if after & STORED and not before & STORED:
            group, first_put_ns = block // _GROUP_ENTRIES, self._store.catalog.first_puts[block]
            if first_put_ns < self._oldest[group]:
                self._oldest[group] = first_put_ns

    async def _remove_through(self, cutoff_ns: int) -> None:
        for group in np.flatnonzero(self._oldest <= cutoff_ns).tolist():
            while self.max_age_seconds and self._oldest[group] <= cutoff_ns:
                self._remove_some(group, cutoff_ns)
                await trio.lowlevel.checkpoint()

    def _remove_some(self, group: int, cutoff_ns: int) -> None:
        store, now, first = self._store, trio.current_time(), group * _GROUP_ENTRIES
        first_puts = np.asarray(store.catalog.first_puts)[first : first + _GROUP_ENTRIES]
        is_stored = np.asarray(store.catalog.tiers)[first : first + _GROUP_ENTRIES] & STORED != 0
        due = np.flatnonzero(is_stored & (first_puts <= cutoff_ns))[:_REMOVALS_PER_STEP]
        if run := (first + due).tolist():
            self._on_expiring(run)
            store.remove(run, now, Loss.EXPIRED)
        store.counters.expired += len(due)
        is_stored[due] = False
        self._oldest[group] = first_puts.min(where=is_stored, initial=_NONE)
