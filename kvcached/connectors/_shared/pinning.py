"""Keeps the daemon's arena page-locked for a GPU, from a thread of its own."""

import logging
import threading
import time
import weakref
from collections.abc import Callable

import torch

from kvcached import Client, InvalidRequest
from kvcached.client.runs import session_of
from kvcached.client.session import Session
from kvcached.connectors._shared import cuda, driver
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.link import Link

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 30.0


class Pinner:
    """Pins each daemon's arena as that daemon appears, and lets go of it when it dies."""

    def __init__(self, link: Link) -> None:
        self._link = weakref.ref(link)
        self._arena: Arena | None = None
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()

    def start(self, device: torch.device) -> None:
        """Only the first call counts. Memory that is pinned for one GPU is pinned for all."""
        with self._starting:
            if not self._thread:
                thread = threading.Thread(
                    target=self._run, args=(device,), name="kvcached-pin", daemon=True
                )
                thread.start()
                self._thread = thread

    def arena_of(self, session: Session) -> Arena:
        """The session's arena, of which nothing may be pinned yet."""
        arena, view = self._arena, session.mapping.arena
        return arena if arena and arena.view is view else Arena(view)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self, device: torch.device) -> None:
        try:
            with cuda.on_device(device):
                cuda.gpu(device)
                while self._is_wanted():
                    self._follow_one_daemon()
                    self._closed.wait(_POLL_SECONDS)
        except Exception as error:  # No driver library, or a GPU that has failed.
            logger.warning("kvcached's memory is not pinned, so copies are slower: %s", str(error))

    def _is_wanted(self) -> bool:
        return not self._closed.is_set() and self._link() is not None

    def _find_session(self) -> Session | None:
        def find(client: Client) -> Session | None:
            try:
                return session_of(client)
            except InvalidRequest:  # The client is closed.
                self._closed.set()
                return None

        link = self._link()
        return link.call(find, None) if link else None

    def _follow_one_daemon(self) -> None:
        if not (session := self._find_session()):
            return
        self._arena = arena = Arena(session.mapping.arena)
        # The daemon frees the pages of an indirect arena after each use. A GPU would keep the old.
        wants_more = session.welcome.direct
        try:
            while self._is_wanted() and session.is_open and session.mapping.is_current():
                if wants_more:
                    wants_more = self._pin_a_piece(arena)
                else:
                    self._closed.wait(_POLL_SECONDS)
        finally:
            self._arena = None
            arena.retire()
            while arena.pieces:
                self._take_turn(arena.unpin_last_piece)

    def _pin_a_piece(self, arena: Arena) -> bool:
        """Returns whether there is more to pin."""
        arena.map_next_piece()
        try:
            self._take_turn(arena.pin_next_piece)
        except driver.DriverError as error:
            logger.warning(
                "kvcached pinned only %d of %d MiB, so copies of the rest are slower: %s",
                arena.pinned_bytes >> 20,
                len(arena.view) >> 20,
                str(error),
            )
            return False
        if arena.pinned_bytes < len(arena.view):
            return True
        logger.info("kvcached pinned %d MiB", arena.pinned_bytes >> 20)
        return False

    def _take_turn(self, call: Callable[[], None]) -> None:
        """Make a call that holds the driver's lock, then leave the engine as long without."""
        started = time.monotonic()
        call()
        self._closed.wait(time.monotonic() - started)
