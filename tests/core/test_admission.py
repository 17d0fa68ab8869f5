"""The rules by which a put finds room, on the bare store."""

import random

import attrs
import pytest

from kvcached import InvalidRequest, Scope
from kvcached.abc import Use
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission, Put
from kvcached.core.eviction.broken import PARENT_WAIT_SECONDS
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.wire.local import HELD
from kvcached.wire.selector import Selector
from kvcached.wire.table import IN_RAM

SCOPE = Scope(model="m", dtype="d", block_size=1)


def digest(name):
    return name.encode().ljust(32, b".")


class Node:
    def __init__(self, pages, **limits):
        self.store = Store(Limits(pages * PAGE_BYTES, gpu_blocks=16, **limits), LruPolicy)
        self.admission = Admission(self.store)
        self.now = 0

    def request(self, names, parent=None, pages=1, **shape):
        digests, stamp = [digest(name) for name in names.split()], self.store.marks.stamp(0)
        sizes = [pages * PAGE_BYTES] * len(digests)
        return Put(SCOPE, digests, sizes, stamp, parent=parent and digest(parent), **shape)

    def put(self, names, parent=None, pages=1, **shape):
        self.now += 1
        put = self.request(names, parent, pages, **shape)
        slots = self.admission.reserve(put, self.now)
        for name, slot in zip(put.digests, slots, strict=False):
            if slot != HELD:
                self.store.arena.view(slot)[:] = name * (pages * PAGE_BYTES // 32)
        return self.admission.commit(put, slots, [0] * len(slots), self.now)

    def block(self, name):
        return self.store.catalog.find(digest(name), 0)

    def use(self, name):
        self.now += 1
        self.store.record_use(Use.GET, [self.block(name)], 0, self.now)

    def held(self):
        catalog, names = self.store.catalog, []
        for block in range(1, catalog.end):
            if catalog.tiers[block] & IN_RAM:
                name = catalog.digest(block)
                data = self.store.arena.view(catalog.pages[block])
                assert data == name * (len(data) // 32)
                names.append(name.rstrip(b".").decode())
        return " ".join(sorted(names))


def pin(node, name):
    node.store.arena.pin(slot := node.store.catalog.pages[node.block(name)])
    return slot


def test_the_coldest_leaf_goes_first():
    node = Node(4)
    node.put("a1 a2")
    node.put("b1 b2")
    node.put("c1")
    assert node.held() == "a1 b1 b2 c1"
    assert node.store.counters.dropped == 1


def test_using_a_block_warms_its_ancestors():
    node = Node(3)
    node.put("a1 a2")
    node.put("b1")
    node.use("a2")
    node.store.recency.settle()
    node.store.remove([node.block("a2")], node.now)
    node.put("c1 c2")
    assert node.held() == "a1 c1 c2"


def test_a_broken_chain_goes_before_colder_blocks():
    node = Node(4)
    node.put("a1 a2")
    node.put("b2 b3", parent="b1")
    node.now += PARENT_WAIT_SECONDS
    node.put("c1 c2")
    assert node.held() == "a1 a2 c1 c2"


@pytest.mark.parametrize("holder", ["a later put", "a peer"])
def test_a_chain_is_not_broken_if_its_parent_is_held(holder):
    node = Node(3)
    node.put("a1")
    node.put("b2", parent="b1")
    if holder == "a peer":
        node.store.peer_holds = lambda address: address.digest == digest("b1")
        node.put("x1")
    else:
        node.put("b1")
    node.now += PARENT_WAIT_SECONDS
    node.put("c1")
    assert node.block("b2")
    assert not node.block("a1")


def test_a_put_with_a_broken_chain_drops_only_broken_chains():
    node = Node(3)
    node.put("a1 a2")
    node.put("b2", parent="b1")
    node.now += PARENT_WAIT_SECONDS
    assert node.put("b3 b4", parent="b2") == 0
    assert node.put("c1", pages=3, parent="b2") == 0
    assert node.put("c2 c3", parent="c1") == 1
    assert node.held() == "a1 a2 c2"


def test_the_pieces_of_a_prompt_may_come_in_any_order():
    node = Node(6)
    node.put("x1 x2 x3 x4 x5 x6")
    assert [node.put("a5 a6", "a4"), node.put("a1 a2"), node.put("a3 a4", "a2")] == [2, 2, 2]
    assert node.held() == "a1 a2 a3 a4 a5 a6"


def test_a_piece_whose_parent_was_just_dropped_drops_nothing():
    node = Node(4)
    node.put("a1 a2")
    node.put("b1 b2 b3 b4")
    assert node.put("a3 a4", parent="a2") == 0
    assert node.held() == "b1 b2 b3 b4"


def test_a_put_spares_its_own_ancestors_and_stores_fewer():
    node = Node(4)
    node.put("a1 a2")
    node.put("b1")
    assert node.put("a3 a4 a5", parent="a2") == 2
    assert node.held() == "a1 a2 a3 a4"


def test_room_comes_first_from_blocks_that_the_ssd_has():
    node = Node(2, ssd_bytes=1 << 20)
    node.put("cold")
    node.put("saved")
    node.store.add_to_ssd([node.block("saved")], [0], node.now)
    node.put("new")
    assert node.block("cold")
    assert node.store.counters.dropped == 0


def test_no_hole_is_cut_above_a_pinned_leaf():
    node = Node(4)
    node.put("a1 a2 a3")
    node.put("x1")
    slot = pin(node, "a3")
    assert node.put("big", pages=2) == 0
    assert node.held() == "a1 a2 a3 x1"
    assert node.put("b1 b2 b3") == 1
    assert node.held() == "a1 a2 a3 b1"
    node.store.arena.unpin(slot)
    assert node.put("b2 b3", parent="b1") == 2


def test_a_put_that_fits_in_one_stretch_only_drops_just_its_own_size():
    node, names = Node(256), [f"s{number}" for number in range(256)]
    for name in names:
        node.put(name)
    for name in names[:216:12]:
        pin(node, name)
    assert node.put("big", pages=32) == 1
    assert node.store.counters.dropped == 32
    assert len(node.held().split()) == 225


def test_a_put_that_cannot_fit_beside_the_pins_drops_nothing():
    node = Node(4)
    node.put("a1 a2")
    pin(node, "a1")
    assert node.put("big", pages=4) == 0
    assert node.held() == "a1 a2"


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_put_that_cannot_fit_between_the_pins_evicts_nothing(is_saved):
    node, names = Node(64, ssd_bytes=1 << 20), [f"s{number}" for number in range(64)]
    for name in names:
        node.put(name)
    if is_saved:
        node.store.add_to_ssd(list(map(node.block, names)), range(64), node.now)
    for name in names[::8]:
        pin(node, name)
    assert node.put("big", pages=8) == 0
    assert node.store.counters.ram_evictions == 0
    assert node.put("fits", pages=7) == 1


def test_a_cycle_does_no_harm():
    node = Node(3)
    node.put("a b", parent="c")
    node.put("c", parent="b")
    node.use("b")
    node.store.remove([node.block("a")], node.now)
    assert node.put("self", parent="self") == 1
    assert node.put("x y z") == 3
    assert len(node.store.catalog) == 3


def test_room_moves_between_sizes_without_dropping_more_than_it_takes():
    node, names = Node(256), [f"s{number}" for number in range(256)]
    for name in names:
        node.put(name)
    random.Random(1).shuffle(names)
    for name in names:
        node.use(name)
    for number in range(4):
        assert node.put(f"big{number}", pages=32) == 1
    assert node.held().split() == sorted(["big0", "big1", "big2", "big3", *names[128:]])


@pytest.mark.parametrize(
    "shape", [{"pages": 2, "layers": 4}, {"layers": 2}, {"layer": 3, "layers": 4}]
)
def test_a_different_shape_for_held_layers_is_refused(shape):
    node = Node(8)
    node.put("a", layers=4)
    with pytest.raises(InvalidRequest, match="already holds layers 0 to 3"):
        node.put("new a", **shape)
    assert node.held() == "a"
    assert node.put("a", layer=4, layers=4) == 1


def test_of_two_racing_puts_the_first_commit_wins():
    node = Node(4)
    same, other = node.request("a"), node.request("a", pages=2)
    slots = [node.admission.reserve(put, 0) for put in (same, other)]
    node.put("a")
    assert node.admission.commit(same, slots[0], [0], 1) == 1
    with pytest.raises(InvalidRequest):
        node.admission.commit(other, slots[1], [0], 1)
    assert node.held() == "a"
    assert node.store.arena.used_bytes == PAGE_BYTES


def test_a_parent_that_is_only_reserved_is_no_hole():
    node = Node(4)
    for name in "wxyz":
        node.put(name)
    earlier = None
    for name in "abcd":
        put = node.request(name)
        if earlier:
            put = attrs.evolve(put, parent=earlier.digests[-1], series=earlier.series)
        assert len(node.admission.reserve(put, 1, earlier=earlier)) == 1
        earlier = put


def test_a_mark_refuses_a_put_in_flight_even_if_the_clock_goes_back():
    node = Node(4)
    marks = node.store.marks
    marks.observe(10**18)
    put = node.request("old")
    slots = node.admission.reserve(put, 0)
    marks.add(Selector("m"), marks.stamp(5))
    assert node.admission.commit(put, slots, [0], 1) == 0
    assert node.put("new") == 1
    assert node.held() == "new"


def test_ancestors_are_warmed_in_bounded_steps_and_none_expires_meanwhile():
    node = Node(6000, ssd_bytes=6000 * PAGE_BYTES, ssd_ttl_seconds=10)
    node.put(" ".join(map(str, range(6000))))
    recency, first = node.store.recency, node.block("0")
    node.store.add_to_ssd([first], [0], node.now)
    node.now += 100
    node.use("5999")
    assert recency.take_expired(node.now, 10) == []
    assert node.store.catalog.touches[first] == 1
    assert recency.settle()
    assert node.store.catalog.touches[first] == node.now
    assert recency.take_expired(node.now, 10) == []
    assert recency.take_expired(node.now + 10, 10) == [first]
