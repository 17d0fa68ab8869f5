"""Deleting a drive's copies that are no longer wanted."""

import trio

from kvcached.core.garbage import Garbage
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.tuning import Tuning


class Deleter:
    """One drive's task. It fires `progress` after each batch."""

    def __init__(
        self, garbage: Garbage, health: SsdHealth, progress: Pulse, tuning: Tuning
    ) -> None:
        self._garbage = garbage
        self._health = health
        self._progress = progress
        self._batch = tuning.delete_blocks
        self._deleting_bytes = self._deleted_bytes = 0
        self._may_work = Pulse()
        garbage.on_arrival = self._may_work.fire
        health.listeners.append(self._may_work.fire)

    @property
    def pending_bytes(self) -> int:
        return self._garbage.bytes + self._deleting_bytes

    @property
    def discarded_bytes(self) -> int:
        """A total that only grows, for `has_deleted`."""
        return self._deleted_bytes + self.pending_bytes

    def has_deleted(self, discarded_bytes: int) -> bool:
        """Also true while the drive is out of service, when there is no use in waiting."""
        return self._deleted_bytes >= discarded_bytes or not self._health.is_readable

    async def run(self) -> None:
        garbage = self._garbage
        while True:
            while not (garbage and self._health.is_readable):
                await self._may_work.wait()
            before, batch = garbage.bytes, garbage.take(self._batch)
            self._deleting_bytes = before - garbage.bytes
            await self._health.delete(batch)
            self._deleted_bytes += self._deleting_bytes
            self._deleting_bytes = 0
            self._progress.fire()
            await trio.lowlevel.checkpoint()
