import pytest
import trio

from kvcached.transports import quic
from kvcached.transports.rdma import acceptor
from kvcached.transports.rdma.device import VerbsError
from kvcached.transports.rdma.pair import Pair
from tests.rdma.nodes import KIB, MIB, after_call, start_node, until


def break_pair(pair):
    verbs = pair.device.verbs
    pair._pair.modify(verbs.QPAttr(qp_state=verbs.IBV_QPS_ERR), verbs.IBV_QP_STATE)


async def settled(*nodes):
    await until(lambda: not any(node.host.lent or node.host.reserved for node in nodes))
    await until(lambda: all(node.count("regions") == 1 + node.count("pairs") for node in nodes))
    for node in nodes:
        assert node.count("windows") == 0
        node.host.check_leases()


@pytest.mark.parametrize("pushing", [False, True])
async def test_cancelling_stops_the_nic_before_leases_end(near, far, monkeypatch, pushing):
    block, later = far.host.add(1, 12 * MIB), far.host.add(2, 64 * KIB)
    with trio.CancelScope() as scope:
        after_call(monkeypatch, "read", 12, lambda _: scope.cancel())
        await (far.transport.push(near.endpoint, [block]) if pushing else near.fetch(far, [block]))
    assert scope.cancelled_caught
    caller = far if pushing else near
    assert (caller.count("pairs"), caller.count("regions"), caller.host.reserved) == (0, 1, {})

    await near.fetch(far, [later])
    await settled(near, far)
    assert near.holds([later])
    assert near.count("fallbacks") == 0


async def test_a_pair_in_error_falls_back_and_is_rebuilt(near, far, monkeypatch):
    first, cut, later = (far.host.add(seed, 64 * KIB) for seed in range(3))
    commit = near.host.commit
    pairs = []
    after_call(monkeypatch, "read", 1, pairs.append)

    async def commit_then_break(lease):
        if lease.meta == first.meta:
            break_pair(pairs[0])
        return await commit(lease)

    near.host.commit = commit_then_break
    monkeypatch.setattr("kvcached.wire.rdma.FETCH_ADDRESSES", 1)
    await near.fetch(far, [first, cut])
    assert near.holds([first, cut])
    assert near.count("bytes_received") == 64 * KIB
    assert near.count("pair_failures") == near.count("fallbacks") == 1

    await until(lambda: near.transport._dialers[0]._peers[far.endpoint].rebuilding is None)
    await near.fetch(far, [later])
    assert near.holds([later])
    assert near.count("bytes_received") == 128 * KIB
    await until(lambda: far.count("pairs") == 1)
    await settled(near, far)


async def test_a_push_that_cannot_lend_goes_by_quic(near, far, monkeypatch):
    def refuse(*_):
        raise VerbsError("out of windows")

    monkeypatch.setattr(Pair, "lend", refuse)
    blocks = [far.host.add(seed, 8 * KIB) for seed in range(3)]
    assert await far.transport.push(near.endpoint, blocks) == [True] * 3
    assert near.holds(blocks)
    assert (far.count("fallbacks"), far.count("bytes_sent")) == (1, 0)


async def test_nodes_with_and_without_rdma_work_together(nursery, near):
    plain = await start_node(nursery, create=quic.create)
    ours = [near.host.add(seed, 8 * KIB) for seed in range(3)]
    theirs = [plain.host.add(seed, 8 * KIB) for seed in range(3, 5)]
    await near.fetch(plain, theirs[:1])
    await plain.fetch(near, ours[:1])
    assert await near.transport.push(plain.endpoint, ours[1:]) == [True, True]
    assert await plain.transport.push(near.endpoint, theirs[1:]) == [True]
    assert near.holds(theirs) and plain.holds(ours)
    assert near.count("fallbacks") == 2
    assert near.count("bytes_sent") == near.count("bytes_received") == 0


async def test_a_peer_with_no_pair_to_spare_is_served_by_quic(near, far, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_PAIRS", 0)
    block = far.host.add(1, 8 * KIB)
    await near.fetch(far, [block])
    assert near.holds([block])
    assert (near.count("fallbacks"), far.count("pairs")) == (1, 0)
