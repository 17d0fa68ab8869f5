"""Requests of which more is expected: a get of what they matched, or puts of what they lacked."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from kvcached.abc import Use
from kvcached.policies.learned.clock import Clock
from kvcached.policies.learned.request import MAX_OPEN_REQUESTS, Request

_RECENT_MATCHES = 64
_SHARED_FORKS = 8
# Patience is counted in requests: twice the longest recent pause within one, and at least this.
_LEAST_PATIENCE = 2
_PATIENCE_DECAY = 0.995


class Unfinished:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._awaited: OrderedDict[int, Request] = OrderedDict()
        self._asked_lengths: deque[int] = deque(maxlen=_RECENT_MATCHES)
        self._pause, self._paused_at = 0.0, 0
        self._pieces_until = 0

    def expect(self, blocks: int) -> None:
        """A client asked for a chain this long, and will probably put what it lacked."""
        self._asked_lengths.append(blocks)

    def update(self, request: Request) -> bool:
        """Note that `request` has been heard from, and say whether it is finished."""
        count = self._clock.requests
        self._awaited.pop(request.number, None)
        if (pause := count - request.heard_at) > self._longest_pause():
            self._pause, self._paused_at = pause, count
        request.heard_at = count
        if request.puts > 1:
            self._pieces_until = count + MAX_OPEN_REQUESTS
        if request.use == Use.PUT:
            is_finished = self._has_put_all(request)
        else:
            is_finished = not (request.missing or request.awaits_get)
            if request.missing and not request.expected_blocks:
                request.expected_blocks = request.blocks + request.missing
                self.expect(request.expected_blocks)
        if not is_finished:
            self._awaited[request.number] = request
        return is_finished

    def guess_length(self, request: Request) -> bool:
        """Set its `expected_blocks`. False if they could as well be another request's."""
        longer = {length for length in self._asked_lengths if length > request.blocks}
        previous = request.previous
        if len(longer) == 1:
            request.expected_blocks = longer.pop()
        elif not previous or previous.forks >= _SHARED_FORKS:
            return False
        elif request.may_repeat_more and not request.expected_blocks:
            request.expected_blocks = previous.visit.blocks
        return request.expected_blocks > request.blocks

    def overdue(self) -> Iterator[Request]:
        """Give up on a few of those that have been silent for too long."""
        awaited = self._awaited
        for _ in range(4):
            if not awaited:
                return
            patience = min(_LEAST_PATIENCE + 2 * self._longest_pause(), MAX_OPEN_REQUESTS)
            if self._clock.requests - next(iter(awaited.values())).heard_at <= patience:
                return
            request = awaited.popitem(last=False)[1]
            if request.expected_blocks in self._asked_lengths:
                self._asked_lengths.remove(request.expected_blocks)
            yield request

    def _has_put_all(self, request: Request) -> bool:
        # A match that found nothing, or only what many share, cannot be tied to its own puts.
        lengths = self._asked_lengths
        if request.blocks in lengths:
            lengths.remove(request.blocks)
            return True
        return self._clock.requests >= self._pieces_until

    def _longest_pause(self) -> float:
        return self._pause * _PATIENCE_DECAY ** (self._clock.requests - self._paused_at)
