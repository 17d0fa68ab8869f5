"""Slots that a client holds in advance, so that a run of small puts takes one round trip each."""

from collections import deque

from kvcached.client.outbox import Outbox
from kvcached.wire import local

MAX_BLOCK_BYTES = 256 << 10
IDLE_SECONDS = 0.25
# So many puts of one size, with no idle time between them, promise more.
_STREAK = 8


class Room:
    """Any thread may use it: each slot leaves the deque once. A lost count costs only time."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._slots: deque[tuple[int, int, int]] = deque()
        self._size = self._streak = 0
        self._used_at = 0.0

    def take(self, size: int, now: float) -> tuple[int, int] | None:
        """Count a put of one block, and return a ticket and an offset if there is room for it."""
        is_like_the_last = size == self._size and now - self._used_at < IDLE_SECONDS
        self._streak = self._streak + 1 if is_like_the_last else 1
        self._size, self._used_at = size, now
        while slot := self._pop():
            if slot[0] == size:
                return slot[1:]
            self._outbox.add(local.Release(slot[1]))
        return None

    @property
    def wants_more(self) -> bool:
        return self._streak >= _STREAK and not self._slots

    def add(self, size: int, reply: local.Message) -> None:
        """Take the answer to `HoldRoom`. After a refusal, room has to be earned again."""
        if isinstance(reply, local.Room) and reply.slots:
            self._slots.extend([(size, *slot) for slot in reply.slots])
        else:
            self._streak = 0

    def release_if_idle(self, now: float) -> None:
        while now - self._used_at >= IDLE_SECONDS and (slot := self._pop()):
            self._outbox.add(local.Release(slot[1]))

    def _pop(self) -> tuple[int, int, int] | None:
        try:
            return self._slots.popleft()
        except IndexError:
            return None
