"""Taking over the arena that the last daemon left."""

import logging
import os
import time
from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import trio

from kvcached.address import Scope
from kvcached.block import PAGE_BYTES, checksum, padded
from kvcached.core.admission import Admission
from kvcached.core.memory.arena import Arena
from kvcached.core.store import Store
from kvcached.errors import FormatError
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.runtime.process import collector_paused
from kvcached.services.warm.cells import Found
from kvcached.services.warm.ledger import Ledger
from kvcached.services.warm.shrink import Extent, map_whole, release_pages, shrink
from kvcached.services.warm.slides import resume_slide
from kvcached.wire.ledger import BlockCell, LeaseCell, ScopeCell, scope_key
from kvcached.wire.record_columns import Record, Records

logger = logging.getLogger(__name__)

_MAX_THREADS = 8
_GROUP_BYTES = 256 << 20
_GROUP_BLOCKS = 4096
_WATCH_SECONDS = 5.0

_Blocks = list[tuple[int, BlockCell]]


class _FoundScope(NamedTuple):
    scope: Scope
    cells: list[int]


class _HeldLease(NamedTuple):
    cell: int
    slots: list[int]


class Recovery:
    """Brings the blocks back, and keeps what old clients have leased until they let go."""

    def __init__(
        self,
        store: Store,
        admission: Admission,
        ledger: Ledger,
        locks: SessionLocks,
    ) -> None:
        self._store = store
        self._admission = admission
        self._ledger = ledger
        self._locks = locks
        self._leased: dict[int, list[Extent]] = {}
        """What clients of earlier daemons still hold, by the lease's cell."""

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """It has started once every block is verified and in the store."""
        arena_file = self._ledger.cells.arena_status()
        with collector_paused():
            leases = await self._recover()
        async with trio.open_nursery() as nursery:
            for session, held in leases.items():
                nursery.start_soon(self._hold, session, held)
            task_status.started()
            try:
                while self._ledger.cells.is_in_place():
                    await trio.sleep(_WATCH_SECONDS)
            finally:
                self._ledger.record_uses(trio.current_time())
            self._ledger.cells.remove_orphaned_arena(arena_file)
            logger.warning(
                "kv.ram_path or its ledger was removed: serving goes on, but the next start will "
                "have empty RAM. If systemd did it, set RemoveIPC=no"
            )

    async def _recover(self) -> dict[int, list[_HeldLease]]:
        cells, arena = self._ledger.cells, self._store.arena
        live = [
            (number, cell)
            for number, cell in cells.found
            if isinstance(cell, LeaseCell) and self._locks.is_held(cell.session)
        ]
        self._leased = {number: lease.extents for number, lease in live}
        await self._resize()
        found, cells.found = cells.found, []
        blocks = [(number, cell) for number, cell in found if isinstance(cell, BlockCell)]
        extents = [(cell.slot, padded(cell.size)) for _, cell in blocks]
        # A lease from a larger arena may reach past this one's end.
        end = arena.capacity_bytes
        held = {
            number: [(slot, min(size, end - slot * PAGE_BYTES)) for slot, size in lease.extents]
            for number, lease in live
        }
        slots = arena.claim({*extents, *chain.from_iterable(held.values())})

        leases = defaultdict(list)
        for number, lease in live:
            pinned = [slot for slot, size in held[number] if (slot, size) in slots]
            for slot in pinned:
                arena.pin(slot)
            leases[lease.session].append(_HeldLease(number, pinned))

        placed = [block for block, extent in zip(blocks, extents, strict=True) if extent in slots]
        intact = await _keep_intact(arena.memory, placed)
        self._store.counters.checksum_failures += len(placed) - len(intact)
        kept_cells, recovered = await self._restore(intact, _read_scopes(found))
        kept_cells.update(number for number, _ in live)
        arena.unpin_all(slot for slot, _ in slots)
        cells.remove([number for number, _ in found if number not in kept_cells])
        self._ledger.follow()
        if blocks:
            level = logging.INFO if recovered == len(blocks) else logging.WARNING
            lost = len(blocks) - recovered
            logger.log(
                level,
                "warm RAM: %d blocks recovered, %d damaged, cleared or expired",
                recovered,
                lost,
            )
        return leases

    async def _resize(self) -> None:
        """Finish the last daemon's slide, and bring its blocks within this daemon's size."""
        cells, arena = self._ledger.cells, self._store.arena
        if cells.recorded_bytes <= arena.capacity_bytes:
            resume_slide(arena, cells)
        else:
            old = Arena(memoryview(map_whole(cells.arena_path)), self._store.catalog)
            resume_slide(old, cells)
            leased = chain.from_iterable(self._leased.values())
            await shrink(old, cells, arena.capacity_bytes // PAGE_BYTES, leased)
        cells.record_size(arena.capacity_bytes)
        self._release_excess()

    async def _restore(
        self, blocks: _Blocks, scopes: dict[bytes, _FoundScope]
    ) -> tuple[set[int], int]:
        """Returns the cells that stay in use, and how many blocks are back."""
        store, now, wall_ns = self._store, trio.current_time(), time.time_ns()
        kept_cells, recovered = set[int](), 0
        for start in range(0, len(blocks), _GROUP_BLOCKS):
            group = [
                (number, cell, scopes[cell.scope_key])
                for number, cell in blocks[start : start + _GROUP_BLOCKS]
                if cell.scope_key in scopes and not store.arena.owner(cell.slot)
            ]
            # Only a clean stop records uses. So all count as used just now, in their order.
            ages = (max(0, wall_ns - cell.latest_ns) / 1e9 for _, cell, _ in group)
            run = self._admission.admit_warm(
                Records.of([_record_of(cell, found.scope) for _, cell, found in group]),
                [now - age / (1 + age) for age in ages],
                now,
            )
            for block, (number, cell, found) in zip(run, group, strict=True):
                if block:
                    self._ledger.adopt(block, number, cell.scope_key, found.cells)
                    kept_cells.update((number, *found.cells))
                    recovered += 1
            # Before any other task runs: a disk that returns may remove one of them.
            store.settle_in_ram(list(filter(None, reversed(run))), now)
            await trio.lowlevel.checkpoint()
        return kept_cells, recovered

    async def _hold(self, session: int, leases: list[_HeldLease]) -> None:
        await self._locks.wait_released(session)
        for cell, slots in leases:
            self._ledger.cells.remove([cell])
            self._store.arena.unpin_all(slots)
            del self._leased[cell]
        self._release_excess()

    def _release_excess(self) -> None:
        """Give back the memory that a larger arena had, as far as no old client holds it."""
        cells, leased = self._ledger.cells, chain.from_iterable(self._leased.values())
        if cells.is_in_place():
            release_pages(cells.arena_path, self._store.arena.capacity_bytes, leased)


async def _keep_intact(memory: memoryview, blocks: _Blocks) -> _Blocks:
    """The blocks that match their checksums, in the same order."""
    damaged: set[int] = set()
    threads = trio.CapacityLimiter(min(_MAX_THREADS, len(os.sched_getaffinity(0))))

    def check(group: _Blocks) -> None:
        for number, cell in group:
            start = cell.slot * PAGE_BYTES
            if checksum(memory[start : start + cell.size]) != cell.checksum:
                damaged.add(number)

    async def check_group(group: _Blocks) -> None:
        if len(group) == len(blocks):  # Threads would gain nothing.
            check(group)
        else:
            await trio.to_thread.run_sync(check, group, limiter=threads)

    async with trio.open_nursery() as nursery:
        start = size = 0
        for end, (_, cell) in enumerate(blocks, 1):
            size += cell.size
            if size >= _GROUP_BYTES or end - start == _GROUP_BLOCKS or end == len(blocks):
                nursery.start_soon(check_group, blocks[start:end])
                start, size = end, 0
    return [block for block in blocks if block[0] not in damaged]


def _record_of(cell: BlockCell, scope: Scope) -> Record:
    shape = *cell.address, cell.layers, cell.size, cell.checksum
    return Record(cell.slot, cell.latest_ns, 0, *shape, cell.first_put_ns, cell.parent, scope)


def _read_scopes(found: Found) -> dict[bytes, _FoundScope]:
    """Each whole scope by its key. A kill can leave one half written."""
    parts = defaultdict(list)
    for number, cell in found:
        if isinstance(cell, ScopeCell):
            parts[cell.scope_key].append((cell.part, cell.data, number))
    scopes = {}
    for key, pieces in parts.items():
        try:
            scope = Scope.unpack(b"".join(data for _, data, _ in sorted(pieces)))
        except FormatError:
            continue
        if scope_key(scope) == key:
            scopes[key] = _FoundScope(scope, [number for _, _, number in pieces])
    return scopes
