"""Where a drive's blocks are remembered while it is out of service."""

import struct
from collections import deque
from collections.abc import Sequence

import trio

from kvcached.address import Address, Scope
from kvcached.block import BlockMeta
from kvcached.core.admission import Admission
from kvcached.core.states import DiskMove
from kvcached.core.store import Store
from kvcached.services.tiers.disk.drives import Drive
from kvcached.services.tiers.disk.duplicates import Duplicates
from kvcached.services.tiers.disk.indexer import Indexer
from kvcached.services.tiers.disk.retention import Retention
from kvcached.wire.table import IN_SSD

# digest, layer, layers, size, checksum, has a parent, parent, scope, first put, location, last use
_RECORD = struct.Struct("=32sIIIQ?32sIqqd")
_BATCH_BYTES = 64 * _RECORD.size


class OfflineBlocks:
    """The copies on a failed disk. They are out of the store, so that `match` does not promise
    them, but their files and index records stay.
    """

    def __init__(
        self,
        store: Store,
        admission: Admission,
        drive: Drive,
        duplicates: Duplicates,
        indexer: Indexer,
        retention: Retention | None,
    ) -> None:
        self._drive = drive
        self._duplicates = duplicates
        self._store = store
        self._admission = admission
        self._indexer = indexer
        self._batches: deque[bytearray] = deque()
        self._scope_numbers: dict[Scope, int] = {}
        self._scopes: list[Scope] = []
        self._retention = retention

    def take(self, run: Sequence[int]) -> None:
        """Take blocks offline. Reads of them that are in flight then count for nothing."""
        for block in run:
            self._remember(block)
        with self._indexer.overlooking(departures=True):
            self._store.remove_from_ssd(run, trio.current_time(), DiskMove.TAKE_OFFLINE)

    def _remember(self, block: int) -> None:
        catalog = self._store.catalog
        meta = catalog.meta(block)
        scope = self._scope_numbers.setdefault(meta.scope, len(self._scopes))
        if scope == len(self._scopes):
            self._scopes.append(meta.scope)
        if not self._batches or len(self._batches[-1]) == _BATCH_BYTES:
            self._batches.append(bytearray())
        self._batches[-1] += _RECORD.pack(
            *meta.address,
            meta.layers,
            meta.size,
            meta.checksum,
            meta.parent is not None,
            meta.parent or b"",
            scope,
            meta.first_put_ns,
            catalog.locations[block],
            catalog.touches[block],
        )
        self._drive.offline_blocks += 1
        self._drive.offline_bytes += self._store.footprint(meta.size)
        if self._retention:
            self._retention.set_aside(block)

    async def empty(self, *, discard: bool) -> None:
        """Give the blocks back to the store, or have their copies deleted."""
        while self._batches:
            await trio.lowlevel.checkpoint()
            if self._batches:
                self._put_back(self._batches.popleft(), discard)
        self._scope_numbers, self._scopes = {}, []

    def _put_back(self, batch: bytearray, discard: bool) -> None:
        store, drive, now = self._store, self._drive, trio.current_time()
        for record in _RECORD.iter_unpack(batch):
            digest, layer, layers, size, checksum, has_parent, parent = record[:7]
            scope, first_put_ns, location, last_used = record[7:]
            address, lineage = Address(digest, layer), parent if has_parent else None
            meta = BlockMeta(
                address, layers, size, checksum, lineage, self._scopes[scope], first_put_ns
            )
            if not discard and self._duplicates.hold(drive, meta, location, last_used):
                pass
            elif (
                block := 0 if discard else self._admission.admit_copy(meta, IN_SSD, last_used, now)
            ):
                store.add_to_ssd([block], [location], now, drive.number)
            else:
                store.discard_copy(address, location, size, drive.number)
                self._indexer.remove(address.pack())
                if self._retention:
                    self._retention.forget(address)
            drive.offline_blocks -= 1
            drive.offline_bytes -= store.footprint(size)
