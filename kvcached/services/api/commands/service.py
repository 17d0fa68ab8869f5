"""Routes the commands' requests, from the block socket and from peers."""

import trio

from kvcached.errors import FormatError
from kvcached.services.api.commands.lookup import Lookup
from kvcached.services.api.commands.requests import Requests
from kvcached.services.api.local.ingest import Ingest
from kvcached.services.api.local.session import Session
from kvcached.services.cache import Cache
from kvcached.wire import commands, local


class Commands:
    """Adds the commands' handlers to those of the block socket and the peer port."""

    def __init__(self, cluster_name: str, cache: Cache, ingest: Ingest) -> None:
        self._name = cluster_name
        self._cache = cache
        lookup, requests = Lookup(cache), Requests(cache)
        ingest.handlers |= {
            local.Describe: lookup.describe,
            local.Survey: lookup.survey,
            local.FindScopes: lookup.find_scopes,
            local.RequestReport: requests.hear_request,
            local.MatchReport: requests.hear_match,
            local.GetRequests: requests.latest,
            local.Explain: requests.explain,
            local.ClearCluster: self._clear_cluster,
            local.ClearClusterByField: self._clear_cluster,
            local.FlushModel: self._flush_model,
            local.Drain: self._drain,
            local.GetPeers: self._peers,
            local.MoveBenchBlocks: self._move_bench_blocks,
        }
        cache.cluster.answerers[commands.MAGIC] = self._answer

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cache.cluster_clear.run)
            nursery.start_soon(self._cache.pool.run)
            task_status.started()

    async def _clear_cluster(
        self, session: Session, request: local.ClearCluster | local.ClearClusterByField
    ) -> local.StatsReply:
        nodes = await self._cache.cluster_clear.clear(local.selector_of(request), session.who)
        return local.StatsReply({"nodes": nodes})

    async def _move_bench_blocks(
        self, session: Session, request: local.MoveBenchBlocks
    ) -> local.Done:
        await self._cache.bench_blocks.move(request)
        return local.Done()

    async def _drain(self, session: Session, request: local.Drain) -> local.StatsReply:
        pool = self._cache.pool
        number = request.number or pool.start_drain(
            request.seconds, session.who, for_restart=request.for_restart
        )
        return local.StatsReply(await pool.drain_progress(number))

    async def _peers(self, session: Session, request: local.GetPeers) -> local.StatsReply:
        return local.StatsReply({"peers": self._cache.cluster.rows()})

    async def _flush_model(self, session: Session, request: local.FlushModel) -> local.Done:
        return local.Done(await self._cache.flush(request.seconds, request.model))

    async def _answer(self, raw: bytes) -> bytes:
        request = commands.unpack(raw, commands.Message)
        if request.cluster != self._name:
            raise FormatError(f"this node is in the cluster {self._name!r}")
        if isinstance(request, commands.ShareMarks):
            return commands.pack(await self._cache.cluster_clear.answer(request))
        if isinstance(request, commands.DropBenchBlocks):
            self._cache.bench_blocks.drop(request.digests)
            return commands.pack(commands.Dropped(self._name))
        raise FormatError(f"{type(request).__name__} is no request")
