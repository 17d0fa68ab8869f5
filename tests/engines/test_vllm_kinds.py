"""Each kind of KV cache hits in a second process, as far as it would in vLLM's own cache."""

import pytest

from kvcached.connectors._shared.pages import Pages
from kvcached.connectors.vllm import _internals
from tests.cluster.helpers import join
from tests.connectors.models import tokens
from tests.engines.vllm_engine import running_engine
from tests.engines.vllm_kinds import KINDS
from tests.engines.vllm_remote import Remote

pytestmark = pytest.mark.timeout(900)
PROMPT = tokens(540)
# The second leaves the first one's prefix, and so marks a place where later ones may too.
EARLIER = [PROMPT, PROMPT[:300] + tokens(100, seed=1)]
ANSWER_TOKENS = 110
SAVES_NOTHING = {"extra_args": {"kv_transfer_params": {"max_offload_tokens": 0}}}


@pytest.fixture(scope="module")
def remote():
    with Remote() as process:
        yield process


@pytest.fixture
def neighbours(make_daemon):
    join(daemons := [make_daemon(start=False, peer_timeout_ms=20_000) for _ in range(2)])
    return daemons


def capacity(engine):
    layout = engine.scheduler.kv_cache_config
    managers = {group.manager for group in _internals.groups(layout)}
    return managers, layout.num_blocks, engine.config.cache_config.kv_cache_size_tokens


@pytest.mark.parametrize("name", KINDS)
def test_a_second_process_hits_from_ram_the_ssd_and_a_peer(name, folder_of, remote, neighbours):
    folder, options, (holder, peer) = folder_of(name), KINDS[name].options, neighbours
    with running_engine(folder, None, **options) as plain:
        answer = plain.run(EARLIER[0], ANSWER_TOKENS).tokens
        plain.run(EARLIER[1], 1)
        # The same prompt, the next turn, and a third branch.
        later = [PROMPT, PROMPT + answer + tokens(30, seed=2), PROMPT[:300] + tokens(70, seed=3)]
        expected = [(plain.run(prompt), *plain.cached) for prompt in later]
        plain_capacity = capacity(plain)
    assert plain_capacity[0] == KINDS[name].groups
    assert min(cached for _, cached in expected[:2]) >= 512

    def check(engine, source):
        def from_source():
            return engine.counter("prompt_tokens_cached_by_source", source=source)

        before = from_source()
        for prompt, (true, cached) in zip(later, expected, strict=True):
            engine.forget()
            reply = engine.run(prompt, sampling=SAVES_NOTHING)
            print(f"{name}, {source}: {engine.cached[0]} tokens, and vLLM's own cache {cached}")
            assert engine.cached[0] >= cached
            assert (bool(engine.loaded), engine.failed) == (bool(engine.cached[0]), 0)
            # After another length of hit, 16-bit types round differently.
            is_exact = engine.cached[0] == cached or "dtype" not in options
            assert reply.matches(true, 1e-3 if is_exact else 0.1)
        assert from_source() - before >= 512

    remote.start(folder, str(holder.uds), None, options)
    remote.run(EARLIER[:1], ANSWER_TOKENS)
    remote.run(EARLIER[1:], 1)
    remote.stop()
    with running_engine(folder, holder, **options) as engine:
        assert capacity(engine) == plain_capacity
        check(engine, "host")
        holder.client(timeout=60).flush()
        holder.restart(kill=True)
        engine.wait_for_hits(tokens(130, seed=4))
        check(engine, "disk")
    with running_engine(folder, peer, **options) as engine:
        # The directory lists blocks in the order in which they came.
        engine.wait_for_hits(tokens(130, seed=4), sampling=SAVES_NOTHING)
        check(engine, "p2p")


def test_a_long_hit_stores_and_loads_only_what_the_model_needs(folder_of, daemon, monkeypatch):
    """Five layers look back 63 tokens, and the sixth at all of them."""
    prompt, loaded, write = tokens(2020), [], Pages.write

    def count_and_write(memory, pages, *more):
        loaded.append(memory.block_bytes * len(pages))
        write(memory, pages, *more)

    monkeypatch.setattr(Pages, "write", count_and_write)
    options = KINDS["Gemma 3"].options | {"max_model_len": 2048, "max_num_batched_tokens": 256}
    with running_engine(folder_of("Gemma 3"), daemon, **options) as engine:
        cold = engine.run(prompt)
        engine.forget()
        assert engine.run(prompt).matches(cold)
        assert engine.cached == [2016]
    token_bytes = 2 * 2 * 32 * 4  # keys and values, heads, their size, float32
    needed = (2016 + 5 * 63) * token_bytes
    print(f"{sum(loaded)} bytes loaded, where the model needs {needed}")
    assert needed <= sum(loaded) <= 1.1 * needed
    assert daemon.client().stats().ram_used_bytes == sum(loaded)


@pytest.mark.parametrize("name", ["Gemma 3", "Granite"])
def test_a_full_cache_keeps_the_windows_and_states_of_a_prefix_in_use(name, folder_of, make_daemon):
    daemon = make_daemon(ram_gib=2 / 1024, ssd_gib=0)
    client = daemon.client()
    with running_engine(folder_of(name), daemon, **KINDS[name].options) as engine:
        cold = engine.run(PROMPT, 1)
        for seed in range(1, 16):
            engine.run(tokens(540, seed), 1)
            engine.forget()
            assert engine.run(PROMPT, 1).matches(cold)
            assert engine.loaded and engine.cached == [512]
    assert client.stats().dropped > client.stats().warm_blocks
