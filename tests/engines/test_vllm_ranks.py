"""Ranks agree on one prefix, store each byte once, and share with other numbers of ranks."""

import time

import numpy
import pytest

from kvcached import Client
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors.vllm import _internals
from tests.connectors.models import LATENT_ATTENTION, tokens
from tests.engines.vllm_engine import Reply, damage, running_engine
from tests.engines.vllm_kinds import KINDS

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


def assert_same_bytes(loaded, saved):
    assert loaded.keys() == saved.keys()
    assert all(saved[name].size and numpy.array_equal(loaded[name], saved[name]) for name in saved)


@pytest.mark.parametrize("name", ["Llama", "Gemma 3"])
def test_one_rank_and_two_load_the_very_bytes_that_the_other_saved(name, folder_of, daemon):
    def running(size):
        options = KINDS[name].options | {"tensor_parallel_size": size}
        return running_engine(folder_of(name), daemon, **options)

    def load(prompt, cold, saved):
        assert engine.run(prompt).matches(cold)
        assert (engine.cached, engine.failed) == ([192], 0)
        assert_same_bytes(engine.cached_kv(prompt), saved)

    other = tokens(200, seed=1)
    with running(1) as engine:
        by_one = engine.run(PROMPT), engine.cached_kv(PROMPT)
    with running(2) as engine:
        load(PROMPT, *by_one)
        by_two = engine.run(other), engine.cached_kv(other)
    with running(1) as engine:
        load(other, *by_two)


def note_reads(worker):
    original, worker.pages_read = Pages.read, []
    Pages.read = lambda *given: worker.pages_read.extend(given[1]) or original(*given)


def count_reads(worker):
    return len(worker.pages_read)


@pytest.mark.parametrize(
    ("kind", "changes", "block_size"),
    [("deepseek_v2", LATENT_ATTENTION, 16), ("llama", {"num_key_value_heads": 1}, 32)],
    ids=["latent attention", "a repeated head"],
)
def test_what_both_ranks_hold_is_stored_once(
    model_folder, daemon, monkeypatch, kind, changes, block_size
):
    # The extension replaces it, in this process too.
    monkeypatch.setattr(_internals, "backends_without_prefixes", set)
    folder, client, stored, replies = model_folder(kind, **changes), daemon.client(), {}, {}
    options = {
        "block_size": block_size,
        "worker_extension_cls": "tests.engines.vllm_latent.Extension",
    }
    prompts, blocks = [tokens(192, seed) for seed in range(2)], 192 // block_size
    for size in (1, 2):
        client.clear()
        with running_engine(folder, daemon, tensor_parallel_size=size, **options) as engine:
            if size == 2:
                engine.llm.collective_rpc(note_reads)
            replies[size] = [engine.run(prompt, 9) for prompt in prompts]
            stored[size] = client.stats().ram_used_bytes
            if size == 2:
                assert engine.llm.collective_rpc(count_reads) == [blocks, blocks]
            for prompt, cold in zip(prompts, replies[size], strict=True):
                assert engine.run(prompt + cold.tokens[:1]) == (cold.tokens[1:], cold.logprobs[1:])
                assert engine.loaded == size * blocks
    print(f"bytes stored, by the number of ranks: {stored}")
    assert stored[2] == stored[1] > 0

    with running_engine(folder, daemon, **options) as engine:
        cold = replies[1][0]
        reply = engine.run(prompts[0] + cold.tokens[:1])
        assert (engine.loaded, engine.failed) == (blocks, 0)
        # With `CPU_MLA`, two ranks give other tokens than one even when nothing is loaded.
        assert kind == "deepseek_v2" or reply.matches(Reply(cold.tokens[1:], cold.logprobs[1:]))


def test_states_hit_on_two_ranks_and_miss_on_one(folder_of, daemon):
    folder, options = folder_of("Nemotron-H"), KINDS["Nemotron-H"].options
    with running_engine(folder, daemon, tensor_parallel_size=2, **options) as engine:
        cold = engine.run(PROMPT)
        engine.forget()
        assert engine.run(PROMPT).matches(cold)
        assert (engine.cached, engine.loaded) == ([128], 4)
    with running_engine(folder, daemon, **options) as engine:
        assert engine.run(PROMPT).matches(cold)
        assert (engine.loaded, engine.failed) == (0, 0)
