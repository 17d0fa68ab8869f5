"""Routes the commands' requests, from the block socket and from peers."""

import trio

from kvcached.config import Config
from kvcached.errors import FormatError
from kvcached.services.api.commands.bench import BenchBlocks
from kvcached.services.api.commands.clearing import ClusterClear
from kvcached.services.api.commands.lookup import Lookup
from kvcached.services.api.local.ingest import Ingest
from kvcached.services.api.local.session import Session
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.service import PeerService
from kvcached.wire import commands, local


class Commands:
    """Hooks itself into `ingest` and `cluster`."""

    def __init__(
        self, config: Config, tiers: TierManager, cluster: PeerService, ingest: Ingest
    ) -> None:
        self._name = config.cluster.name
        self._tiers = tiers
        self._cluster = cluster
        self._clear = ClusterClear(config, tiers, cluster)
        self._bench = BenchBlocks(self._name, tiers, cluster)
        lookup = Lookup(tiers.store, cluster)
        ingest.handlers |= {
            local.Describe: lookup.describe,
            local.Survey: lookup.survey,
            local.FindScopes: lookup.find_scopes,
            local.ClearCluster: self._clear.clear,
            local.ClearClusterByField: self._clear.clear,
            local.FlushModel: self._flush_model,
            local.GetPeers: self._peers,
            local.MoveBenchBlocks: self._bench.move,
        }
        cluster.answerers[commands.MAGIC] = self._answer

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        await self._clear.run()

    async def _peers(self, session: Session, request: local.GetPeers) -> local.StatsReply:
        return local.StatsReply({"peers": self._cluster.rows()})

    async def _flush_model(self, session: Session, request: local.FlushModel) -> local.Done:
        return local.Done(await self._tiers.flush(request.seconds, request.model))

    async def _answer(self, raw: bytes) -> bytes:
        request = commands.unpack(raw, commands.Message)
        if request.cluster != self._name:
            raise FormatError(f"this node is in the cluster {self._name!r}")
        if isinstance(request, commands.ShareMarks):
            return commands.pack(await self._clear.answer(request))
        if isinstance(request, commands.DropBenchBlocks):
            self._bench.drop(request.digests)
            return commands.pack(commands.Dropped(self._name))
        raise FormatError(f"{type(request).__name__} is no request")
