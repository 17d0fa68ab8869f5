"""The longest prefix of a chain that each node holds, by tier."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import attrs
import trio

from kvcached.address import Scope
from kvcached.block import Tier
from kvcached.cluster.directory import Listing
from kvcached.cluster.peers import Peer
from kvcached.core.catalog import Catalog
from kvcached.wire.directory import fingerprint
from kvcached.wire.table import nearest_tier

_BLOCKS_PER_STEP = 256
_SECONDS_PER_TURN = 0.001

_TierOf = Callable[[bytes], Tier | None]


@attrs.define
class Prefix:
    """How many leading blocks a node holds: anywhere, in RAM or nearer, and on a GPU."""

    node_id: str
    blocks: int = 0
    ram_blocks: int = 0
    gpu_blocks: int = 0

    def extend(self, tiers: Iterable[Tier | None]) -> bool:
        """Count the chain's next blocks. False once one is missing."""
        for tier in tiers:
            if tier is None:
                return False
            self.gpu_blocks += tier == Tier.GPU and self.gpu_blocks == self.blocks
            self.ram_blocks += tier <= Tier.RAM and self.ram_blocks == self.blocks
            self.blocks += 1
        return True


class PrefixSearch:
    """One request's search. It lets other tasks run about once a millisecond."""

    def __init__(self, node_id: str, catalog: Catalog, peers: Iterable[Peer], layer: int) -> None:
        self._nodes: list[tuple[str, _TierOf]] = [(node_id, partial(_local_tier, catalog, layer))]
        self._nodes += [(p.node_id, partial(_listed_tier, p.listing, layer)) for p in peers]
        self._yield_at = trio.current_time() + _SECONDS_PER_TURN

    async def of_digests(self, digests: Sequence[bytes]) -> list[Prefix]:
        starts = range(0, len(digests), _BLOCKS_PER_STEP)
        return await self._search(digests[start : start + _BLOCKS_PER_STEP] for start in starts)

    async def of_tokens(self, scope: Scope, token_ids: Sequence[int]) -> list[Prefix]:
        return await self._search(_digests_as_needed(scope, token_ids))

    async def _search(self, pieces: Iterable[Sequence[bytes]]) -> list[Prefix]:
        nodes = unbroken = [(Prefix(node_id), tier_of) for node_id, tier_of in self._nodes]
        for digests in pieces:
            candidates, unbroken = unbroken, []
            for prefix, tier_of in candidates:
                if prefix.extend(map(tier_of, digests)):
                    unbroken.append((prefix, tier_of))
                if trio.current_time() > self._yield_at:
                    await trio.lowlevel.checkpoint()
                    self._yield_at = trio.current_time() + _SECONDS_PER_TURN
            if not unbroken:
                break
        return [prefix for prefix, _ in nodes if prefix.blocks]


def _digests_as_needed(scope: Scope, token_ids: Sequence[int]) -> Iterator[list[bytes]]:
    # Most scopes do not have even the first block, so that one is hashed alone.
    start, end, parent = 0, scope.block_size, None
    while digests := scope.digests(token_ids[start:end], parent=parent):
        yield digests
        start, end, parent = end, end + _BLOCKS_PER_STEP * scope.block_size, digests[-1]


def _local_tier(catalog: Catalog, layer: int, digest: bytes) -> Tier | None:
    return nearest_tier(catalog.tiers_at(digest, layer))


def _listed_tier(listing: Listing, layer: int, digest: bytes) -> Tier | None:
    return min((entry.tier for entry in listing.find(fingerprint(digest), layer)), default=None)
