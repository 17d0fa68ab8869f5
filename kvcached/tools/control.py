"""A command's connection to the daemon. Unlike a `Client`, it maps no memory."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import attrs

from kvcached.client.connection import Connection
from kvcached.errors import Unavailable
from kvcached.stats import Stats
from kvcached.wire import local

TIMEOUT_SECONDS = 10.0
Reply = TypeVar("Reply", bound=local.Message)


class Control:
    def __init__(self, candidates: Sequence[Path]) -> None:
        """Connect to the first of these values of `kv.uds` that listens, or raise `Unavailable`.

        One that listens but is silent ends the search: the command must not act on another daemon.
        """
        failures = []
        for self.uds in candidates:
            try:
                self._connection = _connect(self.uds)
            except Unavailable as error:
                failures.append(str(error).removeprefix("cannot use the kvcached daemon at "))
            else:
                self.welcome = _greet(self._connection)
                return
        raise Unavailable(
            f"no daemon answers at {'; '.join(failures)}. Start one with `kvcached serve`, "
            "or name its config with --config"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def reconnect(self) -> None:
        self._connection.close()
        self._connection = _connect(self.uds)
        self.welcome = _greet(self._connection)

    def call(self, request: local.Message, reply: type[Reply]) -> Reply:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        self._connection.send(local.pack(request), deadline)
        return self._connection.receive(reply, deadline, TIMEOUT_SECONDS)

    def ask(self, request: local.Message) -> dict[str, Any]:
        return self.call(request, local.StatsReply).stats

    def status(self) -> dict[str, Any]:
        status = self.ask(local.GetStatus())
        # An older daemon counts less.
        return {"engines": [], **status, "stats": attrs.asdict(Stats()) | status["stats"]}


def _connect(uds: Path) -> Connection:
    return Connection(Path(f"{uds}{local.SOCKET_SUFFIX}"), time.monotonic() + TIMEOUT_SECONDS)


def _greet(connection: Connection) -> local.Welcome:
    try:
        welcome, descriptors = connection.greet(0, time.monotonic() + TIMEOUT_SECONDS)
    except BaseException:
        connection.close()
        raise
    for descriptor in descriptors:
        os.close(descriptor)
    return welcome
