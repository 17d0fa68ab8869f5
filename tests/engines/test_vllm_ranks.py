"""Tensor parallelism: each rank has blocks of its own, and all must agree on one prefix."""

import time

import pytest

from kvcached import Client
from kvcached.connectors._shared.pages import Pages
from tests.connectors.models import tokens
from tests.engines.vllm_engine import damage, running_engine

pytestmark = pytest.mark.timeout(900)
PROMPT = tokens(200)


def slow_down_rank_one(worker):
    original = Pages.write
    if worker.rank == 1:
        Pages.write = lambda *arguments: time.sleep(0.3) or original(*arguments)


def nudge_rank_one(worker):
    if worker.rank == 1:
        worker.get_model().model.layers[0].mlp.down_proj.weight.data[0, 0] += 1


def test_ranks_with_different_hits_and_delays_agree(llama, daemon, monkeypatch):
    with running_engine(llama, daemon, tensor_parallel_size=2) as engine:
        engine.llm.collective_rpc(slow_down_rank_one)
        cold = engine.run(PROMPT)
        chains = [engine.digests(PROMPT, rank) for rank in range(2)]
        blocks = [daemon.client().get(chain) for chain in chains]
        assert len({*blocks[0], *blocks[1]} - {None}) == 12
        assert engine.run(PROMPT).matches(cold)
        assert engine.loaded == 12

        # The lookup finds less for one rank.
        daemon.client().clear()
        for rank, count in enumerate([6, 2]):
            scope = engine.half.scopes[rank]
            daemon.client().put(scope, chains[rank][:count], blocks[rank][:count], layers=2)
        assert engine.run(PROMPT).matches(cold)
        assert (engine.loaded, engine.failed) == (4, 0)

        # The load fails on one rank, which is also the later one.
        damage(daemon, chains[1][3])
        engine.wait_for_hits(tokens(40, seed=1))
        monkeypatch.setattr(Client, "prefetch", lambda *_: None)
        assert engine.run(PROMPT).matches(cold)
        assert (engine.loaded, engine.failed) == (9, 3)

        # The first rank's KV depends on the second's weights.
        other = tokens(200, seed=2)
        digests = engine.digests(other)
        engine.llm.collective_rpc(nudge_rank_one)
        engine.run(other)
        assert daemon.client().get(digests) == [None] * 6
        engine.run(other)
        engine.run(other)
        assert engine.loaded == 12


def test_each_stage_of_a_pipeline_has_its_own_blocks(llama, daemon):
    with running_engine(llama, daemon, pipeline_parallel_size=2) as engine:
        cold = engine.run(PROMPT)
        assert [daemon.client().match(engine.digests(PROMPT, rank)) for rank in (0, 1)] == [6, 6]
        assert engine.run(PROMPT).matches(cold)
        assert engine.loaded == 12
