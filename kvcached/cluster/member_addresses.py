"""Keeps the gate told of the addresses from which this host and the members call."""

from collections.abc import Collection
from contextlib import suppress

import trio

from kvcached.abc import Transport
from kvcached.cluster.advertise import own_addresses, source_towards
from kvcached.cluster.gate import AddressGate
from kvcached.cluster.names import resolve
from kvcached.endpoint import Endpoint, IpAddress, ip_address_of
from kvcached.errors import FormatError, PeerError
from kvcached.wire.addresses import MAX_ADDRESSES, pack_addresses, unpack_addresses

REFRESH_SECONDS = 30.0
_CALLS_AT_ONCE = 8
# However many strangers call, they cause no more lookups or questions than this.
_MEMBERS_PER_SECOND = 20


class MemberAddresses:
    """A member's are those that its listed host resolves to, and those that it says it calls from.

    The second kind is for hosts with several interfaces. The member is asked at its listed
    endpoint, so a caller's own word counts for nothing.
    """

    def __init__(self, gate: AddressGate, transport: Transport) -> None:
        self._gate = gate
        self._transport = transport
        self._own = own_addresses()
        self._listed: dict[Endpoint, set[IpAddress]] = {}
        self._confirmed: dict[Endpoint, set[IpAddress]] = {}
        self._names: list[Endpoint] = []
        self._sources: set[IpAddress] = set()
        self._strangers: set[IpAddress] = set()
        self._resolve_now = trio.Event()
        self._ask_now = trio.Event()
        gate.on_stranger = self._notice
        self._publish()

    def set_members(self, members: Collection[Endpoint]) -> None:
        if set(members) == self._listed.keys():
            return
        earlier, self._listed, self._names = self._listed, {}, []
        for member in members:
            try:
                self._listed[member] = {ip_address_of(member.host)}
            except ValueError:
                self._listed[member] = earlier.get(member, set())
                self._names.append(member)
        self._confirmed = {m: found for m, found in self._confirmed.items() if m in self._listed}
        self._resolve_now.set()
        self._publish()

    async def answer(self, question: bytes) -> bytes:
        addresses = unpack_addresses(question)
        # Behind NAT, our address means another host to the asker.
        is_reached_directly = not self._own.isdisjoint(addresses[:1])
        return pack_addresses(
            self._sources.intersection(addresses[1:] if is_reached_directly else ())
        )

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_resolved)
            nursery.start_soon(self._keep_confirmed)

    def _notice(self, stranger: IpAddress) -> None:
        if len(self._strangers) < MAX_ADDRESSES // 2:
            self._strangers.add(stranger)
        self._resolve_now.set()
        self._ask_now.set()

    def _publish(self) -> None:
        self._gate.set_hosts(self._own.union(*self._listed.values(), *self._confirmed.values()))

    async def _keep_resolved(self) -> None:
        limiter = trio.CapacityLimiter(_CALLS_AT_ONCE)
        while True:
            self._resolve_now = trio.Event()
            self._own = own_addresses()
            self._publish()
            async with trio.open_nursery() as nursery:
                for member in self._names:
                    nursery.start_soon(self._resolve, member, limiter)
            sources = set()
            for address in set[IpAddress]().union(*self._listed.values()):
                if source := await source_towards(Endpoint(str(address), 1)):
                    sources.add(ip_address_of(source))
            self._sources = sources
            await self._pause(self._resolve_now)

    async def _resolve(self, member: Endpoint, limiter: trio.CapacityLimiter) -> None:
        async with limiter:
            hosts = await resolve(member)
        # An outage of DNS shuts nobody out, but a name that is gone does.
        found = None if hosts is None else set(map(ip_address_of, hosts))
        if found is not None and self._listed.get(member, found) != found:
            self._listed[member] = found
            self._publish()

    async def _keep_confirmed(self) -> None:
        limiter = trio.CapacityLimiter(_CALLS_AT_ONCE)
        while True:
            self._ask_now = trio.Event()
            strangers, self._strangers = self._strangers, set()
            async with trio.open_nursery() as nursery:
                for member in self._listed if strangers else self._confirmed:
                    nursery.start_soon(self._ask, member, strangers, limiter)
            await self._pause(self._ask_now)

    async def _ask(
        self, member: Endpoint, strangers: set[IpAddress], limiter: trio.CapacityLimiter
    ) -> None:
        asked = [*self._confirmed.get(member, ()), *strangers][: MAX_ADDRESSES - 1]
        confirmed: set[IpAddress] = set()
        async with limiter:
            with suppress(PeerError, FormatError):
                for listed in sorted(self._listed.get(member, ()), key=str)[:1]:
                    reply = await self._transport.exchange(member, pack_addresses([listed, *asked]))
                    confirmed = set(unpack_addresses(reply)).intersection(asked)
        if member in self._listed and confirmed != self._confirmed.get(member, set()):
            self._confirmed.pop(member, None)
            if confirmed:
                self._confirmed[member] = confirmed
            self._publish()

    async def _pause(self, wanted: trio.Event) -> None:
        await trio.sleep(max(len(self._listed), 5) / _MEMBERS_PER_SECOND)
        with trio.move_on_after(REFRESH_SECONDS):
            await wanted.wait()
