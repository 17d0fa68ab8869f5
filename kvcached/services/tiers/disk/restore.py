"""Start-up: filling the store with what the SSD really holds, and making the index say the same."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

import trio

from kvcached.abc import Index, SsdStorage, StoredBlock
from kvcached.address import ADDRESS_BYTES
from kvcached.core.admission import Admission
from kvcached.core.eviction.dropping import trim_ssd
from kvcached.core.store import Store
from kvcached.errors import FormatError, NewerFormat, StartupError
from kvcached.services.tiers.disk.indexer import Indexer, is_on_ssd
from kvcached.wire.record import unpack_record
from kvcached.wire.table import IN_SSD

# Each stage takes a batch, which keeps its code and data in the processor's caches.
_BATCH = 256
_MAX_OFFERED = 4 * _BATCH
# About two seconds, for which the health route does not answer.
_MAX_UNSETTLED = 1 << 20


class _Records:
    """The index's, as they are offered to the storage."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._offered: OrderedDict[int, tuple[bytes, StoredBlock]] = OrderedDict()
        # Flat, because a million small objects would leave the heap swollen.
        self._doubted = bytearray()

    def __iter__(self) -> Iterator[StoredBlock]:
        scan = iter(self._index.scan())
        while batch := list(islice(scan, _BATCH)):
            blocks = []
            for key, record in batch:
                if len(key) != ADDRESS_BYTES:
                    continue
                if block := _read_record(key, record):
                    self._offered[id(block)] = key, block
                    blocks.append(block)
                else:
                    self._doubted += key
            self._doubt_all_but(_MAX_OFFERED)
            yield from blocks

    def confirm(self, block: StoredBlock) -> bool:
        """False if the storage found it without a record's help."""
        return self._offered.pop(id(block), None) is not None

    def unconfirmed(self) -> Iterator[bytes]:
        self._doubt_all_but(0)
        for start in range(0, len(self._doubted), ADDRESS_BYTES):
            yield bytes(self._doubted[start : start + ADDRESS_BYTES])

    def _doubt_all_but(self, latest: int) -> None:
        while len(self._offered) > latest:
            _, (key, _) = self._offered.popitem(last=False)
            self._doubted += key


async def restore(
    store: Store,
    admission: Admission,
    ssd: SsdStorage | None,
    index: Index,
    indexer: Indexer,
    wall_ns: int,
) -> None:
    now, max_blocks = trio.current_time(), store.limits.ssd_blocks
    records, unsettled = _Records(index), array("I")
    if ssd is None:
        for _ in records:
            pass
    copies = iter(ssd.recover(iter(records)) if ssd else ())
    while batch := list(islice(copies, _BATCH)):
        for found in batch:
            meta, age = found.meta, max(0, wall_ns - found.last_used_ns) / 1e9
            fits = store.footprint(meta.size) <= store.limits.ssd_bytes
            if not (fits and (block := admission.admit_copy(meta, IN_SSD, now - age, now))):
                store.discard_copy(meta.address, found.location, meta.size)
                continue
            store.add_found((block,), (found.location,))
            unsettled.append(block)
            if not records.confirm(found):
                indexer.rewrite(block)
            if store.ssd_blocks > max_blocks or len(unsettled) == _MAX_UNSETTLED:
                store.settle_found(unsettled, now)
                del unsettled[:]
            if store.ssd_blocks > max_blocks:
                # The cap was lowered so far that the catalog cannot even list the old contents.
                for address in trim_ssd(store, now, 1, 1):
                    indexer.remove(address.pack())
        await trio.lowlevel.checkpoint()
    store.settle_found(unsettled, now)
    for key in records.unconfirmed():
        if not is_on_ssd(store, key):
            indexer.remove(key)


def _read_record(key: bytes, record: bytes) -> StoredBlock | None:
    """The block, if the record is sound and says that the SSD has it."""
    try:
        stored, tiers = unpack_record(record)
    except NewerFormat as error:
        raise StartupError(f"{error}: upgrade kvcached, or point kv.index_dir elsewhere") from None
    except FormatError:
        return None
    return stored if tiers & IN_SSD and stored.meta.address.pack() == key else None
