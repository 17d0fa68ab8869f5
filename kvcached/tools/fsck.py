"""Verifies a stopped daemon's block files and index against their checksums and each other."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import attrs
import trio

from kvcached.abc import IndexSettings, StoredBlock
from kvcached.backends.rocksdb_index import RocksIndex, read_offline
from kvcached.backends.ssd.folder import Folder, fsync
from kvcached.config import KvConfig
from kvcached.errors import FormatError, InvalidRequest, KvcachedError, NewerFormat
from kvcached.services import cluster_clear
from kvcached.services.runtime.private import private_umask
from kvcached.services.tiers.disk import marks_file, retention_log
from kvcached.services.tiers.disk.drives import tag_of
from kvcached.services.tiers.disk.small_files import read_file, replace_durably
from kvcached.wire.marks import unpack_marks
from kvcached.wire.record import PURGE_KEY, drive_of, pack_record, unpack_record
from kvcached.wire.retention import unpack_log
from kvcached.wire.table import IN_SSD

MAX_LISTED = 1000
_THREADS = 8
_BATCH = 256


@attrs.frozen
class Problem:
    subject: str
    what: str
    repair: str | None
    """What `--repair` does about it, if it can do anything."""


@attrs.define
class Report:
    sound_files: int = 0
    sound_bytes: int = 0
    index_records: int | None = None
    """None if the index is not RocksDB, and so was not checked."""
    problem_count: int = 0
    unrepairable: int = 0
    is_repaired: bool = False
    problems: list[Problem] = attrs.field(factory=list)

    def add(self, subject: object, what: object, repair: str | None) -> None:
        self.problem_count += 1
        self.unrepairable += repair is None
        if len(self.problems) < MAX_LISTED:
            self.problems.append(Problem(str(subject), str(what), repair))


def check(kv: KvConfig, *, repair: bool, progress: Callable[[str, float], None]) -> Report:
    """Nothing is changed without `repair`, nor before everything has been read."""
    if kv.ssd_backend != "files":
        raise InvalidRequest(f"only the `files` backend can be checked, not {kv.ssd_backend!r}")
    folders = [*kv.ssd_dir, *([kv.index_dir] if kv.index != "memory" else [])]
    try:
        if not (present := [folder for folder in folders if folder.exists()]):
            raise InvalidRequest(
                f"there is nothing to check at {' or '.join(map(str, folders))}: "
                "name the daemon's config with --config"
            )
        with private_umask(), ExitStack() as locks:
            for folder in {folder.resolve() for folder in present}:
                _lock(folder, locks, repair)
            checker = _Checker(kv, present)
            checker.check(progress)
            if repair and checker.report.problem_count:
                checker.repair()
            return checker.report
    except NewerFormat as error:
        raise KvcachedError(f"{error}: upgrade kvcached. Nothing was changed") from None
    except OSError as error:
        raise KvcachedError(f"{error}: run fsck as the daemon's user, on a working disk") from None


def _lock(folder: Path, locks: ExitStack, repair: bool) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    locks.callback(os.close, fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise KvcachedError(f"a daemon or another fsck is using {folder}: stop it first") from None
    if repair and os.geteuid() == 0 and (owner := os.fstat(fd).st_uid):
        raise KvcachedError(
            f"the daemon could not use files that root makes in {folder}: repair as its user, "
            f"with `sudo -u '#{owner}' kvcached fsck --repair`"
        )


class _Checker:
    def __init__(self, kv: KvConfig, folders: list[Path]) -> None:
        self.report = Report()
        self._kv = kv
        self._folders = folders
        self._drives = {tag_of(path): Folder(path) for path in kv.ssd_dir}
        """By their tags in the index."""
        self._has_index = kv.index == "rocksdb"
        self._is_index_lost = False
        self._records: dict[bytes, bytes] = {}
        self._useless: list[bytes] = []
        self._changes: dict[bytes, bytes | None] = {}
        self._rewrites: dict[Path, bytes] = {}

    def check(self, progress: Callable[[str, float], None]) -> None:
        progress("reading the index", 0)
        self._check_marks(marks_file.FILE_NAME)
        self._check_marks(cluster_clear.FILE_NAME)
        for folder in self._kv.ssd_dir:
            self._check_retention(folder / retention_log.FILE_NAME)
        self._read_index()
        unlisted: list[tuple[int, StoredBlock]] = []
        listed = set()
        for drive, files in self._drives.items():
            for block in self._sound_blocks(files, progress):
                self.report.sound_files += 1
                self.report.sound_bytes += block.meta.size
                if self._is_listed(files, block):
                    listed.add(block.meta.address.pack())
                else:
                    unlisted.append((drive, block))
        for drive, block in unlisted:
            self._adopt(drive, block, listed)
        self._check_leftover_records(listed)

    def repair(self) -> None:
        for path in self._useless:
            os.unlink(path)
        for folder in set(map(os.path.dirname, self._useless)):
            fsync(folder)
        for copy, content in self._rewrites.items():
            replace_durably(copy, content)
        if self._changes or self._is_index_lost:
            trio.run(self._write_index)
        self.report.is_repaired = True

    def _check_marks(self, name: str) -> None:
        sound, damaged = None, {}
        for path in (folder / name for folder in self._folders):
            try:
                unpack_marks(content := read_file(path))
                sound = content
            except FileNotFoundError:
                pass
            except NewerFormat as error:
                raise NewerFormat(f"cannot read {path}: {error}") from None
            except FormatError as error:
                damaged[path] = f"it is damaged ({error})"
        for path, what in damaged.items():
            if sound is None:
                what += "; it says what was cleared, so remove it only with the .kvb files"
            else:
                self._rewrites[path] = sound
            self.report.add(path, what, "restore it from its other copy" if sound else None)

    def _check_retention(self, path: Path) -> None:
        try:
            if damaged := sum(record is None for record in unpack_log(read_file(path))):
                self.report.add(path, f"{damaged} records are damaged; retain those again", None)
        except FileNotFoundError:
            pass
        except NewerFormat as error:
            raise NewerFormat(f"cannot read {path}: {error}") from None
        except FormatError as error:
            self.report.add(path, f"{error}; remove it if retained blocks may be evicted", None)

    def _read_index(self) -> None:
        if not self._has_index:
            return
        path = self._kv.index_dir
        try:
            self._records = read_offline(path) if path.exists() else {}
        except NewerFormat as error:
            raise NewerFormat(f"cannot read the index in {path}: {error}") from None
        except FormatError as error:
            self._is_index_lost = True
            self.report.add(path, f"the index is damaged ({error})", "rebuild it from the files")
        self._records.pop(PURGE_KEY, None)
        self.report.index_records = len(self._records)

    def _sound_blocks(
        self, files: Folder, progress: Callable[[str, float], None]
    ) -> Iterator[StoredBlock]:
        paths = sorted(files.block_paths()) if files.path.exists() else []
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(paths), _BATCH):
                batch = paths[start : start + _BATCH]
                outcomes = zip(batch, pool.map(partial(self._verify, files), batch), strict=True)
                for done, (path, outcome) in enumerate(outcomes, start):
                    progress("verifying block files", done / len(paths))
                    if isinstance(outcome, StoredBlock):
                        yield outcome
                    else:
                        self._discard(path, outcome)

    def _verify(self, files: Folder, path: bytes) -> StoredBlock | str:
        try:
            return files.verify(path)
        except NewerFormat as error:
            raise NewerFormat(f"cannot read {os.fsdecode(path)}: {error}") from None
        except FormatError as error:
            return str(error)
        except OSError as error:
            # Any other error, such as a lack of rights, says nothing against the file.
            if error.errno != errno.EIO:
                raise
            return "the disk cannot read it"

    def _discard(self, path: bytes, what: str) -> None:
        self._useless.append(path)
        self.report.add(os.fsdecode(path), what, "remove the file")

    def _folder_of(self, raw: bytes) -> Folder | None:
        """The drive that a sound record names, if it is still one of `ssd_dir`."""
        return self._drives.get(drive_of(raw) or next(iter(self._drives)))

    def _is_listed(self, files: Folder, block: StoredBlock) -> bool:
        record = _on_ssd(raw := self._records.get(block.meta.address.pack(), b""))
        if record is None or self._folder_of(raw) is not files:
            return False
        return (record.meta, record.location) == (block.meta, block.location)

    def _adopt(self, drive: int, block: StoredBlock, listed: set[bytes]) -> None:
        key = block.meta.address.pack()
        path = self._drives[drive].file(block.meta.address, block.location)
        if key in listed:
            self.report.sound_files -= 1
            self.report.sound_bytes -= block.meta.size
            return self._discard(path, "another file holds the same block")
        listed.add(key)
        if self._has_index:
            self._changes[key] = pack_record(block, IN_SSD, drive if len(self._drives) > 1 else 0)
            if not self._is_index_lost:
                what = "the index lacks it, or disagrees with its header"
                self.report.add(os.fsdecode(path), what, "index it")

    def _check_leftover_records(self, listed: set[bytes]) -> None:
        useless = set(self._useless)
        for key, raw in self._records.items():
            if key in listed:
                continue
            subject = f"index record {key.hex()}"
            try:
                block, tiers = unpack_record(raw)
            except NewerFormat:
                raise
            except FormatError as error:
                self.report.add(subject, error, "remove the record")
            else:
                if not tiers & IN_SSD:
                    continue  # What RAM held at the stop; the next start sorts that out.
                if not (files := self._folder_of(raw)):
                    self.report.add(subject, "its drive is not in kv.ssd_dir", "remove the record")
                elif (path := files.file(block.meta.address, block.location)) not in useless:
                    self.report.add(os.fsdecode(path), "the file is missing", "remove its record")
            self._changes[key] = None

    async def _write_index(self) -> None:
        changes = list(self._changes.items())
        with closing(RocksIndex(IndexSettings(self._kv.index_dir))) as index:
            for start in range(0, len(changes), _BATCH):
                await index.apply(changes[start : start + _BATCH])
            await index.sync()


def _on_ssd(raw: bytes) -> StoredBlock | None:
    try:
        block, tiers = unpack_record(raw)
    except NewerFormat:
        raise
    except FormatError:
        return None
    return block if tiers & IN_SSD else None
