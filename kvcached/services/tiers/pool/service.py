"""Assembles a node's part in the pool."""

import logging
import math

import attrs
import trio

from kvcached.config import Config
from kvcached.errors import InvalidRequest
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.service import PeerService
from kvcached.services.tiers.pool.drain import Drain
from kvcached.services.tiers.pool.drain_report import DrainReport
from kvcached.services.tiers.pool.hosting import Hosting
from kvcached.services.tiers.pool.intake import Intake
from kvcached.services.tiers.pool.lodging import Lodging
from kvcached.services.tiers.pool.space import Space
from kvcached.services.tiers.pool.takers import Takers
from kvcached.stats import Stats
from kvcached.wire import pool

logger = logging.getLogger(__name__)

LEAVING_SECONDS = 60.0
"""For so long after a drain, a node takes no blocks: it is probably about to stop."""
UNWATCHED_SECONDS = 10.0
_PROGRESS_SECONDS = 0.25
_REPORTS_KEPT = 16


class Pool:
    """Lends this node's free RAM, lodges its victims with peers, and drains it."""

    def __init__(self, config: Config, tiers: TierManager, cluster: PeerService) -> None:
        self._config = config
        self._tiers = tiers
        self._cluster = cluster
        store, name, stall_seconds = tiers.store, config.cluster.name, cluster.stall_seconds
        space = Space(store, tiers.evictor)
        self._intake = Intake(
            tiers, cluster.reads.receiver, cluster.transport, space, stall_seconds
        )
        self._hosting = Hosting(name, tiers, cluster.peers, space, self._intake, stall_seconds / 2)
        self.set_lending(config.cluster.lend_ram)
        self._lodging = tiers.evictor.lodger = Lodging(
            store,
            tiers.evictor,
            tiers.saver,
            space,
            Takers(name, cluster, store.catalog, is_for_good=False),
            tiers.ssd_read_rate,
        )
        self._drain: Drain | None = None
        self._reports: dict[int, DrainReport] = {}
        self._drain_ended = Pulse()
        self._drained_bytes = 0
        self._watched = trio.CancelScope()
        cluster.answerers[pool.MAGIC] = self._hosting.answer
        tiers.reporters.append(self._report)

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._hosting.run)
            self._nursery.start_soon(self._lodging.run)

    def set_lending(self, lends: bool) -> None:
        """Guests that are here stay until their room is needed."""
        self._hosting.lends = lends

    def start_drain(self, seconds: float, asker: str, *, for_restart: bool) -> int:
        """Returns its number. Raises `InvalidRequest` while another is running."""
        if self._drain:
            raise InvalidRequest("this node is draining already: wait for that to end")
        logger.info("draining for up to %g s, for %s", seconds, asker)
        config, catalog = self._config, self._tiers.store.catalog
        drain = self._drain = Drain(
            self._tiers,
            self._cluster.peers,
            Takers(config.cluster.name, self._cluster, catalog, is_for_good=True),
            keeps_ssd=for_restart,
            keeps_ram=for_restart and bool(config.kv.ram_path),
        )
        self._reports[number := max(self._reports, default=0) + 1] = drain.report
        self._reports.pop(number - _REPORTS_KEPT, None)
        self._watched = trio.CancelScope(deadline=trio.current_time() + UNWATCHED_SECONDS)
        self._hosting.leaving_until = math.inf
        self._nursery.start_soon(self._run_drain, drain, seconds)
        return number

    async def drain_progress(self, number: int) -> dict[str, object]:
        if not (report := self._reports.get(number)):
            raise InvalidRequest("this daemon knows no such drain: start another")
        if not report.is_over:
            self._watched.deadline = trio.current_time() + UNWATCHED_SECONDS
            await self._drain_ended.within(_PROGRESS_SECONDS)
        return {"number": number, **attrs.asdict(report)}

    async def _run_drain(self, drain: Drain, seconds: float) -> None:
        with self._watched:
            await drain.run(seconds)
        report, self._drain = drain.report, None
        self._hosting.leaving_until = trio.current_time() + LEAVING_SECONDS
        self._drained_bytes += report.to_peers.bytes
        self._drain_ended.fire()
        placed = report.to_peers.blocks + report.to_objects.blocks
        logger.info("drained %d of %d blocks", placed, report.wanted.blocks)

    def _report(self, stats: Stats) -> None:
        stats.guest_bytes = self._tiers.store.guests.bytes
        stats.bytes_hosted = self._intake.taken_bytes
        stats.bytes_lodged = self._lodging.lodged_bytes + self._drained_bytes
        stats.bytes_lodged += self._drain.report.to_peers.bytes if self._drain else 0
