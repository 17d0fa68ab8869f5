"""The loop that writes ahead, and keeps RAM under its watermark and the SSD within its limits."""

import math
from contextlib import closing
from itertools import islice
from typing import Protocol

import trio

from kvcached.core.eviction.guests import drop_guests
from kvcached.core.eviction.spilling import Spiller
from kvcached.core.states import DiskMove
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.lower import TierWriter

_EXPIRY_BATCH = 32
_MARKS_PER_STEP = 128
# A round stops waiting for a stalled disk after this long, so that expiry goes on.
_STALL_SECONDS = 5.0
# Steady puts keep a round going, so it pauses for the next one, but gets at least this long.
_MIN_SHED_SECONDS = 0.1
# How long a read waits for a spill before it drops blocks to make its room.
_ROOM_SECONDS = 0.5
_GUEST_TAILS_PER_STEP = 4
_GUEST_HEADROOM = 0.75
"""Guests give way at once, so they may fill this part of the room above the watermark."""


class Lodger(Protocol):
    """Turns victims into guests, by placing them elsewhere."""

    progress: Pulse
    """Fires whenever some have been placed, or could not be."""

    def notice_growth(self) -> None: ...

    def make_room(self) -> bool:
        """Start what can be started, and say whether any is under way."""


class Evictor:
    """Evicts guests first. Victims are spilled through `writer`, or else lodged or dropped."""

    def __init__(
        self, store: Store, writer: TierWriter | None, watermark: float, interval_seconds: float
    ) -> None:
        self._store = store
        self._writer = writer
        self._spiller = Spiller(store)
        self._crossed = Pulse()
        self.lodger: Lodger | None = None
        self.configure(watermark, interval_seconds)

    def configure(self, watermark: float, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self.high_bytes = watermark * self._store.arena.capacity_bytes
        headroom = self._store.arena.capacity_bytes - self.high_bytes
        self.guest_headroom_bytes = _GUEST_HEADROOM * headroom
        self._next_tick = -math.inf
        self._crossed.fire()

    @property
    def slack_bytes(self) -> int:
        """How much free room can be taken with no eviction to follow."""
        return int(self.high_bytes) - self._store.arena.used_bytes

    def notice_growth(self) -> None:
        if self.lodger:
            self.lodger.notice_growth()
        if max(self._demand()) > 0:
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

    def _demand(self) -> tuple[float, float]:
        borrowed_bytes = min(self._store.guests.borrowed_bytes, self.guest_headroom_bytes)
        return self._spiller.demand(self.high_bytes + borrowed_bytes)

    async def _tend(self) -> None:
        store = self._store
        store.policy.tick(trio.current_time())
        store.expected.age(trio.current_time())
        store.broken.recheck()
        while (due := store.recency.take_expired(trio.current_time(), _EXPIRY_BATCH)) is not None:
            store.remove_from_ssd(due, trio.current_time(), DiskMove.EXPIRE)
            await trio.lowlevel.checkpoint()
        while not store.broken.settle(trio.current_time(), _MARKS_PER_STEP):
            await trio.lowlevel.checkpoint()
        if self._writer:
            await self._writer.trim()

    async def _hold_watermark(self, until: float) -> None:
        while trio.current_time() < until:
            excess, ahead = self._demand()
            if max(excess, ahead) <= 0 or not await self._step(excess, ahead):
                return

    async def _step(self, excess_bytes: float, ahead_bytes: float) -> bool:
        """Do a little, or wait for the disk. False if neither is of any use."""
        if excess_bytes > 0 and (borrowed_bytes := self._store.guests.borrowed_bytes):
            if self._evict_guests(excess_bytes):
                await trio.lowlevel.checkpoint()
                return True
            # Guests that are in use must not cost this node its own blocks.
            excess_bytes -= max(0, borrowed_bytes - self.guest_headroom_bytes)
        lodger = None if self._store.can_spill else self.lodger
        if excess_bytes > 0 and lodger and lodger.make_room():
            return await lodger.progress.within(_STALL_SECONDS)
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

    def _evict_guests(self, wanted_bytes: float) -> bool:
        arena = self._store.arena
        target_bytes = arena.used_bytes - wanted_bytes
        drops = drop_guests(
            self._store, trio.current_time(), lambda: arena.used_bytes - target_bytes
        )
        with closing(drops):
            return sum(islice(drops, _GUEST_TAILS_PER_STEP)) > 0
