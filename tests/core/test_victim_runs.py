"""A long run enters and leaves the victims by another path than a short one."""

from hypothesis import given
from hypothesis import strategies as st

from kvcached import Scope
from kvcached.abc import Tier
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.eviction.victims import Victims
from kvcached.core.flat import integers
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy

COUNT = 160
BLOCKS = range(1, COUNT + 1)
DIGESTS = Scope(model="m", dtype="uint8", block_size=1).digests(BLOCKS)


class Offers:
    def __init__(self):
        self.leaves = set()

    def offer(self, tier, block, now):
        assert block not in self.leaves
        self.leaves.add(block)

    def withdraw(self, tier, block):
        self.leaves.remove(block)


@given(st.randoms(use_true_random=True), st.lists(st.sampled_from([3, 100]), max_size=8))
def test_the_leaves_are_offered_and_the_broken_go_first(dice, lengths):
    store = Store(Limits(256 * PAGE_BYTES, gpu_blocks=0), LruPolicy)
    catalog, policy, is_broken = store.catalog, Offers(), integers("B", COUNT + 1)
    for block, digest in zip(BLOCKS, DIGESTS, strict=True):
        assert catalog.entry_at(digest, 0) == block
        catalog.needs[block] = dice.choice([block - 1, dice.randrange(block)])
        is_broken[block] = dice.random() < 0.1
    victims, held = Victims(Tier.RAM, catalog, policy, is_broken, store.tenants, padded), set()
    for length in lengths:
        run = dice.sample(BLOCKS, length)
        if len(held) < COUNT / 2:
            victims.add([block for block in run if block not in held], 0.0)
            held.update(run)
        else:
            victims.discard(run, 0.0)
            held.difference_update(run)
        assert {block for block in BLOCKS if block in victims} == held
        assert policy.leaves == held - {catalog.needs[block] for block in held}
        assert set(victims._broken) == {block for block in held if is_broken[block]}
