"""The SSD's part in one read: reading ahead, and waiting for a block."""

import math
from collections import deque
from collections.abc import Sequence

import trio

from kvcached.address import Address
from kvcached.block import padded
from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.services.tiers.disk.loader import Loader
from kvcached.wire.table import IN_RAM

_MAX_BYTES = 128 << 20
_MAX_BLOCKS = 384
# How long a read waits in all, if pins leave it no room.
_PINNED_SECONDS = 3.0
_RETRY_SECONDS = 0.002


class DiskRead:
    """A `TierRead`. Its read-ahead window slides along the addresses, and looks each up once."""

    def __init__(
        self, store: Store, loader: Loader, evictor: Evictor, addresses: Sequence[Address]
    ) -> None:
        self._store = store
        self._catalog = store.catalog
        self._loader = loader
        self._evictor = evictor
        self._addresses = addresses
        self._room = min(_MAX_BYTES, store.arena.capacity_bytes // 4)
        self._tried = -1
        self._sizes: deque[int] = deque()
        self._end = 0
        self._blocks: set[int] = set()
        """Those that entered the window. Making room spares them."""

    def read_ahead(self, position: int) -> None:
        """Start to load what now comes into the window, as far as there is room."""
        if not self._store.ssd_blocks:
            return
        sizes, find, size_of = self._sizes, self._catalog.find, self._catalog.sizes
        for _ in range(min(len(sizes), position - (self._end - len(sizes)))):
            self._room += sizes.popleft()
        self._end, entering = max(self._end, position), []
        for address in self._addresses[self._end : position + _MAX_BLOCKS]:
            if self._room <= 0:
                break
            entering.append(block := find(*address))
            sizes.append(size := size_of[block])
            self._room -= size
        self._end += len(entering)
        self._blocks.update(entering)
        self._loader.start(entering, keep=self._blocks)

    def may_have(self, position: int, block: int) -> bool:
        return block != 0 and position > self._tried

    def has_room(self, position: int, block: int) -> bool:
        """Starts the block's load if it can."""
        token = self._catalog.tokens[block]
        self.read_ahead(position)
        if token not in self._loader.loads:
            # It found no room, or has been evicted since, so the window starts over.
            self._room += sum(self._sizes)
            self._sizes.clear()
            self._blocks.clear()
            self._end = position
            self.read_ahead(position)
        return token in self._loader.loads

    async def fetch(self, position: int) -> None:
        loader, catalog, arena = self._loader, self._catalog, self._store.arena
        address, self._tried = self._addresses[position], position
        has_waited, give_up_at = False, math.inf
        while (block := catalog.find(*address)) and not catalog.tiers[block] & IN_RAM:
            if has_waited:
                loader.start([block], keep=(), may_drop=True)
            if self.has_room(position, block):
                slot, done = loader.loads[catalog.tokens[block]]
                # Pinned before it lands, so that nobody can evict it before this task runs again.
                arena.pin(slot)
                try:
                    await done.wait()
                finally:
                    arena.unpin(slot)
            elif not catalog.find(*address):
                return  # It has just been taken offline.
            elif catalog.sizes[block] > arena.capacity_bytes or trio.current_time() > give_up_at:
                return
            elif has_waited or not loader.has_capacity:
                # Other reads fill RAM for the moment.
                await trio.sleep(_RETRY_SECONDS)
            else:
                has_waited, give_up_at = True, trio.current_time() + _PINNED_SECONDS
                await self._evictor.make_room(padded(catalog.sizes[block]))
