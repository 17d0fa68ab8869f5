"""The service `cognitora.v1.Kv`."""

import time
from typing import cast

import attrs
import trio

from kvcached.address import ADDRESS_BYTES, DIGEST_BYTES, Address
from kvcached.block import Tier
from kvcached.proto import kv_pb2 as pb
from kvcached.services.api.grpc.rpc import Caller, Method, bind
from kvcached.services.api.grpc.transfers import Transfers
from kvcached.services.cache import Cache

PROMOTE_SECONDS = 10.0
_LOOKUPS_PER_STEP = 128


def kv_methods(cache: Cache) -> list[Method]:
    kv = _Kv(cache)
    return bind(
        "cognitora.v1.Kv",
        Lookup=kv.lookup,
        BatchLookup=kv.batch_lookup,
        Promote=kv.promote,
        Push=kv.push,
        Pull=kv.pull,
        Stats=kv.stats,
    )


@attrs.frozen
class _Kv:
    cache: Cache

    async def lookup(self, request: pb.Hash, caller: Caller) -> pb.BlockInfo:
        return self._look_up(request.value)

    async def batch_lookup(self, request: pb.HashList, caller: Caller) -> pb.BlockInfoList:
        reply = pb.BlockInfoList()
        for count, value in enumerate(request.values, 1):
            if len(value) in (DIGEST_BYTES, ADDRESS_BYTES) and (info := self._look_up(value)).tier:
                reply.entries.append(info)
            if not count % _LOOKUPS_PER_STEP:
                await caller.take_turn()
        return reply

    async def promote(self, request: pb.Hash, caller: Caller) -> pb.Status:
        address, cache = Address.unpack(request.value), self.cache
        deadline = trio.current_time() + PROMOTE_SECONDS
        pins = await cache.pin([address], deadline=deadline, ask_peers=False)
        cache.unpin(pins)
        if pins[0]:
            return pb.Status(code=pb.Status.OK)
        if not self.cache.catalog.find(*address):
            return pb.Status(code=pb.Status.NOT_FOUND, message="the block is not in RAM or on SSD")
        if trio.current_time() >= deadline:
            problem = f"the SSD did not deliver the block within {PROMOTE_SECONDS:g} s"
            return pb.Status(code=pb.Status.UNAVAILABLE, message=problem)
        return pb.Status(code=pb.Status.RESOURCE_EXHAUSTED, message="RAM has no room for the block")

    async def push(self, request: pb.PushSpec, caller: Caller) -> pb.Status:
        return await Transfers(self.cache).push(request, caller)

    async def pull(self, request: pb.PullSpec, caller: Caller) -> pb.Status:
        return await Transfers(self.cache).pull(request, caller)

    async def stats(self, request: pb.StatsRequest, caller: Caller) -> pb.StatsResponse:
        stats, fields = self.cache.stats(), pb.StatsResponse.DESCRIPTOR.fields
        return pb.StatsResponse(**{field.name: getattr(stats, field.name) for field in fields})

    def _look_up(self, value: bytes) -> pb.BlockInfo:
        """Counts a hit or a miss, but no use: a router asks about far more than engines read."""
        address, cache = Address.unpack(value), self.cache
        info, started = pb.BlockInfo(prefix_hash=value), trio.current_time()
        if place := cache.locate(address):
            tier, entry = place
            idle_seconds = max(0.0, trio.current_time() - cache.catalog.last_used(entry))
            info.tier = cast("pb.BlockInfo.Tier.ValueType", tier)
            info.size_bytes = cache.catalog.size(entry)
            info.last_access_unix_ms = int(max(0.0, time.time() - idle_seconds) * 1000)
        elif holder := cache.cluster.reads.locate(address):
            info.tier = pb.BlockInfo.TIER_REMOTE
            info.owner_node, info.size_bytes = holder.peer.node_id, holder.entry.kind.size
        if info.tier:
            cache.counters.hits += 1
        else:
            cache.counters.misses += 1
        seconds = trio.current_time() - started
        self.cache.usage.record_time(Tier(info.tier) if info.tier else None, seconds)
        return info
