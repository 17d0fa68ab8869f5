"""Real daemons and a real etcd, each on a host of its own, with mTLS."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcached.transports.pki import init_pki
from tests.cluster.etcd_server import EtcdServer
from tests.cluster.helpers import PATIENT_MS, chain, join, meet
from tests.support import netns, wait_until


def read_until_whole(cache, data):
    """On a bad network any read may miss, but none may be wrong."""

    def is_whole():
        blocks = cache.get(data.digests)
        assert all(got in (None, stored) for got, stored in zip(blocks, data.blocks, strict=True))
        return None not in blocks

    wait_until(is_whole, "a whole read")


@pytest.fixture
def network():
    if reason := netns.unavailable(netns.ShapedNetwork):
        pytest.skip(reason)
    with netns.ShapedNetwork(4) as made:
        yield made


@pytest.mark.parametrize("transport", ["quic", "tcp"])
def test_a_cluster_outlasts_loss_delay_partitions_and_etcd(
    network, make_daemon, tmp_path, transport
):
    init_pki(tmp_path)
    files = {"ca_file": "ca.crt", "cert_file": "leaf.crt", "key_file": "leaf.key"}
    security = {"require_mtls": True, **{key: tmp_path / name for key, name in files.items()}}
    *hosts, etcd_host = network
    with EtcdServer(host=etcd_host.address, prefix=etcd_host.command()) as etcd:
        daemons = []
        for host in hosts:
            # One host name, one certificate, one port and no node_id: only the address differs.
            daemon = make_daemon(
                start=False,
                transport=transport,
                quic_listen="0.0.0.0:7091",
                peer_timeout_ms=1000,
                cluster={"etcd_endpoints": [etcd.url]},
                security=security,
            )
            daemon.command = host.command(*daemon.command)
            daemons.append(daemon.start(wait=False))
        a, b, c = caches = meet(daemons)
        assert [cache.stats().node_id for cache in caches] == [f"{h.address}:7091" for h in hosts]

        network.shape(delay_ms=10, loss_percent=3)
        lossy = chain("lossy").put(a)
        read_until_whole(b, lossy)
        network.shape()

        # Nothing from here on needs etcd.
        network.cut(etcd_host)
        only_on_a, on_both = chain("only on a").put(a), chain("both").put(a).put(b)
        only_on_a.seen_by(c)
        network.cut(hosts[0])
        assert c.get(only_on_a.digests) == [None] * 8
        read_until_whole(c, on_both)
        wait_until(lambda: c.stats().silent_peers and not c.match(only_on_a.digests), "silence")
        meanwhile = chain("meanwhile").put(a)
        a.clear(model="only on a")
        network.heal(hosts[0])
        read_until_whole(c, meanwhile)
        wait_until(lambda: c.match(only_on_a.digests) == 0, "the removals to arrive")

        etcd.wipe()
        network.heal(etcd_host)
        with etcd_host.entered():
            wait_until(lambda: len(etcd.contents()) == 3, "the nodes to register again")
            assert daemons[0].stop() == 0
            wait_until(lambda: len(etcd.contents()) == 2, "the stopped node's key to go")
        wait_until(lambda: f"{hosts[0].address}:7091 has left" in daemons[1].log)


def test_with_etcd_on_its_own_host_a_node_still_advertises_an_outer_address(network, make_daemon):
    host = network.hosts[0]
    with host.entered(), EtcdServer() as etcd:
        cluster = {"etcd_endpoints": [etcd.url]}
        found = make_daemon(quic_listen="0.0.0.0:7091", cluster=cluster)
        told = make_daemon(
            quic_listen="0.0.0.0:7092", quic_advertise="localhost:7092", cluster=cluster
        )
        meet([found, told])
        endpoints = {key.rpartition("/")[2] for key in etcd.contents()}
        assert endpoints == {f"{host.address}:7091", "localhost:7092"}


def test_a_frozen_holder_is_a_miss_or_a_read_from_another(make_daemon):
    daemons = [make_daemon(start=False, peer_timeout_ms=1000) for _ in range(3)]
    a, b, c = join(daemons)
    only_on_a, on_both = chain("only on a").put(a), chain("both").put(a).put(b)
    only_on_a.seen_by(c)
    daemons[0].freeze()
    assert c.get(only_on_a.digests) == [None] * 8
    read_until_whole(c, on_both)
    daemons[0].thaw()
    read_until_whole(c, only_on_a)


@pytest.mark.parametrize("transport", ["quic", "tcp"])
def test_a_fetch_that_is_paused_while_its_holder_churns_keeps_its_bytes(make_daemon, transport):
    common = {"transport": transport, "peer_timeout_ms": PATIENT_MS, "ssd_gib": 0, "start": False}
    daemons = [make_daemon(ram_gib=1 / 16, **common), make_daemon(**common)]
    holder, reader = join(daemons)
    filler = chain("filler", count=64, size=1 << 20)
    with ThreadPoolExecutor(1) as thread:
        for turn, delay in enumerate([0.001, 0.003, 0.01, 0.03]):
            data = chain(f"paused {turn}", count=12, size=1 << 20).put(holder).seen_by(reader)
            read = thread.submit(reader.get, data.digests)
            time.sleep(delay)
            daemons[1].freeze()
            holder.clear()
            holder.put(filler.scope, filler.digests, filler.blocks)
            daemons[1].thaw()
            for got, stored in zip(read.result(), data.blocks, strict=True):
                assert got in (None, stored)
            holder.clear()
    # The checksum would hide a slot that was reused too soon, so it must not have been needed.
    assert reader.stats().checksum_failures == 0
    wait_until(lambda: holder.stats().ram_used_bytes == 0, "the holder's pins to end")
