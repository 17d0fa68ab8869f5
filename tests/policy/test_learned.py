"""What the learned policy gains, and that it sees through the way reports arrive."""

import math
import random
from collections import deque

import attrs
import pytest

from bench import workloads
from bench.replay import daemon_settings, play
from kvcached.abc import Tier, Use
from kvcached.address import Scope
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Limits, Store
from kvcached.policies.learned import LearnedPolicy, history, learner
from kvcached.policies.learned.clock import Clock, Wait
from kvcached.policies.lru import LruPolicy
from kvcached.simulator.replay import Cache, replay
from kvcached.testing import check_policy
from tests.support import Daemon

CHAT = workloads.chat(1200)
BLOCKS = 900
SCOPE = Scope(model="m", dtype="", block_size=16)


def hits(trace, policy, blocks=BLOCKS):
    return replay(trace, policy, Cache.of_blocks(blocks)).ratio


@pytest.fixture(scope="module")
def learned_on_chat():
    ratio = hits(CHAT, LearnedPolicy)
    assert ratio > hits(CHAT, LruPolicy) + 0.08
    return ratio


def test_it_conforms():
    check_policy(LearnedPolicy)


@pytest.mark.parametrize(
    ("shape", "least_gain"), [("scan", 0.05), ("loop", 0.5), ("zipf", 0.03), ("recency", -0.01)]
)
def test_other_traffic(shape, least_gain):
    trace = workloads.SHAPES[shape](1000, 240)
    assert hits(trace, LearnedPolicy, 240) >= hits(trace, LruPolicy, 240) + least_gain


@pytest.mark.parametrize("factor", [0, 1e-3, 1e4])
def test_any_time_scale_will_do(learned_on_chat, factor):
    requests = [request._replace(seconds=request.seconds * factor) for request in CHAT.requests]
    scaled = attrs.evolve(CHAT, requests=requests)
    assert hits(scaled, LearnedPolicy) == pytest.approx(learned_on_chat, abs=0.02)


def test_it_unlearns(learned_on_chat):
    opposite = workloads.chat(2400, short_returns=False)
    both = workloads.joined(CHAT, opposite)
    earlier = learned_on_chat * CHAT.total_blocks
    later = (hits(both, LearnedPolicy) * both.total_blocks - earlier) / opposite.total_blocks
    assert later > hits(opposite, LruPolicy) + 0.05


def serve_in_pieces(store, trace, engines, sizes=(PAGE_BYTES,)):
    """Several engines at once, each getting and putting three blocks at a time."""
    admission, found = Admission(store), 0

    def steps(request):
        nonlocal found
        digests = [SCOPE.key_digest(f"{number}") for number in request.blocks]

        def held():
            blocks = [store.catalog.find(digest, 0) for digest in digests] + [0]
            return blocks[: blocks.index(0)]

        store.record_use(Use.MATCH, held(), len(digests) - len(held()), now)
        count = len(held())
        for start in range(0, count, 3):
            store.record_use(Use.GET, held()[start : start + 3], 0, now)
            yield
        count = min(count, len(held()))
        found += count
        for start in range(count, len(digests), 3):
            piece, parent = digests[start : start + 3], digests[start - 1] if start else None
            put = Put(
                SCOPE,
                piece,
                [sizes[n % len(sizes)] for n in request.blocks[start : start + 3]],
                0,
                parent=parent,
            )
            slots = admission.reserve(put, now)
            admission.commit(put, slots, [0] * len(slots), now)
            yield

    waiting, running, rng = deque(trace.requests), [], random.Random(0)
    while waiting or running:
        while waiting and len(running) < engines:
            now = waiting[0].seconds
            running.append(steps(waiting.popleft()))
        engine = rng.choice(running)
        if next(engine, "done") == "done":
            running.remove(engine)
    return found / trace.total_blocks


def test_interleaved_pieces_teach_as_much_as_whole_requests(learned_on_chat):
    store = Store(Limits(BLOCKS * PAGE_BYTES), LearnedPolicy)
    assert serve_in_pieces(store, CHAT, engines=4) == pytest.approx(learned_on_chat, abs=0.025)


def test_mixed_block_sizes():
    def ratio(policy):
        store = Store(Limits(2 * BLOCKS * PAGE_BYTES), policy)
        return serve_in_pieces(store, CHAT, 2, sizes=(100, 2 * PAGE_BYTES, 3 * PAGE_BYTES))

    assert ratio(LearnedPolicy) > ratio(LruPolicy) + 0.05


@pytest.mark.parametrize(("segments", "ghosts"), [(40, 10**6), (10**6, 300)])
def test_its_memory_is_bounded(monkeypatch, segments, ghosts):
    monkeypatch.setattr(history, "MAX_SEGMENTS", segments)
    monkeypatch.setattr(history, "MAX_GHOSTS", ghosts)
    made = []

    def factory(settings):
        made.append(LearnedPolicy(settings))
        return made[0]

    trace = workloads.zipf(600, 240)
    assert hits(trace, factory, 240) > hits(trace, LruPolicy, 240) - 0.01
    kept = made[0]._history.segments.values()
    assert len(kept) <= segments
    assert sum(len(segment.blocks) for segment in kept) <= 240 + 8 + ghosts


def test_it_keeps_learning_when_its_record_wraps_around(monkeypatch, learned_on_chat):
    monkeypatch.setattr(history, "MAX_SEGMENTS", 800)
    monkeypatch.setattr(learner, "INTERVALS", 1800)
    assert hits(CHAT, LearnedPolicy) == pytest.approx(learned_on_chat, abs=0.03)


def test_a_small_ssd_is_not_filled_with_what_ram_holds():
    trace = workloads.zipf(800, 240)
    two_tiers = replay(trace, LearnedPolicy, Cache.of_blocks(120, 120)).ratio
    assert two_tiers == pytest.approx(hits(trace, LearnedPolicy, 240), abs=0.015)


def test_a_flush_to_a_full_ssd_does_not_evict_its_own_blocks():
    settings = daemon_settings("learned", ram_blocks=200, ssd_blocks=300)
    with Daemon(**settings) as daemon:
        cache = daemon.client(timeout=60)
        play(cache, workloads.zipf(150, 400), speed=math.inf)
        assert cache.stats().ssd_evictions
        cache.flush()


def test_the_clock_goes_by_requests_only_if_clients_come_back_in_turn():
    def ticks_of_a_pause(waits):
        clock = Clock()
        for second in range(100):
            clock.count_request(second)
            clock.compare(*waits)
        before = clock.ticks
        clock.count_request(119)
        return clock.ticks - before

    assert ticks_of_a_pause([Wait(30, 10), Wait(30, 40)]) == pytest.approx(20, rel=0.1)
    assert ticks_of_a_pause([Wait(10, 30), Wait(40, 30)]) < 2


class Node:
    """A store of 32 blocks, and chains that go by a name."""

    def __init__(self):
        self.store = Store(Limits(32 * PAGE_BYTES), LearnedPolicy)
        self._admission = Admission(self.store)

    def held(self, name, count=4):
        digests = (SCOPE.key_digest(f"{name}.{position}") for position in range(count))
        return [block for digest in digests if (block := self.store.catalog.find(digest, 0))]

    def put(self, name, now, start=0, **source):
        digests = [SCOPE.key_digest(f"{name}.{position}") for position in range(start + 4)]
        parent = digests[start - 1] if start else None
        request = Put(SCOPE, digests[start:], [PAGE_BYTES] * 4, 0, parent=parent)
        slots = self._admission.reserve(request, now)
        assert self._admission.commit(request, slots, [0] * 4, now, **source) == 4


def test_blocks_from_a_peer_do_not_go_first():
    node = Node()
    for second in range(1, 9):
        node.put(second, second)
    node.put("pushed", 9, from_peer=True)
    node.put("next", 10)
    assert len(node.held("pushed")) == 4


def test_matched_blocks_go_last_until_they_are_read():
    node = Node()
    node.put("matched", 1)
    node.store.record_use(Use.MATCH, node.held("matched"), 0, 2)
    node.put("newer", 3)
    assert node.store.policy.choose(Tier.RAM, 3) in node.held("newer")
    node.store.record_use(Use.GET, node.held("matched"), 0, 4)
    node.put("newest", 1000)
    for block in reversed(node.held("newer")):
        node.store.remove([block], 1000)
    assert node.store.policy.choose(Tier.RAM, 1000) in node.held("matched")


def test_a_put_goes_on_with_a_request_whose_first_piece_was_evicted():
    node = Node()
    node.store.record_use(Use.MATCH, [], 8, 1)
    node.put("long", 1)
    for block in reversed(node.held("long")):
        node.store.remove([block], 2)
    node.put("long", 3, start=4)
    assert node.store.policy._clock.requests == 1
