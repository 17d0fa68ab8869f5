"""The SSD tier's drives, each with its own health, and what they add up to."""

import math
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import trio
from xxhash import xxh3_64_intdigest

from kvcached.abc import SsdStorage
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.health import SsdHealth
from kvcached.services.tiers.disk.retention_log import RetentionLog
from kvcached.stats import SsdState, Stats


def tag_of(path: Path) -> int:
    """What index records call a drive, so that its place in `ssd_dir` may change. Never 0."""
    return xxh3_64_intdigest(os.fsencode(path)) or 1


class Drive:
    """One folder of `ssd_dir`. `number` is its place among the drives."""

    def __init__(
        self,
        number: int,
        storage: SsdStorage,
        path: Path | None = None,
        retention_log: RetentionLog | None = None,
        *,
        is_alone: bool = True,
    ) -> None:
        self.number = number
        self.storage = storage
        self.path = path
        self.retention_log = retention_log
        self.health = SsdHealth(storage, "the SSD" if is_alone else f"the drive at {path}")
        self.tag = 0 if is_alone or not path else tag_of(path)
        """For the records that are written. 0 stands for the first drive."""
        self.offline_blocks = self.offline_bytes = 0
        """What is set aside while it is out of service."""
        self.is_leaving = False
        """It is out of service, and the store may still list some of its blocks."""


class Drives:
    """The tier is in service while any drive is. `absent` says why some could not be opened."""

    def __init__(self, drives: Sequence[Drive], absent: Mapping[Path, str] | None = None) -> None:
        self.all = drives
        self._absent = absent or {}
        self.is_listing = True
        """Until start-up has listed the blocks, it is not known what they take or what may go."""
        self.readable: list[Drive] = list(drives)
        self.writable: list[Drive] = []
        self.changed = Pulse()
        self.listeners: list[Callable[[], None]] = [self.changed.fire]
        self._scopes: dict[trio.CancelScope, None] = {}
        for drive in drives:
            drive.health.listeners.append(self._notice_change)

    def __iter__(self) -> Iterator[Drive]:
        return iter(self.all)

    @property
    def state(self) -> SsdState:
        states = {drive.health.state for drive in self.all}
        if not self.readable:
            return SsdState.OUT_OF_SERVICE
        if self.is_listing:
            return SsdState.LISTING
        if self._absent or SsdState.OUT_OF_SERVICE in states:
            return SsdState.DEGRADED
        return next(filter(states.__contains__, (SsdState.RETURNING, SsdState.FULL, SsdState.OK)))

    @property
    def trouble(self) -> str:
        if len(self.all) == 1 and not self._absent:
            return self.all[0].health.trouble
        troubles = {drive.path: drive.health.trouble for drive in self.all} | dict(self._absent)
        return "; ".join(f"{path}: {trouble}" for path, trouble in troubles.items() if trouble)

    @property
    def complaint(self) -> str:
        """Why something cannot be saved now."""
        if (state := self.state) is SsdState.LISTING:
            return "the SSD's blocks are still being listed"
        if state is SsdState.RETURNING:
            return "the SSD is still returning to service"
        return f"the SSD is {state.replace('_', ' ')} ({self.trouble})"

    @property
    def answered_at(self) -> float:
        return max((drive.health.answered_at for drive in self.all), default=-math.inf)

    def end_listing(self) -> None:
        self.is_listing = False
        self._notice_change()

    async def listed(self) -> None:
        while self.is_listing:
            await self.changed.wait()

    async def settled(self) -> None:
        """Wait while blocks are listed, set aside or brought back, unless no drive is left."""
        while self.readable and (
            len(self.writable) < len(self.readable) or any(drive.is_leaving for drive in self.all)
        ):
            await self.changed.wait()

    async def check(self) -> None:
        """Return once each drive has had a new probe, or is out of service."""
        await self.on_each(lambda drive: drive.health.check())

    async def sync(self) -> None:
        """A drive that fails it goes out of service. It can be cancelled at once."""

        async def sync(drive: Drive) -> None:
            with suppress(OSError):
                await drive.health.sync()

        await self.on_each(sync)

    async def on_each(self, call: Callable[[Drive], Awaitable[None]]) -> None:
        """Call it for the drives in service at once, and give up on any that goes out."""

        async def until_out(drive: Drive) -> None:
            with drive.health.until_out():
                await call(drive)

        async with trio.open_nursery() as nursery:
            for drive in self.readable:
                nursery.start_soon(until_out, drive)

    @contextmanager
    def until_out(self) -> Iterator[trio.CancelScope]:
        """A scope that is cancelled when the last drive is out of service."""
        with trio.CancelScope() as scope:
            if not self.readable:
                scope.cancel()
            self._scopes[scope] = None
            try:
                yield scope
            finally:
                del self._scopes[scope]

    async def unless_out(self, folder: Path, call: Callable[[], Awaitable[None]]) -> bool:
        """Make a call on a folder. True if its drive is out instead, and others go on."""
        drive = next((drive for drive in self.all if drive.path == folder), None)
        if not drive or len(self.all) == 1:
            await call()
            return False
        with drive.health.until_out() as scope:
            await call()
        return scope.cancelled_caught and bool(self.readable)

    def report(self, stats: Stats) -> None:
        stats.ssd_state, stats.ssd_trouble = self.state.value, self.trouble
        stats.ssd_outages = sum(drive.health.outages for drive in self.all)
        stats.ssd_blocks_set_aside = sum(drive.offline_blocks for drive in self.all)
        stats.ssd_drives = {str(drive.path): drive.health.state.value for drive in self.all}
        stats.ssd_drives |= dict.fromkeys(map(str, self._absent), SsdState.OUT_OF_SERVICE.value)
        stats.fallbacks = [*dict.fromkeys(n for d in self.all for n in d.storage.fallbacks)]

    def _notice_change(self) -> None:
        for drive in self.readable:
            drive.is_leaving |= not drive.health.is_readable
        self.readable = [drive for drive in self.all if drive.health.is_readable]
        self.writable = [d for d in self.all if d.health.is_writable and not self.is_listing]
        for listener in self.listeners:
            listener()
        for scope in () if self.readable else self._scopes:
            scope.cancel()
