"""Chains that enter and leave in one step end up as they would block by block."""

import random

import attrs
import pytest

from kvcached.block import PAGE_BYTES
from kvcached.core.catalog import Catalog
from kvcached.core.eviction.broken import PARENT_WAIT_SECONDS
from kvcached.core.store import Store
from tests.core.test_admission import Node, digest


def one_by_one(node, monkeypatch):
    catalog = node.store.catalog
    monkeypatch.setattr(catalog, "known_positions", lambda digests: list(range(len(digests))))
    monkeypatch.setattr(node.store.policy, "streak", lambda *_: 1)
    return node


def state(node):
    store, catalog = node.store, node.store.catalog
    store.recency.settle()
    entries = {
        catalog.digest(entry): (
            catalog.tiers[entry],
            catalog.parents[entry] and catalog.digest(catalog.parents[entry]),
            sorted(map(catalog.digest, catalog.children(entry))),
            entry in store.ram_victims,
            catalog.generations[entry] % 2,
        )
        for entry in range(1, catalog.end)
        if entry in catalog.entries_of(catalog.digest(entry))
    }
    assert len(entries) == len(catalog)
    arena = store.arena
    sums = arena.used_bytes, arena.pinned_bytes, arena.slots, store.ram_blocks
    return node.held(), entries, sums, store.counters, catalog.scopes.blocks_by_model


@pytest.mark.parametrize("seed", range(20))
def test_both_ways_agree(seed, monkeypatch):
    calls = []
    for owner, name in ((Store, "add_chain"), (Catalog, "discard_tail")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=real: calls.append(f) or f(*a))
    nodes, pick = (Node(48), one_by_one(Node(48), monkeypatch)), random.Random(seed)
    heard = [], []
    for node, log in zip(nodes, heard, strict=True):
        name_of = node.store.catalog.digest
        node.store.listeners.append(
            lambda e, *tiers, log=log, f=name_of: log.append((f(e), *tiers))
        )
    chains = [[]]
    for step in range(60):
        base = pick.choice(chains[-6:])
        chain = base[: pick.randint(0, len(base))]
        skipped = pick.choice([0, len(chain)])
        chain += [f"{step}-{n}" for n in range(pick.randint(1, 12))]
        chains.append(chain)
        parent = chain[skipped - 1] if skipped else None
        on_gpu = pick.random() < 0.1 and step < 15
        for node in nodes:
            node.now += PARENT_WAIT_SECONDS  # They remember different blocks as just lost.
            if on_gpu:
                node.store.add_to_gpu(node.store.catalog.entry_at(digest(chain[-1]), 0), 0, 0)
        assert len({node.put(" ".join(chain[skipped:]), parent) for node in nodes}) == 1
        assert state(nodes[0]) == state(nodes[1])
    assert heard[0] == heard[1]
    assert len(set(calls)) == 2


def test_a_piece_that_follows_a_reserved_one_spares_their_ancestors():
    node = Node(6)
    node.put("a b")
    node.put("x y z")
    first, second = node.request("b c", "a"), node.request("d e f", "c")
    second = attrs.evolve(second, series=first.series)
    slots = node.admission.reserve(first, node.now)
    more = node.admission.reserve(second, node.now, earlier=first)
    assert node.admission.commit(first, slots, [0] * 2, node.now) == 2
    assert node.admission.commit(second, more, [0] * 3, node.now) == 3
    assert all(map(node.block, "abcdef"))


def test_a_put_drops_no_more_of_a_chain_than_it_needs():
    node = Node(16)
    node.put(" ".join("abcdefgh"), pages=2)
    assert node.put("x y z") == 3
    assert node.held() == "a b c d e f x y z"
    assert node.store.arena.free_bytes == PAGE_BYTES
