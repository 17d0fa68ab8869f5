"""The clear marks on disk, outside the index so that they outlive it."""

import errno
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import trio

from kvcached.core.marks import ClearMarks
from kvcached.errors import FormatError, NewerFormat, StartupError
from kvcached.services.runtime.private import tighten
from kvcached.services.tiers.disk.small_files import read_file, replace_durably
from kvcached.wire.marks import pack_marks, unpack_marks

logger = logging.getLogger(__name__)

FILE_NAME = "clear-marks.json"
_SAVE_SECONDS = 30.0


Guard = Callable[[Path, Callable[[], Awaitable[None]]], Awaitable[bool]]
"""Makes a call on a folder, or says that the other copies will do without this one."""


class MarksFile:
    def __init__(
        self, folders: Sequence[Path], name: str = FILE_NAME, guard: Guard | None = None
    ) -> None:
        """A copy goes in each folder, so that removing one, or turning a tier off, loses none."""
        self.folders, self.guard = folders, guard
        # An abandoned write keeps its thread, so that a later one cannot overtake it.
        self._threads = {folder / name: trio.CapacityLimiter(1) for folder in folders}
        self._writing = trio.StrictFIFOLock()

    def load_into(self, marks: ClearMarks) -> None:
        unreadable, is_loaded = None, False
        for path in self._threads:
            try:
                for selector, mark_ns in unpack_marks(read_file(path)):
                    marks.add(selector, mark_ns)
                is_loaded = True
                tighten(path)
            except FileNotFoundError:
                pass
            except NewerFormat as error:
                raise StartupError(f"cannot read {path}: {error}; upgrade kvcached") from None
            except (OSError, FormatError) as error:
                unreadable = f"cannot read {path}: {error}"
        if unreadable and not is_loaded:
            raise StartupError(
                f"{unreadable}; it says which blocks were cleared, so remove it only together "
                "with the .kvb files in kv.ssd_dir"
            )
        if unreadable:
            logger.warning("%s; using its other copy", unreadable)

    async def save(self, marks: ClearMarks) -> None:
        """Return once every copy would survive a power cut, or raise `OSError`.

        A disk that fails or stalls does not keep the copy on another from being written.
        """
        late = OSError(errno.ETIMEDOUT, f"it took over {_SAVE_SECONDS:g} s")
        errors = dict.fromkeys(self._threads, late)

        async def write(path: Path, content: bytes) -> None:
            limiter = self._threads[path]
            try:
                await trio.to_thread.run_sync(
                    replace_durably, path, content, limiter=limiter, abandon_on_cancel=True
                )
                del errors[path]
            except OSError as error:
                errors[path] = error

        async def write_if_needed(path: Path, content: bytes) -> None:
            if not self.guard:
                await write(path, content)
            elif await self.guard(path.parent, partial(write, path, content)):
                del errors[path]

        with trio.move_on_after(_SAVE_SECONDS):
            async with self._writing, trio.open_nursery() as nursery:
                content = pack_marks(marks.marks)
                for path in self._threads:
                    nursery.start_soon(write_if_needed, path, content)
        for error in errors.values():
            raise error
