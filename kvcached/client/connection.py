"""One blocking connection to the block socket.

Each system call gives up the GIL, which a busy engine keeps for 5 ms. A round trip makes three
here, where a socket with a timeout would make six.
"""

import os
import select
import socket
import sys
import time
from pathlib import Path
from typing import TypeVar

from kvcached.errors import (
    FlushError,
    FormatError,
    InvalidRequest,
    KvcachedError,
    RetentionFull,
    Unavailable,
)
from kvcached.wire import local

Reply = TypeVar("Reply", bound=local.Message)

_RECEIVE_BYTES = 65536


class Broken(Unavailable):
    """The connection's state is unknown, so it cannot be used again."""


class Connection:
    def __init__(self, path: Path, deadline: float) -> None:
        self._path = path
        self._parser = local.Parser(local.REPLIES)
        try:
            self._socket = socket.socket(socket.AF_UNIX)
        except OSError as error:  # The process is out of descriptors.
            raise self._broken(error) from None
        try:
            self._socket.settimeout(_seconds_left(deadline))
            self._socket.connect(str(path))
            self._socket.setblocking(False)
        except OSError as error:
            self.close()
            raise self._broken(error) from None

    def close(self) -> None:
        self._socket.close()

    def greet(
        self, session: int, deadline: float, engine: str = ""
    ) -> tuple[local.Welcome, list[int]]:
        """Open or join a session. The caller owns the descriptors that come back."""
        self.send(local.pack(local.Hello(local.VERSION, session, _program(), engine)), deadline)
        try:
            self._poll(select.POLLIN, deadline)
            data, fds, _, _ = socket.recv_fds(self._socket, _RECEIVE_BYTES, 3)
        except OSError as error:
            raise self._broken(error) from None
        try:
            for fd in fds:
                os.set_inheritable(fd, False)
            self._parser.feed(data)
            return self.receive(local.Welcome, deadline, 0), fds
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise

    def send(self, data: bytes, deadline: float) -> None:
        try:
            _seconds_left(deadline)
            rest = memoryview(data)
            while rest:
                try:
                    rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
                except BlockingIOError:
                    self._poll(select.POLLOUT, deadline)
        except OSError as error:
            raise self._broken(error) from None

    def receive(self, kind: type[Reply], deadline: float, extension: float) -> Reply:
        return expected(self.final_reply(deadline, extension), kind)

    def final_reply(self, deadline: float, extension: float) -> local.Message:
        """Each sign of progress allows `extension` more seconds."""
        try:
            while True:
                message = self._parser.next()
                if message is None:
                    self._poll(select.POLLIN, deadline)
                    if not (data := self._socket.recv(_RECEIVE_BYTES)):
                        raise ConnectionResetError("it closed the connection")
                    self._parser.feed(data)
                elif isinstance(message, local.Working):
                    deadline = time.monotonic() + extension
                else:
                    return message
        except (OSError, FormatError) as error:
            raise self._broken(error) from None

    def _poll(self, event: int, deadline: float) -> None:
        if self._socket.fileno() < 0:
            raise ConnectionAbortedError("the connection is closed")
        poller = select.poll()
        poller.register(self._socket, event)
        if not poller.poll(1000 * _seconds_left(deadline)):
            raise TimeoutError

    def _broken(self, error: Exception) -> Broken:
        if isinstance(error, TimeoutError):
            cause = "it did not answer in time"
        else:
            cause = getattr(error, "strerror", None) or str(error)
        return Broken(f"cannot use the kvcached daemon at {self._path}: {cause}")


def expected(reply: local.Message, kind: type[Reply]) -> Reply:
    """The reply, or the error that it stands for."""
    if isinstance(reply, kind):
        return reply
    if isinstance(reply, local.Failed):
        raise _error(reply)
    raise Broken(f"the kvcached daemon sent {type(reply).__name__} in place of {kind.__name__}")


def _seconds_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _program() -> str:
    script = Path(sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else "python")
    name = script.parent.name if script.stem == "__main__" else script.name
    return name.encode(errors="replace").decode()[: local.MAX_NAME]


def _error(failure: local.Failed) -> KvcachedError:
    match failure.fault:
        case local.Fault.INVALID:
            return InvalidRequest(failure.text)
        case local.Fault.UNAVAILABLE:
            return Unavailable(failure.text)
        case local.Fault.UNSAVED:
            return FlushError(failure.text, failure.count)
        case local.Fault.RETENTION_FULL:
            return RetentionFull(failure.text)
    return KvcachedError(failure.text)
