"""Release 0.3.1 cuts a block into its layers. They must not keep the real block out."""

import attrs
import pytest

from kvcached import InvalidRequest, Scope
from kvcached.address import Address
from kvcached.block import PAGE_BYTES, UNKNOWN_SCOPE, BlockMeta, checksum
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.services.tiers.peers.receiver import Outcome, Receiver
from kvcached.wire.selector import EVERYTHING, Selector

DIGEST = bytes(range(32))
SCOPE = Scope(model="m", dtype="d", block_size=1)
WHOLE = BlockMeta(Address(DIGEST), 4, 400, checksum(bytes(400)), None, SCOPE, 1)


def layer(number, scope=UNKNOWN_SCOPE):
    return BlockMeta(Address(DIGEST, number), 1, 100, checksum(bytes(100)), None, scope, 1)


class Node:
    def __init__(self):
        self.store = Store(Limits(16 * PAGE_BYTES, gpu_blocks=1), LruPolicy)
        self.admission = Admission(self.store)
        self.receiver = Receiver(self.store, self.admission)

    async def receive(self, meta):
        lease = self.receiver.reserve(meta)
        return lease if isinstance(lease, Outcome) else await self.receiver.commit(lease)

    def held(self, number):
        return self.store.catalog.meta(self.store.catalog.find(DIGEST, number))


async def test_a_put_replaces_the_layers_that_it_covers():
    node, put = Node(), Put.of(WHOLE)
    for number in (0, 2, 4):
        assert await node.receive(layer(number)) is Outcome.STORED
    slots = node.admission.reserve(put, 0)
    assert await node.receive(layer(1)) is Outcome.STORED  # while the client copies
    assert node.admission.commit(put, slots, [WHOLE.checksum], 0) == 1
    assert [node.held(number) for number in range(5)] == [WHOLE] * 4 + [layer(4)]
    assert node.store.arena.slots == 2


async def test_a_block_from_a_peer_replaces_them_and_is_not_replaced_in_turn():
    node = Node()
    await node.receive(layer(1))
    assert await node.receive(attrs.evolve(layer(1), size=50)) is Outcome.CONFLICT
    assert await node.receive(WHOLE) is Outcome.STORED
    assert await node.receive(layer(1)) is Outcome.CONFLICT
    assert node.held(1) == WHOLE


async def test_a_real_layer_is_still_in_the_way():
    node = Node()
    await node.receive(layer(1, SCOPE))
    with pytest.raises(InvalidRequest, match="blocks are immutable"):
        node.admission.reserve(Put.of(WHOLE), 0)


@pytest.mark.parametrize("selector", [EVERYTHING, Selector("another model")])
async def test_any_clear_covers_them(selector):
    node = Node()
    node.store.marks.add(selector, 1)
    assert await node.receive(layer(0)) is Outcome.CLEARED
    assert await node.receive(attrs.evolve(layer(0), first_put_ns=2)) is Outcome.STORED
