"""What is retained, on disk: beside the block files, so that it outlives the index."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import trio

from kvcached.address import Address
from kvcached.errors import FormatError, NewerFormat, StartupError
from kvcached.services.runtime.private import tighten
from kvcached.services.tiers.disk.small_files import read_file, replace_durably
from kvcached.wire.retention import HEADER, Promise, unpack_log

logger = logging.getLogger(__name__)

FILE_NAME = "retained.log"
_SPARE_RECORDS = 4096
_WRITE_SECONDS = 60.0


class RetentionLog:
    """One caller at a time. Writes return once they are durable, or raise `OSError`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._records: int | None = None
        """How many the file has; None unless it is known to end in a whole one."""
        self.is_in_use = False
        """Whether the file was found or written."""
        # An abandoned write keeps this, so that a later one cannot overtake it.
        self._thread = trio.CapacityLimiter(1)

    def load(self, now_ns: int) -> dict[Address, Promise]:
        """The promises that still hold."""
        promises, damaged = {}, 0
        try:
            for promise in unpack_log(read_file(self.path)):
                if promise is None:
                    damaged += 1
                elif promise.until_ns > now_ns:
                    promises[promise.address] = promise
                else:
                    promises.pop(promise.address, None)
            self.is_in_use = True
            tighten(self.path)
        except FileNotFoundError:
            pass
        except NewerFormat as error:
            raise StartupError(f"cannot read {self.path}: {error}; upgrade kvcached") from None
        except (OSError, FormatError) as error:
            raise StartupError(
                f"cannot read {self.path}: {error}; it says which blocks are retained, so remove "
                "it only if they may be evicted"
            ) from None
        if damaged:
            logger.warning("%d records in %s are damaged and ignored", damaged, self.path)
        return promises

    @property
    def can_append(self) -> bool:
        return self._records is not None

    def needs_rewrite(self, retained_blocks: int) -> bool:
        return self._records is None or self._records > 2 * retained_blocks + _SPARE_RECORDS

    async def append(self, records: Sequence[bytes]) -> None:
        assert self._records is not None, "a log that may end in a torn record must be rewritten"
        await self._write(_append, b"".join(records), self._records + len(records))

    async def rewrite(self, records: Sequence[bytes]) -> None:
        await self._write(replace_durably, HEADER + b"".join(records), len(records))

    async def _write(
        self, write: Callable[[Path, bytes], None], content: bytes, records: int
    ) -> None:
        self._records, self.is_in_use = None, True
        with trio.move_on_after(_WRITE_SECONDS):
            await trio.to_thread.run_sync(
                write, self.path, content, limiter=self._thread, abandon_on_cancel=True
            )
            self._records = records
            return
        raise OSError(f"writing {self.path} took over {_WRITE_SECONDS:g} s")


def load_promises(logs: Sequence[RetentionLog], now_ns: int) -> dict[Address, Promise]:
    """Each block's latest promise in any of the copies, of which one must be readable."""
    promises: dict[Address, Promise] = {}
    errors = []
    for log in logs:
        try:
            for address, promise in log.load(now_ns).items():
                promises[address] = max(promise, promises.get(address, promise))
        except StartupError as error:
            if isinstance(error.__context__, NewerFormat):
                raise
            errors.append(error)
    if errors and not any(log.is_in_use for log in logs):
        raise errors[0]
    for failure in errors:
        logger.warning("using another copy of the retention log: %s", failure.__context__)
    return promises


def _append(path: Path, content: bytes) -> None:
    # Without O_CREAT: a log that someone removed must be rewritten, not continued with no header.
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
