"""The address at which other nodes can reach this one, and this host's other addresses."""

import fcntl
import ipaddress
import socket
import struct
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import trio

from kvcached.endpoint import Endpoint, IpAddress

_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCGIFADDR = 0x8912, 0x8913, 0x8915
_IFREQ_BYTES = struct.calcsize("16s2L8x")
_MAX_OWN_ADDRESSES = 1024
_IFF_RUNNING = 0x40
_RESOLVE_SECONDS = 1.0


async def advertised_endpoint(bound: Endpoint, others: Iterable[Endpoint]) -> Endpoint:
    """`bound`, with a wildcard replaced by an address of this host. No packet goes to `others`.

    The best guess is the address that the kernel would use towards etcd or a peer. Where those
    are on this host too, it is the default route's, then any interface's, then loopback.
    """
    if bound.host not in ("0.0.0.0", "::"):
        return bound
    family = socket.AF_INET if bound.host == "0.0.0.0" else socket.AF_UNSPEC
    with trio.move_on_after(_RESOLVE_SECONDS):
        for other in others:
            if host := await source_towards(other, family):
                return Endpoint(host, bound.port)
    return Endpoint(next(_interface_addresses(), "127.0.0.1"), bound.port)


def own_addresses() -> frozenset[IpAddress]:
    """Those of this host's interfaces, but for link-local ones, which others may have too."""
    found: list[IpAddress] = []
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        table = array("B", bytes(_MAX_OWN_ADDRESSES * _IFREQ_BYTES))
        request = struct.pack("iP", len(table), table.buffer_info()[0])
        length, _ = struct.unpack("iP", fcntl.ioctl(probe, _SIOCGIFCONF, request))
        starts = range(20, length, _IFREQ_BYTES)
        found += (ipaddress.IPv4Address(bytes(table[at : at + 4])) for at in starts)
    with suppress(OSError):
        lines = Path("/proc/net/if_inet6").read_bytes().splitlines()
        found += (ipaddress.IPv6Address(int(line[:32], 16)) for line in lines)
    return frozenset(address for address in found if not address.is_link_local)


async def source_towards(other: Endpoint, family: int = socket.AF_UNSPEC) -> str | None:
    """The address from which this host would call `other`, unless that is loopback."""
    with suppress(OSError, UnicodeError):
        found = await trio.socket.getaddrinfo(other.host, other.port, family, socket.SOCK_DGRAM)
        with socket.socket(found[0][0], socket.SOCK_DGRAM) as probe:
            probe.connect(found[0][4])
            source = ipaddress.ip_address(probe.getsockname()[0])
        if not source.is_loopback:
            return str(source)
    return None


def _interface_addresses() -> Iterator[str]:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for name in [*_default_route_interfaces(), *(name for _, name in socket.if_nameindex())]:
            request = struct.pack("40s", name.encode())
            with suppress(OSError):
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)
                address = ipaddress.IPv4Address(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
                if flags & _IFF_RUNNING and not address.is_loopback:
                    yield str(address)


def _default_route_interfaces() -> list[str]:
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    except OSError:
        return []
    return [route[0] for route in routes if route[1] == route[7] == "00000000"]
