"""Whole SGLang engines whose models have windows, states or latent attention."""

import pytest

from tests.adapters.sglang_engines import PAGES, PROMPT, WHOLE
from tests.adapters.support import move_to_ssd, peers
from tests.connectors.models import tokens
from tests.support import wait_until
from tests.support.records import requests_of

pytestmark = pytest.mark.timeout(900)


def test_another_engine_hits_as_far_as_its_own_cache_would(engines, make_daemon, kind):
    near, far = peers(make_daemon)
    with engines.running(far, kind.folder, **kind.arguments) as engine:
        # SGLang keeps a state where the answer ends.
        answer, _ = engine.generate(extra_key="kvcached:off")
        turns = [[*PROMPT, *answer, 10 + number, 9] for number in range(4)]
        cold = [engine.generate(turn, extra_key="kvcached:off")[0] for turn in turns[:3]]
        assert engine.generate()[1] == 0
        own = engine.cached_by_itself(turns[3])
        assert own >= WHOLE
        assert engine.generate(turns[0]) == (cold[0], own)
        engine.flush()
    client, held = near.client(), far.client().stats().warm_blocks
    wait_until(lambda: client.stats().directory_entries >= held, "the peer to be known")
    with engines.running(near, kind.folder, **kind.arguments) as engine:
        assert engine.generate(turns[1]) == (cold[1], own)
    near.kill()
    move_to_ssd(far)
    with engines.running(far, kind.folder, **kind.arguments) as engine:
        assert engine.generate(turns[2]) == (cold[2], own)


@pytest.mark.parametrize("kind", ["window"], indirect=True)
def test_of_the_sliding_layers_only_the_window_is_loaded(engines, daemon, kind):
    client = daemon.client()
    with engines.running(daemon, kind.folder, **kind.arguments) as engine:
        cold, _ = engine.generate()
        assert engine.generate() == (cold, WHOLE)
        # Two heads, and a window of three pages.
        wait_until(lambda: client.stats().hits == 2 * (PAGES + 3), "the hits to be counted", 10)


def test_engines_with_one_and_two_ranks_share_and_count_a_request_once(engines, daemon, models):
    other, name = tokens(WHOLE + 3, seed=1), {"engine_name": "two ranks"}
    with engines.running(daemon, models[0]) as one:
        cold = one.compute(daemon)
        with engines.running(daemon, models[0], settings=name, tp_size=2) as two:
            assert two.generate(rid="loaded") == (cold, WHOLE)
            assert two.complete(PROMPT, rid="held") == (cold, 0)
            computed = two.compute(daemon, prompt=other, rid="new")
            two.generate(rid="off", extra_key="kvcached:off")
            two.generate(rid="salted", cache_salt="a")
        assert one.generate(other) == (computed, WHOLE)
    records = requests_of(daemon, "two ranks", 5)
    assert {r["id"]: (r["engine_tokens"], r["loaded_tokens"], r["cause"]) for r in records} == {
        "loaded": (0, WHOLE, ""),
        "held": (WHOLE, 0, ""),
        "new": (0, 0, "never_seen"),
        "off": (0, 0, "not_cacheable"),
        "salted": (0, 0, "never_seen"),
    }
    assert daemon.client().stats().tokens_saved == 2 * WHOLE
