"""`Kv.Push` and `Kv.Pull`."""

from collections.abc import Awaitable

import attrs
import trio

from kvcached.abc import NotAdmitted
from kvcached.address import Address
from kvcached.cluster.peers import Contact, Peer
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.proto.kv_pb2 import PullSpec, PushSpec, Status
from kvcached.services.api.grpc.rpc import Caller
from kvcached.services.cache import Cache, Outcome

_PROMOTE_SECONDS = 5.0
_CODES = {
    Outcome.STORED: Status.OK,
    Outcome.DAMAGED: Status.UNAVAILABLE,
    Outcome.CLEARED: Status.NOT_FOUND,
    Outcome.EARLY: Status.FAILED_PRECONDITION,
    Outcome.CONFLICT: Status.ALREADY_EXISTS,
    Outcome.NO_ROOM: Status.RESOURCE_EXHAUSTED,
}


@attrs.frozen
class Transfers:
    """Moves one block to or from a peer, at a caller's request."""

    cache: Cache

    async def push(self, request: PushSpec, caller: Caller) -> Status:
        address = Address.unpack(request.prefix_hash)
        peer = self._peer("target", request.target_node_id, request.target_endpoint, caller)
        if isinstance(peer, Status):
            return peer
        return await _or_unavailable(self._push(address, peer, request.use_rdma))

    async def pull(self, request: PullSpec, caller: Caller) -> Status:
        address = Address.unpack(request.prefix_hash)
        peer = self._peer("source", request.source_node_id, request.source_endpoint, caller)
        if isinstance(peer, Status):
            return peer
        return await _or_unavailable(self._pull(address, peer, request.use_rdma))

    async def _push(self, address: Address, peer: Peer, rdma: bool) -> Status:
        if refusal := await self._unless_ours(peer):
            return refusal
        async with self.cache.cluster.host.lend([address]) as (lease,):
            if lease is None:
                return Status(code=Status.NOT_FOUND, message="not in this node's RAM or SSD")
            (taken,) = await self.cache.cluster.transport.route(rdma=rdma).push(
                peer.endpoint, [lease]
            )
        if not taken:
            reasons = (
                "it has no room, has cleared it, holds it with another shape, or runs release "
                "0.3.1, which takes only single layers"
            )
            message = f"{peer.node_id} did not take the block: {reasons}"
            return Status(code=Status.FAILED_PRECONDITION, message=message)
        self.cache.counters.bytes_pushed += lease.meta.size
        return Status(code=Status.OK)

    async def _pull(self, address: Address, peer: Peer, rdma: bool) -> Status:
        cache, deadline = self.cache, trio.current_time() + _PROMOTE_SECONDS
        pins = await cache.pin([address], deadline=deadline, ask_peers=False)
        cache.unpin(pins)
        if any(pins):
            return Status(code=Status.OK, message="this node already had the block")
        if refusal := await self._unless_ours(peer):
            return refusal
        transport = self.cache.cluster.transport.route(rdma=rdma)
        for outcome in await self.cache.cluster.fetcher.pull(transport, peer.endpoint, [address]):
            return Status(code=_CODES[outcome], message=f"the block {outcome.value}")
        return Status(code=Status.NOT_FOUND, message=f"{peer.node_id} does not hold the block")

    async def _unless_ours(self, peer: Peer) -> Status | None:
        """A peer that is being followed has named its cluster already."""
        if peer.contact is Contact.FOLLOWED:
            return None
        if (name := await self.cache.cluster.other_cluster(peer.endpoint)) is None:
            return None
        message = (
            f"{peer.endpoint} is in another cluster, {name[:128]!r}: blocks move only between "
            "nodes with the same cluster.name"
        )
        return Status(code=Status.PERMISSION_DENIED, message=message)

    def _peer(self, role: str, node_id: str, endpoint: str, caller: Caller) -> Peer | Status:
        peers = self.cache.cluster.peers
        if node_id and (peer := peers.named(node_id)):
            return peer
        if node_id and not endpoint:
            return Status(code=Status.NOT_FOUND, message=f"no known peer is called {node_id!r}")
        try:
            parsed = Endpoint.parse(endpoint)
        except ValueError as error:
            problem = error if endpoint else f"give {role}_node_id or {role}_endpoint"
            return Status(code=Status.INVALID_ARGUMENT, message=str(problem)[:500])
        member = self.cache.cluster.member_at(parsed)
        if member and member.contact is not Contact.FOREIGN:
            return member
        if caller.is_trusted:
            return Peer(parsed, str(parsed))
        # Otherwise any admitted host could have blocks sent anywhere.
        message = (
            f"{parsed} is not a member of this cluster: list it in cluster.peers, or call through "
            "kv.uds or with a client certificate"
        )
        return Status(code=Status.PERMISSION_DENIED, message=message)


async def _or_unavailable(transfer: Awaitable[Status]) -> Status:
    try:
        return await transfer
    except NotAdmitted as error:
        return Status(code=Status.PERMISSION_DENIED, message=str(error))
    except PeerError as error:
        return Status(code=Status.UNAVAILABLE, message=str(error))
