"""Start-up: filling the store with what the SSD really holds, and making the index say the same."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import trio

from kvcached.abc import Index, Listing, StoredBlock
from kvcached.address import ADDRESS_BYTES
from kvcached.core.admission import Admission
from kvcached.core.eviction.dropping import trim_ssd
from kvcached.core.store import Store
from kvcached.errors import NewerFormat, StartupError
from kvcached.services.sweep import sweep
from kvcached.services.tiers.disk.drives import Drive, Drives, tag_of
from kvcached.services.tiers.disk.duplicates import Duplicates
from kvcached.services.tiers.disk.indexer import Indexer
from kvcached.tuning import Tuning
from kvcached.wire.record import PURGE_KEY
from kvcached.wire.record_columns import Record, Records, read_records
from kvcached.wire.table import IN_SSD

logger = logging.getLogger(__name__)

# The disk looks at this many batches of files while the store takes those before.
_BATCHES_PER_CONFIRMATION = 4
# A storage may take this many records before it answers for the first.
_MAX_OFFERED = 1024
_NONE = Records.of([])

_Found = tuple[Drive, Records, bool]
"""Copies on a drive, and whether the index has their records."""


class Lister:
    """Lists the drives' blocks. Each is served as soon as it is listed."""

    def __init__(
        self,
        store: Store,
        admission: Admission,
        drives: Drives | None,
        duplicates: Duplicates | None,
        index: Index,
        indexer: Indexer,
        wall_ns: Callable[[], int],
        tuning: Tuning,
    ) -> None:
        self._store = store
        self._admission = admission
        self._drives = drives.all if drives else ()
        self._duplicates = duplicates
        self._index = index
        self._indexer = indexer
        self._wall_ns = wall_ns
        self._tuning = tuning
        self._by_tag = {tag_of(drive.path): drive for drive in self._drives if drive.path}
        if self._drives:
            self._by_tag[0] = self._drives[0]
        self._unfinished: dict[Drive, Listing] = {}
        self._seen = 0
        self._is_unsettled = False
        self._serve: Callable[[], None] | None = None
        self.latest_ns = 0
        """The latest first put of any copy that was found."""
        self.refused = 0
        """How many of them had been cleared, or were too old."""

    def has_listed(self, drive: Drive) -> bool:
        """False after `run` if the drive went out of service before it was done."""
        return drive not in self._unfinished

    async def run(self, serve: Callable[[], None]) -> None:
        """List all that can be. If that is much, it calls `serve` early. Raises `StartupError`."""
        self._store.begin_listing()
        self._is_unsettled = True
        for drive in self._drives:
            if listing := drive.storage.listing():
                self._unfinished[drive] = listing
            else:
                await self._recover(drive)
        self._serve = serve if self._drives else None
        if self._unfinished or not self._drives:
            send, receive = trio.open_memory_channel[_Found](1)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._search, send)
                async for found in receive:
                    await self._add(*found)
        self._serve = None
        await self._settle()

    async def finish(self, drive: Drive) -> None:
        """List the rest of a drive that is back in service, if it went out before that was done."""
        while drive in self._unfinished and drive.health.is_readable:
            await self._add(drive, await self._find_more(drive), False)

    async def _search(self, found: trio.MemorySendChannel[_Found]) -> None:
        async def confirm(drive: Drive, records: Records) -> None:
            await found.send((drive, await self._confirm(drive, records), True))

        async def find_others(drive: Drive) -> None:
            while drive in self._unfinished and drive.health.is_readable:
                await found.send((drive, await self._find_more(drive), False))

        async with found:
            scan, is_over = self._scan(), False
            while not is_over:
                waiting: defaultdict[Drive, list[Records]] = defaultdict(list)
                is_over = True
                for records in islice(scan, _BATCHES_PER_CONFIRMATION):
                    is_over = False
                    for tag in dict.fromkeys(records.column("drive")):
                        part = records.where(records.rows["drive"] == tag)
                        waiting[self._by_tag[tag]].append(part)
                    await trio.lowlevel.checkpoint()
                async with trio.open_nursery() as nursery:
                    for drive in filter(self._unfinished.__contains__, waiting):
                        nursery.start_soon(confirm, drive, Records.joined(waiting[drive]))
            async with trio.open_nursery() as nursery:
                for drive in self._unfinished:
                    nursery.start_soon(find_others, drive)

    def _scan(self) -> Iterator[Records]:
        """The index's sound records, in batches. It has the others removed."""
        try:
            scan = iter(self._index.scan())
            while batch := list(islice(scan, self._tuning.listed_blocks)):
                records, others = read_records(batch)
                if PURGE_KEY in others:
                    others.remove(PURGE_KEY)
                    self._indexer.purge_note = dict(batch)[PURGE_KEY]
                if not self._by_tag.keys() >= set(tags := records.column("drive")):
                    is_known = np.array([tag in self._by_tag for tag in tags])
                    others += records.where(~is_known).keys()
                    records = records.where(is_known)
                for key in others:
                    if len(key) == ADDRESS_BYTES:
                        self._indexer.remove(key)
                yield records
        except NewerFormat as error:
            advice = "upgrade kvcached, or point kv.index_dir elsewhere"
            raise StartupError(f"{error}: {advice}") from None
        except OSError as error:
            self._indexer.note_failure(error)

    async def _confirm(self, drive: Drive, records: Records) -> Records:
        addresses = list(zip(records.column("digest"), records.column("layer"), strict=True))
        columns = addresses, records.column("size"), records.column("location")
        with drive.health.until_out():
            try:
                answers = await drive.health.listing(self._unfinished[drive].confirm(*columns))
            except OSError:
                return _NONE  # Their headers will be read.
            is_here = np.array(answers, bool)
            if missing := records.where(~is_here).keys():
                self._indexer.remove(*missing)
            return records.where(is_here)
        return _NONE

    async def _find_more(self, drive: Drive) -> Records:
        with drive.health.until_out():
            try:
                blocks = await drive.health.listing(self._unfinished[drive].find_more())
            except OSError as error:
                drive.health.take_out(f"cannot list its blocks: {error.strerror or error}")
                return _NONE
            if blocks is None:
                del self._unfinished[drive]
            return Records.of(list(map(Record.of, blocks or ())))
        return _NONE

    async def _recover(self, drive: Drive) -> None:
        """For a storage with no `Listing`. It blocks the event loop, a batch at a time."""
        offered: dict[int, StoredBlock] = {}

        def doubt_all_but(latest: int) -> None:
            for identity in list(islice(offered, max(0, len(offered) - latest))):
                self._indexer.remove(offered.pop(identity).meta.address.pack())

        def known() -> Iterator[StoredBlock]:
            for records in self._scan():
                doubt_all_but(_MAX_OFFERED + self._tuning.listed_blocks)
                for record in map(records.row, range(len(records))):
                    if self._by_tag[record.drive] is drive:
                        block = StoredBlock(record.meta, record.location, record.last_used_ns)
                        offered[id(block)] = block
                        yield block

        copies = iter(drive.storage.recover(known()))
        while batch := list(islice(copies, self._tuning.listed_blocks)):
            by_record = defaultdict(list)
            for block in batch:
                by_record[offered.pop(id(block), None) is not None].append(Record.of(block))
            for has_record, records in by_record.items():
                await self._add(drive, Records.of(records), has_record)
        doubt_all_but(0)

    async def _add(self, drive: Drive, records: Records, has_record: bool) -> None:
        store, start = self._store, 0
        while start < len(records):
            room = store.limits.ssd_blocks - store.ssd_blocks
            end = start + max(1, min(room, self._tuning.listed_blocks))
            self._admit(drive, part := records.part(start, end), has_record)
            if store.ssd_blocks > store.limits.ssd_blocks:
                # The cap was lowered so far that the catalog cannot even list the old contents.
                await self._settle()
                trim_ssd(store, trio.current_time(), 1, 1)
            self._seen, start = self._seen + len(part), end
            if self._serve and self._seen > self._tuning.listed_before_serving:
                logger.info("serving begins; the SSD's blocks are served as they are listed")
                self._serve()
                self._serve = None
            await trio.lowlevel.checkpoint()

    def _admit(self, drive: Drive, records: Records, has_record: bool) -> None:
        store, now = self._store, trio.current_time()
        self.latest_ns = max(self.latest_ns, int(records.rows["first_put_ns"].max()))
        if store.footprint(int(records.rows["size"].max())) > store.limits.ssd_bytes:
            footprints = np.array(list(map(store.footprint, records.column("size"))))
            for at in (is_too_large := footprints > store.limits.ssd_bytes).nonzero()[0].tolist():
                self._discard(drive, records.row(at))
            records = records.where(~is_too_large)
        with self._indexer.overlooking(arrivals=has_record):
            blocks = self._admission.admit_records(records, drive.number, self._wall_ns(), now)
        for at, block in () if all(blocks) else enumerate(blocks):
            if not block:
                self._discard(drive, records.row(at))
        if has_record and drive.tag:  # Those from when it was alone would not survive a move.
            for block, tag in zip(blocks, records.column("drive"), strict=True):
                if block and not tag:
                    self._indexer.rewrite(block)

    def _discard(self, drive: Drive, record: Record) -> None:
        store, catalog = self._store, self._store.catalog
        block = catalog.find(record.digest, record.layer)
        place = catalog.digest(block), catalog.first_layers[block], catalog.locations[block]
        is_on_drive = catalog.tiers[block] & IN_SSD and catalog.drives[block] == drive.number
        # A file is met twice if a listing starts over.
        if is_on_drive and place == (record.digest, record.layer, record.location):
            return
        self.refused += (is_refused := store.marks.refuses(record.scope, record.first_put_ns))
        copy = drive, record.meta, record.location, catalog.touches[block]
        if is_refused or self._duplicates is None or not self._duplicates.hold(*copy):
            store.discard_copy(record.address, record.location, record.size, drive.number)
            self._indexer.remove(record.address.pack())

    async def _settle(self) -> None:
        if self._is_unsettled:
            store, self._is_unsettled = self._store, False
            store.end_listing()
            await sweep(
                store.catalog,
                IN_SSD,
                lambda run: store.settle_listed(run, trio.current_time()),
                4 * self._tuning.listed_blocks,
            )
