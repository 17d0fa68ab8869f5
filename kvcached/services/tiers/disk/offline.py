"""Where the SSD's blocks are remembered while it is out of service."""

import struct
from collections import deque
from typing import Protocol

import trio

from kvcached.address import Address, Scope
from kvcached.block import BlockMeta
from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.errors import InvalidRequest
from kvcached.services.tiers.disk.indexer import Indexer
from kvcached.wire.table import IN_SSD

# digest, layer, layers, size, checksum, has a parent, parent, scope, first put, location, last use
_RECORD = struct.Struct("=32sIIIQ?32sIqqd")
_BATCH_BYTES = 64 * _RECORD.size


class Keeper(Protocol):
    """One who has promised blocks a place on the SSD, and must do so again when they return."""

    def set_aside(self, block: int) -> None: ...

    def put_back(self, address: Address, block: int) -> None:
        """`block` is 0 for one that is gone for good."""


class OfflineBlocks:
    """A block here is unknown to the store, so nothing promises it. Its file stays as it is."""

    def __init__(self, store: Store, admission: Admission, indexer: Indexer) -> None:
        self._store = store
        self._admission = admission
        self._indexer = indexer
        self._batches: deque[bytearray] = deque()
        self._scope_numbers: dict[Scope, int] = {}
        self._scopes: list[Scope] = []
        self.blocks = 0
        self.keeper: Keeper | None = None

    def take(self, block: int) -> None:
        store, catalog = self._store, self._store.catalog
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
        self.blocks += 1
        if self.keeper:
            self.keeper.set_aside(block)
        with self._indexer.overlooking():
            store.overlook_ssd_copy(block, trio.current_time())

    async def empty(self, *, discard: bool) -> None:
        """Give the blocks back to the store, or have their copies deleted."""
        while self._batches:
            await trio.lowlevel.checkpoint()
            if self._batches:
                self._put_back(self._batches.popleft(), discard)
        self._scope_numbers, self._scopes = {}, []

    def _put_back(self, batch: bytearray, discard: bool) -> None:
        store, now = self._store, trio.current_time()
        for record in _RECORD.iter_unpack(batch):
            digest, layer, layers, size, checksum, has_parent, parent = record[:7]
            scope, first_put_ns, location, last_used = record[7:]
            address, lineage = Address(digest, layer), parent if has_parent else None
            meta = BlockMeta(
                address, layers, size, checksum, lineage, self._scopes[scope], first_put_ns
            )
            if block := 0 if discard else self._entry_for(meta, last_used):
                store.add_to_ssd(block, location, now)
            else:
                store.discard_copy(address, location, size)
                self._indexer.remove(address.pack())
            self.blocks -= 1
            if self.keeper:
                self.keeper.put_back(address, block)

    def _entry_for(self, meta: BlockMeta, last_used: float) -> int:
        """0 if the block was cleared meanwhile, or its address now holds another shape."""
        store, catalog = self._store, self._store.catalog
        if store.marks.refuses(meta.scope, meta.first_put_ns):
            return 0
        try:
            block = self._admission.find_same(*meta.address, meta.layers, meta.size)
        except InvalidRequest:
            return 0
        if block:
            if catalog.tiers[block] & IN_SSD:
                return 0
            if (catalog.checksums[block], catalog.scope(block)) == (meta.checksum, meta.scope):
                return block
            # Other bytes were put meanwhile. The first stay: a flush may have promised them.
            store.remove(block, trio.current_time())
        return store.describe_found(meta, last_used)
