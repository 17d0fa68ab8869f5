"""Start-up: filling the store with what the SSD really holds, and making the index say the same."""

from array import array
from collections.abc import Iterator
from contextlib import closing

import trio

from kvcached.abc import BlockMeta, Index, SsdStorage, StoredBlock
from kvcached.address import ADDRESS_BYTES
from kvcached.core.admission import Admission
from kvcached.core.store import Store
from kvcached.errors import FormatError, InvalidRequest, NewerFormat, StartupError
from kvcached.services.indexer import Indexer, is_on_ssd
from kvcached.wire.record import unpack_record
from kvcached.wire.table import IN_SSD

_BATCH = 256
# About two seconds, for which the health route does not answer.
_MAX_UNSETTLED = 1 << 20


async def restore(
    store: Store,
    admission: Admission,
    ssd: SsdStorage | None,
    index: Index,
    indexer: Indexer,
    wall_ns: int,
) -> None:
    now, max_blocks = trio.current_time(), store.limits.ssd_blocks
    doubted = bytearray()  # Flat, because a million small objects would leave the heap swollen.
    latest: StoredBlock | None = None
    is_admitted, unsettled = False, array("I")

    def known() -> Iterator[StoredBlock]:
        nonlocal latest, is_admitted
        for key, record in index.scan():
            if len(key) == ADDRESS_BYTES:
                is_admitted = False
                if latest := _read_record(key, record):
                    yield latest
                if not is_admitted:
                    doubted.extend(key)

    if ssd is None:
        for _ in known():
            pass
    for count, found in enumerate(ssd.recover(known()) if ssd else (), 1):
        age = max(0, wall_ns - found.last_used_ns) / 1e9
        if not _is_wanted(store, admission, found.meta):
            store.discard_copy(found.meta.address, found.location, found.meta.size)
        else:
            unsettled.append(block := store.add_found(found.meta, found.location, now - age))
            if found is latest:
                is_admitted = True
            else:
                indexer.rewrite(block)
        if store.ssd_blocks > max_blocks or len(unsettled) == _MAX_UNSETTLED:
            store.settle_found(unsettled, now)
            del unsettled[:]
        if store.ssd_blocks > max_blocks:
            # The cap was lowered so far that the catalog cannot even list the old contents.
            indexer.remove(_evict_one(store, now))
        if count % _BATCH == 0:
            await trio.lowlevel.checkpoint()
    store.settle_found(unsettled, now)
    for start in range(0, len(doubted), ADDRESS_BYTES):
        key = bytes(doubted[start : start + ADDRESS_BYTES])
        if not is_on_ssd(store, key):
            indexer.remove(key)


def _is_wanted(store: Store, admission: Admission, meta: BlockMeta) -> bool:
    try:
        return not (
            store.marks.refuses(meta.scope.model, meta.first_put_ns)
            or admission.find_same(*meta.address, meta.layers, meta.size)
            or store.footprint(meta.size) > store.limits.ssd_bytes
        )
    except InvalidRequest:
        return False


def _evict_one(store: Store, now: float) -> bytes:
    with closing(store.ssd_victims.in_order(now, lambda block: False)) as victims:
        key = store.catalog.address(block := next(victims)).pack()
        store.counters.ssd_evictions += 1
        store.remove_from_ssd(block, now)
    return key


def _read_record(key: bytes, record: bytes) -> StoredBlock | None:
    """The block, if the record is sound and says that the SSD has it."""
    try:
        stored, tiers = unpack_record(record)
    except NewerFormat as error:
        raise StartupError(f"{error}: upgrade kvcached, or point kv.index_dir elsewhere") from None
    except FormatError:
        return None
    return stored if tiers & IN_SSD and stored.meta.address.pack() == key else None
