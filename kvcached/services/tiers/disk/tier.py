"""The SSD as a `LowerTier`."""

from collections.abc import Sequence

import attrs
import trio

from kvcached.address import Address
from kvcached.core.delivery import Source
from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.services.tiers.disk.loader import Loader
from kvcached.services.tiers.disk.read import DiskRead
from kvcached.stats import Stats
from kvcached.wire.table import IN_SSD


@attrs.define
class DiskTier:
    """The SSD's reading side. The store lists what it holds, and `Saver` writes to it."""

    _store: Store
    _loader: Loader
    _evictor: Evictor
    is_remote = False

    def holds(self, address: Address, block: int) -> bool:
        return self._store.catalog.tiers[block] & IN_SSD != 0

    def source(self, address: Address, block: int) -> Source | None:
        if not self.holds(address, block):
            return None
        catalog = self._store.catalog
        return Source(self._loader.meter, catalog.sizes[block], catalog.scope(block).block_size)

    def open_read(self, addresses: Sequence[Address]) -> DiskRead:
        return DiskRead(self._store, self._loader, self._evictor, addresses)

    def report(self, stats: Stats) -> None:
        stats.ssd_read_bytes_per_sec = self._loader.meter.bytes_per_second(trio.current_time())
