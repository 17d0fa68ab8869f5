"""The SSD as a `LowerTier`. The store lists what it holds, and `Saver` writes to it."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from kvcached.abc import LeaseRun
from kvcached.address import Address
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.delivery import Meter
from kvcached.core.store import Store
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.offline import OfflineBlocks
from kvcached.services.tiers.lower import Copy, End, Finder, Flight
from kvcached.stats import Stats
from kvcached.wire.table import IN_SSD

logger = logging.getLogger(__name__)

# A group is made visible together, while the next ones are still being read. Each costs the event
# loop the same, so those that are far from their turn are large.
_MIN_GROUP_BYTES, _MAX_GROUP_BYTES = 8 << 20, 32 << 20
# A drive's part of a group waits this long for the others, in case one has stalled.
_STRAGGLER_SECONDS = 0.1


@attrs.define(eq=False)
class _Group:
    """Blocks of one size that are read together, from all their drives at once."""

    flights: Sequence[Flight]
    end: End
    parts_left: int
    arrived: list[int] = attrs.field(factory=list)
    """The positions of the blocks that are verified and not yet visible."""
    is_complete: trio.Event = attrs.field(factory=trio.Event)


@attrs.define(eq=False)
class _Read:
    """One drive's part of a group."""

    group: _Group
    drive: Drive
    positions: Sequence[int]
    run: LeaseRun
    locations: list[int]
    checksums: list[int]
    metered_bytes: int = 0


class DiskTier:
    """Reads and verifies blocks in groups. A copy's key is its block's token."""

    is_remote = False

    def __init__(
        self, store: Store, drives: Drives, offline: Sequence[OfflineBlocks], group_blocks: int
    ) -> None:
        self._store = store
        self._drives = drives
        self._offline = offline
        self._group_blocks = group_blocks
        self._unread: deque[_Read] = deque()
        self._reads: dict[_Read, None] = {}
        # Groups arrive in bursts. One a turn keeps the loop responsive, and readers supplied.
        self._turnstile = trio.StrictFIFOLock()
        self.meter = Meter()
        self._nursery: trio.Nursery
        drives.listeners.append(self._give_up_if_out)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def finder(self) -> Finder:
        return self._find

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        size, start = flights[0].copy.size, 0
        self._store.begin_load([flight.copy.block for flight in flights])
        while start < len(flights):
            ahead = self.meter.queued_bytes + self._store.expected.size_bytes
            group_bytes = min(max(_MIN_GROUP_BYTES, ahead // 2), _MAX_GROUP_BYTES)
            count = min(-(-group_bytes // size), self._group_blocks)
            self._begin(flights[start : (start := start + count)], size, end)

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        """`SsdHealth` judges a slow disk by itself."""

    def report(self, stats: Stats) -> None:
        stats.ssd_read_bytes_per_sec = self.meter.bytes_per_second(trio.current_time())

    def _find(self, address: Address, block: int) -> Copy | None:
        catalog = self._store.catalog
        if not catalog.tiers[block] & IN_SSD:
            return None
        if not self._drives.all[drive := catalog.drives[block]].health.is_readable:
            # Ahead of its turn, so that a peer's copy can take its place for this very read.
            self._offline[drive].take([block])
            return None
        size, tokens = catalog.sizes[block], catalog.scope(block).block_size
        return Copy(self, catalog.tokens[block], size, tokens, self.meter, None, None, block)

    def _begin(self, flights: Sequence[Flight], size: int, end: End) -> None:
        catalog, memory, length = self._store.catalog, self._store.arena.memory, padded(size)
        blocks = [flight.copy.block for flight in flights]
        offsets = [(flight.slot or 0) * PAGE_BYTES for flight in flights]
        run = LeaseRun(
            catalog.packed_metas(blocks), [memory[a : a + length] for a in offsets], offsets
        )
        by_drive = defaultdict(list)
        for position, block in enumerate(blocks):
            by_drive[catalog.drives[block]].append(position)
        group = _Group(flights, end, len(by_drive))
        for number, positions in by_drive.items():
            read = _Read(
                group,
                self._drives.all[number],
                positions,
                run.pick(positions) if len(by_drive) > 1 else run,
                [catalog.locations[blocks[at]] for at in positions],
                [catalog.checksums[blocks[at]] for at in positions],
                size * len(positions),
            )
            self.meter.begin(read.metered_bytes, trio.current_time())
            self._reads[read] = None
            self._unread.append(read)
            self._nursery.start_soon(self._read_next)

    async def _read_next(self) -> None:
        """trio runs tasks in any order, so each takes whichever read is first."""
        read = self._unread.popleft()
        group, error = read.group, None
        checksums: list[int | None] = [None] * len(read.positions)
        try:
            checksums = await read.drive.health.read(read.run, read.locations)
        except OSError as failure:
            error = failure
        self._unmeter(read)
        if _are_intact(checksums, read.checksums):
            group.arrived += read.positions
        else:
            await self._sort_out(read, checksums, error)
        group.parts_left -= 1
        if not group.parts_left:
            group.is_complete.set()
        else:
            with trio.move_on_after(_STRAGGLER_SECONDS):
                await group.is_complete.wait()
        if group.arrived and len(self._reads) > 1:
            async with self._turnstile:
                pass
        self._publish(group)
        del self._reads[read]

    async def _sort_out(self, read: _Read, found: list[int | None], error: OSError | None) -> None:
        """Remove the copies that are missing or damaged, and end their flights."""
        store, health, group = self._store, read.drive.health, read.group
        # If the whole drive is at fault, its blocks are set aside instead of being removed.
        await health.check()
        failed, damaged = [], 0
        for at, checksum, wanted in zip(read.positions, found, read.checksums, strict=True):
            if checksum == wanted:
                group.arrived.append(at)
                continue
            failed.append(group.flights[at])
            if block := self._resolve(group.flights[at]):
                problem = "missing or unreadable" if checksum is None else "damaged"
                logger.warning("block %s is %s on the SSD", store.catalog.address(block), problem)
                store.counters.read_failures += 1
                damaged += checksum is not None
                store.remove_from_ssd([block], trio.current_time())
        store.counters.checksum_failures += damaged
        group.end(failed)
        if error:
            health.note_error("read", error, len(read.positions))
        elif damaged:
            health.note_faults(damaged, "the last did not match its checksum")

    def _publish(self, group: _Group) -> None:
        flights = [group.flights[position] for position in sorted(group.arrived)]
        group.arrived, blocks, slots = [], [], []
        tokens: list[Any] = [flight.copy.key for flight in flights]
        for flight, block in zip(flights, map(self._store.catalog.resolve, tokens), strict=True):
            if block:  # Otherwise it was cleared, evicted or taken offline, and must not come back.
                flight.block = block
                blocks.append(block)
                slots.append(flight.slot or 0)
        if blocks:
            self._store.end_load(blocks, slots, trio.current_time())
        if flights:
            group.end(flights)

    def _resolve(self, flight: Flight) -> int:
        assert isinstance(flight.copy.key, int)
        return self._store.catalog.resolve(flight.copy.key)

    def _unmeter(self, read: _Read) -> None:
        if read.metered_bytes:
            self.meter.end(read.metered_bytes, trio.current_time())
            read.metered_bytes = 0

    def _give_up_if_out(self) -> None:
        for read in [read for read in self._reads if not read.drive.health.is_readable]:
            self._unmeter(read)  # Or the other drives would seem to have stalled too.
            flights = (read.group.flights[position] for position in read.positions)
            waiting = [flight for flight in flights if not flight.is_done]
            self._offline[read.drive.number].take(list(filter(None, map(self._resolve, waiting))))
            for flight in waiting:
                flight.is_written_off = True
                flight.finish()


def _are_intact(checksums: list[int | None], wanted: list[int]) -> bool:
    return checksums == wanted
