"""`BlockFiles`: which file a block gets, and what happens when the disk says no."""

import errno
import logging
import os
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence

import trio

from kvcached.abc import Address, Lease, SsdStorage, StartupError, StorageSettings, StoredBlock
from kvcached.backends.ssd import ring_lock
from kvcached.backends.ssd.engine import NO_ROOM, Engine, Transfer
from kvcached.backends.ssd.folder import Folder, name_of
from kvcached.backends.ssd.held import HeldFolder
from kvcached.backends.ssd.prober import Prober
from kvcached.backends.ssd.threads import ThreadEngine
from kvcached.backends.ssd.uring import UringEngine
from kvcached.block import PAGE_BYTES
from kvcached.errors import ConfigError
from kvcached.libc import address_of
from kvcached.wire import kvb

logger = logging.getLogger(__name__)

_OPTIONS = ("io_uring", "direct_io")
_READ = os.O_RDONLY | os.O_NOATIME | os.O_NOFOLLOW
# A file is written under its final name. Nothing trusts it without its length and its header.
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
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
    def __init__(self, settings: StorageSettings) -> None:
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
        self._engine = self._choose_engine(io_uring)
        # None stands for any file, such as those that a killed daemon never synced.
        self._unsynced: list[bytes] | None = None
        self._syncing = trio.Lock()
        self._sync_thread = trio.CapacityLimiter(1)
        self._prober = Prober(self._held)
        # Files that vanished. Their `delete` is still to come, so their names are not free.
        self._missing: dict[bytes, None] = {}
        self._quiet_until: dict[tuple[str, int], float] = {}

    @property
    def fallbacks(self) -> Sequence[str]:
        return tuple(self._fallbacks)

    def footprint(self, size: int) -> int:
        return kvb.file_bytes(size)

    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        return self._folder.recover(known, self._held.fd)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        await self._engine.run()

    async def write(self, leases: Sequence[Lease]) -> list[int | None]:
        locations: list[int | None] = [None] * len(leases)
        unnamed, errors = list(range(len(leases))), []
        for attempt in range(_NAME_ATTEMPTS):
            tries = {n: self._free_location(leases[n].meta.address, attempt) for n in unnamed}
            transfers = [self._transfer(leases[n], at, _WRITE) for n, at in tries.items()]
            await self._move(self._write_or_remove, transfers)
            unnamed = []
            for (n, location), transfer in zip(tries.items(), transfers, strict=True):
                if transfer.error == errno.EEXIST and attempt + 1 < _NAME_ATTEMPTS:
                    unnamed.append(n)
                    continue
                self._note_written(transfer)
                errors.append(transfer.error)
                locations[n] = None if transfer.error else location
            if not unnamed:
                break
        _raise_if_the_disk_failed(errors)
        return locations

    async def read(self, batch: Sequence[tuple[Lease, int]]) -> list[bool]:
        transfers = [self._transfer(lease, location, _READ) for lease, location in batch]
        with self._prober.watching(transfers):
            await self._move(self._engine.read, transfers)
        errors = [transfer.error for transfer in transfers]
        if any(errors):
            _raise_if_the_disk_failed(errors)
            for transfer in transfers:
                if transfer.error:
                    self._warn("read", transfer.name, transfer.error)
                if transfer.error == errno.ENOENT:
                    _reserve(self._missing, transfer.name)
        return [not error for error in errors]

    async def delete(self, batch: Sequence[tuple[Address, int]]) -> None:
        names = [name_of(address, location) for address, location in batch]
        errors = await self._unlink(names)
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

    def _choose_engine(self, io_uring: bool) -> Engine:
        why = "io_uring is turned off"
        if io_uring:
            try:
                return UringEngine(self._held.fd)
            except OSError as error:
                why = f"io_uring is refused ({error.strerror}) or Linux is older than 5.18"
        self._fall_back("threads", why)
        return ThreadEngine(self._held.fd)

    def _free_location(self, address: Address, attempt: int) -> int:
        name = name_of(address, 0) if self._missing or self._prober.stubborn else b""
        if attempt == 0 and name not in self._missing and name not in self._prober.stubborn:
            return 0
        # Counting up would be quadratic for a caller whose digests all start alike.
        return random.randrange(1, 10**9)

    def _transfer(self, lease: Lease, location: int, flags: int) -> Transfer:
        pages_at = address_of(lease.pages)
        if self._direct and pages_at % PAGE_BYTES == 0:
            flags |= os.O_DIRECT
        elif self._direct:
            self._fall_back("buffered", "the RAM tier is not page-aligned, as O_DIRECT needs")
        return Transfer(name_of(lease.meta.address, location), flags, lease, pages_at)

    async def _move(
        self, move: Callable[[Sequence[Transfer]], Awaitable[None]], transfers: list[Transfer]
    ) -> None:
        """Run the transfers, and again without an optional flag that was refused."""
        await move(transfers)
        refused = [(t, flag) for t in transfers if t.error and (flag := _refused_flag(t))]
        if not refused:
            return
        for transfer, flag in refused:
            transfer.flags &= ~flag
            transfer.opened = False
        await move([transfer for transfer, _ in refused])
        if any(flag == os.O_DIRECT and not transfer.error for transfer, flag in refused):
            self._fall_back("buffered", "O_DIRECT was refused for some files")

    async def _write_or_remove(self, transfers: Sequence[Transfer]) -> None:
        await self._engine.write(transfers)
        # An open that refuses O_DIRECT has created the file first.
        partial = [t.name for t in transfers if t.error and (t.opened or t.error == errno.EINVAL)]
        if partial:
            await self._unlink(partial)

    async def _unlink(self, names: list[bytes]) -> list[int]:
        errors = await self._engine.unlink(names)
        for name, error in zip(names, errors, strict=True):
            if error not in (0, errno.ENOENT):
                self._warn("remove", name, error)
                if error != errno.EISDIR:
                    _reserve(self._prober.stubborn, name)
        return errors

    def _note_written(self, transfer: Transfer) -> None:
        self._prober.note_write(transfer)
        if transfer.error:
            self._warn("write", transfer.name, transfer.error)
        elif self._unsynced is not None and len(self._unsynced) < _MAX_UNSYNCED:
            self._unsynced.append(transfer.name)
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


def _refused_flag(transfer: Transfer) -> int:
    if transfer.error in (errno.EINVAL, errno.EFAULT):
        return transfer.flags & os.O_DIRECT
    if transfer.error == errno.EPERM:  # the file belongs to another user
        return transfer.flags & os.O_NOATIME
    return 0


def _read_options(options: Mapping[str, object]) -> list[bool]:
    for key, value in options.items():
        if key not in _OPTIONS or not isinstance(value, bool):
            raise ConfigError(
                f"[kv.plugins.files] has {key} = {value!r}: "
                f"the keys are {' and '.join(_OPTIONS)}, each true or false"
            )
    return [bool(options.get(key, True)) for key in _OPTIONS]
