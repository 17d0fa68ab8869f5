"""An engine's connection to the daemon, on which trouble costs one wait and one log line."""

import logging
import math
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from kvcached import Client
from kvcached.errors import InvalidRequest, KvcachedError

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 2.0
_PROBE_INTERVAL_SECONDS = 0.2

T = TypeVar("T")


class Link:
    """Once a call finds the daemon gone, later ones fail at once until a thread sees it back.

    Thread-safe. `quiet` is for an engine's further processes, so that only one reports an outage.
    `engine` is as for `Client`.
    """

    def __init__(
        self,
        uds: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        *,
        quiet: bool = False,
        engine: str | None = None,
    ) -> None:
        if not isinstance(uds, str | os.PathLike | None):
            raise InvalidRequest(f"uds must be the path of the daemon's socket, not {uds!r}")
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise InvalidRequest(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.timeout = timeout
        self.client = Client(None if uds is None else os.fspath(uds), timeout, engine=engine)
        self._outage_level = logging.DEBUG if quiet else logging.WARNING
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._prober: threading.Thread | None = None
        self._reported_refusal = False

    @property
    def up(self) -> bool:
        # A forked child has no thread, and so tries for itself.
        probing = self._prober is not None and self._prober.is_alive()
        return not (probing or self._closed.is_set())

    def call(self, action: Callable[[Client], T], default: T) -> T:
        """`action(client)`, or `default` if the daemon is away or refuses."""
        if not self.up:
            return default
        try:
            return action(self.client)
        except InvalidRequest as error:
            level = logging.DEBUG if self._reported_refusal else logging.WARNING
            self._reported_refusal = True
            logger.log(level, "kvcached refused a request, which goes uncached: %s", str(error))
        except KvcachedError as error:
            self._start_probing(error)
        return default

    def connect(self) -> None:
        """Map the daemon's memory now, so that the first request does not pay for it."""
        self.call(lambda client: client.stats(), None)

    def close(self) -> None:
        self._closed.set()
        self.client.close()

    def _start_probing(self, error: KvcachedError) -> None:
        with self._lock:
            if not self.up:
                return
            logger.log(
                self._outage_level,
                "kvcached is unavailable, recomputing until it is back: %s",
                str(error),  # A kept record must not keep the traceback, and the arena with it.
            )
            self._prober = threading.Thread(target=self._probe, name="kvcached-probe", daemon=True)
            self._prober.start()

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_INTERVAL_SECONDS):
            try:
                self.client.stats()
            except KvcachedError:
                continue
            logger.info("kvcached is back")
            return
