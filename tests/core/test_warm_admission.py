"""Blocks that a warm arena brings back together."""

import pytest

from kvcached import Scope
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.wire.record_columns import Record, Records

SCOPE = Scope(model="m", dtype="uint8", block_size=1)
DIGESTS = SCOPE.digests(range(8))


def recovered(*shapes):
    """Each shape is a digest's position, a first layer, a count of layers, and a slot."""
    store = Store(Limits(16 * PAGE_BYTES, gpu_blocks=0), LruPolicy)
    store.arena.claim({(slot, PAGE_BYTES) for *_, slot in shapes})
    parents = [None, *DIGESTS]
    records = [
        Record(slot, 1, 0, DIGESTS[at], layer, layers, 64, 0, 1, parents[at], SCOPE)
        for at, layer, layers, slot in shapes
    ]
    run = Admission(store).admit_warm(Records.of(records), [0.0] * len(records), 0.0)
    store.settle_in_ram(list(filter(None, run)), 0.0)
    assert store.settle(0.0) and not store.broken.bytes
    return store, run


def test_a_chain_is_whole_in_any_order():
    store, run = recovered(*((at, 0, 1, at) for at in (3, 0, 7, 5, 1, 2, 6, 4)))
    assert list(map(store.catalog.digest, store.catalog.lineage(run[2]))) == DIGESTS[::-1]


def test_a_child_finds_the_parent_within_whose_layers_it_starts():
    store, run = recovered((0, 0, 4, 0), (0, 4, 4, 1), *((at, 2, 1, at + 1) for at in range(1, 6)))
    assert store.catalog.parents[run[2]] == run[0]


@pytest.mark.parametrize("double", [(4, 0, 1, 9), (5, 0, 1, 4)], ids=["address", "slot"])
def test_of_two_records_the_first_stands(double):
    _, run = recovered(*((at, 0, 1, at) for at in range(5)), double)
    assert all(run[:5]) and not run[5]
