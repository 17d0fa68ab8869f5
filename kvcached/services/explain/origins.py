"""Which tiers a request's blocks were in when it was looked up."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from kvcached.address import DIGEST_BYTES
from kvcached.block import Tier
from kvcached.core.catalog import Catalog
from kvcached.core.flat import floats, integers
from kvcached.wire.table import IN_RAM


class Origins:
    """A report comes after its blocks were brought into RAM, so each fetch leaves a note."""

    def __init__(self, catalog: Catalog, is_held: Callable[[bytes], bool]) -> None:
        self._catalog = catalog
        self._is_held = is_held
        self._tiers = integers("B", catalog.capacity)
        self._times = floats(catalog.capacity)

    def note_fetch(self, run: Sequence[int], origin: Tier, now: float) -> None:
        if len(run) == 1:
            self._tiers[run[0]], self._times[run[0]] = origin, now
        else:
            at = np.fromiter(run, np.intp, len(run))
            np.asarray(self._tiers)[at], np.asarray(self._times)[at] = origin, now

    def split(self, digests: bytes, first: int, end: int, when: float) -> tuple[int, int]:
        """Of a chain's blocks from `first` to `end`: where those in RAM end, and those on the SSD.

        Tiers give up a chain from its tail, so a bisection finds both.
        """

        def tier_at(position: int) -> Tier:
            # Past the part that was reported, the last reported block stands in.
            start = min(position * DIGEST_BYTES, len(digests) - DIGEST_BYTES)
            return self._tier(digests[start : start + DIGEST_BYTES], when)

        if first >= end or len(digests) < DIGEST_BYTES or tier_at(end - 1) is Tier.RAM:
            return end, end
        ram_end = bisect_left(range(end), Tier.SSD, first, key=tier_at)
        return ram_end, bisect_left(range(end), Tier.REMOTE, ram_end, key=tier_at)

    def _tier(self, digest: bytes, when: float) -> Tier:
        if not (block := self._catalog.find(digest, 0)):
            return Tier.REMOTE if self._is_held(digest) else Tier.RAM
        if self._tiers[block] and self._times[block] >= when:
            return Tier(self._tiers[block])
        return Tier.RAM if self._catalog.tiers[block] & IN_RAM else Tier.SSD
