"""Turns `cluster.peers` into members: one for every address that a name resolves to."""

import socket
from collections.abc import Callable, Sequence
from ipaddress import ip_address

import trio

from kvcached.endpoint import Endpoint

REFRESH_SECONDS = 5.0
_RESOLVE_SECONDS = 2.0
_FIRST_ANSWER_SECONDS = 1.0
_LOOKUPS_AT_ONCE = 8
_LOOKUPS_PER_SECOND = 20


async def resolve(endpoint: Endpoint) -> set[str] | None:
    """A host's addresses: none if its name does not exist, and None if DNS does not answer."""
    with trio.move_on_after(_RESOLVE_SECONDS):
        try:
            entries = await trio.socket.getaddrinfo(*endpoint, type=socket.SOCK_DGRAM)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", 0) in (socket.EAI_NONAME, socket.EAI_NODATA):
                return set()
        else:
            return {_host_of(entry[4]) for entry in entries}
    return None


def is_name(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return True
    return False


class ConfiguredPeers:
    """Resolves the names again and again. An outage of DNS changes nothing."""

    def __init__(
        self, peers: Sequence[Endpoint], listen: Endpoint, changed: Callable[[], None]
    ) -> None:
        """`changed` is called when `members` has."""
        self.members: dict[Endpoint, Endpoint] = {}
        """Each member's endpoint, and the entry of `cluster.peers` that it comes from.

        A name with no address stands for itself, so that it shows as a peer that is silent.
        """
        self.names: list[Endpoint] = []
        self._peers = peers
        self._prefers_ipv6 = ":" in listen.host and listen.host != "::"
        self._changed = changed
        self._addresses: dict[Endpoint, set[str]] = {}
        self._is_wanted = trio.Event()
        self._limiter = trio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    def replace(self, peers: Sequence[Endpoint]) -> None:
        self._peers = peers
        self.resolve_soon()

    def resolve_soon(self) -> None:
        """A node has made its first contact, and a name may have come to include it."""
        self._is_wanted.set()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with trio.move_on_after(_FIRST_ANSWER_SECONDS):
            await self._resolve_all()
        self._publish(self._peers)
        task_status.started()
        while True:
            await trio.sleep(max(len(self.names), 5) / _LOOKUPS_PER_SECOND)
            with trio.move_on_after(REFRESH_SECONDS):
                await self._is_wanted.wait()
            self._is_wanted, peers = trio.Event(), self._peers
            await self._resolve_all()
            self._publish(peers)

    async def _resolve_all(self) -> None:
        async def update(name: Endpoint) -> None:
            async with self._limiter:
                if (found := await resolve(name)) is not None:
                    self._addresses[name] = found

        self.names = [peer for peer in self._peers if is_name(peer.host)]
        self._addresses = {name: self._addresses.get(name, set()) for name in self.names}
        async with trio.open_nursery() as nursery:
            for name in self.names:
                nursery.start_soon(update, name)

    def _publish(self, peers: Sequence[Endpoint]) -> None:
        members = {}
        for peer in peers:
            found = sorted(self._addresses.get(peer, ()))
            # A host with both kinds of address is one node, which may listen on only one of them.
            preferred = [host for host in found if (":" in host) == self._prefers_ipv6]
            for host in preferred or found or [peer.host]:
                members[Endpoint(host, peer.port)] = peer
        if members != self.members:
            self.members = members
            self._changed()


def _host_of(address: tuple[object, ...]) -> str:
    """A link-local IPv6 address means nothing without its zone."""
    zone = address[3] if len(address) == 4 else 0
    return f"{address[0]}%{zone}" if zone else str(address[0])
