"""`clear`: removing blocks for good, which takes marks that outlive the daemon."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain

import attrs
import trio

from kvcached.address import Scope
from kvcached.core.store import Store
from kvcached.errors import KvcachedError
from kvcached.services.sweep import sweep
from kvcached.services.tiers.disk.drives import Drives
from kvcached.services.tiers.disk.indexer import Indexer
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.disk.retention import Retention
from kvcached.services.tiers.disk.saver import Saver
from kvcached.tuning import Tuning
from kvcached.wire.selector import EVERYTHING, Selector
from kvcached.wire.table import STORED

logger = logging.getLogger(__name__)

# With the SSD out of service, this is time enough for the copy on another disk.
_MARK_SECONDS = 1.0
_SCOPES_PER_STEP = 1024


@attrs.frozen
class Clearer:
    """Saves clear marks, and removes the blocks that they cover."""

    _store: Store
    _marks_file: MarksFile
    _indexer: Indexer
    _drives: Drives | None
    _saver: Saver | None
    _retention: Retention | None
    _after_removal: Callable[[], None]
    _tuning: Tuning

    async def enforce(self, marks: Mapping[Selector, int], stall_seconds: float) -> int:
        """Returns how many blocks the marks removed."""
        store, catalog = self._store, self._store.catalog
        # A mark on everything goes first, because it makes room for the others.
        for selector in sorted(marks, key=EVERYTHING.__ne__):
            store.marks.add(selector, marks[selector])
        failure = await self._save_marks()
        cleared = 0

        def remove_refused(run: list[int]) -> None:
            nonlocal cleared
            run = [b for b in run if store.marks.refuses(catalog.scope(b), catalog.first_puts[b])]
            store.remove(run, trio.current_time())
            store.counters.cleared += len(run)
            cleared += len(run)

        await sweep(catalog, STORED, remove_refused, self._tuning.sweep_blocks)
        if self._drives:
            await self._drives.listed()  # The marks refuse the rest as they are found.
        self._after_removal()
        if self._saver:
            await self._saver.await_deletions(stall_seconds)
        if self._retention:
            await self._retention.rewrite_log()
        if failure:
            await self._look_at_the_folders(stall_seconds)
        # A full disk has room now that the files are gone, and a removed folder is back.
        if failure and (failure := await self._save_marks()):
            raise KvcachedError(
                f"the blocks are gone, but could return after a restart, because the clear mark "
                f"was not saved: {failure}; mend the disk and clear again"
            )
        return cleared

    async def left_behind(self, selector: Selector, elsewhere: Iterable[Scope] = ()) -> str:
        """What an operator must hear about blocks that `selector` cannot judge, or ""."""
        models: set[str] = set()
        if selector.field:
            scopes = chain(self._store.catalog.scopes.snapshot(), elsewhere)
            for count, scope in enumerate(scopes, 1):
                if selector.is_blind_to(scope):
                    models.add(scope.model)
                if count % _SCOPES_PER_STEP == 0:
                    await trio.lowlevel.checkpoint()
        if not models:
            return ""
        return (
            f"blocks remain whose engine hides their {selector.field}: to be sure, also clear "
            f"by model alone {', '.join(map(repr, sorted(models))):.300}"
        )

    async def rewrite_files(self) -> None:
        """A folder that is back may be new, or may have missed a change."""
        if self._store.marks.marks and (failure := await self._save_marks()):
            logger.warning("cannot save the clear marks: %s", failure)
        if self._retention:
            await self._retention.rewrite_log()

    async def _look_at_the_folders(self, seconds: float) -> None:
        if self._drives and not self._drives.readable:
            return
        with trio.move_on_after(seconds), suppress(OSError):
            if self._drives:
                await self._drives.check()
            await self._indexer.sync()

    async def _save_marks(self) -> str | None:
        """Why they were not saved, or None."""
        drives = self._drives
        scope: AbstractContextManager[object] = nullcontext()
        if drives:
            scope = drives.until_out() if drives.readable else trio.move_on_after(_MARK_SECONDS)
        try:
            with scope:
                await self._marks_file.save(self._store.marks)
                return None
        except OSError as error:
            return str(error)
        assert drives
        return drives.complaint
