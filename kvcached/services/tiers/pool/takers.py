"""The peers that might take blocks: what room each has, and making offers to them."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count
from operator import not_

import attrs
import trio

from kvcached.address import Address
from kvcached.backoff import BackOff
from kvcached.cluster.peers import Peer
from kvcached.core.catalog import Catalog
from kvcached.errors import FormatError, PeerError
from kvcached.services.tiers.peers.service import PeerService
from kvcached.wire import pool

_FRESH_SECONDS = 1.0
_MAX_QUESTIONS = 8
"""For room, at once."""
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_MAX_FAILURES = 8
_RETAIN_SECONDS = 300.0


@attrs.define(eq=False)
class Taker:
    """What a peer last said, less what it has been offered since."""

    peer: Peer
    free_bytes: int = 0
    coldest: float = math.inf
    """A block that was used later than this would displace another there."""
    retain_bytes: int = 0
    problem: str = ""
    taken_back: deque[Address] = attrs.field(factory=lambda: deque(maxlen=pool.MAX_OFFERED_BLOCKS))
    """For the next offer to name."""
    failures: float = math.inf
    """Requests in a row that it has failed, since one that it served."""
    ask_at: float = -math.inf
    pauses: BackOff = attrs.field(factory=lambda: BackOff(_FRESH_SECONDS, 16))

    @property
    def may_recover(self) -> bool:
        return 0 < self.failures <= _MAX_FAILURES and self.problem != pool.LEAVING

    @property
    def has_room(self) -> bool:
        return self.free_bytes > 0 or self.coldest < math.inf


class Takers:
    """One for guests, and one for each drain, since a peer has other room for each."""

    def __init__(
        self, cluster_name: str, cluster: PeerService, catalog: Catalog, *, is_for_good: bool
    ) -> None:
        self._name = cluster_name
        self._cluster = cluster
        self._catalog = catalog
        self._is_for_good = is_for_good
        self._known: dict[Peer, Taker] = {}
        # A peer remembers the numbers of this node's earlier runs.
        self._numbers = count(random.randrange(1 << 62))

    def __iter__(self) -> Iterator[Taker]:
        return iter(self._known.values())

    def best_first(self, size: int, last_use: float) -> list[Taker]:
        """Those that would take such a batch: the emptiest, then those with the coldest to lose."""

        def free_bytes(taker: Taker) -> int:
            """A crumb beside other blocks is not worth a choice."""
            is_enough = taker.free_bytes >= size or taker.coldest == math.inf
            return max(0, taker.free_bytes) * is_enough

        willing = [each for each in self if free_bytes(each) or each.coldest < last_use]
        return sorted(willing, key=lambda each: (-free_bytes(each), each.coldest))

    async def survey(self) -> int:
        """Ask a few peers whose last answer is old for their room. Returns how many."""
        now, known = trio.current_time(), self._known
        self._known = {
            peer: known.get(peer) or Taker(peer) for peer in self._cluster.peers.usable(now)
        }
        due = sorted((each for each in self if each.ask_at <= now), key=lambda each: each.ask_at)
        async with trio.open_nursery() as nursery:
            for taker in due[:_MAX_QUESTIONS]:
                nursery.start_soon(self._offer, taker, [])
        return len(due[:_MAX_QUESTIONS])

    def _describe(
        self, blocks: Sequence[int], last_use: Callable[[int], float]
    ) -> list[pool.Offered]:
        catalog, now = self._catalog, trio.current_time()
        return [
            pool.Offered(*catalog.address(b), catalog.sizes[b], pool.age(last_use(b), now))
            for b in blocks
        ]

    async def place(
        self, taker: Taker, tokens: list[int], last_use: Callable[[int], float]
    ) -> tuple[list[int], list[int]]:
        """Offer blocks for as long as the peer takes some. Returns those it holds, and the rest.

        All are tokens. Blocks that have left the store meanwhile are in neither.
        """
        placed: list[int] = []
        while tokens := list(filter(self._catalog.resolve, tokens)):
            blocks = list(map(self._catalog.resolve, tokens))
            held = await self._offer(taker, self._describe(blocks, last_use))
            if not any(held):
                break
            placed += compress(tokens, held)
            tokens = list(compress(tokens, map(not_, held)))
        return list(filter(self._catalog.resolve, placed)), tokens

    async def _offer(self, taker: Taker, blocks: list[pool.Offered]) -> list[bool]:
        """For each block, whether the peer holds it now."""
        size = sum(block.size for block in blocks)
        offer = pool.Offer(*self._heading(), blocks, self._is_for_good, trio.current_time())
        if blocks:
            offer.taken_back = [*taker.taken_back]
            taker.taken_back.clear()
        seconds = 2 * self._cluster.stall_seconds + size / _SLOWEST_BYTES_PER_SECOND
        with self._cluster.host.offering(Address(block.digest, block.layer) for block in blocks):
            held = (await self._call(taker, offer, seconds)).held
        return held if len(held) == len(blocks) else [False] * len(blocks)

    async def retain(self, taker: Taker, digests: list[bytes], layer: int, seconds: float) -> bool:
        request = pool.Retain(*self._heading(), digests, layer, min(seconds, pool.MAX_AGE_SECONDS))
        return not (await self._call(taker, request, _RETAIN_SECONDS)).problem

    def note_spare_copy(self, taker: Taker) -> None:
        """It holds a guest that this node has again, which it will give up before any other."""
        if taker.has_room:
            taker.coldest = -math.inf

    def holder(self, address: Address) -> Taker | None:
        peers, now = self._cluster.peers, trio.current_time()
        holder = peers.holder(address, peers.usable(now), now)
        return self._known.get(holder.peer) if holder else None

    def rest(self, taker: Taker) -> None:
        """Offer it nothing until it has been asked for its room again, after a pause."""
        now = trio.current_time()
        taker.free_bytes, taker.coldest = 0, math.inf
        taker.ask_at = now + taker.pauses.next_pause(now)

    def _heading(self) -> tuple[str, str, int]:
        return self._name, self._cluster.node_id, next(self._numbers)

    async def _call(self, taker: Taker, request: pool.Request, seconds: float) -> pool.Reply:
        message, exchange = pool.pack(request), self._cluster.transport.exchange
        try:
            with trio.fail_after(seconds):
                while True:
                    reply = pool.unpack(await exchange(taker.peer.endpoint, message), pool.Reply)
                    if not reply.is_pending:
                        break
                    await trio.sleep(0.01)
        except (PeerError, FormatError) as error:
            reply = pool.Reply(problem=f"it fails, or its release cannot take blocks ({error})")
        except trio.TooSlowError:
            reply = pool.Reply(problem=f"it took over {seconds:.0f} s")
        room, now = reply.room, trio.current_time()
        taker.free_bytes, taker.retain_bytes = room.free_bytes, room.retain_bytes
        taker.coldest = math.inf if room.coldest_age is None else now - room.coldest_age
        taker.problem = reply.problem
        taker.failures = taker.failures + 1 if reply.problem and not taker.has_room else 0
        if taker.has_room:
            taker.pauses.reset()
            taker.ask_at = now + _FRESH_SECONDS
        else:
            self.rest(taker)
        return reply
