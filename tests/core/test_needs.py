"""Blocks that follow their parent without needing it."""

import pytest

from kvcached import Scope
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission
from kvcached.core.store import Limits, Store
from kvcached.policies.learned import LearnedPolicy
from tests.core import test_admission
from tests.core.test_admission import Node, digest


@pytest.fixture(autouse=True)
def recurrent_states(monkeypatch):
    scope = Scope(model="m", dtype="d", block_size=1, needs="none")
    monkeypatch.setattr(test_admission, "SCOPE", scope)


@pytest.mark.parametrize("names", ["a1 a2", "a0 a1 a3 a4 a2"], ids=["singly", "as a chain"])
def test_the_block_in_use_outlives_those_that_it_follows(names):
    count = len(names.split())
    node = Node(count + 1)
    node.put(names)
    node.put("b")
    node.use("a2")
    for number in range(count - 1):
        node.put(f"c{number}")
    assert node.held().startswith("a2 b c0")
    assert node.store.catalog.meta(node.block("a2")).parent == digest(names.split()[-2])


def test_an_absent_parent_breaks_no_chain():
    node = Node(2)
    node.put("old")
    node.put("a2", parent="a1")
    assert node.put("b2", parent="b1") == 1
    assert node.held() == "a2 b2"


def test_the_learned_policy_can_give_up_every_one():
    node = Node(8)
    node.store = Store(Limits(8 * PAGE_BYTES), LearnedPolicy)
    node.admission = Admission(node.store)
    for chain in range(40):
        assert node.put(" ".join(f"{chain}-{n}" for n in range(5))) == 5
        node.use(f"{chain}-2")
    assert node.put("large", pages=8) == 1
    assert len(node.store.catalog) == 1
