"""Timed waits that share one timer."""

import math

import attrs
import trio
from trio.lowlevel import Abort, Task

from kvcached.errors import PeerError


@attrs.define(eq=False)
class _Waiter:
    task: Task
    deadline: float
    is_late: bool = False


class Waits:
    """Tasks that wait for news of a token. `keep_time` must run beside them.

    A fetch waits several times, and a cancel scope for each would cost more than the wait itself.
    """

    def __init__(self) -> None:
        self._waiters: dict[int, list[_Waiter]] = {}
        self._timer = trio.CancelScope()
        self._has_stopped = False

    async def wait(self, token: int, seconds: float) -> bool:
        """Whether `wake` was called for `token` in time."""
        if self._has_stopped:
            raise PeerError("the transport has stopped")
        waiter = _Waiter(trio.lowlevel.current_task(), trio.current_time() + seconds)
        self._waiters.setdefault(token, []).append(waiter)
        if waiter.deadline < self._timer.deadline:
            self._timer.deadline = waiter.deadline

        def leave(_: object) -> Abort:
            self._forget(token, waiter)
            return Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(leave)
        return not waiter.is_late

    def wake(self, token: int) -> None:
        for waiter in self._waiters.pop(token, ()):
            trio.lowlevel.reschedule(waiter.task)

    async def keep_time(self) -> None:
        try:
            while True:
                with self._timer:
                    await trio.sleep_forever()
                self._timer = trio.CancelScope(deadline=self._expire(trio.current_time()))
        finally:
            self._has_stopped = True
            for token in list(self._waiters):
                self.wake(token)

    def _expire(self, now: float) -> float:
        """End the waits that are due, and return the next deadline."""
        earliest = math.inf
        for token, waiters in list(self._waiters.items()):
            for waiter in list(waiters):
                if waiter.deadline <= now:
                    waiter.is_late = True
                    self._forget(token, waiter)
                    trio.lowlevel.reschedule(waiter.task)
                else:
                    earliest = min(earliest, waiter.deadline)
        return earliest

    def _forget(self, token: int, waiter: _Waiter) -> None:
        self._waiters[token].remove(waiter)
        if not self._waiters[token]:
            del self._waiters[token]
