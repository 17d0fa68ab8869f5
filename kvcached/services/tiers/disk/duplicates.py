"""Blocks that two drives hold, because one was written again while the other was away."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import trio

from kvcached.block import BlockMeta
from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.wire.table import IN_SSD


class _Copy(NamedTuple):
    meta: BlockMeta
    location: int
    last_used: float


class Duplicates:
    """A flush may have promised the copy that returns, so it goes only once the other is safe."""

    def __init__(
        self,
        store: Store,
        admission: Admission,
        drives: Drives,
        is_unsynced: Callable[[int], bool],
    ) -> None:
        self._store = store
        self._admission = admission
        self._drives = drives
        self._is_unsynced = is_unsynced
        self._held: defaultdict[Drive, deque[_Copy]] = defaultdict(deque)

    def __bool__(self) -> bool:
        return any(self._held.values())

    def hold(self, drive: Drive, meta: BlockMeta, location: int, last_used: float) -> bool:
        """Keep this copy for `settle`, if the store lists one on another drive."""
        if is_double := bool(self._elsewhere(drive, meta)):
            self._held[drive].append(_Copy(meta, location, last_used))
            drive.offline_bytes += self._store.footprint(meta.size)
        return is_double

    async def settle(self, drive: Drive) -> None:
        """Have the drive's held copies deleted, or list those whose double has gone meanwhile."""
        store, held = self._store, self._held[drive]
        while held:
            await self._drives.sync()
            for _ in range(len(held)):
                await trio.lowlevel.checkpoint()
                copy = meta, location, last_used = held.popleft()
                double, now = self._elsewhere(drive, meta), trio.current_time()
                if double and self._is_unsynced(double):
                    held.append(copy)
                    continue
                drive.offline_bytes -= store.footprint(meta.size)
                if block := self._admission.admit_copy(meta, IN_SSD, last_used, now):
                    store.add_to_ssd([block], [location], now, drive.number)
                else:
                    store.discard_copy(meta.address, location, meta.size, drive.number)

    def _elsewhere(self, drive: Drive, meta: BlockMeta) -> int:
        catalog = self._store.catalog
        block = catalog.find(*meta.address)
        return (
            block if catalog.tiers[block] & IN_SSD and catalog.drives[block] != drive.number else 0
        )
