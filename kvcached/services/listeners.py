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

log = logging.getLogger(__name__)

SOCKET_MODE = 0o660
_BACKLOG = 1024
_MAX_LINGERING = 16
_LINGER_SECONDS = 1.0
_REQUEST_BYTES = 65536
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


@contextlib.contextmanager
def listen_unix(
    path: Path, key: str, kind: socket.SocketKind = socket.SOCK_STREAM
) -> Iterator[socket.socket]:
    """A non-blocking listener with mode 0660. Replaces a dead socket's file; removes its own."""
    with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as listener:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_if_stale(path, key, kind)
            listener.bind(os.fspath(path))
            # Nobody can connect before `listen`, so the mode that `bind` chose is never in force.
            path.chmod(SOCKET_MODE)
            # Held open so that the inode's number cannot pass to a successor's socket.
            ours = os.open(path, os.O_PATH)
            listener.listen(_BACKLOG)
        except OSError as error:
            raise StartupError(
                f"cannot listen on {path} ({error.strerror or error}): "
                f"set {key} to a short path in a folder that this user can write to"
            ) from None
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(path.lstat(), os.fstat(ours)):
                    path.unlink()
            os.close(ours)


async def accept(listener: socket.socket) -> socket.socket:
    """The next connection. Outlasts a shortage of descriptors, and callers that gave up."""
    while True:
        await trio.lowlevel.wait_readable(listener)
        try:
            return listener.accept()[0]
        except BlockingIOError:
            pass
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
