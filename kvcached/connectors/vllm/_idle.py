"""Has an idle engine take empty steps, which are vLLM's only way to hear from a connector."""

import threading
from collections.abc import Callable

from kvcached.client.runs import session_of
from kvcached.connectors._shared.link import Link

_CHECK_SECONDS = 1.0
# The workers see the daemon come back a little after the scheduler, and report in the second.
_STEPS_FOR_A_CHANGE = 2


class Waker:
    """Keeps the link connected, and asks for a step when the daemon comes or goes.

    `wake` rouses the engine's loop from any thread. An engine in its caller's process has none.
    """

    def __init__(self, link: Link, wake: Callable[[], None] | None) -> None:
        self._link = link
        self._wake = wake
        self._steps = 0
        self._has_news = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="kvcached-idle", daemon=True)
        self._thread.start()

    @property
    def wants_step(self) -> bool:
        return self._has_news or self._steps > 0

    def ask_for_steps(self, count: int) -> None:
        self._steps = max(self._steps, count)

    def note_step(self) -> None:
        self._has_news, self._steps = False, max(0, self._steps - 1)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        was_up, due = None, 0
        while True:
            is_up = self._link.call(lambda client: bool(session_of(client)), False)
            if is_up != was_up:
                was_up, due = is_up, _STEPS_FOR_A_CHANGE
            if due and self._wake:
                due, self._has_news = due - 1, True
                self._wake()
            if self._closed.wait(_CHECK_SECONDS):
                return
