"""The curve against exact LRU caches of each size."""

import random
from collections import OrderedDict
from itertools import takewhile

import pytest

from kvcached.services.explain.curve import FACTORS, WINDOW_SECONDS, Lookup, SizeCurve
from kvcached.services.explain.sample import MAX_SAMPLED_BLOCKS
from kvcached.tools.control import Control
from tests.explain.conftest import Engine, prompt


class Lru(OrderedDict):
    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.hits = blocks, 0

    def serve(self, chain):
        found = len(list(takewhile(self.__contains__, chain)))
        for digest in reversed(chain):
            self[digest] = self.pop(digest, None)
        while len(self) > self.blocks:
            self.popitem(last=False)
        self.hits += found
        return found


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_thinned_sample_foretells_other_sizes(ranks):
    rng, blocks = random.Random(0), MAX_SAMPLED_BLOCKS
    system = [rng.randbytes(32) for _ in range(8)]
    prompts = [
        system + [rng.randbytes(32) for _ in range(rng.randint(20, 80))] for _ in range(1200)
    ]
    caches = {factor: Lru(factor * blocks) for factor in FACTORS}
    curve, total = SizeCurve(ranks * blocks * 4096, 0, 1.0), 0
    for now in range(1, 3000):
        chain = prompts[int(len(prompts) * rng.random() ** 2)]
        found = {factor: cache.serve(chain) for factor, cache in caches.items()}[1]
        counts = 0, found, found, found, len(chain)
        curve.add_lookup(Lookup(b"".join(chain), 1, 4096, *counts, True, True, now), now)
        curve.add_put(b"".join(chain[found:]), 4096, now)
        curve.add_other_put((ranks - 1) * len(chain[found:]) * 4096)
        total += len(chain)
    assert curve._sample.scale > 1
    assert caches[4].hits - caches[0.5].hits > 0.3 * total
    for point in curve.points(now):
        assert point.hit_ratio == pytest.approx(caches[point.factor].hits / total, abs=0.015)
    assert curve.points(now + 2 * WINDOW_SECONDS) == []


def test_a_loop_that_needs_three_times_the_ram_shows_only_at_four_times(make_daemon):
    daemon = make_daemon(ram_gib=1 / 1024, ssd_gib=0)
    engine = Engine(daemon, ranks=2)
    engine.ask([])  # Puts are followed from the first report on, and these come before theirs.
    for _ in range(2):
        for number in range(11):
            engine.ask(prompt(number, blocks=32), saves=True)
    engine.cache.clear()
    for number in (9, 10):  # No size would have kept what was cleared.
        assert engine.ask(prompt(number, blocks=32))["cause"] == "cleared"
    with Control([daemon.uds]) as control:
        ratios = [point["hit_ratio"] for point in control.status()["curve"]]
    assert ratios == pytest.approx([0, 0, 0, 11 / 24])
