"""A UDP socket that moves many datagrams in one system call, where the kernel can."""

import errno
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kvcached.transports.sockets import SocketAddress, enlarge_buffers

# Linux's values, which the `socket` module lacks.
_UDP_SEGMENT, _UDP_GRO = 103, 104
_IP_PKTINFO, _IP_MTU_DISCOVER, _IP_MTU = 8, 10, 14
_IPV6_MTU_DISCOVER, _IPV6_MTU = 23, 24
_NEVER_FRAGMENT = 3

_MAX_SEGMENTS = 64
_MAX_SEND_BYTES = 65_000

Ancillary = list[tuple[int, int, bytes]]


class UdpSocket:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._segments = _MAX_SEGMENTS
        enlarge_buffers(sock)
        self._set(socket.IPPROTO_UDP, _UDP_GRO, 1)
        if not self._set(socket.IPPROTO_UDP, _UDP_SEGMENT, 0):
            self._segments = 1
        self._set(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _NEVER_FRAGMENT)
        self._set(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _NEVER_FRAGMENT)

    def learn_destinations(self) -> None:
        """A listener on every address must answer from the one that was dialled."""
        if self.sock.family == socket.AF_INET:
            self._set(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        else:
            self._set(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)

    def receive(self) -> tuple[list[bytes], SocketAddress, Ancillary]:
        """Datagrams from one sender, and what `send` needs to answer it. Raises `OSError`."""
        data, ancillary, _, sender = self.sock.recvmsg(1 << 16, 128)
        size, source = len(data) or 1, []
        for level, kind, value in ancillary:
            if level == socket.IPPROTO_UDP:
                (size,) = struct.unpack("i", value)
            elif level == socket.IPPROTO_IP:
                source.append((level, kind, bytes(4) + value[4:]))
            else:
                source.append((level, kind, value[:16] + bytes(4)))
        return [data[start : start + size] for start in range(0, len(data), size)], sender, source

    def send(self, datagrams: Sequence[bytes], to: SocketAddress, source: Ancillary) -> None:
        """Raises `OSError` if the peer is unreachable. What the kernel has no room for is lost."""
        for run in self._runs(datagrams):
            if len(run) > 1:
                segment = (socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", len(run[0])))
                try:
                    self.sock.sendmsg(run, [*source, segment], 0, to)
                    continue
                except OSError as error:
                    if error.errno == errno.EIO:
                        self._segments = 1
                    elif error.errno != errno.EINVAL and not is_loss(error):
                        raise
            for datagram in run:
                try:
                    self.sock.sendmsg([datagram], source, 0, to)
                except OSError as error:
                    if not is_loss(error):
                        raise

    def largest_datagram(self, to: SocketAddress) -> int:
        """What the first hop of the route allows, or 0."""
        with suppress(OSError), socket.socket(self.sock.family, socket.SOCK_DGRAM) as sock:
            sock.connect(to)
            if sock.family == socket.AF_INET:
                return sock.getsockopt(socket.IPPROTO_IP, _IP_MTU) - 28
            return sock.getsockopt(socket.IPPROTO_IPV6, _IPV6_MTU) - 48
        return 0

    def _runs(self, datagrams: Sequence[bytes]) -> Iterator[list[bytes]]:
        """Groups that the kernel can cut up again: all of one size, but for a shorter last one."""
        run: list[bytes] = []
        for datagram in datagrams:
            if run and not (
                len(datagram) <= len(run[0]) == len(run[-1])
                and len(run) < min(self._segments, _MAX_SEND_BYTES // len(run[0]))
            ):
                yield run
                run = []
            run.append(datagram)
        if run:
            yield run

    def _set(self, level: int, option: int, value: int) -> bool:
        try:
            self.sock.setsockopt(level, option, value)
        except OSError:
            return False
        return True


def is_loss(error: OSError) -> bool:
    """Whether an error concerns one datagram, and not the peer."""
    return error.errno in (errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM, errno.EMSGSIZE, errno.EPERM)
