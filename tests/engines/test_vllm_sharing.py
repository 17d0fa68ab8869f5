"""Beside vLLM's own prefix cache."""

import logging

import pytest
from vllm.lora.request import LoRARequest

from kvcached import Tier
from tests.connectors.models import tokens
from tests.engines import vllm_changes as changes
from tests.engines.vllm_engine import reply_of, running_engine, write_adapter
from tests.support import wait_until

PROMPT = tokens(200)


@pytest.fixture(scope="module")
def shared_engine(llama, module_daemon):
    options = {"enable_prefix_caching": True, "num_gpu_blocks_override": 20, "max_cpu_loras": 16}
    with running_engine(llama, module_daemon, enable_lora=True, **options) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, llama, module_daemon):
    module_daemon.client().clear()
    yield shared_engine
    changes.by_own_call(shared_engine, llama)
    shared_engine.run(tokens(5))
    assert shared_engine.llm.reset_prefix_cache()


@pytest.fixture(scope="module")
def retrained(model_folder):
    return model_folder(seed=1)


def from_the_daemon(engine, prompt=PROMPT, **options):
    assert engine.llm.reset_prefix_cache()
    return engine.run(prompt, **options)


def test_the_daemon_knows_what_the_engine_holds(engine, module_daemon):
    def wait_for(*tiers):
        wait_until(lambda: client.locate(digests) == list(tiers))

    client, digests = module_daemon.client(), engine.digests(PROMPT)
    cold = engine.run(PROMPT)
    wait_for(*[Tier.GPU] * 6)
    assert client.stats().hot_blocks == 6

    # This takes 16 of 19 pages, and vLLM evicts a chain from its end.
    engine.run(tokens(500, seed=1))
    wait_for(*[Tier.GPU] * 3, *[Tier.RAM] * 3)
    assert engine.run(PROMPT).matches(cold)
    assert engine.loaded == 3
    wait_for(*[Tier.GPU] * 6)

    module_daemon.restart(kill=True)
    wait_for(*[Tier.GPU] * 6)

    assert engine.llm.reset_prefix_cache()
    wait_until(lambda: client.stats().hot_blocks == 0)


@pytest.mark.parametrize(("count", "choices"), [(12, 1), (1, 8)], ids=["12 requests", "n=8"])
def test_a_burst_loads_its_prefix_once_and_costs_no_more_than_a_miss(
    engine, monkeypatch, count, choices
):
    prompts = [PROMPT[:192] + tokens(5, seed) for seed in range(1, count + 1)]
    sampling = {"n": choices, "temperature": 1.0, "seed": 1}
    schedule, usage = engine.scheduler.schedule, []

    def note_usage(*arguments):
        output = schedule(*arguments)
        usage.append((engine.scheduler.kv_cache_manager.usage, bool(output.num_scheduled_tokens)))
        return output

    def admit_when_looked_up(request):  # or the machine's speed would decide who runs together
        admit(request)
        engine.half._tracked[request.request_id].lookup.result()

    def run():
        assert engine.llm.reset_prefix_cache()
        usage.clear()
        replies = engine.run_all(prompts, sampling=sampling)
        return replies, max(pages for pages, _ in usage), sum(computes for _, computes in usage)

    admit = engine.half.admit
    monkeypatch.setattr(engine.half, "admit", admit_when_looked_up)
    monkeypatch.setattr(engine.scheduler, "schedule", note_usage)
    (cold, cold_pages, cold_steps), (warm, pages, steps) = run(), run()
    assert engine.loaded == 6
    assert pages <= cold_pages and steps <= cold_steps
    assert all(reply.matches(true) for reply, true in zip(warm, cold, strict=True))


def test_pages_from_the_engines_own_cache_are_saved_if_their_origin_is_known(engine, module_daemon):
    cold = engine.run(PROMPT)
    module_daemon.client().clear()
    engine.run(PROMPT)
    assert from_the_daemon(engine).matches(cold)
    assert engine.loaded == 6


def test_pages_of_an_uncached_request_are_not_saved_and_do_not_linger(engine, module_daemon):
    engine.run(PROMPT, sampling={"extra_args": {"steer": 1}})
    engine.run(PROMPT)
    assert not module_daemon.client().match(engine.digests(PROMPT))
    engine.run(PROMPT)
    assert module_daemon.client().match(engine.digests(PROMPT)) == 6


@pytest.mark.parametrize("way", changes.WAYS.values(), ids=changes.WAYS)
def test_new_weights_get_a_scope_of_their_own(
    engine, llama, retrained, module_daemon, our_log, way
):
    old_reply, old_digests = engine.run(PROMPT), engine.digests(PROMPT)
    longer = PROMPT + tokens(100, seed=1)
    way(engine, retrained)
    stale = engine.run(longer)  # vLLM hits the pages of the old weights.
    assert len(our_log(logging.INFO)) <= 2  # the new scope, and the first request left uncached
    assert module_daemon.client().match(old_digests) == 6
    assert not module_daemon.client().match(engine.digests(longer))

    true = from_the_daemon(engine, longer)
    assert not engine.loaded and not true.matches(stale)
    assert from_the_daemon(engine, longer).matches(true)
    assert engine.loaded == 9

    way(engine, llama)
    from_the_daemon(engine, tokens(5))
    assert from_the_daemon(engine, longer).matches(engine.recompute(longer))
    assert from_the_daemon(engine).matches(old_reply)
    assert engine.loaded == 6


def test_the_first_request_after_a_change_loads_nothing_old(engine, retrained):
    engine.run(PROMPT)
    changes.by_kept_reference(engine, retrained)
    reply = from_the_daemon(engine)
    assert not engine.loaded
    assert reply.matches(engine.recompute(PROMPT))


def test_one_changed_value_is_noticed(engine, module_daemon):
    def nudge(model):
        model.model.embed_tokens.weight.data[PROMPT[0], 5] += 1

    digests = engine.digests(PROMPT)
    engine.llm.apply_model(nudge)
    engine.run(PROMPT)
    assert not module_daemon.client().match(digests)


def test_a_request_that_ran_across_a_change_saves_nothing_after_it(
    engine, retrained, module_daemon
):
    engine.add(PROMPT, new_tokens=100)
    engine.step_until(lambda: any(r.num_output_tokens for r in engine.scheduler.running))
    old_scope = engine.half.scopes[0]
    changes.by_vllm(engine, retrained)
    turn = PROMPT + reply_of(*engine.drain()).tokens
    engine.settle()
    assert module_daemon.client().match(old_scope.digests(turn)) == 6
    assert module_daemon.client().get(engine.digests(turn)) == [None] * 9


def test_a_hook_on_the_model_turns_caching_off_while_it_is_there(engine, module_daemon):
    cold, other = engine.run(PROMPT), tokens(200, seed=1)
    digests = engine.digests(other)
    with changes.steer(engine):
        for prompt in (PROMPT, other):
            from_the_daemon(engine, prompt)
            assert not engine.loaded
    assert engine.uncached("hooks") and not module_daemon.client().match(digests)
    from_the_daemon(engine, tokens(5))
    assert from_the_daemon(engine).matches(cold)
    assert engine.loaded == 6


def test_an_adapter_replaced_in_its_folder_does_not_inherit_its_pages(engine, tmp_path):
    first = LoRARequest("name", 1, write_adapter(tmp_path, seed=1))
    engine.run(PROMPT, lora=first)
    engine.llm.llm_engine.remove_lora(1)
    second = LoRARequest("name", 2, write_adapter(tmp_path, seed=2))
    stale = engine.run(PROMPT, lora=second)
    true = from_the_daemon(engine, lora=second)
    assert not engine.loaded and not true.matches(stale)
    assert from_the_daemon(engine, lora=second).matches(true)
    assert engine.loaded == 6


def test_an_adapter_that_changes_before_its_first_request_is_not_cached(engine, tmp_path):
    new = LoRARequest("new", 3, write_adapter(tmp_path / "new", seed=4))
    true = engine.run(PROMPT, lora=new)
    held = LoRARequest("held", 4, write_adapter(tmp_path / "held", seed=3))
    engine.llm.llm_engine.add_lora(held)
    write_adapter(tmp_path / "held", seed=4)
    longer = PROMPT + tokens(100, seed=1)
    for _ in range(2):
        reply = from_the_daemon(engine, longer, lora=held)
        assert not engine.loaded
        assert reply.matches(engine.recompute(longer, lora=held))
    assert engine.uncached("adapter_changed")
    assert from_the_daemon(engine, lora=new).matches(true)
    from_the_daemon(engine, longer, lora=new)
    assert engine.loaded == 6
