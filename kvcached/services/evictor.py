"""The loop that keeps RAM under its watermark and the SSD within its age and size."""

import math
from contextlib import closing
from itertools import groupby

import trio

from kvcached.block import padded
from kvcached.core.states import DiskMove
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.lower import BATCH_BLOCKS, TierWriter
from kvcached.wire.table import IN_SSD

# Going a little past the watermark keeps every next put from waking the evictor again.
_OVERSHOOT = 0.02
_EXPIRY_BATCH = 32
# Under a millisecond of the event loop, counted in blocks that are evicted as part of a run.
_EFFORT_PER_STEP = 256
_SPILL_EFFORT = _EFFORT_PER_STEP // BATCH_BLOCKS
# A round stops waiting for a stalled disk after this long, so that expiry goes on.
_STALL_SECONDS = 5.0
# Steady puts keep a round going, so it pauses for the next one, but gets at least this long.
_MIN_SHED_SECONDS = 0.1
# How long a read waits for a spill before it drops blocks to make its room.
_ROOM_SECONDS = 0.5


class Evictor:
    """Spills victims from RAM through `writer`, or drops them if there is none."""

    def __init__(
        self, store: Store, writer: TierWriter | None, watermark: float, interval_seconds: float
    ) -> None:
        self._store = store
        self._writer = writer
        self._crossed = Pulse()
        self.configure(watermark, interval_seconds)

    def configure(self, watermark: float, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._high_bytes = watermark * self._store.arena.capacity_bytes
        self._low_bytes = self._high_bytes * (1 - _OVERSHOOT)
        self._next_tick = -math.inf
        self._crossed.fire()

    def notice_growth(self) -> None:
        if self._store.arena.used_bytes > self._high_bytes:
            self._crossed.fire()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            if trio.current_time() >= self._next_tick:
                self._next_tick = trio.current_time() + self._interval_seconds
                await self._tend()
            await self._hold_watermark(
                until=max(self._next_tick, trio.current_time() + _MIN_SHED_SECONDS)
            )
            with trio.move_on_at(self._next_tick):
                await self._crossed.wait()

    async def tick(self) -> None:
        """One round. It ends with RAM under the watermark, unless pins or the disk prevent it."""
        await self._tend()
        await self._hold_watermark(until=math.inf)

    async def make_room(self, size: int) -> None:
        """Spill until `size` bytes are free, for a short while. Reads may wait; puts may not."""
        with trio.move_on_after(_ROOM_SECONDS):
            await self._shed(self._store.arena.capacity_bytes - size, math.inf)

    async def _tend(self) -> None:
        store = self._store
        store.policy.tick(trio.current_time())
        while (due := store.recency.take_expired(trio.current_time(), _EXPIRY_BATCH)) is not None:
            store.remove_from_ssd(due, trio.current_time(), DiskMove.EXPIRE)
            await trio.lowlevel.checkpoint()
        if self._writer:
            await self._writer.trim()

    async def _hold_watermark(self, until: float) -> None:
        if self._store.arena.used_bytes > self._high_bytes:
            await self._shed(self._low_bytes, until)

    async def _shed(self, target_bytes: float, until: float) -> None:
        arena = self._store.arena
        while arena.used_bytes > target_bytes and trio.current_time() < until:
            # With the disk out of service, victims are dropped as if there were none.
            writer = self._writer if self._writer and self._writer.is_usable else None
            excess = arena.used_bytes - target_bytes - (writer.leaving_bytes if writer else 0)
            is_busy = writer is not None and not writer.has_capacity
            if excess > 0 and not is_busy and self._shed_batch(excess, writer):
                await trio.lowlevel.checkpoint()
            elif not (
                writer and writer.is_writing and await writer.progress.within(_STALL_SECONDS)
            ):
                return

    def _shed_batch(self, excess: float, writer: TierWriter | None) -> bool:
        """Free or start to spill the next few victims. False if there is none."""
        store, now = self._store, trio.current_time()
        victims, sizes, tiers = store.ram_victims, store.catalog.sizes, store.catalog.tiers
        store.recency.settle()
        spilling: list[int] = []
        spill_bytes, effort = 0, _EFFORT_PER_STEP
        with closing(victims.choices(now, store.is_pinned)) as choices:
            for choice in choices:
                size, is_saved = padded(sizes[choice]), tiers[choice] & IN_SSD
                is_spilled = writer is not None and not is_saved
                cost = _SPILL_EFFORT if is_spilled else 1
                wanted = min(excess, size * math.ceil(effort / cost))
                if writer and is_spilled:
                    wanted = min(wanted, writer.batch_bytes - spill_bytes + 1)
                tail = victims.tail(choice, wanted, store.is_pinned)
                tail = list(next(groupby(tail, lambda block: tiers[block] & IN_SSD))[1])
                if is_spilled:
                    store.begin_spill(tail, now)
                    spilling += tail
                    spill_bytes += size * len(tail)
                else:
                    store.evict(tail, now)
                excess -= size * len(tail)
                effort -= max(cost * len(tail), _SPILL_EFFORT)
                if excess <= 0 or effort <= 0 or (writer and spill_bytes > writer.batch_bytes):
                    break
        if writer and spilling:
            writer.spill(spilling)
        return effort < _EFFORT_PER_STEP
