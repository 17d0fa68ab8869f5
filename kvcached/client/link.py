"""Keeps a client attached to whichever daemon is running, across restarts and forks."""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from kvcached.client.arguments import batches
from kvcached.client.connection import Broken
from kvcached.client.session import THREAD_NAME, Session
from kvcached.discovery import uds_candidates
from kvcached.errors import InvalidRequest, Unavailable
from kvcached.wire import local

_EXIT_SECONDS = 1.0
_MAX_UNSENT_REPORTS = 1024


class Link:
    def __init__(self, uds: Path | None, timeout: float, engine: str = "") -> None:
        self.timeout = timeout
        self.engine = engine
        self._uds = uds
        self.latest: Session | None = None
        """It may have ended. `session` checks."""
        self._is_closed = False
        self._changing = threading.Lock()
        # Sizes by layer and digest, to tell a new daemon what the GPU holds.
        self._gpu: defaultdict[int, dict[bytes, int]] = defaultdict(dict)
        self._unsent: deque[local.RequestReport] = deque(maxlen=_MAX_UNSENT_REPORTS)
        _links.add(self)

    def session(self) -> Session:
        """A session with a daemon that shows signs of life, or `Unavailable`."""
        session = self.latest
        if session and session.is_open:
            mapping = session.mapping
            if mapping.is_current() and mapping.is_beating():
                return session
            del mapping
        del session  # Or an error's traceback would keep a dead daemon's arena mapped.
        return self._revive()

    def report_gpu(self, digests: Sequence[bytes], layer: int, size: int | None) -> int:
        """Record that the GPU holds these, or with no `size` that it no longer does."""
        deadline = self._begin_change()
        try:
            held = self._gpu[layer]
            for digest in digests:
                if size is None:
                    held.pop(digest, None)
                elif len(held) < local.MAX_GPU_ENTRIES:
                    held[digest] = size
            return _report(self._live_session(deadline), digests, layer, size)
        finally:
            self._changing.release()

    def report_request(self, report: local.RequestReport) -> None:
        """With no daemon at hand, the latest reports wait for one."""
        session = self.latest
        if session and session.is_open and session.mapping.is_current():
            self._send_unsent(session)
            session.send_report(report)
        else:
            # Only what the record needs, so that a long outage takes little memory.
            report.digests = report.token_ids = b""
            self._unsent.append(report)

    def close(self) -> None:
        self._is_closed = True
        session, self.latest = self.latest, None
        if session:
            session.part()

    def _send_unsent(self, session: Session) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self._unsent:
                session.send_report(self._unsent.popleft())

    def _revive(self) -> Session:
        deadline = self._begin_change()
        try:
            return self._live_session(deadline)
        finally:
            self._changing.release()

    def _begin_change(self) -> float:
        deadline = time.monotonic() + self.timeout
        if not self._changing.acquire(timeout=self.timeout):
            raise Unavailable("another thread is still waiting for the kvcached daemon")
        return deadline

    def _live_session(self, deadline: float) -> Session:
        if session := self.latest:
            if session.is_open and session.mapping.is_current():
                try:
                    if not session.mapping.is_beating():
                        session.call(local.Ping(), local.Done, deadline)
                    return session
                except Broken:
                    if time.monotonic() >= deadline:
                        raise
            session.close()
            self.latest = session = None
        if self._is_closed:
            raise InvalidRequest("this client is closed")
        session = self._connect(deadline)
        try:
            for layer, held in self._gpu.items():
                by_size = defaultdict(list)
                for digest, size in held.items():
                    by_size[size].append(digest)
                for size, digests in by_size.items():
                    _report(session, digests, layer, size)
        except BaseException:
            session.close()
            raise
        self.latest = session
        self._send_unsent(session)
        if self._is_closed:
            self.close()
        return session

    def _connect(self, deadline: float) -> Session:
        failures = []
        for uds in [self._uds] if self._uds else uds_candidates():
            try:
                path = Path(f"{uds}{local.SOCKET_SUFFIX}")
                return Session(path, self.timeout, deadline, self._forget, self.engine)
            except Unavailable as error:
                failures.append(str(error))
        raise Unavailable("; ".join(failures))

    def _forget(self, session: Session) -> None:
        with self._changing:
            if self.latest is session:
                self.latest = None

    def _start_afresh(self) -> None:
        session, self.latest = self.latest, None
        self._changing = threading.Lock()
        self._gpu.clear()
        self._unsent.clear()
        if session:
            session.disown()


_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


def _report(session: Session, digests: Sequence[bytes], layer: int, size: int | None) -> int:
    return sum(
        session.call(local.GpuReport(batch, layer, size or 0, size is not None), local.Done).count
        for batch in batches(digests)
    )


def _after_fork() -> None:
    for link in list(_links):
        link._start_afresh()


def _before_exit() -> None:
    # A background thread that frees the mapping while the interpreter stops can abort the process.
    for link in list(_links):
        link.close()
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join(_EXIT_SECONDS)


atexit.register(_before_exit)
os.register_at_fork(after_in_child=_after_fork)
