"""Who is admitted without a certificate: this host, the cluster's members and `security.allow`."""

import logging
from collections.abc import Callable, Iterable, Sequence
from ipaddress import ip_network

import trio

from kvcached.abc.transport import NotAdmitted
from kvcached.endpoint import IpAddress, IpNetwork, ip_address_of
from kvcached.wire import addresses

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.5
"""A new member's first call may overtake the news of it, so a stranger's first waits this long."""
_LOG_AGAIN_SECONDS = 60.0
_MAX_REMEMBERED = 16
_MAX_VERDICTS = 4096
_LOOPBACK = ip_network("127.0.0.0/8"), ip_network("::1/128")


class AddressGate:
    """The daemon's one `kvcached.abc.Gate`, which all of its listeners share."""

    def __init__(self, allow: Iterable[IpNetwork] = ()) -> None:
        self.refusals = 0
        self.on_stranger: Callable[[IpAddress], None] = lambda address: None
        """Told of each caller that is not admitted, since it may turn out to be a member."""
        self._allow = (*_LOOPBACK, *allow)
        self._hosts: frozenset[IpAddress] = frozenset()
        self._verdicts: dict[str, bool] = {}
        self._logged_at: dict[IpAddress, float] = {}
        self._watchers: list[Callable[[Sequence[IpNetwork]], None]] = []
        self._changed = trio.Event()

    @property
    def refused(self) -> list[str]:
        """The latest addresses to be refused, unless they have been admitted since."""
        return [str(address) for address in self._logged_at]

    def set_allow(self, allow: Iterable[IpNetwork]) -> None:
        self._allow = (*_LOOPBACK, *allow)
        self._announce()

    def set_hosts(self, hosts: frozenset[IpAddress]) -> None:
        """The addresses of this host and of the members."""
        if hosts != self._hosts:
            self._hosts = hosts
            self._announce()

    def admits(self, host: str) -> bool:
        if (verdict := self._verdicts.get(host)) is None:
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            address = ip_address_of(host)
            verdict = address in self._hosts or any(address in net for net in self._allow)
            self._verdicts[host] = verdict
        return verdict

    async def check(self, host: str, message: bytes = b"") -> None:
        # Two members that each call from an unlisted address must be able to find that out.
        if self.admits(host) or message.startswith(addresses.MAGIC):
            return
        if (address := ip_address_of(host)) not in self._logged_at:
            self.on_stranger(address)
            with trio.move_on_after(GRACE_SECONDS):
                while not self.admits(host):
                    await self._changed.wait()
                return
        raise self.refuse(host)

    def refuse(self, host: str) -> NotAdmitted:
        address, now = ip_address_of(host), trio.current_time()
        remedy = (
            f"add {address} to security.allow and send SIGHUP, make it a member (cluster.peers or "
            "etcd), or use mTLS"
        )
        self.refusals += 1
        self.on_stranger(address)
        logged_at = self._logged_at.pop(address, None)
        if logged_at is None or now - logged_at >= _LOG_AGAIN_SECONDS:
            log.warning("refused %s, which nobody named: to admit it, %s", address, remedy)
            logged_at = now
        self._logged_at[address] = logged_at
        if len(self._logged_at) > _MAX_REMEMBERED:
            del self._logged_at[next(iter(self._logged_at))]
        return NotAdmitted(f"{NotAdmitted.PREFIX}on the node that you called, {remedy}")

    def watch(self, changed: Callable[[Sequence[IpNetwork]], None]) -> None:
        self._watchers.append(changed)
        changed(self._networks())

    def _networks(self) -> list[IpNetwork]:
        return [*self._allow, *map(ip_network, self._hosts)]

    def _announce(self) -> None:
        self._verdicts.clear()
        self._logged_at = {a: at for a, at in self._logged_at.items() if not self.admits(str(a))}
        networks = self._networks()
        for changed in self._watchers:
            changed(networks)
        self._changed.set()
        self._changed = trio.Event()
