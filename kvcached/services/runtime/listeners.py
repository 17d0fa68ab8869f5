"""Listening sockets, with a one-line cause for whatever keeps one from opening."""

import contextlib
import errno
import logging
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

import trio

from kvcached.endpoint import Endpoint
from kvcached.errors import StartupError
from kvcached.services.runtime.private import make_socket_folder

log = logging.getLogger(__name__)

SOCKET_MODE = 0o660
_BACKLOG = 1024
_MAX_LINGERING = 16
_LINGER_SECONDS = 1.0
_REQUEST_BYTES = 65536
_PATH_CHECK_SECONDS = 1.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def listen_tcp(endpoint: Endpoint, key: str) -> socket.socket:
    """A non-blocking listener. `key` is the setting that a `StartupError` names."""
    try:
        found = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=endpoint.host == "::"
        )
    except (OSError, ValueError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else str(error)
        fix = "stop what listens there, or change" if code == errno.EADDRINUSE else "change"
        raise StartupError(f"cannot listen on {endpoint} ({cause}): {fix} {key}") from None
    listener.setblocking(False)
    # Accepted sockets inherit both.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


class _UnixListener(socket.socket):
    def __init__(self, path: Path, key: str, kind: socket.SocketKind) -> None:
        super().__init__(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
        self._path, self._key = path, key
        # Held open so that the inode's number cannot pass to a successor's socket.
        self._file = -1
        self._is_lost = False

    def take_path(self) -> None:
        """Listen at the path, as a new socket under the same descriptor. Raises `StartupError`."""
        path = self._path
        try:
            with socket.socket(socket.AF_UNIX, self.type | socket.SOCK_NONBLOCK) as fresh:
                make_socket_folder(path.parent)
                _remove_if_stale(path, self._key, self.type)
                fresh.bind(os.fspath(path))
                # Nobody can connect before `listen`, so the mode of `bind` is never in force.
                path.chmod(SOCKET_MODE)
                fresh.listen(_BACKLOG)
                file = os.open(path, os.O_PATH)
                os.dup2(fresh.fileno(), self.fileno(), inheritable=False)
        except OSError as error:
            raise StartupError(
                f"cannot listen on {path} ({error.strerror or error}): "
                f"set {self._key} to a short path in a folder that this user can write to"
            ) from None
        self._close_file()
        self._file = file

    def keep_path(self) -> None:
        """Make the file again if something, such as a cleaner of /tmp, has removed it."""
        if self._has_path():
            return
        try:
            self.take_path()
        except StartupError as error:
            if not self._is_lost:
                log.error("new callers cannot reach this daemon: %s", error)
            self._is_lost = True
        else:
            self._is_lost = False
            log.warning("%s was removed, and has been made again", self._path)

    def leave_path(self) -> None:
        if self._has_path():
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._close_file()

    def _has_path(self) -> bool:
        try:
            return os.path.samestat(self._path.lstat(), os.fstat(self._file))
        except OSError:
            return False

    def _close_file(self) -> None:
        if self._file >= 0:
            os.close(self._file)


@contextlib.contextmanager
def listen_unix(
    path: Path, key: str, kind: socket.SocketKind = socket.SOCK_STREAM
) -> Iterator[socket.socket]:
    """A non-blocking listener with mode 0660. Replaces a dead socket's file; removes its own."""
    with _UnixListener(path, key, kind) as listener:
        listener.take_path()
        try:
            yield listener
        finally:
            listener.leave_path()


async def accept(listener: socket.socket) -> socket.socket:
    """The next connection. Outlasts a shortage of descriptors, and callers that gave up."""
    while True:
        with trio.move_on_after(_PATH_CHECK_SECONDS):
            await trio.lowlevel.wait_readable(listener)
        try:
            return listener.accept()[0]
        except BlockingIOError:
            if isinstance(listener, _UnixListener):
                listener.keep_path()
        except OSError as error:
            if error.errno in _SHORTAGES:
                log.warning("cannot accept a connection: %s", error.strerror)
            await trio.sleep(1 if error.errno in _SHORTAGES else 0.001)


class Refusals:
    """Tells callers why they are turned away, holding few descriptors and none for long."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._lingering = 0

    def refuse(self, accepted: socket.socket, reply: bytes) -> None:
        with contextlib.suppress(OSError):
            accepted.send(reply, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        if self._lingering < _MAX_LINGERING:
            self._lingering += 1
            self._nursery.start_soon(self._linger, accepted)
        else:
            accepted.close()

    async def _linger(self, accepted: socket.socket) -> None:
        """A caller that cannot send its request never reads the reply."""
        try:
            with trio.move_on_after(_LINGER_SECONDS), contextlib.suppress(OSError):
                await trio.lowlevel.wait_readable(accepted)
                accepted.recv(_REQUEST_BYTES, socket.MSG_DONTWAIT)
        finally:
            accepted.close()
            self._lingering -= 1


def _remove_if_stale(path: Path, key: str, kind: socket.SocketKind) -> None:
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise StartupError(f"{path} exists and is not a socket: move it, or change {key}")
    with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as probe:
        outcome = probe.connect_ex(os.fspath(path))
    if outcome in (0, errno.EAGAIN, errno.EPROTOTYPE):
        raise StartupError(f"another daemon listens on {path}: stop it, or change {key}")
    if outcome != errno.ECONNREFUSED:
        raise OSError(outcome, os.strerror(outcome))
    path.unlink()
