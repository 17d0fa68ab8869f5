"""Names in `cluster.peers`, and reloading that list."""

import signal
import socket

import pytest
import trio

from kvcached.cluster.names import ConfiguredPeers
from kvcached.endpoint import Endpoint
from kvcached.proto.kv_pb2 import PushSpec, Status
from tests.cluster.helpers import chain, meet, service
from tests.support import netns, wait_until

NAME = Endpoint("kv.example", 7091)
_WITH_HOSTS_FILE = "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"'


class Dns(trio.abc.HostnameResolver):
    """Gives `answer` for any name: addresses, or the number of an error."""

    def __init__(self, answer):
        self.answer = answer
        trio.socket.set_custom_hostname_resolver(self)

    async def getaddrinfo(self, host, port, *_):
        if isinstance(self.answer, int):
            raise socket.gaierror(self.answer, "failed")
        return [(0, 0, 0, "", (address, port)) for address in self.answer]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


async def test_members_follow_the_name_but_not_an_outage(nursery, autojump_clock):
    dns = Dns(["192.0.2.1", "192.0.2.2"])
    peers = ConfiguredPeers([NAME], Endpoint("0.0.0.0", 7091), lambda: None)
    await nursery.start(peers.run)
    for dns.answer, hosts in [
        (socket.EAI_AGAIN, ["192.0.2.1", "192.0.2.2"]),
        (["192.0.2.2", "192.0.2.3"], ["192.0.2.2", "192.0.2.3"]),
        (socket.EAI_NONAME, [NAME.host]),
    ]:
        await trio.sleep(6)
        assert [member.host for member in peers.members] == hosts


@pytest.mark.parametrize(
    ("listen", "member"), [("0.0.0.0", "192.0.2.1"), ("::", "192.0.2.1"), ("fd00::2", "fd00::1")]
)
async def test_a_host_with_both_kinds_of_address_is_one_member(nursery, listen, member):
    Dns(["fd00::1", "192.0.2.1"])
    peers = ConfiguredPeers([NAME], Endpoint(listen, 7091), lambda: None)
    await nursery.start(peers.run)
    assert peers.members == {Endpoint(member, 7091): NAME}


def test_one_name_joins_every_node_as_a_headless_service_does(make_daemon, tmp_path):
    if reason := netns.unavailable():
        pytest.skip(reason)
    records = tmp_path / "hosts"

    def publish(hosts):
        records.write_text("".join(f"{host.address} {NAME.host}\n" for host in hosts))

    def start(host):
        settings = {"listen": None, "quic_listen": None, "ssd_gib": 0}
        cluster, env = {"peers": [str(NAME)]}, {"RESOLV_MULTI": "on"}
        daemon = make_daemon(start=False, cluster=cluster, env=env, **settings)
        daemon.command = host.command(*_WITH_HOSTS_FILE, records, *daemon.command)
        return daemon.start(wait=False)

    with netns.Network(3) as network:
        publish(network.hosts[:2])
        daemons = [start(host) for host in network.hosts[:2]]
        meet(daemons)
        publish(network.hosts)
        first, _, late = meet([*daemons, start(network.hosts[2])])
        data = chain("headless").put(late).seen_by(first)
        assert first.get(data.digests) == data.blocks
        assert first.stats().silent_peers == 0


def test_sighup_adds_and_removes_peers(make_daemon):
    ours, other = (make_daemon(start=False).start(wait=False) for _ in range(2))
    ours.wait_ready()
    other.wait_ready()
    cache, data = ours.client(timeout=60), chain("reloaded").put(other.client(timeout=60))
    by_name = other.quic_listen.replace("127.0.0.1", "localhost")
    ours.configure(cluster={"peers": [by_name]})
    ours.process.send_signal(signal.SIGHUP)
    data.seen_by(cache)
    push = PushSpec(prefix_hash=chain("pushed").put(cache).digests[0], target_endpoint=by_name)
    assert service(ours, remote=True).Push(push).code == Status.OK
    ours.configure(cluster={"peers": []})
    ours.process.send_signal(signal.SIGHUP)
    wait_until(lambda: cache.stats().peers == 0, "the peer to be dropped")
    assert cache.match(data.digests) == 0
