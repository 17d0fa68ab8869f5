"""Real daemons with the default addresses and no mTLS, each on a host of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext
from ipaddress import ip_network
from pathlib import Path

import pytest

from kvcached.proto.kv_pb2 import PullSpec, PushSpec, Status
from kvcached.services.tiers.peers.socket_filter import filter_port
from tests.cluster.etcd_server import EtcdServer
from tests.cluster.helpers import chain, meet, service
from tests.disk.example import install_example
from tests.support import netns, run_cli, wait_until
from tests.transports.rigs import HAS_QUINN

ROOT = Path(__file__).parents[2]
TRANSPORTS = {
    "aioquic": {"plugins": {"quic": {"engine": "aioquic"}}},
    "quinn": {"plugins": {"quic": {"engine": "native"}}},
    "tcp": {"transport": "tcp"},
    "plain": {"transport": "plain"},
}


@pytest.fixture
def hosts():
    if reason := netns.unavailable():
        pytest.skip(reason)
    with netns.Network(3) as network:
        yield network.hosts


@pytest.fixture
def daemon_on(make_daemon):
    def make(host, peers=(), etcd=None, **settings):
        cluster = {"peers": [f"{peer}:7091" for peer in peers]}
        cluster["etcd_endpoints"] = [etcd.url] if etcd else []
        settings = {"listen": None, "quic_listen": None, "ssd_gib": 0, **settings}
        daemon = make_daemon(start=False, cluster=cluster, **settings)
        daemon.command = host.command(*daemon.command)
        return daemon.start(wait=False)

    return make


def ready(daemon):
    daemon.wait_ready()
    return daemon.client(timeout=60)


def arrives(data, cache):
    wait_until(lambda: cache.get(data.digests) == data.blocks, "a read from the peer")


def allow(daemon, *networks):
    reloads = daemon.log.count("reloaded: security.allow")
    daemon.configure(security={"allow": list(networks)})
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.log.count("reloaded: security.allow") > reloads, "the reload")


def admission_findings(daemon):
    checks = json.loads(run_cli("doctor", "--json", "--config", daemon.config_path).stdout)
    return [check for check in checks["checks"] if check["name"] == "admitted"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_host_that_nobody_named_reads_lists_and_writes_nothing(
    hosts, daemon_on, transport, tmp_path
):
    if transport == "quinn" and not HAS_QUINN:
        pytest.skip("the native extension is not built")
    settings = dict(TRANSPORTS[transport])
    if transport == "plain":  # It was written before there was a gate, and is unchanged.
        site = install_example(tmp_path)["PYTHONPATH"]
        settings["env"] = {"PYTHONPATH": os.pathsep.join([site, str(ROOT)])}
    home, listed, outside = (host.address for host in hosts)
    ours = daemon_on(hosts[0], [listed], **settings)
    member = daemon_on(hosts[1], [home], **settings)
    stranger = daemon_on(hosts[2], [home], **settings)
    cache, members_cache, strangers_cache = map(ready, (ours, member, stranger))
    private, planted = chain("private").put(cache), chain("planted").put(strangers_cache)
    arrives(private, members_cache)

    pull = PullSpec(prefix_hash=private.digests[0], source_endpoint=f"{home}:7091")
    push = PushSpec(prefix_hash=planted.digests[0], target_endpoint=f"{home}:7091")
    replies = service(stranger).Pull(pull), service(stranger).Push(push)
    assert strangers_cache.get(private.digests) == [None] * 8
    assert strangers_cache.stats().directory_entries == 0
    assert cache.get(planted.digests) == [None] * 8
    if transport == "plain":
        assert [reply.code for reply in replies] == [Status.UNAVAILABLE] * 2
    else:
        remedy = f"add {outside} to security.allow"
        assert all(r.code == Status.PERMISSION_DENIED and remedy in r.message for r in replies)
        wait_until(lambda: remedy in stranger.log, "the refused side to name the remedy")
        assert ours.log.count(remedy) == 1
        assert cache.stats().strangers_refused >= 3
    if transport == "tcp":
        (refusing,), (refused,) = admission_findings(ours), admission_findings(stranger)
        assert outside in refusing["detail"] and "security.allow" in refusing["fix"]
        assert refused["verdict"] == "fail" and remedy in refused["fix"]

    allow(ours, "10.77.0.0/24")
    arrives(private, strangers_cache)
    allow(ours)
    wait_until(lambda: strangers_cache.stats().peers == 0, "the stranger to be shut out again")
    later = chain("later").put(cache)
    arrives(later, members_cache)
    assert strangers_cache.get(later.digests) == [None] * 8


def test_grpc_and_the_status_page_refuse_strangers_but_probes_work(hosts, daemon_on):
    # On a socket for both families, every caller's address is an IPv4-mapped one.
    ours = daemon_on(hosts[0], [hosts[1].address], listen="[::]:7090", admin_listen="[::]:9091")
    digest = chain("private").put(ready(ours)).digests[0]

    def call_from(host):
        caller = "tests.cluster.remote_caller", hosts[0].address, digest.hex()
        return json.loads(
            subprocess.check_output(host.command(sys.executable, "-m", *caller), cwd=ROOT)
        )

    for admitted in hosts[:2]:
        assert set(call_from(admitted).values()) == {"ok"}
    outcomes = call_from(hosts[2])
    answered = {name for name, outcome in outcomes.items() if outcome == "ok"}
    assert answered == {"Check", "/readyz", "/healthz", "/metrics"}
    for name in outcomes.keys() - answered:
        assert outcomes[name].startswith(("PERMISSION_DENIED", "403"))
        assert f"add {hosts[2].address} to security.allow" in outcomes[name]
    assert ours.client().stats().strangers_refused == 6

    with hosts[2].entered():
        crowd = [socket.create_connection((hosts[0].address, 7090)) for _ in range(300)]
    wait_until(lambda: ours.client().stats().strangers_refused == 6 + 300 - 8, "8 places to fill")
    for connection in crowd:
        connection.close()
    allow(ours, hosts[2].address)
    assert set(call_from(hosts[2]).values()) == {"ok"}


def test_members_that_call_from_other_addresses_than_they_are_listed_at(hosts, daemon_on):
    for number, host in enumerate(hosts[:2]):
        host.ip("address", "add", f"10.77.0.{101 + number}/24", "dev", "eth0")
    peers = ["10.77.0.101", "10.77.0.102"]
    first, second = meet([daemon_on(host, peers, quic_listen="[::]:7091") for host in hosts[:2]])
    arrives(chain("there").put(first), second)
    arrives(chain("back").put(second), first)


def test_a_listed_name_admits_the_address_that_it_has_now(hosts, daemon_on, tmp_path):
    names = tmp_path / "hosts"
    names.write_text(f"{hosts[1].address} gpu2\n")
    script = f'mount --bind {names} /etc/hosts && exec "$@"'
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "kvcached", "serve"]
    ours = daemon_on(hosts[0], ["gpu2"], command=command)
    before, after = map(ready, [daemon_on(host, [hosts[0].address]) for host in hosts[1:]])
    data = chain("named").put(ready(ours))
    arrives(data, before)
    assert after.get(data.digests) == [None] * 8
    names.write_text(f"{hosts[2].address} gpu2\n")
    arrives(data, after)


def test_a_member_of_etcd_is_admitted_until_it_leaves(hosts, daemon_on):
    with EtcdServer(host=hosts[2].address, prefix=hosts[2].command()) as etcd:
        ours, member = (daemon_on(host, etcd=etcd) for host in hosts[:2])
        cache, members_cache = meet([ours, member])
        data = chain("members only").put(cache)
        arrives(data, members_cache)
        assert cache.stats().strangers_refused == 0

        member.stop()
        heir = daemon_on(hosts[1], [hosts[0].address])
        wait_until(lambda: "does not admit this node" in heir.log, "the address to be refused")
        assert ready(heir).get(data.digests) == [None] * 8


@pytest.mark.parametrize(
    ("source", "reaches"), [("fd00::2", True), ("fd00:1::2", False), ("10.77.0.1", False)]
)
def test_the_filter_for_plugins_knows_ipv6(hosts, source, reaches):
    for address in ("fd00::2", "fd00:1::2"):
        hosts[0].ip("address", "add", f"{address}/64", "dev", "lo", "nodad")
    both = {"family": socket.AF_INET6, "dualstack_ipv6": True}
    with hosts[0].entered(), socket.create_server(("::", 7091), **both):
        filter_port(7091, [ip_network("fd00::/48"), ip_network("10.77.0.2")])
        with nullcontext() if reaches else pytest.raises(TimeoutError):
            socket.create_connection((source, 7091), 0.3, (source, 0)).close()
