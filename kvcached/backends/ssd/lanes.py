"""Which waiting operation goes to the kernel next."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import attrs
import trio

# Calls take turns, so a short one does not wait for the whole of a long one.
_OPERATIONS_PER_TURN = 32
# A device may finish all that it was given at once. So past this a paced lane gives it only half
# of what is to be done, and it works on the rest while the first blocks are verified and copied.
_EAGER_BYTES = 8 << 20
# Operations that have stalled hold up the others for no longer than this.
_PACING_SECONDS = 0.05

Slot = TypeVar("Slot")


@attrs.define(eq=False)
class Call(Generic[Slot]):
    """One operation for each size."""

    sizes: Sequence[int]
    start: Callable[[Slot, int], None]
    finish: Callable[[Slot, int], None]
    started: int = 0
    finished: int = 0
    done: trio.Event = attrs.field(factory=trio.Event)


class Lane(Generic[Slot]):
    """Operations of one kind, of which each needs one of `slots`."""

    def __init__(self, slots: Sequence[Slot], *, is_paced: bool = False) -> None:
        self._free = list(slots)
        self._eager_bytes = _EAGER_BYTES if is_paced else math.inf
        self._waiting: deque[Call[Slot]] = deque()
        self._running: dict[Slot, tuple[Call[Slot], int]] = {}
        self._running_bytes = self._waiting_bytes = 0
        self._started_at = -math.inf

    def add(self, call: Call[Slot]) -> None:
        self._waiting.append(call)
        self._waiting_bytes += sum(call.sizes)

    def abandon(self, call: Call[Slot]) -> Iterator[Slot]:
        """Start no more of its operations. Returns the slots of those that are running."""
        if call.started < len(call.sizes):
            self._waiting.remove(call)
            self._waiting_bytes -= sum(call.sizes[call.started :])
            call.sizes = call.sizes[: call.started]
        if call.finished == call.started:
            call.done.set()
        return (slot for slot, (owner, _) in self._running.items() if owner is call)

    def start_some(self, now: float) -> float:
        """Returns when to call it again, if no operation finishes first."""
        free, waiting = self._free, self._waiting
        eager_bytes = math.inf if now >= self._started_at + _PACING_SECONDS else self._eager_bytes
        while free and waiting:
            if self._running_bytes >= max(eager_bytes, self._waiting_bytes):
                return self._started_at + _PACING_SECONDS
            slot, call = free.pop(), waiting[0]
            self._running[slot], self._started_at = (call, call.started), now
            self._running_bytes += call.sizes[call.started]
            self._waiting_bytes -= call.sizes[call.started]
            call.start(slot, call.started)
            call.started += 1
            if call.started == len(call.sizes):
                waiting.popleft()
            elif call.started % _OPERATIONS_PER_TURN == 0:
                waiting.rotate(-1)
        return math.inf

    def finish(self, slot: Slot) -> None:
        call, position = self._running.pop(slot)
        call.finish(slot, position)
        self._free.append(slot)
        self._running_bytes -= call.sizes[position]
        call.finished += 1
        if call.finished == len(call.sizes):
            call.done.set()
