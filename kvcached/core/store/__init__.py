"""Which tier holds which block. Every change of that is one of `Store`'s transitions.

A transition takes a run of blocks, checks it against the tables in `states`, and keeps the victim
lists, the counters and the byte accounts right. A GPU may hold an address in any state.
"""

from collections.abc import Sequence

from kvcached.abc import Use
from kvcached.core.store.holdings import Listener
from kvcached.core.store.limits import MAX_TIER_BLOCKS, Limits
from kvcached.core.store.ssd import SsdTransitions
from kvcached.stats import Loss
from kvcached.wire.table import IN_GPU, IN_RAM, IN_SSD, STORED

__all__ = ["MAX_TIER_BLOCKS", "Limits", "Listener", "Store"]


class Store(SsdTransitions):
    """The blocks that one node holds. It does no I/O and never waits: time is passed in."""

    def record_use(
        self,
        use: Use,
        run: Sequence[int],
        missing: int,
        now: float,
        when: float | None = None,
        *,
        fresh: int = 0,
    ) -> None:
        """Count a run of stored blocks as used, at `when` if the report is late.

        Its last `fresh` blocks are from `add_chain`, which has given them their time.
        """
        older = run[: len(run) - fresh + 1] if fresh else run
        self.recency.touch(older, now if when is None else when)
        self.policy.used(use, run, missing, now)
        self.adopt(run, now)
        if self.saved.bytes:
            tiers = self.catalog.tiers
            self.revive([b for b in reversed(older) if tiers[b] & STORED == STORED], now)
        if run and use is Use.GET:
            self.priority.favour(run[-1])
            if self.expected.size_bytes:
                self.expected.discard(run)
        for listener in self.use_listeners:
            listener(use, run, missing, now)

    def remove(self, run: Sequence[int], now: float, cause: Loss = Loss.CLEARED) -> None:
        """Take blocks out of RAM and SSD, whatever they are doing."""
        tiers = self.catalog.tiers
        self.remove_from_ram([block for block in run if tiers[block] & IN_RAM], now, cause)
        self.remove_from_ssd([block for block in run if tiers[block] & IN_SSD], now, cause=cause)

    def add_to_gpu(self, entry: int, size: int, now: float) -> None:
        """One more engine holds this address."""
        catalog = self.catalog
        self._gpu_holders[entry] += 1
        before = catalog.tiers[entry]
        if not before & STORED:
            catalog.sizes[entry], catalog.touches[entry] = size, now
        if not before & IN_GPU:
            catalog.tiers[entry] = before | IN_GPU
            self.gpu_blocks += 1
            if self.broken.bytes:
                self.broken.note_change(entry)
            self._announce(entry, before)

    def remove_from_gpu(self, entry: int) -> None:
        self._gpu_holders[entry] -= 1
        if not self._gpu_holders[entry]:
            self.gpu_blocks -= 1
            self._remove(entry, IN_GPU)
