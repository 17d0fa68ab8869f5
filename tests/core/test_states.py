"""Illegal moves raise before anything is counted, and a removal invalidates tokens."""

import attrs
import pytest

from kvcached.core.states import DiskMove, IllegalMove
from tests.core.test_admission import Node


def stored(count):
    node, names = Node(128, ssd_bytes=1 << 20), [f"b{number}" for number in range(count)]
    node.put(" ".join(names))
    return node, node.store, [node.block(name) for name in reversed(names)]


def save(store, run):
    store.add_to_ssd(run, run, 1)


def retain(store, run):
    save(store, run)
    store.retain(run, 1)


def nothing(store, run):
    pass


ILLEGAL = {
    "removing a copy that the SSD lacks": (nothing, lambda s, run: s.remove_from_ssd(run, 1)),
    "loading what RAM holds": (save, lambda s, run: s.begin_load(run)),
    "listing a copy twice": (save, save),
    "evicting a retained copy": (retain, lambda s, run: s.remove_from_ssd(run, 1, DiskMove.EVICT)),
    "evicting during a write": (
        lambda s, run: s.begin_save(run, 1),
        lambda s, run: s.evict(run, 1),
    ),
    "ending no write": (nothing, lambda s, run: s.end_write(run, (), 1)),
    "giving a slot two owners": (
        nothing,
        lambda s, run: s.arena.bind([s.catalog.pages[block] for block in run], run),
    ),
}


@pytest.mark.parametrize("count", [1, 64])
@pytest.mark.parametrize("case", ILLEGAL)
def test_an_illegal_move_raises(case, count):
    _, store, run = stored(count)
    prepare, move = ILLEGAL[case]
    prepare(store, run)
    before = store.ram_blocks, store.ssd_blocks, store.ssd_bytes, attrs.evolve(store.counters)
    with pytest.raises(IllegalMove):
        move(store, run)
    assert (store.ram_blocks, store.ssd_blocks, store.ssd_bytes, store.counters) == before


@pytest.mark.parametrize("count", [1, 64])
def test_a_token_outlasts_a_change_of_tier_but_not_a_removal(count):
    node, store, run = stored(count)
    tokens = [store.catalog.tokens[block] for block in run]
    save(store, run)
    store.evict(run, 1)
    store.begin_load(run)
    assert list(map(store.catalog.resolve, tokens)) == run
    store.remove(run, 1)
    assert not any(map(store.catalog.resolve, tokens))
    node.put(" ".join(f"b{number}" for number in range(count)))
    assert {node.block(f"b{number}") for number in range(count)} == set(run)
    assert not any(map(store.catalog.resolve, tokens))
