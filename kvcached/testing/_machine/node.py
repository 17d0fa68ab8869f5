"""The daemon's real store, tier manager and evictor, around the plugins under test."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import attrs
import trio

from kvcached.abc import (
    IndexSettings,
    Policy,
    PolicySettings,
    RamStorage,
    SsdStorage,
    StorageSettings,
)
from kvcached.backends.memory_index import MemoryIndex
from kvcached.core.marks import ClearMarks
from kvcached.core.store import Limits, Store
from kvcached.core.tenancy.accounts import Quotas
from kvcached.services.tenants import TenantKeeper
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.manager import TierManager
from kvcached.testing._fakes import FaultyDisk
from kvcached.testing._machine.loop import SteppedLoop
from kvcached.wire.selector import Selector

# In the past, so that a real file's time, which a lost index falls back on, reads as "just now".
_WALL_ORIGIN_NS = 1_600_000_000 * 10**9


@attrs.frozen
class Plugins:
    ram: Callable[[StorageSettings], RamStorage]
    ssd: Callable[[StorageSettings], SsdStorage] | None
    policy: Callable[[PolicySettings], Policy]


@attrs.frozen
class Config:
    ram_bytes: int
    ssd_bytes: int
    ttl_seconds: float
    watermark: float
    runs_evictor: bool
    tenants: Quotas = attrs.field(factory=dict)


class _KeptMarks(MarksFile):
    """Marks that outlive a restart without a thread, which would not keep to the clock."""

    def __init__(self) -> None:
        self._kept: dict[Selector, int] = {}

    def load_into(self, marks: ClearMarks) -> None:
        for selector, mark_ns in self._kept.items():
            marks.add(selector, mark_ns)

    async def save(self, marks: ClearMarks) -> None:
        kept = dict(marks.marks)
        await trio.lowlevel.checkpoint()
        self._kept = kept


class Node:
    store: Store
    tiers: TierManager
    tenants: TenantKeeper
    config: Config

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._folder = tempfile.TemporaryDirectory()
        self._marks = _KeptMarks()
        self._scope = trio.CancelScope()
        self._stopped = trio.Event()
        self.disk = FaultyDisk()
        self.index = MemoryIndex(IndexSettings(Path(self._folder.name)))
        self.loop = SteppedLoop(lambda: self.disk.calls_inside > 0)

    @property
    def is_at_rest(self) -> bool:
        """Whether no call is waiting for the disk."""
        return not self.disk.calls_waiting

    @property
    def is_ssd_away(self) -> bool:
        """Whether the SSD's blocks may be set aside."""
        return bool(self.tiers.drives and not self.tiers.drives.writable)

    async def start(self, config: Config) -> None:
        self.config = config
        self._scope, self._stopped = trio.CancelScope(), trio.Event()
        started = trio.Event()
        self.loop.spawn(lambda: self._run(started))
        await started.wait()

    async def stop(self) -> None:
        self._scope.cancel()
        await self._stopped.wait()

    def close(self) -> None:
        self.loop.close()
        self._folder.cleanup()

    async def _run(self, started: trio.Event) -> None:
        config, plugins = self.config, self._plugins
        if plugins.ssd:
            settings = StorageSettings(config.ssd_bytes, Path(self._folder.name))
            self.disk.inner = plugins.ssd(settings)
        ram = plugins.ram(StorageSettings(config.ram_bytes, None))
        with closing(self.disk), closing(ram), self._scope:
            self.store = Store(
                Limits(config.ram_bytes, config.ssd_bytes, config.ttl_seconds, gpu_blocks=256),
                plugins.policy,
                ram=ram.buffer,
                footprint=self.disk.footprint,
            )
            self.tiers = TierManager(
                self.store,
                Drives([Drive(0, self.disk)]) if config.ssd_bytes else None,
                self.index,
                self._marks,
                watermark=config.watermark,
                evict_interval_seconds=1,
                wall_ns=lambda: _WALL_ORIGIN_NS + int(trio.current_time() * 1e9),
            )
            self.tenants = TenantKeeper(
                self.store, self.tiers.saver, config.tenants, config.watermark
            )
            async with trio.open_nursery() as nursery:
                await nursery.start(self.tiers.run)
                if config.runs_evictor:
                    nursery.start_soon(self.tiers.evictor.run)
                    nursery.start_soon(self.tenants.run)
                started.set()
        self._stopped.set()
