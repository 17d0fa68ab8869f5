"""What can go wrong with windows and states, in engines that are short of pages."""

import threading

import pytest

from kvcached import Client
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.pages import Pages
from tests.connectors.models import tokens
from tests.engines.vllm_engine import (
    Gate,
    allow_async_scheduling,
    damage,
    reply_of,
    running_engine,
)
from tests.engines.vllm_kinds import KINDS
from tests.support import wait_until

PROMPT = tokens(400)
HIT = 384
PAGES = {"Gemma 3": 90, "Granite": 14, "Mistral": 14}


@pytest.fixture(
    scope="module",
    params=[("Gemma 3", True), ("Granite", False), ("Granite", True), ("Mistral", False)],
    ids=lambda param: f"{param[0]}, {'asynchronous' if param[1] else 'in turn'}",
)
def shared_engine(folder_of, module_daemon, request):
    name, ahead = request.param
    options = KINDS[name].options | {
        "num_gpu_blocks_override": PAGES[name],
        "max_num_batched_tokens": 128,
        "max_num_seqs": 8,
        "max_model_len": 640,
        "async_scheduling": ahead,
    }
    with pytest.MonkeyPatch.context() as patch:
        allow_async_scheduling(patch)
        with running_engine(folder_of(name), module_daemon, **options) as engine:
            assert (engine.core.batch_queue is not None) == ahead
            yield engine


@pytest.fixture
def engine(shared_engine, module_daemon):
    shared_engine.wait_for_hits(tokens(130, seed=99))
    module_daemon.client().clear()
    yield shared_engine
    shared_engine.settle()
    assert not shared_engine.half._tracked and not shared_engine.half._loaders
    assert shared_engine.scheduler.kv_cache_manager.usage == 0
    client = module_daemon.client()
    wait_until(lambda: client.stats().pinned_bytes == 0, "pins to be released")


@pytest.fixture
def puts(monkeypatch):
    """The scope, the digests and the parent of each save."""
    seen, start = [], transfer.start_save

    def note(link, memory, scope, digests, *more, **named):
        seen.append((scope, digests, named["parent"]))
        return start(link, memory, scope, digests, *more, **named)

    monkeypatch.setattr(transfer, "start_save", note)
    return seen


def tails(puts):
    return [put for put in puts if "kind" in put[0].fields]


def again(engine, prompt, new_tokens=8):
    engine.forget()
    return engine.run(prompt, new_tokens)


def test_a_window_or_a_state_hangs_on_the_prefix_that_it_serves(engine, puts):
    engine.run(PROMPT)
    full = [digest for scope, chain, _ in puts if "kind" not in scope.fields for digest in chain]
    assert tails(puts)
    for scope, chain, parent in tails(puts):
        assert parent == (full[-1] if full else None)
        assert scope.fields.get("needs") == (None if full else "none")
        assert len(chain) == (1 if scope.fields["kind"] == "state" else 2)


def test_a_load_adds_to_what_vllm_holds_itself(engine):
    cold = engine.run(PROMPT)
    again(engine, PROMPT[:140])
    assert engine.run(PROMPT).matches(cold)
    assert engine.cached == [HIT]
    assert engine.loaded and not engine.failed


def test_a_lost_window_or_state_costs_a_recompute_and_is_saved_again(
    engine, module_daemon, puts, monkeypatch
):
    cold = engine.run(PROMPT)
    damage(module_daemon, tails(puts)[-1][1][-1])
    engine.wait_for_hits(tokens(130, seed=1))
    # A prefetch could find the damage before the lookup has ended.
    monkeypatch.setattr(Client, "prefetch", lambda *_: None)
    assert again(engine, PROMPT).matches(cold)
    assert engine.failed and not engine.loaded
    assert again(engine, PROMPT).matches(cold)
    assert engine.loaded and engine.cached == [HIT]


def test_a_hit_ends_where_every_group_has_its_blocks(engine, puts, monkeypatch):
    engine.run(PROMPT[:140])
    start, (unlucky, *_) = transfer.start_save, tails(puts)[-1]

    def lose_one_group(link, memory, scope, digests, pages, **named):
        if scope == unlucky:
            digests, pages = digests[:-1], pages[:-1]
        return start(link, memory, scope, digests, pages, **named)

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "start_save", lose_one_group)
        cold = engine.run(PROMPT)
    assert again(engine, PROMPT).matches(cold)
    assert (engine.cached, engine.failed) == ([128], 0)
    assert again(engine, PROMPT).matches(cold)
    assert engine.cached == [HIT]


def test_preempted_requests_save_true_blocks_however_slow_the_copies(engine, monkeypatch):
    prompts = [tokens(250, seed) for seed in range(3)]
    true = engine.run_all(prompts, 14, cache_salt="apart")
    original = Pages.read
    # Slow copies are still under way when their pages are zeroed, or given to another request.
    monkeypatch.setattr(Pages, "read", lambda *a: threading.Event().wait(0.02) or original(*a))
    for number, prompt in enumerate(prompts):
        engine.add(prompt, str(number), 14)
    engine.step_until(lambda: any(r.num_output_tokens > 7 for r in engine.scheduler.running))
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    replies = map(reply_of, sorted(engine.drain(), key=lambda output: output.request_id))
    assert all(ours.matches(reply) for ours, reply in zip(replies, true, strict=True))
    engine.settle()
    for prompt, reply in zip(prompts, true, strict=True):
        resumed = again(engine, prompt + reply.tokens[:11], 3)
        assert engine.loaded and not engine.failed
        assert resumed.logprobs == pytest.approx(reply.logprobs[11:], abs=1e-3)


def test_an_aborted_load_leaves_nothing_in_vllms_cache(engine, monkeypatch):
    cold = engine.run(PROMPT)
    engine.forget()
    gate = Gate(monkeypatch, Pages, "write")
    engine.add(PROMPT)
    engine.step_until(gate.reached.is_set)
    engine.llm.llm_engine.abort_request(["request"])
    engine.llm.llm_engine.step()
    gate.open.set()
    wait_until(lambda: engine.llm.llm_engine.step() or not engine.scheduler.requests)
    assert engine.run(PROMPT).matches(cold)
    assert engine.loaded


def test_a_reset_takes_the_pages_of_a_load_and_its_request_goes_on(engine, monkeypatch):
    cold = engine.run(PROMPT)
    engine.forget()
    gate = Gate(monkeypatch, Pages, "write")
    engine.add(PROMPT)
    engine.step_until(gate.reached.is_set)
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    threading.Timer(0.1, gate.open.set).start()
    assert reply_of(*engine.drain()).matches(cold)


def test_a_burst_loads_its_prefix_once(engine):
    cold = engine.run(PROMPT)
    again(engine, PROMPT)
    once = engine.loaded
    engine.forget()
    assert all(reply.matches(cold) for reply in engine.run_all([PROMPT] * 3))
    assert engine.loaded == once > 0
