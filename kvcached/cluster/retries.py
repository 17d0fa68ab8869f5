"""Spreads the polls of peers that do not answer, so that many of them cost no more than a few."""

import math
from collections.abc import Iterable

import attrs
import trio

from kvcached.cluster.peers import Peer

RETRIES_PER_SECOND = 40
_FIRST_TRIES_PER_SECOND = 200
# Beyond this many failures in a row, peers take turns.
_MAX_RANK = 6


@attrs.define
class _Waiter:
    rank: int
    since: float
    due: float
    released: trio.Event = attrs.field(factory=trio.Event)


class RetryQueue:
    """Releases one waiter at a time. Of those that are due, the one that failed least goes first.

    So a node that has just joined or restarted does not wait behind those that are long dead.
    """

    def __init__(self) -> None:
        self._waiters: dict[Peer, _Waiter] = {}
        self._changed = trio.Event()

    async def wait(self, peer: Peer, seconds: float, failures: int) -> None:
        """Return after `seconds` or when hastened, and then in the peer's turn."""
        now = trio.current_time()
        waiter = self._waiters[peer] = _Waiter(min(failures, _MAX_RANK), now, now + seconds)
        self._changed.set()
        try:
            await waiter.released.wait()
        finally:
            self._waiters.pop(peer, None)

    def hasten(self, peers: Iterable[Peer], seconds: float) -> None:
        """Cut the waits of those that are waiting to `seconds` in all."""
        for waiter in filter(None, map(self._waiters.get, peers)):
            waiter.due = min(waiter.due, waiter.since + seconds)
        self._changed.set()

    def put_first(self, peers: Iterable[Peer]) -> None:
        for waiter in filter(None, map(self._waiters.get, peers)):
            waiter.rank, waiter.due = 0, waiter.since
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed, now = trio.Event(), trio.current_time()
            due = [item for item in self._waiters.items() if item[1].due <= now]
            if not due:
                soonest = min((each.due for each in self._waiters.values()), default=math.inf)
                with trio.move_on_at(soonest):
                    await self._changed.wait()
                continue
            peer, waiter = min(due, key=lambda item: (item[1].rank, item[1].since))
            del self._waiters[peer]
            waiter.released.set()
            await trio.sleep(1 / (RETRIES_PER_SECOND if waiter.rank else _FIRST_TRIES_PER_SECOND))
