"""Answering the peers that offer blocks to this node."""

import math

import attrs
import msgspec
import trio

from kvcached.address import Address
from kvcached.cluster.peers import Contact, Peers
from kvcached.errors import FormatError, KvcachedError
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.pool.intake import Intake
from kvcached.services.tiers.pool.space import Space
from kvcached.wire import pool

MAX_REQUESTS = 32
"""At work at once, for all peers together."""
_RETAIN_STALL_SECONDS = 10.0
_MAX_REMEMBERED = 256


@attrs.define
class _Work:
    done: trio.Event = attrs.field(factory=trio.Event)
    held: list[bool] = attrs.field(factory=list)
    problem: str = ""


class Hosting:
    """Work may outlast a transport's patience, so it goes on here while its sender asks again."""

    def __init__(
        self,
        cluster_name: str,
        tiers: TierManager,
        peers: Peers,
        space: Space,
        intake: Intake,
        wait_seconds: float,
    ) -> None:
        self.lends = True
        self.leaving_until = -math.inf
        self._name = cluster_name
        self._tiers = tiers
        self._peers = peers
        self._space = space
        self._intake = intake
        self._wait_seconds = wait_seconds
        self._work: dict[tuple[str, int], _Work] = {}
        self._at_work = 0
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                await trio.sleep_forever()
            finally:
                self._nursery = None

    async def answer(self, raw: bytes) -> bytes:
        request = pool.unpack(raw, pool.Request)
        if request.cluster != self._name:
            raise FormatError(f"this node is in the cluster {self._name!r}")
        assert isinstance(request, pool.Offer | pool.Retain)
        if not (work := self._work.get((request.sender, request.number))):
            if problem := self._refusal(request):
                return pool.pack(pool.Reply(problem=problem))
            work = self._begin(request)
        with trio.move_on_after(self._wait_seconds):
            await work.done.wait()
        is_pending = not work.done.is_set()
        return pool.pack(pool.Reply(is_pending, work.held, self._room(request), work.problem[:500]))

    def _refusal(self, request: pool.Request) -> str:
        if not self.lends:
            return "its cluster.lend_ram is false"
        if trio.current_time() < self.leaving_until or not self._nursery:
            return pool.LEAVING
        sender = self._peers.named(request.sender)
        if not sender or sender.contact is not Contact.FOLLOWED:
            return "it does not reach this node: list each in the other's cluster.peers"
        return "it is busy" if self._at_work >= MAX_REQUESTS else ""

    def _begin(self, request: pool.Offer | pool.Retain) -> _Work:
        assert self._nursery
        work = _Work()
        if isinstance(request, pool.Offer) and not request.blocks:
            work.done.set()
            return work
        if len(self._work) >= _MAX_REMEMBERED:
            del self._work[next(key for key, old in self._work.items() if old.done.is_set())]
        self._work[request.sender, request.number] = work
        self._at_work += 1
        self._nursery.start_soon(self._carry_out, request, work)
        return work

    async def _carry_out(self, request: pool.Offer | pool.Retain, work: _Work) -> None:
        try:
            if isinstance(request, pool.Retain):
                work.problem = await self._retain(request)
            elif sender := self._peers.named(request.sender):
                work.held = await self._intake.take(sender.endpoint, request)
        finally:
            self._at_work -= 1
            work.done.set()

    async def _retain(self, request: pool.Retain) -> str:
        if not (retention := self._tiers.retention):
            return "it has no SSD tier"
        addresses = [Address(digest, request.layer) for digest in request.digests]
        try:
            count = await retention.retain(addresses, request.seconds, _RETAIN_STALL_SECONDS)
        except KvcachedError as error:
            return str(error)
        return "" if count == len(addresses) else "it has lost a part of the prefix"

    def _room(self, request: pool.Offer | pool.Retain) -> pool.Room:
        now = trio.current_time()
        if isinstance(request, pool.Offer) and not request.is_for_good:
            return self._space.room_for_guests(now)
        retention = self._tiers.retention
        retain_bytes = retention.free_bytes if retention else 0
        return msgspec.structs.replace(self._space.room_for_good(now), retain_bytes=retain_bytes)
