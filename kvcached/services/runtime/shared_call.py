"""A call that may hang, made by a task of its own."""

from collections.abc import Awaitable, Callable

import attrs
import trio


@attrs.define
class _Outcome:
    done: trio.Event = attrs.field(factory=trio.Event)
    error: OSError | None = None


class SharedCall:
    """Callers can give up on it at once, and however many they are, only one call is open."""

    def __init__(self, call: Callable[[], Awaitable[None]]) -> None:
        self._call = call
        self._wanted = trio.Event()
        self._next = _Outcome()

    async def __call__(self) -> None:
        """Wait for a call that has not begun yet, and raise its `OSError`."""
        self.request()
        outcome = self._next
        await outcome.done.wait()
        if outcome.error:
            raise outcome.error

    def request(self) -> None:
        self._wanted.set()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            await self._wanted.wait()
            outcome, self._next, self._wanted = self._next, _Outcome(), trio.Event()
            try:
                await self._call()
            except OSError as error:
                outcome.error = error
            outcome.done.set()
