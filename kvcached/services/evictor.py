"""The loop that writes ahead, and keeps RAM under its watermark and the SSD within its limits."""

import math

import trio

from kvcached.core.eviction.spilling import Spiller
from kvcached.core.states import DiskMove
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.lower import TierWriter

_EXPIRY_BATCH = 32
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
        self._spiller = Spiller(store)
        self._crossed = Pulse()
        self.configure(watermark, interval_seconds)

    def configure(self, watermark: float, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._high_bytes = watermark * self._store.arena.capacity_bytes
        self._next_tick = -math.inf
        self._crossed.fire()

    @property
    def slack_bytes(self) -> int:
        """How much free room can be taken with no eviction to follow."""
        return int(self._high_bytes) - self._store.arena.used_bytes

    def notice_growth(self) -> None:
        if max(self._spiller.demand(self._high_bytes)) > 0:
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
        arena = self._store.arena
        with trio.move_on_after(_ROOM_SECONDS):
            while arena.free_bytes < size and await self._step(size - arena.free_bytes, 0):
                pass

    async def _tend(self) -> None:
        store = self._store
        store.policy.tick(trio.current_time())
        store.expected.age(trio.current_time())
        store.broken.recheck()
        while (due := store.recency.take_expired(trio.current_time(), _EXPIRY_BATCH)) is not None:
            store.remove_from_ssd(due, trio.current_time(), DiskMove.EXPIRE)
            await trio.lowlevel.checkpoint()
        while not store.broken.settle(trio.current_time()):
            await trio.lowlevel.checkpoint()
        if self._writer:
            await self._writer.trim()

    async def _hold_watermark(self, until: float) -> None:
        while trio.current_time() < until:
            excess, ahead = self._spiller.demand(self._high_bytes)
            if max(excess, ahead) <= 0 or not await self._step(excess, ahead):
                return

    async def _step(self, excess_bytes: float, ahead_bytes: float) -> bool:
        """Do a little, or wait for the disk. False if neither is of any use."""
        writer = self._writer
        batch_bytes = writer.batch_bytes if writer and writer.has_capacity else None
        batch = self._spiller.step(trio.current_time(), excess_bytes, ahead_bytes, batch_bytes)
        if batch is None:
            if not (writer and writer.is_writing and self._store.can_spill):
                return False
            return await writer.progress.within(_STALL_SECONDS)
        if writer and batch:
            writer.write(batch)
        await trio.lowlevel.checkpoint()
        return True
