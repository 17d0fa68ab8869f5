"""The index in RocksDB.

rocksdict holds the GIL through every call, so after start-up none of them may wait for the disk:
writes go to the page cache and refuse to stall, and the waiting is done by plain system calls.
It reports every failure as a bare `Exception`.
"""

import contextlib
import errno
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trio
from rocksdict import AccessType, BlockBasedOptions, Cache, Options, Rdict, WriteBatch, WriteOptions

from kvcached.abc import FormatError, Index, IndexSettings, StartupError
from kvcached.backends.rocksdb_owner import (
    MARKER,
    VERSION_KEY,
    has_database,
    is_ours,
    linked_copy,
    require_cognitoras,
    rocksdb_files,
)
from kvcached.backends.ssd.folder import fsync
from kvcached.errors import NewerFormat

logger = logging.getLogger(__name__)

VERSION = 1
_FAMILY = "kv"  # It has only addresses: the version is in the default column family.
_MIB = 1 << 20
_RECORDS_CHECKED_AT_OPEN = 1 << 16
_STALL_SECONDS = 10
_STALL_POLL_SECONDS = 0.01


class RocksIndex(Index):
    def __init__(self, settings: IndexSettings) -> None:
        self._path = settings.path.absolute()
        self._thread = trio.CapacityLimiter(1)
        # malloc keeps freed memory for each thread, so writes from trio's many would make it creep.
        self._writer = ThreadPoolExecutor(1, "index")
        self._never_stall = WriteOptions()
        self._never_stall.no_slowdown = True
        self._handles: list[Rdict] = []
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._open_or_replace()
        except Exception as error:
            self.close()
            if isinstance(error, StartupError):
                raise
            if _is_lack_of_room(error):
                logger.warning("starting without the index, for lack of room: %s", error)
                return
            raise StartupError(
                f"cannot open the index in {self._path}: {error}; "
                "free the folder, fix its permissions or choose another index_dir"
            ) from None

    def scan(self) -> Iterator[tuple[bytes, bytes]]:
        if not self._handles:
            return
        cursor = self._handles[-1].iter()
        cursor.seek_to_first()
        while cursor.valid():
            yield cursor.key(), cursor.value()
            cursor.next()
        try:
            cursor.status()
        except Exception as error:
            raise OSError(errno.EIO, f"the index is damaged: {error}") from None
        finally:
            del cursor  # a traceback would keep it, and with it the database's lock

    async def apply(self, changes: Sequence[tuple[bytes, bytes | None]]) -> None:
        def write() -> None:
            self._writer.submit(self._write, changes).result()

        await trio.to_thread.run_sync(write, limiter=self._thread)

    async def sync(self) -> None:
        await trio.to_thread.run_sync(self._sync_logs, abandon_on_cancel=True, limiter=self._thread)

    async def reset(self) -> None:
        await trio.to_thread.run_sync(self._reset, limiter=self._thread)

    def close(self) -> None:
        while self._handles:
            with contextlib.suppress(Exception):  # a failed last flush loses nothing: see the log
                self._handles.pop().close()

    def _open_or_replace(self) -> None:
        if has_database(self._path) and not is_ours(self._path):
            require_cognitoras(self._path)
            logger.warning("discarded the index in %s, which is Cognitora's", self._path)
            return self._replace()
        for name in rocksdb_files(self._path):  # The first release left them to the umask.
            with contextlib.suppress(OSError):
                (self._path / name).chmod(0o600)
        try:
            return self._open()
        except StartupError:
            raise
        except Exception as error:
            if not _is_damage(error):
                raise
            reason = str(error)
        logger.warning("discarded the index in %s and will rebuild it: %s", self._path, reason)
        self._replace()

    def _replace(self) -> None:
        self.close()
        self._claim()
        # CURRENT goes first: without it, what a crash leaves of the rest counts as damage.
        for name in sorted(rocksdb_files(self._path), key=lambda name: name != "CURRENT"):
            (self._path / name).unlink(missing_ok=True)
        self._open()

    def _claim(self) -> None:
        if not (self._path / MARKER).exists():
            (self._path / MARKER).touch(0o600)
            fsync(self._path)

    def _reset(self) -> None:
        # Never its parents: if a mount is gone, the index must not go to the disk beneath.
        self._path.mkdir(mode=0o700, exist_ok=True)
        # RocksDB is about to hold the GIL, so see first that the disk answers and has room.
        with tempfile.TemporaryFile(dir=self._path, buffering=0) as trial:
            os.posix_fallocate(trial.fileno(), 0, _MIB)
            os.fsync(trial.fileno())
        try:
            self._replace()
        except Exception as error:
            self.close()
            raise OSError(errno.EIO, f"cannot make a new index: {error}") from None

    def _require_open(self) -> None:
        if not self._handles:
            raise OSError(errno.ENOSPC, f"there was no room to open the index in {self._path}")

    def _open(self) -> None:
        self._claim()
        families = [_FAMILY]
        if has_database(self._path):
            families = Rdict.list_cf(str(self._path), _options())
            if _FAMILY not in families:
                raise FormatError("it has no column family 'kv'")
        database = Rdict(str(self._path), _options(), {name: _options() for name in families})
        self._handles.append(database)
        self._check_version(database)
        self._handles.append(database.get_column_family(_FAMILY))
        # Damage that shows now spares `scan` its failure.
        cursor = self._handles[-1].iter()
        try:
            cursor.seek_to_first()
            for _ in range(_RECORDS_CHECKED_AT_OPEN):
                if not cursor.valid():
                    break
                cursor.next()
            cursor.status()
        finally:
            del cursor  # a traceback would keep it, and with it the database's lock

    def _check_version(self, database: Rdict) -> None:
        stored = database.get(VERSION_KEY)
        if stored is None:
            database.put(VERSION_KEY, b"%d" % VERSION)
        elif not stored.isdigit():
            raise FormatError("its format version is unreadable")
        elif int(stored) > VERSION:
            raise StartupError(
                f"the index in {self._path} is from a newer release (format version {int(stored)}, "
                f"and this one reads {VERSION}): upgrade kvcached, or choose another index_dir"
            )

    def _write(self, changes: Sequence[tuple[bytes, bytes | None]]) -> None:
        self._require_open()
        deadline = time.monotonic() + _STALL_SECONDS
        while True:
            # If the file system is frozen or its journal is stuck, wait here, without the GIL.
            os.utime(self._path)
            if not (refusal := self._try_to_write(changes)):
                return
            if "Write stall" not in refusal or time.monotonic() > deadline:
                raise OSError(errno.EIO, f"cannot write the index: {refusal}")
            time.sleep(_STALL_POLL_SECONDS)

    def _try_to_write(self, changes: Sequence[tuple[bytes, bytes | None]]) -> str:
        """It raises nothing: a traceback would keep the batch, and with it the database's lock."""
        batch = WriteBatch(raw_mode=True)
        batch.set_default_column_family(self._handles[0].get_column_family_handle(_FAMILY))
        for address, record in changes:
            if record is None:
                batch.delete(address)
            else:
                batch.put(address, record)
        try:
            self._handles[0].write(batch, self._never_stall)
        except Exception as error:
            return str(error)
        return ""

    def _sync_logs(self) -> None:
        self._require_open()
        names = rocksdb_files(self._path)
        logs = [name for name in names if name.endswith(".log")]
        if not logs or "CURRENT" not in names:
            raise OSError(errno.ENOENT, f"files of the index in {self._path} were removed")
        for name in logs:
            with contextlib.suppress(FileNotFoundError):  # now in a table, which is synced
                fsync(self._path / name)
        fsync(self._path)


def read_offline(path: Path) -> dict[bytes, bytes]:
    """Every record, changing nothing. Raises `FormatError`, `StartupError` or `OSError`."""
    if not has_database(path):
        return {}
    if not is_ours(path):
        require_cognitoras(path)
    with linked_copy(path) as links:
        try:
            families = {_FAMILY: _options()}
            database = Rdict(links, _options(), families, AccessType.read_only())
            version = int(database.get(VERSION_KEY) or VERSION)
            cursor = database.get_column_family(_FAMILY).iter()
            cursor.seek_to_first()
            records = {}
            while cursor.valid():
                records[cursor.key()] = cursor.value()
                cursor.next()
            cursor.status()
        except Exception as error:
            kind = FormatError if _is_damage(error) else OSError
            raise kind(str(error).replace(links, str(path))) from None
    if version > VERSION:
        raise NewerFormat(f"it has format version {version} and this release reads {VERSION}")
    return records


def _is_lack_of_room(error: Exception) -> bool:
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def _is_damage(error: Exception) -> bool:
    """Whether the files are at fault, and not permissions, space or another process's lock."""
    if isinstance(error, OSError):
        return False
    return not str(error).startswith("IO error") or "No such file" in str(error)


def _options() -> Options:
    tables = BlockBasedOptions()
    tables.set_block_cache(Cache(_MIB))  # the index is read only at start-up, in order
    tables.set_block_size(64 * 1024)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.create_missing_column_families(True)
    options.set_block_based_table_factory(tables)
    options.set_write_buffer_size(_MIB)
    options.set_max_write_buffer_number(3)
    options.set_max_total_wal_size(16 * _MIB)
    options.set_max_bytes_for_level_base(32 * _MIB)
    options.set_target_file_size_base(16 * _MIB)
    options.set_max_background_jobs(2)
    options.set_max_open_files(64)
    options.set_max_file_opening_threads(1)
    options.set_manifest_preallocation_size(64 * 1024)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(_MIB)
    options.set_stats_dump_period_sec(0)
    return options
