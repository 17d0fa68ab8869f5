"""Registering in etcd under a lease, and watching who else has."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple
from urllib.parse import quote

import trio

from kvcached.cluster.etcd import Etcd, EtcdTls, connect
from kvcached.cluster.grpc_client import CallFailed
from kvcached.endpoint import Endpoint

log = logging.getLogger(__name__)

LEASE_SECONDS = 10
_RENEW_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_LEAVE_SECONDS = 0.5
_RECORD_VERSION = 1


class Member(NamedTuple):
    node_id: str
    endpoint: Endpoint


class EtcdMembership:
    """Keeps `me` registered and calls `changed` with the other members, whatever etcd does.

    Any trouble (an outage, a wipe, a compaction, a lost lease) has one cure: register, read and
    watch again. Nothing is reported meanwhile, so the last known members stay in use.
    """

    def __init__(
        self,
        urls: Sequence[str],
        tls: EtcdTls,
        cluster: str,
        me: Member,
        changed: Callable[[Sequence[Member]], None],
    ) -> None:
        self.registered = False
        self._urls = urls
        self._tls = tls
        self._me = me
        self._changed = changed
        self._prefix = f"/cognitora/kv/{quote(cluster, safe='')}/nodes/".encode()
        # With the endpoint in the key, two nodes that were given one id do not evict each other.
        self._key = self._prefix + f"{quote(me.node_id, safe=':')}/{me.endpoint}".encode()
        self._lease = 0
        self._members: dict[bytes, Member] = {}
        self._reported_down: set[str] = set()

    async def run(self) -> None:
        for url in cycle(self._urls):
            try:
                async with connect(url, self._tls) as etcd:
                    await self._stay_registered(etcd, url)
            except* CallFailed as errors:
                if url not in self._reported_down:
                    self._reported_down.add(url)
                    log.warning(
                        "etcd at %s failed: %s. Serving goes on with the known peers; retrying",
                        url,
                        errors.exceptions[0],
                    )
            self.registered = False
            await trio.sleep(_RETRY_SECONDS / len(self._urls))

    async def _stay_registered(self, etcd: Etcd, url: str) -> None:
        if not (self._lease and await etcd.renew(self._lease)):
            self._lease = await etcd.grant(LEASE_SECONDS)
        try:
            await etcd.put(self._key, _pack(self._me), self._lease)
            stored, revision = await etcd.read(self._prefix)
            log.info("registered in etcd at %s as %s (%s)", url, *self._me)
            self.registered = True
            self._reported_down.clear()
            self._members.clear()
            self._take(stored)
            await self._watch(etcd, revision)
        except* trio.Cancelled:
            with trio.move_on_after(_LEAVE_SECONDS, shield=True), suppress(CallFailed):
                await etcd.revoke(self._lease)
            raise

    async def _watch(self, etcd: Etcd, revision: int) -> None:
        """Returns when the lease, the key or the watch is gone."""
        async with trio.open_nursery() as nursery:

            async def renew() -> None:
                while await etcd.renew(self._lease):
                    await trio.sleep(_RENEW_SECONDS)
                nursery.cancel_scope.cancel()

            def take(changes: Mapping[bytes, bytes | None]) -> None:
                self._take(changes)
                if self._key not in self._members:
                    nursery.cancel_scope.cancel()

            nursery.start_soon(renew)
            await etcd.watch(self._prefix, revision, take)
            nursery.cancel_scope.cancel()

    def _take(self, changes: Mapping[bytes, bytes | None]) -> None:
        for key, value in changes.items():
            self._members.pop(key, None)
            if value is not None and (member := _unpack(key, value)):
                self._members[key] = member
        me = self._me.endpoint
        self._changed([member for member in self._members.values() if member.endpoint != me])


def _pack(member: Member) -> bytes:
    record = {"node_id": member.node_id, "endpoint": str(member.endpoint)}
    return json.dumps({"version": _RECORD_VERSION, **record}).encode()


def _unpack(key: bytes, value: bytes) -> Member | None:
    with suppress(ValueError, RecursionError):
        match json.loads(value):
            case {"version": version, "node_id": str(node_id), "endpoint": str(endpoint)}:
                if version == _RECORD_VERSION:
                    member = Member(node_id, Endpoint.parse(endpoint))
                    member.endpoint.host.encode("idna")  # As the resolver will.
                    return member
    log.warning("ignoring etcd key %r: not a member record of version %d", key, _RECORD_VERSION)
    return None
