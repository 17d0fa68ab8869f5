"""Assembles a node's part in the cluster. It knows its transport only as a `Transport`."""

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

import trio

from kvcached import plugins
from kvcached.abc import NoExchange, TlsFiles, Transport, TransportSettings
from kvcached.cluster.advertise import advertised_endpoint
from kvcached.cluster.announcer import Announcer
from kvcached.cluster.directory import Directory
from kvcached.cluster.followers import Followers, poll_seconds
from kvcached.cluster.gate import AddressGate
from kvcached.cluster.member_addresses import MemberAddresses
from kvcached.cluster.names import ConfiguredPeers
from kvcached.cluster.peers import Contact, Peer
from kvcached.cluster.publisher import Publisher
from kvcached.config import Config
from kvcached.endpoint import Endpoint
from kvcached.errors import FormatError, PeerError, StartupError
from kvcached.services.runtime.layers import Service, running
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.guard import GuardedHost
from kvcached.services.tiers.peers.host import Host
from kvcached.stats import Stats
from kvcached.wire import addresses
from kvcached.wire.directory import Cursor, Poll, pack_poll, unpack_poll, unpack_update

log = logging.getLogger(__name__)


def open_transport(
    config: Config, memory: memoryview, gate: AddressGate, load_plugin: plugins.Loader
) -> Transport:
    """The configured transport. `memory` is the RAM tier's buffer."""
    kv, security = config.kv, config.security
    files = TlsFiles(security.ca_file, security.cert_file, security.key_file)
    settings = TransportSettings(
        listen=kv.quic_listen,
        memory=memory,
        mtls=files if security.require_mtls else None,
        stall_seconds=kv.peer_timeout_ms / 1000,
        options=kv.plugins.get(kv.transport, {}),
        gate=None if security.require_mtls else gate,
    )
    transport: Transport = load_plugin(plugins.TRANSPORT, kv.transport)(settings)
    return transport


class PeerService:
    """Joins the cluster, follows the peers' listings, and answers their calls."""

    def __init__(self, config: Config, tiers: TierManager, gate: AddressGate | None = None) -> None:
        assert tiers.remote, "the tier manager was given no transport"
        store, stall_seconds = tiers.store, config.kv.peer_timeout_ms / 1000
        self.reads, transport = tiers.remote, tiers.remote.transport
        self._config = config
        self._publisher = Publisher(config.cluster.name, config.cluster.node_id, tiers.tuning)
        self._announcer = Announcer(store, self._publisher, poll_seconds(stall_seconds))
        self.transport = transport
        self.stall_seconds = stall_seconds
        self.peers = self.reads.peers
        self.directory = Directory(config.cluster.directory_mib << 20)
        self._gate = gate or AddressGate(config.security.allow)
        self._addresses = MemberAddresses(self._gate, transport)
        self._configured = ConfiguredPeers(
            config.cluster.peers, config.kv.quic_listen, self._update_members
        )
        self._registered: Sequence[tuple[str, Endpoint]] = ()
        self._last_configured: set[Endpoint] = set()
        self._followers = Followers(
            transport,
            self.peers,
            self.directory,
            self._publisher,
            stall_seconds,
            self._admit,
        )
        self.answerers: dict[bytes, Callable[[bytes], Awaitable[bytes]]] = {
            addresses.MAGIC: self._addresses.answer
        }
        """Other services answer the messages that start with their four bytes."""
        self.host = Host(store, tiers.reader, self.reads.receiver, self._answer, stall_seconds)
        self.fetcher = self.reads.fetcher
        tiers.reporters.append(self._report)

    @property
    def node_id(self) -> str:
        """Known once `run` has started."""
        return self._publisher.node_id

    def set_peers(self, peers: Sequence[Endpoint]) -> None:
        """Put a new `cluster.peers` into effect."""
        self._configured.replace(peers)

    def member_at(self, endpoint: Endpoint) -> Peer | None:
        """The peer with that address, or else one that is listed under that name."""
        found = [at for at, entry in self._configured.members.items() if entry == endpoint]
        return next(filter(None, map(self.peers.by_endpoint.get, [endpoint, *found])), None)

    def rows(self) -> list[dict[str, object]]:
        """One for each peer, for operators. Until measured, the rate is 0 and the latency None."""
        now = trio.current_time()
        resting = {peer for peer in self.peers.answering() if peer.is_backed_off(now)}
        return [
            {
                "node_id": peer.node_id,
                "endpoint": str(peer.endpoint),
                "state": "backed off" if peer in resting else peer.contact.value,
                "problem": peer.problem,
                "transport": self.transport.engine,
                "blocks": len(peer.listing.records),
                "bytes_per_sec": peer.meter.bytes_per_second(now),
                "latency_seconds": peer.round_trip_seconds,
            }
            for peer in self.peers
            if peer.contact is not Contact.DUPLICATE
        ]

    async def other_cluster(self, endpoint: Endpoint) -> str | None:
        """The name of that node's cluster, if it has one and it is not ours. Raises `PeerError`."""
        try:
            # No cluster has the empty name, so the reply is only the node's own.
            reply = await self.transport.exchange(endpoint, pack_poll(Poll("", Cursor())))
            name = unpack_update(reply).cluster
        except NoExchange:
            return None
        except FormatError as error:
            raise PeerError(f"peer {endpoint}: {error}") from None
        return None if name == self._publisher.cluster else name

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Listen and join. Neither etcd nor any peer has to be up for it to start."""
        kv, cluster = self._config.kv, self._config.cluster
        etcds = [Endpoint.parse(url.partition("://")[2]) for url in cluster.etcd_endpoints]
        reachable = await advertised_endpoint(kv.quic_listen, [*etcds, *cluster.peers])
        serve: Service = partial(self.transport.serve, self.host)
        if not (self._config.security.require_mtls or self.transport.checks_callers):
            serve = GuardedHost(self.host, self.transport, self._gate).serve
        async with (
            running(self._configured.run),
            running(serve) as bound,
            running(self.fetcher.run),
        ):
            me = kv.quic_advertise or reachable._replace(port=bound.port)
            # Unlike a host's or a certificate's name, an address that works is one node's alone.
            self._publisher.node_id = cluster.node_id or str(me)
            log.info("node %s of cluster %r is reached at %s", self.node_id, cluster.name, me)
            membership = self._etcd_membership(me) if cluster.etcd_endpoints else None
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._announcer.run)
                nursery.start_soon(self._followers.run)
                nursery.start_soon(self._addresses.run)
                if membership:
                    nursery.start_soon(membership)
                task_status.started()

    def _etcd_membership(self, me: Endpoint) -> Callable[[], Awaitable[None]]:
        # Only nodes that use etcd pay for importing an HTTP client.
        from kvcached.cluster.etcd import EtcdTls
        from kvcached.cluster.membership import EtcdMembership, Member

        cluster = self._config.cluster
        tls = EtcdTls(cluster.etcd_ca_file, cluster.etcd_cert_file, cluster.etcd_key_file)
        try:
            if any(url.startswith("https:") for url in cluster.etcd_endpoints):
                tls.load()
        except OSError as error:
            files = ", ".join(str(path) for path in (tls.ca, tls.cert, tls.key) if path)
            raise StartupError(
                f"cannot load the TLS files for etcd, {files} ({error.strerror}): "
                "check cluster.etcd_ca_file, etcd_cert_file and etcd_key_file"
            ) from None
        if me.is_loopback:
            log.warning("only this host can reach %s: for others, change kv.quic_listen", me)
        member = Member(self.node_id, me)
        return EtcdMembership(
            cluster.etcd_endpoints, tls, cluster.name, member, self._set_registered
        ).run

    def _set_registered(self, registered: Sequence[tuple[str, Endpoint]]) -> None:
        self._registered = registered
        self._update_members()

    def _update_members(self) -> None:
        configured = self._configured.members
        dismissed, self._last_configured = self._last_configured - configured.keys(), {*configured}
        listed = [(str(endpoint), endpoint) for endpoint in configured]
        self._followers.set_members([*listed, *self._registered], dismissed)

    def _admit(self, members: Collection[Endpoint]) -> None:
        # With the names, the gate looks one up as soon as a stranger calls, in either family.
        self._addresses.set_members({*members, *self._configured.names})

    async def _answer(self, message: bytes) -> bytes:
        if answerer := self.answerers.get(bytes(message[:4])):
            return await answerer(message)
        poll = unpack_poll(message)
        if poll.cluster == self._publisher.cluster and not poll.cursor.epoch:
            self._followers.retry_now()
            self._configured.resolve_soon()
        return await self._announcer.answer(poll)

    def _report(self, stats: Stats) -> None:
        answering = Contact.FOLLOWED, Contact.NO_DIRECTORY
        silent = Contact.SILENT, Contact.REFUSING
        stats.node_id = self.node_id
        stats.transport = self.transport.engine
        stats.transport_counters = dict(self.transport.counters())
        stats.peers = sum(peer.contact in answering for peer in self.peers)
        stats.silent_peers = sum(peer.contact in silent for peer in self.peers)
        stats.strangers_refused = self._gate.refusals
        stats.refused_addresses = self._gate.refused
        stats.peer_hits = self.fetcher.outcomes["hit"]
        stats.peer_misses = self.fetcher.outcomes["miss"]
        stats.peer_errors = self.fetcher.outcomes["error"]
        stats.directory_entries = len(self.directory)
        stats.directory_bytes = self.directory.used_bytes
        stats.directory_forgotten = self.directory.forgotten
        stats.directory_unlisted = self._publisher.unlisted
