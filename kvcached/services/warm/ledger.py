"""Recording what the arena holds and who may still touch it, before anyone is told."""

import logging
import time
from collections.abc import Sequence

import attrs
import numpy as np

from kvcached.core.flat import integers
from kvcached.core.store import Store
from kvcached.errors import Unavailable
from kvcached.services.warm.cells import CellFile
from kvcached.services.warm.slides import slide
from kvcached.wire import ledger
from kvcached.wire.table import IN_RAM

logger = logging.getLogger(__name__)

# Writing so many takes about half a second of a stop.
_MAX_USES_RECORDED = 1 << 16


@attrs.define
class _RecordedScope:
    key: bytes
    cells: list[int]
    blocks: int = 0


class Ledger:
    """Mirrors RAM's blocks and clients' leases in the file beside a warm arena."""

    def __init__(self, store: Store, cells: CellFile) -> None:
        self.cells = cells
        self._store = store
        self._catalog = store.catalog
        self._block_cells = integers("I", store.catalog.capacity)
        self._scopes: dict[int, _RecordedScope] = {}
        self._is_full = False

    def adopt(self, block: int, cell: int, scope_key: bytes, scope_cells: list[int]) -> None:
        """Take over the cells of a block that was recovered."""
        number = self._catalog.scope_numbers[block]
        if number not in self._scopes:
            self._scopes[number] = _RecordedScope(scope_key, scope_cells)
        self._scopes[number].blocks += 1
        self._block_cells[block] = cell

    def follow(self) -> None:
        """Record every change from now on."""
        self._store.listeners.append(self._notice_change)
        self._store.guests.listeners.append(self._notice_guests)
        self._store.arena.carry = self._carry

    def add_lease(self, session: int, slots: Sequence[int]) -> list[int]:
        """Returns the cells to remove when the lease ends."""
        extents = [(slot, len(self._store.arena.view(slot))) for slot in slots]
        try:
            return self.cells.add(ledger.pack_lease(session, extents))
        except OSError as error:
            self._complain(error)
            raise Unavailable(f"cannot write beside kv.ram_path: {error.strerror}") from None

    def record_uses(self, now: float) -> None:
        """Note the latest uses, so that the next daemon knows what to keep.

        Using a block counts as using those that it needs, so only the ends of prefixes are noted.
        """
        catalog, wall_ns = self._catalog, time.time_ns()
        blocks = np.asarray(self._block_cells)[: catalog.end].nonzero()[0]
        # Clients write these times, so they may be anything.
        ages = np.nan_to_num(now - np.asarray(catalog.touches)[blocks]).clip(0, wall_ns / 1e9)
        youngest_child = np.full(catalog.end, np.inf)
        np.minimum.at(youngest_child, np.asarray(catalog.needs)[blocks], ages)
        (ends,) = (ages < youngest_child[blocks]).nonzero()
        ends = ends[ages[ends].argsort()[:_MAX_USES_RECORDED]]
        for block, age in zip(blocks[ends].tolist(), ages[ends].tolist(), strict=True):
            cell = self._describe(block, catalog.pages[block])
            cell = cell._replace(last_used_ns=wall_ns - int(age * 1e9))
            self.cells.replace(self._block_cells[block], cell.pack())

    def _notice_change(self, block: int, before: int, after: int) -> None:
        if after & ~before & IN_RAM:
            self._add_block(block)
        elif before & ~after & IN_RAM:
            self._remove_block(block)

    def _notice_guests(self, run: Sequence[int], are_foreign: bool) -> None:
        """Peers' blocks are left out: the next daemon would take them for its own."""
        for block in run:
            if are_foreign:
                self._remove_block(block)
            elif not self._block_cells[block]:
                self._add_block(block)

    def _remove_block(self, block: int) -> None:
        if cell := self._block_cells[block]:
            self._block_cells[block] = 0
            self.cells.remove([cell])
            self._release(self._catalog.scope_numbers[block])

    def _carry(self, source: int, target: int, length: int) -> None:
        arena = self._store.arena
        block = arena.owner(target)
        if cell := self._block_cells[block]:
            slide(arena, self.cells, cell, self._describe(block, source), target)
        else:
            arena.copy_pages(source, target, length)

    def _add_block(self, block: int) -> None:
        number = self._catalog.scope_numbers[block]
        try:
            if number not in self._scopes:
                scope = self._catalog.scope(block)
                cells = self.cells.add(ledger.pack_scope(scope))
                self._scopes[number] = _RecordedScope(ledger.scope_key(scope), cells)
            self._scopes[number].blocks += 1
            cell = self._describe(block, self._catalog.pages[block])
            (self._block_cells[block],) = self.cells.add([cell.pack()])
        except OSError as error:
            if number in self._scopes:
                self._release(number)
            self._complain(error)

    def _release(self, number: int) -> None:
        self._scopes[number].blocks -= 1
        if not self._scopes[number].blocks:
            self.cells.remove(self._scopes.pop(number).cells)

    def _describe(self, block: int, slot: int) -> ledger.BlockCell:
        catalog = self._catalog
        parent = catalog.parents[block]
        return ledger.BlockCell(
            slot,
            self._scopes[catalog.scope_numbers[block]].key,
            catalog.address(block),
            catalog.layer_counts[block],
            catalog.sizes[block],
            catalog.checksums[block],
            catalog.first_puts[block],
            catalog.digest(parent) if parent else None,
        )

    def _complain(self, error: OSError) -> None:
        if not self._is_full:
            self._is_full = True
            logger.warning(
                "cannot write beside kv.ram_path (%s), so some calls will fail and some blocks "
                "will not survive a restart: enlarge its file system",
                error.strerror,
            )
