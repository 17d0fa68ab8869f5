"""Where blocks are. Nothing here counts as a use, a hit or a miss."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice

import attrs
import trio

from kvcached.address import Address, Scope
from kvcached.block import Tier
from kvcached.cluster.prefixes import PrefixSearch
from kvcached.services.api.local.session import Session
from kvcached.services.api.status import MAX_ROWS, Row
from kvcached.services.cache import Cache
from kvcached.wire import local
from kvcached.wire.directory import fingerprint, unpack_record
from kvcached.wire.table import IN_GPU, STORED, nearest_tier

MAX_SCOPES = 16
_STEP = 64


@attrs.frozen
class Lookup:
    """The handlers behind `kvcached lookup`."""

    cache: Cache

    async def describe(self, session: Session, request: local.Describe) -> local.StatsReply:
        places = [*islice(self._local_places(request.digest), MAX_ROWS)]
        places += islice(self._remote_places(request.digest), MAX_ROWS - len(places))
        return local.StatsReply({"places": places})

    async def survey(self, session: Session, request: local.Survey) -> local.StatsReply:
        sources = []
        for count, digest in enumerate(request.digests, 1):
            tier = self._source(Address(digest, request.layer))
            sources.append(tier and tier.name.lower())
            if not count % _STEP:
                await trio.lowlevel.checkpoint()
        peers = self.cache.cluster.peers.answering()
        search = PrefixSearch(self.cache.cluster.node_id, self.cache.catalog, peers, request.layer)
        nodes = {each.node_id: each.blocks for each in await search.of_digests(request.digests)}
        return local.StatsReply({"sources": sources, "nodes": nodes})

    async def find_scopes(self, session: Session, request: local.FindScopes) -> local.StatsReply:
        packed = {scope.pack() for scope, _ in self.cache.catalog.scopes}
        for peer in self.cache.cluster.peers.answering():
            packed.update(kind.packed_scope for kind in peer.listing.kinds.values())
            await trio.lowlevel.checkpoint()
        ranked = []
        for count, raw in enumerate(packed - {b""}, 1):
            scope = Scope.unpack(raw)
            first = scope.digests(request.tokens[: scope.block_size])
            is_held = bool(first and self._source(Address(first[0], request.layer)))
            ranked.append((not is_held, _distance(request.fields, scope.fields), raw))
            if not count % _STEP:
                await trio.lowlevel.checkpoint()
        nearest = [raw for *_, raw in heapq.nsmallest(MAX_SCOPES, ranked)]
        return local.StatsReply({"scopes": nearest, "lost_scopes": await self._losers(request)})

    async def _losers(self, request: local.FindScopes) -> list[bytes]:
        """The nearest scopes that lost the first block of the tokens. They may hold none now."""
        explainer, ranked = self.cache.explainer, []
        for count, raw in enumerate(list(explainer.scopes_with_losses), 1):
            scope = Scope.unpack(raw)
            first = scope.digests(request.tokens[: scope.block_size])
            if explainer.causes.of_loss(first, trio.current_time()):
                ranked.append((_distance(request.fields, scope.fields), raw))
            if not count % _STEP:
                await trio.lowlevel.checkpoint()
        return [raw for _, raw in heapq.nsmallest(MAX_SCOPES, ranked)]

    def _source(self, address: Address) -> Tier | None:
        """Where a read would take it from, or else the GPU if that is the only place."""
        tiers = self.cache.catalog.tiers_at(*address)
        if not tiers & STORED and self.cache.cluster.reads.holds(address):
            return Tier.REMOTE
        return nearest_tier(tiers & STORED or tiers & IN_GPU)

    def _local_places(self, digest: bytes) -> Iterator[Row]:
        catalog = self.cache.catalog
        for entry in catalog.entries_of(digest):
            if not (tiers := catalog.tiers[entry]):
                continue
            yield {
                "node_id": self.cache.cluster.node_id,
                "is_local": True,
                "tiers": [tier.name.lower() for tier in Tier if tiers & 1 << tier],
                "layer": catalog.first_layers[entry],
                "layers": catalog.layer_counts[entry],
                "size_bytes": catalog.sizes[entry],
                "scope": dict(catalog.scope(entry).fields) if tiers & STORED else None,
                "idle_seconds": max(0.0, trio.current_time() - catalog.last_used(entry)),
            }

    def _remote_places(self, digest: bytes) -> Iterator[Row]:
        for peer in self.cache.cluster.peers.answering():
            for record in peer.listing.records.find(fingerprint(digest)):
                number, tier, _ = unpack_record(record)
                if not ((kind := peer.listing.kinds.get(number)) and 0 < tier < Tier.REMOTE):
                    continue
                scope = Scope.unpack(kind.packed_scope) if kind.packed_scope else None
                yield {
                    "node_id": peer.node_id,
                    "is_local": False,
                    "tiers": [Tier(tier).name.lower()],
                    "layer": kind.layer,
                    "layers": kind.layers,
                    "size_bytes": kind.size,
                    "scope": scope and dict(scope.fields),
                    "idle_seconds": None,
                }


def _distance(wanted: Mapping[str, str], held: Mapping[str, str]) -> tuple[int, int]:
    """Fields that contradict those wanted weigh more than fields that were not asked about."""
    contradicted = sum(held.get(name) != value for name, value in wanted.items())
    return contradicted, len(held.keys() - wanted.keys())
