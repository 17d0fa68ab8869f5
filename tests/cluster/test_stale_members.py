"""Real daemons whose etcd, or whose list of holders, no longer tells the truth."""

import shutil
import time

import pytest

from tests.cluster.etcd_server import EtcdServer
from tests.cluster.helpers import PATIENT_MS, chain, meet
from tests.support import wait_until


@pytest.fixture
def etcd():
    with EtcdServer() as server:
        yield server


@pytest.fixture
def member(make_daemon, etcd):
    def make(node_id, **settings):
        cluster = {"etcd_endpoints": [etcd.url], "node_id": node_id}
        daemon = make_daemon(start=False, peer_timeout_ms=PATIENT_MS, cluster=cluster, **settings)
        return daemon.start(wait=False)

    return make


def registered(etcd):
    return sorted(key.split("/")[-2] for key in etcd.contents())


def arrives(data, cache):
    wait_until(lambda: cache.get(data.digests) == data.blocks, "a read from the peer")


@pytest.mark.parametrize("transport", ["quic", "tcp"])
def test_a_killed_holder_is_a_miss_and_its_address_may_pass_to_another_node(member, transport):
    holder, reader = member("a", transport=transport), member("b", transport=transport)
    a, b = meet([holder, reader])
    lost = chain("lost").put(a).seen_by(b)
    holder.kill()
    started = time.monotonic()
    assert b.get(lost.digests) == [None] * 8
    # aioquic learns of a closed port only by waiting.
    assert b.stats().transport == "aioquic" or time.monotonic() - started < PATIENT_MS / 2000

    heir = member("c", transport=transport, quic_listen=holder.quic_listen)
    heir.wait_ready()
    c = heir.client(timeout=60)
    arrives(chain("heir").put(c), b)
    arrives(chain("to the heir").put(b), c)
    assert (b.match(lost.digests), b.get(lost.digests)) == (0, [None] * 8)
    assert b.stats().peers == 1


def test_reads_go_on_while_etcd_is_frozen_and_nodes_meet_once_it_thaws(member, etcd):
    daemons = [member("a"), member("b")]
    a, b = meet(daemons)
    etcd.freeze()
    late = member("c")
    late.wait_ready()
    wait_until(lambda: all("etcd at" in d.log and "failed" in d.log for d in [*daemons, late]))
    arrives(chain("frozen").put(a), b)
    data = chain("late").put(late.client(timeout=60))
    etcd.thaw()
    arrives(data, a)


def test_nodes_mend_an_etcd_that_was_restored_from_an_old_copy(member, etcd):
    first, gone = member("a"), member("gone")
    a, _ = meet([first, gone])
    etcd.kill()
    shutil.copytree(etcd.folder / "data", etcd.folder / "copy")
    etcd.start()
    gone.stop()
    _, b = meet([first, member("b")])
    etcd.kill()
    shutil.rmtree(etcd.folder / "data")
    (etcd.folder / "copy").rename(etcd.folder / "data")
    etcd.start()
    arrives(chain("restored").put(a), b)
    wait_until(lambda: registered(etcd) == ["a", "b"], "the old lease to end and b to register")
