"""A short storm, and proof that the harness sees each kind of broken promise."""

import os
from contextlib import ExitStack, closing

import pytest

from tests.chaos.chains import LAYERS, Chain
from tests.chaos.node import Node
from tests.chaos.record import Record
from tests.chaos.storm import Storm
from tests.support import wait_until

# These tests judge bytes and leaks. On a machine that runs other suites, time says little.
PATIENT = {"deadline": 60, "pause": 0.02}


def test_a_short_storm_breaks_no_promise():
    record = Record()
    with ExitStack() as stack:
        storm = Storm(stack, record, seed=1, pause=0.2, engine=PATIENT)
        for node in storm.nodes:
            await_promises(node)
        faults = {"daemon_kills": 3, "client_kills": 9, "daemon_freezes": 1, "client_freezes": 1}
        with storm.logs_on_trouble():
            storm.round({**faults, "etcd_kills": 1})
    assert record.findings == []
    assert all(record.counts[name] for name in ("blocks_read", "commits_audited", "leak_checks"))


def await_promises(node):
    def is_owed_something():
        node.listen()
        return len(node.promises.flushed if node.kind == "cold" else node.promises.committed) > 5

    try:
        wait_until(is_owed_something, "the engines to store something")
    except TimeoutError:
        print(node.record.counts, node.record.findings, node.daemon.log, sep="\n")
        raise


@pytest.fixture
def make_node():
    with ExitStack() as stack:
        yield lambda kind, engine=PATIENT: stack.enter_context(
            closing(Node(kind, Record(), seats=1, engine=engine))
        )


def notices(node, kind, harm=lambda: None):
    return wait_until(lambda: harm() or node.listen() or kind in node.record.kinds, kind)


def test_wrong_bytes_are_noticed(make_node):
    node = make_node("warm-only")

    def damage_every_page():
        with node.arena.open("r+b") as arena:
            for offset in range(100, os.fstat(arena.fileno()).st_size, 4096):
                os.pwrite(arena.fileno(), b"!", offset)

    assert notices(node, "wrong bytes", damage_every_page)


def test_a_lost_flush_is_noticed(make_node):
    node = make_node("cold")
    await_promises(node)
    with node.at_rest():
        owed = node.promises.flushed
        node.cache.put(*(chain := Chain.named("flushed", 0)), chain.blocks(), LAYERS)
        node.cache.flush()
        node.promises.hear("flushed", "flushed", positions=[0])
        (file,) = node.daemon.ssd_dir.glob(f"{chain.digests[0].hex()[:16]}*")
        node.restart(meanwhile=file.unlink)
    assert node.record.findings == [f"lost flush: 1 of {len(owed) + 1} blocks"]


def test_lost_commits_are_noticed(make_node):
    node = make_node("warm-only")
    await_promises(node)
    with node.at_rest():
        node.restart(meanwhile=node.arena.unlink)
    assert node.record.kinds == {"lost commit"}


def test_leaks_are_noticed(make_node):
    node = make_node("warm")
    chain = Chain.named("leaked", 0)
    with node.at_rest(), ExitStack() as kept:
        node.check_leaks()
        assert node.record.findings == []
        node.cache.put(*chain, chain.blocks(), LAYERS)
        for _ in range(12):
            kept.enter_context(node.daemon.client(timeout=60).view(chain.digests))
        (node.daemon.ssd_dir / "stray").touch()
        node.check_leaks(patience=0)
    for leak in ("pinned_bytes", "ram_used_bytes", "sessions", "stray", "ledger", "descriptors"):
        assert leak in " ".join(node.record.findings)


def test_a_call_that_outlasts_its_deadline_is_noticed(make_node):
    node = make_node("cold", {"timeout": 60, "deadline": 0.5, "pause": 0.02})
    await_promises(node)
    node.daemon.freeze()
    assert notices(node, "hang")
    node.daemon.thaw()
    assert notices(node, "late call")
