"""Stands in for RocksDB, whose threads keep to no clock: a log that is durable up to its sync."""

import errno
import os

from kvcached.abc import Index
from tests.simulation.world import PROCESS


class LoggedIndex(Index):
    """One object serves all of a machine's daemons."""

    def __init__(self, world, disk):
        self._world = world
        self._disk = disk
        self._durable = {}
        self._unsynced = []

    def scan(self):
        return iter(sorted(_applied(self._durable, self._unsynced).items()))

    async def apply(self, changes):
        await self._use_disk("failed index write")
        self._unsynced.append(list(changes))

    async def sync(self):
        await self._use_disk("failed sync")
        self._durable, self._unsynced = _applied(self._durable, self._unsynced), []

    async def reset(self):
        await self._use_disk("failed index write")
        self.wipe()

    def close(self):
        pass

    def wipe(self):
        self._durable, self._unsynced = {}, []

    def cut_power(self):
        kept = self._unsynced[: self._world.dice.randint(0, len(self._unsynced))]
        self._durable, self._unsynced = _applied(self._durable, kept), []

    async def _use_disk(self, fault):
        process = PROCESS.get()
        await self._disk.take_time(process)
        if process.is_dead or self._disk.strikes(fault):
            raise OSError(errno.EIO, os.strerror(errno.EIO))


def _applied(records, batches):
    merged = records | {address: record for batch in batches for address, record in batch}
    return {address: record for address, record in merged.items() if record is not None}
