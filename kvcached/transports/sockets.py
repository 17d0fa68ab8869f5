"""Socket chores that the engines share."""

import socket
from collections import Counter
from contextlib import suppress
from typing import Any

import trio

from kvcached.abc.transport import Gate
from kvcached.endpoint import Endpoint
from kvcached.transports.engine import Limits

SocketAddress = tuple[Any, ...]

_DATAGRAM_BUFFER_BYTES = 8 << 20
# Linux's numbers, which Python's socket module lacks.
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33


async def resolve(endpoint: Endpoint) -> list[tuple[socket.AddressFamily, SocketAddress]]:
    """The endpoint's addresses, IPv4 first as listeners choose them. Raises `OSError`."""
    try:
        found = await trio.socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{endpoint.host!r} is not a host name") from error
    addresses = [(family, address) for family, _, _, _, address in found]
    return sorted(addresses, key=lambda entry: entry[0] != socket.AF_INET)


async def bind(endpoint: Endpoint, kind: socket.SocketKind) -> socket.socket:
    family, address = (await resolve(endpoint))[0]
    sock = socket.socket(family, kind | socket.SOCK_NONBLOCK)
    try:
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    return sock


def share_port(first: socket.socket) -> socket.socket:
    """Another UDP socket on the port of `first`. The kernel spreads callers over them.

    `first` was bound without `SO_REUSEPORT`, so a port that another daemon has is still refused.
    """
    sock = socket.socket(first.family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        for each in first, sock:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sock.bind(first.getsockname())
    except OSError:
        sock.close()
        raise
    return sock


def enlarge_buffers(sock: socket.socket) -> None:
    """Room for bursts of datagrams: past the system's limit, if this process may."""
    for plain, forced in (socket.SO_SNDBUF, _SO_SNDBUFFORCE), (socket.SO_RCVBUF, _SO_RCVBUFFORCE):
        for option in plain, forced:
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, option, _DATAGRAM_BUFFER_BYTES)


def close(sock: socket.socket) -> None:
    """Close a socket that trio may be waiting on. Closing twice is fine."""
    if sock.fileno() >= 0:
        trio.lowlevel.notify_closing(sock)
        sock.close()


class ConnectionCounts:
    """Counts incoming connections against the limits, strangers' apart from the others."""

    def __init__(self, limits: Limits, gate: Gate | None) -> None:
        self._limits = limits
        self._gate = gate
        self._total = 0
        self._by_host: Counter[str] = Counter()
        self._strangers: set[str] = set()

    def is_stranger(self, host: str) -> bool:
        return self._gate is not None and not self._gate.admits(host)

    def fullness(self, host: str) -> float:
        """The share of the places open to `host` that is taken, by the tighter limit."""
        limits, own = self._limits, self._by_host[host]
        self._strangers = set(filter(self.is_stranger, self._strangers))
        strangers = sum(self._by_host[stranger] for stranger in self._strangers)
        if self.is_stranger(host):
            return max(
                strangers / limits.stranger_connections, own / limits.connections_per_stranger
            )
        return max(
            (self._total - strangers) / limits.connections, own / limits.connections_per_peer
        )

    def admit(self, host: str) -> bool:
        if self.fullness(host) >= 1:
            return False
        self._total += 1
        self._by_host[host] += 1
        if self.is_stranger(host):
            self._strangers.add(host)
        return True

    def release(self, host: str) -> None:
        self._total -= 1
        self._by_host[host] -= 1
        if not self._by_host[host]:
            del self._by_host[host]
            self._strangers.discard(host)
