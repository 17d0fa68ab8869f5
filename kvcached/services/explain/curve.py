"""The hit ratio that smaller and larger tiers would have had.

The point at the present size is measured. The others add the missed blocks that a larger LRU cache
would have held, or take away the hits that a smaller one would have lost, as a sample shows them.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from kvcached.address import DIGEST_BYTES
from kvcached.services.explain.sample import BlockSample

FACTORS = (0.5, 1, 2, 4)
WINDOW_SECONDS = 7200
_WINDOW_STEPS = 12
_BATCH_BLOCKS = 2048
_SMOOTHING = 0.02


class Lookup(NamedTuple):
    """One request's first chain. The counts of blocks are all from its start."""

    digests: bytes
    block_tokens: int
    block_bytes: int
    engine_blocks: int
    ram_blocks: int
    """Up to here, the engine or RAM had them."""
    local_blocks: int
    found_blocks: int
    lacked_tokens: int
    """All that the engine did not hold itself."""
    wants_ram: bool
    """Whether more RAM could have made the match longer."""
    wants_ssd: bool
    when: float


class Point(NamedTuple):
    factor: float
    ram_bytes: int
    ssd_bytes: int
    hit_ratio: float
    ram_hit_ratio: float


class SizeCurve:
    """Follows one chain of each request. Other ranks and KV groups count as taking their share."""

    def __init__(
        self,
        ram_bytes: int,
        ssd_bytes: int,
        watermark: float,
        window_seconds: float = WINDOW_SECONDS,
    ) -> None:
        self._ram_bytes, self._ssd_bytes = ram_bytes, ssd_bytes
        self._ram_room = ram_bytes * watermark
        # A guess until the cache has been full. Some of what RAM holds is on the SSD as well.
        self._room = max(self._ram_room, ssd_bytes) + min(self._ram_room, ssd_bytes) / 2
        self._was_full = False
        self._step_seconds = window_seconds / _WINDOW_STEPS
        self._sample = BlockSample()
        self._puts: list[tuple[bytes, int, float]] = []
        self._waiting_blocks = 0
        self._followed_bytes = self._put_bytes = 0.0
        # For each step of the window: its number, then tokens lacked, hit, and hit in RAM.
        self._steps: deque[tuple[int, list[float]]] = deque(maxlen=_WINDOW_STEPS)

    @property
    def is_started(self) -> bool:
        """Puts matter only once there are lookups."""
        return bool(self._steps)

    def note_full(self, held_bytes: int) -> None:
        """The last tier lost blocks for room, so this is about what the cache can hold."""
        self._room += (held_bytes - self._room) * (_SMOOTHING if self._was_full else 1)
        self._was_full = True
        if not self._ssd_bytes:
            self._ram_room = self._room

    def add_put(self, digests: bytes, block_bytes: int, now: float) -> None:
        blocks = len(digests) // DIGEST_BYTES
        self._followed_bytes += blocks * block_bytes
        self._put_bytes += blocks * block_bytes
        self._puts.append((digests, block_bytes, now))
        self._waiting_blocks += blocks
        if self._waiting_blocks >= _BATCH_BLOCKS:
            self._enter_puts()

    def add_other_put(self, size: int) -> None:
        """Bytes were put for a chain that is not followed."""
        self._put_bytes += size

    def add_lookup(self, lookup: Lookup, now: float) -> None:
        self._enter_puts()
        ram_room, room = self._ram_room * self._share, self._room * self._share
        positions, depths = self._sample.use(
            lookup.digests, lookup.found_blocks, lookup.block_bytes, lookup.when
        )
        ends = lookup.engine_blocks, lookup.ram_blocks, lookup.local_blocks, lookup.found_blocks
        own, in_ram, local, found = np.searchsorted(positions, ends).tolist()
        # What was found did fit, whatever the policy. A block is of use only after all before it.
        np.minimum(depths[:in_ram], ram_room, out=depths[:in_ram])
        np.minimum(depths[:found], room, out=depths[:found])
        depths = np.maximum.accumulate(depths)
        sizes = [factor * size for size in (room, ram_room) for factor in FACTORS]
        fitting = np.searchsorted(depths, sizes, side="right").tolist()

        sums, tokens = self._sums(now), lookup.block_tokens
        sums[0] += lookup.lacked_tokens
        for at, factor in enumerate(FACTORS):
            fit, ram_fit = max(fitting[at], own), max(fitting[len(FACTORS) + at], own)
            change = ram_change = 0
            if factor < 1:
                change, ram_change = min(fit - local, 0), min(ram_fit - in_ram, 0)
            elif factor > 1:
                ram_change = max((ram_fit if lookup.wants_ram else min(ram_fit, found)) - in_ram, 0)
                if lookup.wants_ram:
                    change = max((fit if lookup.wants_ssd else ram_fit) - found, 0)
            hits = lookup.found_blocks - lookup.engine_blocks + change * self._sample.scale
            ram_hits = lookup.ram_blocks - lookup.engine_blocks + ram_change * self._sample.scale
            sums[1 + at] += hits * tokens
            sums[1 + len(FACTORS) + at] += ram_hits * tokens
        self._trim()

    def points(self, now: float) -> list[Point]:
        """Empty if the window holds no lookup."""
        oldest = int(now // self._step_seconds) - _WINDOW_STEPS
        totals = np.sum([sums for step, sums in self._steps if step > oldest] or [[0]], axis=0)
        if not totals[0]:
            return []
        hits, ram_hits = np.clip(totals[1:] / totals[0], 0, 1).reshape(2, -1).tolist()
        return [
            Point(factor, int(factor * self._ram_bytes), int(factor * self._ssd_bytes), *ratios)
            for factor, *ratios in zip(FACTORS, hits, map(min, hits, ram_hits), strict=True)
        ]

    @property
    def _share(self) -> float:
        return self._followed_bytes / self._put_bytes if self._followed_bytes else 1.0

    def _sums(self, now: float) -> list[float]:
        step = int(now // self._step_seconds)
        if not self._steps or self._steps[-1][0] != step:
            self._steps.append((step, [0.0] * (1 + 2 * len(FACTORS))))
        return self._steps[-1][1]

    def _enter_puts(self) -> None:
        if not self._puts:
            return
        digests, sizes, times = zip(*self._puts, strict=True)
        counts = [len(each) // DIGEST_BYTES for each in digests]
        self._puts, self._waiting_blocks = [], 0
        columns = np.repeat(np.array([sizes, times], np.float64), counts, axis=1)
        self._sample.store(b"".join(digests), columns[0], columns[1])
        self._trim()

    def _trim(self) -> None:
        if self._sample.is_due_for_trim:
            self._sample.trim(max(FACTORS) * self._room * self._share)
        if self._put_bytes > max(FACTORS) * self._room:  # So that the share follows the traffic.
            self._followed_bytes /= 2
            self._put_bytes /= 2
