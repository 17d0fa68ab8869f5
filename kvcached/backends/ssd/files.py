"""`BlockFiles`: which file a block gets, and what happens when the disk says no."""

import errno
import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import trio

from kvcached import accel
from kvcached.abc import (
    Address,
    Lease,
    LeaseRun,
    Listing,
    SsdStorage,
    StartupError,
    StorageSettings,
    StoredBlock,
)
from kvcached.backends.ssd import ring_lock
from kvcached.backends.ssd.engine import NO_ROOM, Engine, Outcome
from kvcached.backends.ssd.folder import Folder, name_of
from kvcached.backends.ssd.held import HeldFolder
from kvcached.backends.ssd.listing import FolderListing
from kvcached.backends.ssd.names import RetiredNames
from kvcached.backends.ssd.prober import Prober
from kvcached.backends.ssd.threads import ThreadEngine
from kvcached.backends.ssd.uring import UringEngine
from kvcached.block import PAGE_BYTES
from kvcached.errors import ConfigError
from kvcached.libc import address_of
from kvcached.wire import kvb
from kvcached.wire.meta import address_in

logger = logging.getLogger(__name__)

_OPTIONS = ("io_uring", "direct_io")
_READ = os.O_RDONLY | os.O_NOATIME | os.O_NOFOLLOW
# A file is written under its final name. Nothing trusts it without its length and its header.
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# The optional flags, with the errors that refuse them. O_NOATIME is for one's own files.
_REFUSALS = {os.O_DIRECT: (errno.EINVAL, errno.EFAULT), os.O_NOATIME: (errno.EPERM,)}
_NAME_ATTEMPTS = 4
# Beyond this many new files, one sync of the file system is quicker than one for each.
_MAX_UNSYNCED = 256
_MAX_RESERVED_NAMES = 4096
_WARN_EVERY_SECONDS = 60
_REASONS = {errno.ENODATA: "the file is cut short", errno.EBADMSG: "its header is wrong"}
# These say nothing against the disk.
_FILE_ERRORS = frozenset(
    [*_REASONS, *NO_ROOM, errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.EINVAL]
)


class BlockFiles(SsdStorage):
    """`threads` makes, from the folder's descriptor, the engine that stands in for io_uring."""

    def __init__(
        self, settings: StorageSettings, threads: Callable[[int], Engine] = ThreadEngine
    ) -> None:
        io_uring, direct_io = _read_options(settings.options)
        if settings.path is None:
            raise StartupError("the SSD tier needs a folder: set kv.ssd_dir")
        self._folder = Folder(settings.path)
        self._held = HeldFolder(self._folder)
        self._fallbacks: list[str] = []
        try:
            ring_lock.await_release(self._held.fd, self._held.path)
            self._direct = self._held.takes_direct_io() and direct_io
        except StartupError:
            self._held.close()
            raise
        if not self._direct:
            why = "the file system refuses O_DIRECT" if direct_io else "O_DIRECT is turned off"
            self._fall_back("buffered", why)
        self._engine = self._open_ring(io_uring) or threads(self._held.fd)
        # None stands for any file, such as those that a killed daemon never synced.
        self._unsynced: list[bytes] | None = None
        self._syncing = trio.Lock()
        self._sync_thread = trio.CapacityLimiter(1)
        self._prober = Prober(self._held)
        # Files that vanished. Their `delete` is still to come, so their names are not free.
        self._missing: dict[bytes, None] = {}
        self._retired = RetiredNames()
        self._quiet_until: dict[tuple[str, int], float] = {}

    @property
    def fallbacks(self) -> Sequence[str]:
        return tuple(self._fallbacks)

    def footprint(self, size: int) -> int:
        return kvb.file_bytes(size)

    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        return FolderListing(self._held, self._retired).recover(known)

    def listing(self) -> Listing:
        return FolderListing(self._held, self._retired)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        await self._engine.run()

    async def write(self, leases: Sequence[Lease]) -> list[int | None]:
        return await self.write_run(LeaseRun.of(leases))

    async def read(self, batch: Sequence[tuple[Lease, int]]) -> list[bool]:
        run = LeaseRun.of([lease for lease, _ in batch])
        return [found is not None for found in await self.read_run(run, [at for _, at in batch])]

    async def write_run(self, run: LeaseRun) -> list[int | None]:
        addresses = list(map(address_in, run.metas))
        locations = [0] * len(addresses)
        names = list(map(name_of, addresses, locations))
        errors, pending = [errno.EEXIST] * len(names), list(range(len(names)))
        for attempt in range(_NAME_ATTEMPTS):
            for at in pending:
                if attempt or self._is_reserved(names[at]):
                    # Counting up would be quadratic for a caller whose digests all start alike.
                    locations[at] = random.randrange(1, 10**9)
                    names[at] = name_of(addresses[at], locations[at])
            part = run.pick(pending) if attempt else run
            outcome = await self._transfer([names[at] for at in pending], _WRITE, part)
            for at, error in zip(pending, outcome.errors, strict=True):
                errors[at] = error
            if errno.EEXIST not in errors:
                break
            pending = [at for at in pending if errors[at] == errno.EEXIST]
        self._note_written(names, run, errors)
        _raise_if_the_disk_failed(errors)
        return [None if error else at for at, error in zip(locations, errors, strict=True)]

    async def read_run(self, run: LeaseRun, locations: Sequence[int]) -> list[int | None]:
        names = list(map(name_of, map(address_in, run.metas), locations))
        with self._prober.watching(names):
            errors, checksums, _ = await self._transfer(names, _READ, run)
        found: list[int | None] = list(checksums)
        if any(errors):
            _raise_if_the_disk_failed(errors)
            for at, (name, error) in enumerate(zip(names, errors, strict=True)):
                if error:
                    found[at] = None
                    self._warn("read", name, error)
                if error == errno.ENOENT:
                    _reserve(self._missing, name)
        return found

    async def delete(self, batch: Sequence[tuple[Address, int]]) -> None:
        names = [name_of(address, location) for address, location in batch]
        self._retired.add(names)
        errors = await self._unlink(names) if names else []
        for name in names:
            self._missing.pop(name, None)
        _raise_if_the_disk_failed(errors)

    async def sync(self) -> None:
        async with self._syncing:
            names, self._unsynced = self._unsynced, []
            try:
                # It touches no lease, so a deadline need not wait for a stalled disk.
                await trio.to_thread.run_sync(
                    self._held.sync, names, abandon_on_cancel=True, limiter=self._sync_thread
                )
            except BaseException:
                self._unsynced = None
                raise

    async def probe(self) -> bool:
        return await self._prober.probe(is_direct="buffered" not in self._fallbacks)

    def close(self) -> None:
        self._engine.close()
        self._held.close()

    def _is_reserved(self, name: bytes) -> bool:
        return name in self._retired or name in self._missing or name in self._prober.stubborn

    def _open_ring(self, is_wanted: bool) -> Engine | None:
        why = "io_uring needs the native extension" if is_wanted else "io_uring is turned off"
        if is_wanted and accel.ENABLED:
            try:
                return UringEngine(self._held.fd)
            except OSError as error:
                why = f"io_uring is refused ({error.strerror}) or Linux is older than 5.18"
        self._fall_back("threads", why)
        return None

    async def _transfer(self, names: list[bytes], flags: int, run: LeaseRun) -> Outcome:
        if not names:
            await trio.lowlevel.checkpoint()
            return Outcome([], [], [])
        if self._direct and address_of(run.pages[0]) % PAGE_BYTES == 0:
            flags |= os.O_DIRECT
        elif self._direct:
            self._fall_back("buffered", "the RAM tier is not page-aligned, as O_DIRECT needs")
        return await self._move(names, flags, run)

    async def _move(self, names: list[bytes], flags: int, run: LeaseRun) -> Outcome:
        """Transfer the files, and some again without an optional flag that was refused."""
        outcome = errors, checksums, opened = await self._engine.transfer(names, flags, run)
        if not any(errors):
            return outcome
        if flags & os.O_WRONLY:
            # An open that refuses O_DIRECT has created the file first.
            states = zip(names, errors, opened, strict=True)
            if partial := [name for name, e, was in states if e and (was or e == errno.EINVAL)]:
                await self._unlink(partial)
        for flag, refusals in _REFUSALS.items():
            refused = [at for at, error in enumerate(errors) if error in refusals]
            if flags & flag and refused:
                part = [names[at] for at in refused], flags & ~flag, run.pick(refused)
                again = await self._move(*part)
                for n, at in enumerate(refused):
                    errors[at], checksums[at] = again.errors[n], again.checksums[n]
                if flag == os.O_DIRECT and not all(again.errors):
                    self._fall_back("buffered", "O_DIRECT was refused for some files")
        return outcome

    async def _unlink(self, names: list[bytes]) -> list[int]:
        errors = await self._engine.unlink(names)
        for name, error in zip(names, errors, strict=True):
            if error not in (0, errno.ENOENT):
                self._warn("remove", name, error)
                if error != errno.EISDIR:
                    _reserve(self._prober.stubborn, name)
        return errors

    def _note_written(self, names: list[bytes], run: LeaseRun, errors: list[int]) -> None:
        if any(errors):
            for name, pages, error in zip(names, run.pages, errors, strict=True):
                self._prober.note_write(kvb.file_bytes(len(pages)), error)
                if error:
                    self._warn("write", name, error)
            names = [name for name, error in zip(names, errors, strict=True) if not error]
        elif names:
            self._prober.note_write(kvb.file_bytes(max(map(len, run.pages))), 0)
        if self._unsynced is not None and len(self._unsynced) + len(names) <= _MAX_UNSYNCED:
            self._unsynced += names
        else:
            self._unsynced = None

    def _fall_back(self, name: str, why: str) -> None:
        if name not in self._fallbacks:
            self._fallbacks.append(name)
            logger.warning("SSD fallback '%s' in %s: %s", name, self._folder.path, why)

    def _warn(self, action: str, name: bytes, error: int) -> None:
        now = trio.current_time()
        if now >= self._quiet_until.get((action, error), now):
            self._quiet_until[action, error] = now + _WARN_EVERY_SECONDS
            logger.warning(
                "cannot %s %s: %s (logged at most once a minute)",
                action,
                self._folder.path / os.fsdecode(name),
                _REASONS.get(error) or os.strerror(error),
            )


def _raise_if_the_disk_failed(errors: Sequence[int]) -> None:
    if errors and all(errors) and _FILE_ERRORS.isdisjoint(errors):
        raise OSError(errors[0], os.strerror(errors[0]))


def _reserve(names: dict[bytes, None], name: bytes) -> None:
    names[name] = None
    if len(names) > _MAX_RESERVED_NAMES:
        del names[next(iter(names))]


def _read_options(options: Mapping[str, object]) -> list[bool]:
    for key, value in options.items():
        if key not in _OPTIONS or not isinstance(value, bool):
            raise ConfigError(
                f"[kv.plugins.files] has {key} = {value!r}: "
                f"the keys are {' and '.join(_OPTIONS)}, each true or false"
            )
    return [bool(options.get(key, True)) for key in _OPTIONS]
