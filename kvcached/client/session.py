"""A client's relationship with one running daemon: its mapping, its lock and its connections."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue

from kvcached.client.connection import Broken, Connection, Reply, expected
from kvcached.client.mapping import Mapping
from kvcached.client.outbox import Outbox
from kvcached.client.room import Room
from kvcached.errors import FormatError, Unavailable
from kvcached.wire import local

MAX_CONNECTIONS = 32
THREAD_NAME = "kvcached-client"
_REPORT_DELAY_SECONDS = 0.02
_PARTING_SECONDS = 0.1
_IDLE_SECONDS = 0.5


class Lock:
    """Keeps the session's pins and reservations alive in the daemon for as long as it is.

    Whatever uses the arena under a ticket holds a reference to it, so that the daemon cannot reuse
    a slot that a thread is still copying, even after the sockets have broken.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        _locks.add(self)

    def close(self, close_fd: Callable[[int], None] = os.close) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            close_fd(fd)

    __del__ = close


_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def _close_inherited_locks() -> None:
    # Otherwise a child would keep a dead parent's pins for ever.
    for lock in list(_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class Session:
    def __init__(
        self,
        path: Path,
        timeout: float,
        deadline: float,
        on_end: Callable[["Session"], None],
        engine: str = "",
    ) -> None:
        """A background thread calls `on_end` once the session has closed or its daemon has died."""
        self.path = path
        self.timeout = timeout
        first = Connection(path, deadline)
        try:
            asked_at = time.monotonic()
            self.welcome, fds = first.greet(0, deadline, engine)
            self.mapping, lock = _adopt(self.welcome, fds, asked_at)
        except BaseException:
            first.close()
            raise
        self._lock: Lock | None = lock
        self.outbox = Outbox()
        self.room = Room(self.outbox)
        # A put in held room is set against clears by its time, so the clocks must be one.
        self.may_hold_room = (
            self.welcome.revision >= local.ROOM_REVISION
            and self.welcome.direct
            and not self.mapping.clock_offset
        )
        self.is_open = True
        self._closed = threading.Event()
        self._idle = [first]
        self._connections = {first}
        # A semaphore, but several times quicker than `threading`'s.
        self._vacancies: SimpleQueue[None] = SimpleQueue()
        for _ in range(MAX_CONNECTIONS):
            self._vacancies.put(None)
        # Held from draining the outbox to owning a connection, so that a thread's reports always
        # reach the daemon before its next request.
        self._posting = threading.Lock()
        try:
            for job in (lambda: self._attend(on_end), lambda: self.mapping.prefault(self._closed)):
                threading.Thread(target=job, name=THREAD_NAME, daemon=True).start()
        except RuntimeError as error:
            self.close()
            raise Unavailable(f"cannot start the kvcached client's threads: {error}") from None

    def hold(self) -> Lock:
        """Take this before asking for a ticket, and keep it while using that ticket's slots."""
        if (lock := self._lock) is None:
            raise self.lost()
        return lock

    def call(
        self,
        request: local.Message,
        kind: type[Reply],
        deadline: float | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Reply:
        (reply,) = self.exchange((request,), meanwhile, deadline)
        try:
            return expected(reply, kind)
        except Broken:
            self.close()
            raise

    def exchange(
        self,
        requests: Sequence[local.Message],
        meanwhile: Callable[[], None] | None = None,
        deadline: float | None = None,
    ) -> list[local.Message]:
        """Each one's final reply, which may be `Failed`. The daemon works during `meanwhile`."""
        deadline = deadline or time.monotonic() + self.timeout
        data = b"".join(map(local.pack, requests))
        try:
            self._vacancies.get(timeout=max(0, deadline - time.monotonic()))
        except Empty:
            busy = f"all {MAX_CONNECTIONS} connections to {self.path} stayed busy"
            raise Unavailable(busy) from None
        connection = None
        try:
            if not self._posting.acquire(timeout=max(0, deadline - time.monotonic())):
                raise Broken(f"the kvcached daemon at {self.path} is not reading")
            try:
                data = self.outbox.drain() + data
                connection = self._take_idle()
            finally:
                self._posting.release()
            connection = connection or self._join(deadline)
            connection.send(data, deadline)
            if meanwhile:
                meanwhile()
                deadline = time.monotonic() + self.timeout
            return [connection.final_reply(deadline, self.timeout) for _ in requests]
        except BaseException:
            # A ticket may exist that nobody knows.
            self.close()
            raise
        finally:
            self._vacancies.put(None)
            if connection:
                self._give_back(connection)

    def report(self, run: local.Run) -> None:
        if self.outbox.add_run(run):
            self.call(local.Ping(), local.Done)

    def send_report(self, report: local.LookupReport) -> None:
        """Queue it, unless the daemon is too old to know such reports."""
        if self.welcome.revision >= local.REPORTS_REVISION:
            report.looked_up_at += self.mapping.clock_offset
            self.outbox.add_report(report)

    def post(self, seconds: float) -> None:
        """Send the outbox now if a connection is free; if none is, a reply is due anyway."""
        deadline = time.monotonic() + seconds
        if not self._posting.acquire(timeout=seconds):
            return
        connection = self._take_idle()
        try:
            if connection and (data := self.outbox.drain()):
                connection.send(data, deadline)
        except BaseException as error:
            self.close()
            if not isinstance(error, Broken):
                raise
        finally:
            if connection:
                self._give_back(connection)
            self._posting.release()

    def part(self) -> None:
        """Send what waits, and close."""
        self.post(_PARTING_SECONDS)
        self.close()

    def close(self) -> None:
        """Calls in flight end by themselves, and open views stay valid."""
        self.is_open, self._lock = False, None
        self._closed.set()
        self.outbox.wakeups.put(None)
        while connection := self._take_idle():
            connection.close()

    def disown(self) -> None:
        """In a forked child: close the inherited sockets, taking no lock and sending nothing."""
        self.is_open, self._lock = False, None
        self._idle.clear()
        self._posting, self._closed = threading.Lock(), threading.Event()
        for connection in list(self._connections):
            connection.close()

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _give_back(self, connection: Connection) -> None:
        self._idle.append(connection)
        if not self.is_open:
            self.close()

    def _join(self, deadline: float) -> Connection:
        if not self.is_open:
            raise self.lost()
        connection = Connection(self.path, deadline)
        self._connections.add(connection)
        try:
            connection.greet(self.welcome.session, deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    def _attend(self, on_end: Callable[["Session"], None]) -> None:
        self._send_reports()
        on_end(self)

    def _send_reports(self) -> None:
        while self.is_open:
            self.room.release_if_idle(time.monotonic())
            try:
                self.outbox.wakeups.get(timeout=_IDLE_SECONDS)
            except Empty:
                # An idle engine must not keep a dead daemon's arena, or its leases in a warm one.
                if not self.mapping.is_current():
                    self.close()
                continue
            if not self._closed.wait(_REPORT_DELAY_SECONDS):
                self.post(self.timeout)
                if self.outbox.is_waiting and self.outbox.wakeups.empty():
                    self.outbox.wakeups.put(None)

    def lost(self) -> Broken:
        return Broken(f"the connection to the kvcached daemon at {self.path} was lost")


def _adopt(welcome: local.Welcome, fds: list[int], asked_at: float) -> tuple[Mapping, Lock]:
    with contextlib.ExitStack() as cleanup:
        for fd in fds:
            cleanup.callback(os.close, fd)
        try:
            table_fd, arena_fd, lock_fd = fds
            return Mapping(welcome, table_fd, arena_fd, asked_at), Lock(os.dup(lock_fd))
        except (OSError, ValueError, FormatError) as error:
            raise Unavailable(f"cannot map the kvcached daemon's memory: {error}") from None
