"""Sharing a listener between its callers. A caller is a process, or over TCP an IP address."""

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import trio

from kvcached.errors import Unavailable

STEPS_PER_TURN = 4
"""What one caller may run in a turn of the event loop, however many requests it has under way."""
_DESCRIPTORS_PER_CONNECTION = 6
"""The block socket, two gRPC listeners and the admin port must leave some for files and peers."""
_SO_PEERPIDFD = 77


class Account:
    """What one caller uses. A listener subclasses it to count more than connections."""

    def __init__(self) -> None:
        self.connections = 0
        self.caller: Hashable = None
        self._steps = trio.Semaphore(STEPS_PER_TURN)

    async def take_turn(self) -> None:
        """A checkpoint at which a caller's tasks queue behind each other, and not before others."""
        async with self._steps:
            pass


_Account = TypeVar("_Account", bound=Account)


class Callers(Generic[_Account]):
    """Admits a listener's connections, and no more than half of them from one caller."""

    def __init__(self, listener: str, limit: int, new_account: Callable[[], _Account]) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._listener = listener
        self._limit = min(limit, descriptors // _DESCRIPTORS_PER_CONNECTION)
        self._advice = "" if self._limit == limit else ", or raise the daemon's limit on open files"
        self._new_account = new_account
        self._accounts: dict[Hashable, _Account] = {}
        self._connections = 0

    def enter(
        self, accepted: socket.socket, make_room: Callable[[], None] = lambda: None
    ) -> _Account:
        """Count a connection until `leave`, or raise `Unavailable`.

        If only the listener's limit is in the way, `make_room` may have another one leave.
        """
        caller = _identify(accepted)
        account = self._accounts.get(caller) or self._new_account()
        if 2 * account.connections >= self._limit:
            raise Unavailable(
                f"this caller has {account.connections} connections to {self._listener}, which is "
                f"the limit for one: close some{self._advice}"
            )
        if self._connections >= self._limit:
            make_room()
        if self._connections >= self._limit:
            raise Unavailable(
                f"{self._listener} has {self._limit} connections, which is its limit: "
                f"close some{self._advice}"
            )
        self._accounts[caller], account.caller = account, caller
        account.connections += 1
        self._connections += 1
        return account

    def leave(self, account: _Account) -> None:
        self._connections -= 1
        account.connections -= 1
        if not account.connections:
            del self._accounts[account.caller]


def process_id(accepted: socket.socket) -> int:
    """Of a Unix socket's other end. It is 0 in a namespace that the daemon cannot see into."""
    return accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)


def _identify(accepted: socket.socket) -> Hashable:
    with contextlib.suppress(OSError, AttributeError):
        if accepted.family != socket.AF_UNIX:
            return str(accepted.getpeername()[0])
        if pid := process_id(accepted):
            return pid
        # From Linux 6.9 a process's descriptor has an inode of its own, in every namespace.
        inode = _inode(accepted.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD))
        if inode != _inode(os.pidfd_open(os.getpid())):
            return "inode", inode
    return object()


def _inode(fd: int) -> int:
    try:
        return os.fstat(fd).st_ino
    finally:
        os.close(fd)
