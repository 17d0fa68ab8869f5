"""Which of RAM's blocks deserve the SSD's limited rate, and which it cannot or will not take."""

import math
from collections.abc import Sequence

import numpy as np

from kvcached.core.catalog import Catalog
from kvcached.core.flat import floats, integers

_RETRY_SECONDS = 1.0
_FILE_COST_BYTES = 256 << 10
"""Making a file takes a disk about as long as writing this much."""
_HALF_LIFE_SECONDS = 2.0


class WritePriority:
    """What a put consults before it drops a block, and the evictor before it writes one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._callers = integers("I", catalog.capacity)
        self._costs: dict[int, float] = {}
        """What each caller's blocks have lately cost the disk."""
        self._greatest_cost = 0.0
        self._halved_at = self._neglected_at = -math.inf
        self._favoured_tokens = integers("Q", catalog.capacity)
        self._rejected_at = floats(catalog.capacity)
        self._retry_at = floats(catalog.capacity)

    def note_put(self, run: Sequence[int], caller: int) -> None:
        at = np.fromiter(run, np.intp, len(run))
        np.asarray(self._callers)[at] = caller
        np.asarray(self._rejected_at)[at] = np.asarray(self._retry_at)[at] = 0

    def favour(self, block: int) -> None:
        """It, and so each of its ancestors, was used again or is the next to be written."""
        self._favoured_tokens[block] = self._catalog.tokens[block]

    def note_write(self, run: Sequence[int], now: float) -> None:
        if now >= self._halved_at + _HALF_LIFE_SECONDS:
            self._halved_at, self._greatest_cost = now, self._greatest_cost / 2
            self._costs = {c: cost / 2 for c, cost in self._costs.items() if cost > 1}
        costs, callers, sizes = self._costs, self._callers, self._catalog.sizes
        for block in run:
            caller = callers[block]
            cost = costs[caller] = costs.get(caller, 0) + sizes[block] + _FILE_COST_BYTES
            self._greatest_cost = max(self._greatest_cost, cost)

    def note_neglect(self, now: float) -> None:
        """A put has all but dropped a block of an underserved caller."""
        self._neglected_at = now

    def note_failure(self, run: Sequence[int], now: float) -> None:
        for block in run:
            self._retry_at[block] = now + _RETRY_SECONDS

    def reject(self, run: Sequence[int], now: float) -> None:
        """The SSD prefers all that it holds to these, so they are not written until used again."""
        for block in run:
            self._rejected_at[block] = math.nextafter(now, math.inf)

    def is_favoured(self, block: int) -> bool:
        return self._favoured_tokens[block] == self._catalog.tokens[block]

    def is_underserved(self, block: int) -> bool:
        """Whether its caller has lately had under half as much of the disk as another."""
        return 2 * self._costs.get(self._callers[block], 0) < self._greatest_cost

    def is_unfair(self, now: float) -> bool:
        return now < self._neglected_at + _HALF_LIFE_SECONDS

    def has_failed(self, block: int, now: float) -> bool:
        return self._retry_at[block] > now

    def is_rejected(self, block: int) -> bool:
        return 0 != self._rejected_at[block] > self._catalog.touches[block]
