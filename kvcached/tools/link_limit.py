"""The rate of the link that leads to a peer, as Linux reports it. Nothing is sent."""

import fcntl
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from kvcached.endpoint import Endpoint, IpAddress

INTERFACES = Path("/sys/class/net")
_SIOCGIFADDR = 0x8915


def link_limit(peer: Endpoint, transport_counters: Mapping[str, int]) -> tuple[int | None, str]:
    """Bytes a second if they are known, and what they are the rate of."""
    if megabits := transport_counters.get("rdma_megabits"):
        return megabits * 10**6 // 8, "the line rate of the RDMA ports"
    try:
        family, kind, _, _, address = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            ours = ip_address(probe.getsockname()[0].partition("%")[0])
        name = next((name for name, has in _addresses() if has == ours), None)
    except OSError as error:
        return None, f"no route from this process: {error.strerror}"
    if name is None:
        return None, f"no interface has {ours} as its first address"
    with suppress(OSError, ValueError):
        if (megabits := int((INTERFACES / name / "speed").read_text())) > 0:
            return megabits * 10**6 // 8, f"the line rate of {name}"
    return None, f"{name} reports no line rate"


def _addresses() -> Iterator[tuple[str, IpAddress]]:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                yield name, ip_address(reply[20:24])
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            yield line.split()[-1], ip_address(bytes.fromhex(line.split()[0]))
