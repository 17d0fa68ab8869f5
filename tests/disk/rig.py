"""The real tier manager around a `FaultyDisk`, with no thread, so that it keeps to a mock clock."""

from contextlib import asynccontextmanager
from pathlib import Path

import trio

from kvcached import Scope
from kvcached.abc import Address, IndexSettings, Use, checksum
from kvcached.backends.memory_index import MemoryIndex
from kvcached.core.admission import Put
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.disk.retention_log import RetentionLog
from kvcached.services.tiers.manager import TierManager
from kvcached.testing import FaultyDisk
from kvcached.wire.local import HELD

BLOCK_BYTES = 4096
RAM_BLOCKS = 256


class FaultyIndex(MemoryIndex):
    error = None
    stall = None

    async def apply(self, changes):
        if self.stall is not None:
            await self.stall.wait()
        if self.error:
            raise self.error
        await super().apply(changes)


class KeptLog(RetentionLog):
    async def _write(self, write, content, records):
        await trio.lowlevel.checkpoint()
        self._records, self.is_in_use = records, True


class Rig:
    def __init__(
        self,
        ram_blocks=RAM_BLOCKS,
        policy=LruPolicy,
        watermark=0.5,
        ssd_bytes=64 << 20,
        disk=FaultyDisk,
        disks=(),
        index=None,
        **options,
    ):
        self.disks = disks or [disk()]
        self.disk, self.index = self.disks[0], index or FaultyIndex(IndexSettings(Path()))
        folders = [Path(f"/nonexistent/{number}") for number in range(len(self.disks))]
        drives = [
            Drive(number, each, folder, KeptLog(folder), is_alone=len(folders) == 1)
            for number, (each, folder) in enumerate(zip(self.disks, folders, strict=True))
        ]
        self.store = Store(Limits(ram_blocks * BLOCK_BYTES, ssd_bytes, gpu_blocks=1), policy)
        self.tiers = TierManager(
            self.store,
            Drives(drives),
            self.index,
            MarksFile([]),
            watermark=watermark,
            evict_interval_seconds=1,
            retain_bytes=1 << 20,
            **options,
        )
        self.stats = self.tiers.stats

    def put(self, model, count=8, fill=b"x"):
        scope, now = Scope(model=model, dtype="uint8", block_size=1), trio.current_time()
        put = Put(scope, scope.digests(range(count)), [BLOCK_BYTES] * count, self.tiers.stamp())
        slots = self.tiers.admission.reserve(put, now)
        for slot in slots:
            if slot != HELD:
                self.store.arena.view(slot)[:] = fill * BLOCK_BYTES
        sums = [checksum(fill * BLOCK_BYTES)] * len(slots)
        assert self.tiers.admission.commit(put, slots, sums, now) == count
        return [Address(digest) for digest in put.digests]

    async def put_cold(self, model, count=8):
        """Leave a chain on the SSD only."""
        addresses = self.put(model, count)
        await self.tiers.flush(5)
        for block in reversed(self.tiers.reader.match(addresses)):
            self.store.evict([block], trio.current_time())
        return addresses

    def match(self, addresses):
        return len(self.tiers.reader.match(addresses))

    async def read(self, addresses, seconds=4):
        """The first byte of each block, or None."""
        found, deadline = [], trio.current_time() + seconds
        while len(found) < len(addresses):
            rest = addresses[len(found) :]
            pins = await self.tiers.reader.pin(rest, deadline=deadline, past_misses=True)
            found += [pin and bytes(self.store.arena.view(pin.slot)[:1]) for pin in pins]
            run = [pin.block for pin in pins if pin]
            self.store.record_use(Use.GET, run, 0, trio.current_time())
            self.tiers.reader.unpin(pins)
        return found

    async def await_state(self, state, within):
        with trio.fail_after(within):
            while self.stats().ssd_state != state:
                await trio.sleep(0.01)
        await trio.sleep(0.01)


@asynccontextmanager
async def started(marks=None, **options):
    rig = Rig(**options)
    for mark in (marks or {}).items():
        rig.store.marks.add(*mark)
    async with running(rig.tiers.run), running(rig.tiers.evictor.run):
        try:
            yield rig
        finally:
            for disk in rig.disks:
                disk.mend()
