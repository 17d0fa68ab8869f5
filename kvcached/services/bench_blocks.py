"""Puts the benchmark's blocks in one tier, so that it need not fill RAM to measure the others."""

from collections.abc import Sequence

import attrs
import trio

from kvcached.cluster.peers import Peer
from kvcached.errors import InvalidRequest, KvcachedError, PeerError
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.service import PeerService
from kvcached.wire import commands, local
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

_STALL_SECONDS = 30.0


@attrs.frozen
class BenchBlocks:
    """Moves and drops blocks of the benchmark's model, and no others."""

    cluster_name: str
    tiers: TierManager
    cluster: PeerService

    async def move(self, request: local.MoveBenchBlocks) -> None:
        if request.to == "ssd":
            await self._demote(request.digests)
        elif request.to == "peer":
            await self._push(request.digests, self._peer(request.peer))
            self.drop(request.digests)
        else:
            self.drop(request.digests)
            if self.tiers.saver:
                await self.tiers.saver.await_deletions(_STALL_SECONDS)
            if request.peer is not None:
                order = commands.pack(commands.DropBenchBlocks(self.cluster_name, request.digests))
                await self.cluster.transport.exchange(self._peer(request.peer).endpoint, order)

    def drop(self, digests: Sequence[bytes]) -> None:
        """Unlike `clear`, it leaves no mark, which would shut out the peers of release 0.3.1."""
        self.tiers.store.remove(self._blocks(digests), trio.current_time())

    async def _demote(self, digests: Sequence[bytes]) -> None:
        store, saver, tiers = self.tiers.store, self.tiers.saver, self.tiers.store.catalog.tiers
        if not saver:
            raise InvalidRequest("there is no SSD tier: kv.ssd_gib is 0")
        unsaved = [block for block in self._blocks(digests) if not tiers[block] & IN_SSD]
        if fresh := [block for block in unsaved if not store.is_writing(block)]:
            saver.save(fresh)
        while any(store.is_writing(b) for b in self._blocks(digests)):
            if not await saver.progress.within(_STALL_SECONDS):
                raise KvcachedError(f"the SSD wrote nothing for {_STALL_SECONDS:g} s")
        for block in self._blocks(digests):
            if not tiers[block] & IN_SSD:
                raise KvcachedError("the SSD did not take the blocks: see the daemon's log")
            if tiers[block] & IN_RAM:
                store.remove_from_ram([block], trio.current_time())

    async def _push(self, digests: Sequence[bytes], peer: Peer) -> None:
        for digest in digests:
            for block in self._blocks([digest]):
                address = self.tiers.store.catalog.address(block)
                if self.cluster.peers.holder(address, [peer], trio.current_time()):
                    continue
                async with self.cluster.host.lend([address]) as (lease,):
                    if lease and not all(await self.cluster.transport.push(peer.endpoint, [lease])):
                        raise PeerError(f"{peer.node_id} did not take the blocks")

    def _peer(self, node_id: str | None) -> Peer:
        if not (peer := self.cluster.peers.named(node_id or "")):
            raise InvalidRequest(f"no peer is called {node_id!r}: `kvcached peers` lists them")
        return peer

    def _blocks(self, digests: Sequence[bytes]) -> list[int]:
        catalog = self.tiers.store.catalog
        return [
            block
            for block in dict.fromkeys(catalog.find(digest, 0) for digest in digests)
            if catalog.tiers[block] & STORED and catalog.scope(block).model == local.BENCH_MODEL
        ]
