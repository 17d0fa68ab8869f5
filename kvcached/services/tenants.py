"""The task that puts `kv.tenants` into effect, and spills for the tenants that have a limit."""

import math

import trio

from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import Quotas, Tenant
from kvcached.core.tenancy.handover import Handover
from kvcached.core.tenancy.limits import TenantSpiller
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.lower import TierWriter
from kvcached.stats import Stats

# Pins end and disks return without a word to this task.
_RETRY_SECONDS = 0.25


class TenantKeeper:
    """Make it before the store has blocks. The SSD's writer holds the limits there."""

    def __init__(
        self, store: Store, writer: TierWriter | None, quotas: Quotas, watermark: float
    ) -> None:
        self._store = store
        self._writer = writer
        self._wanted: tuple[Quotas, float] | None = None
        self._handover: Handover | None = None
        self._spillers: dict[Tenant, TenantSpiller] = {}
        self._woken = Pulse()
        store.tenants.on_growth = self._notice_growth
        self._begin(quotas, watermark)

    def configure(self, quotas: Quotas, watermark: float) -> None:
        self._wanted = quotas, watermark
        self._woken.fire()

    def report(self, stats: Stats) -> None:
        stats.tenants = self._store.tenants.report(stats.ram_cap_bytes, stats.ssd_cap_bytes)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            await self.settle()
            if not self._wanted:
                with trio.move_on_after(_RETRY_SECONDS if self._spillers else math.inf):
                    await self._woken.wait()

    async def settle(self) -> None:
        """Work until the config is in effect, or pins or the disk prevent it."""
        writer = self._writer
        while True:
            has_worked = self._hand_over()
            for spiller in list(self._spillers.values()):
                batch_bytes = writer.batch_bytes if writer and writer.has_capacity else None
                if (batch := spiller.advance(trio.current_time(), batch_bytes)) is not None:
                    has_worked = True
                    if writer and batch:
                        writer.write(batch)
                    await trio.lowlevel.checkpoint()
            if has_worked:
                await trio.lowlevel.checkpoint()
            elif not (writer and writer.is_writing and self._has_needs()) or not (
                await writer.progress.within(_RETRY_SECONDS)
            ):
                return

    def _begin(self, quotas: Quotas, watermark: float) -> None:
        store = self._store
        self._handover = Handover(store, quotas, watermark)
        self._spillers = {tenant: TenantSpiller(store, tenant) for tenant in store.tenants.limited}

    def _hand_over(self) -> bool:
        if self._wanted and not self._handover:
            self._begin(*self._wanted)
            self._wanted = None
        if not self._handover:
            return False
        if self._handover.step(trio.current_time()):
            self._handover = None
        return True

    def _has_needs(self) -> bool:
        return any(max(spiller.needs()) > 0 for spiller in self._spillers.values())

    def _notice_growth(self, tenant: Tenant) -> None:
        if (spiller := self._spillers.get(tenant)) and max(spiller.needs()) > 0:
            self._woken.fire()
