"""The life of requests, and what can go wrong in it, in an engine with room for 23 blocks."""

import logging
import sys
import threading
import time

import pytest
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvcached import Client
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors.vllm import _weights
from tests.connectors.models import tokens
from tests.engines.vllm_engine import (
    BLOCK,
    Gate,
    allow_async_scheduling,
    damage,
    finish_saves,
    greedy,
    reply_of,
    running_engine,
    worker_half,
)
from tests.support import wait_until

PROMPT = tokens(200)


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "asynchronous"])
def shared_engine(llama, module_daemon, request):
    options = {"num_gpu_blocks_override": 24, "max_num_batched_tokens": 80, "max_num_seqs": 8}
    with pytest.MonkeyPatch.context() as patch:
        allow_async_scheduling(patch)
        options["async_scheduling"] = request.param
        with running_engine(llama, module_daemon, **options) as engine:
            assert bool(engine.core.batch_queue is not None) == request.param
            yield engine


@pytest.fixture
def engine(shared_engine, module_daemon):
    shared_engine.wait_for_hits(tokens(40, seed=99))
    module_daemon.client().clear()
    yield shared_engine
    shared_engine.settle()
    assert not shared_engine.half._tracked and not shared_engine.half._loaders
    assert shared_engine.scheduler.kv_cache_manager.usage == 0
    client = module_daemon.client()
    wait_until(lambda: client.stats().pinned_bytes == 0, "pins to be released")


@pytest.mark.parametrize(("length", "blocks"), [(1, 0), (32, 0), (33, 1), (192, 5), (200, 6)])
def test_a_prompt_prefilled_in_chunks_hits_but_for_its_last_token(engine, length, blocks):
    cold = engine.run(PROMPT[:length])
    assert engine.loaded == 0
    assert engine.run(PROMPT[:length]).matches(cold)
    assert engine.loaded == blocks


def test_the_next_turn_loads_the_blocks_that_decoding_filled(engine):
    turn = PROMPT + engine.run(PROMPT, 70).tokens + tokens(40, seed=1)
    reply = engine.run(turn)
    assert engine.loaded == 269 // BLOCK
    assert reply.matches(engine.recompute(turn))


def test_the_block_that_the_last_step_fills_is_saved(engine, module_daemon):
    # As a caller in the engine's process does, it takes no step once the reply is complete.
    (output,) = engine.llm.generate({"prompt_token_ids": PROMPT[:100]}, greedy(29), use_tqdm=False)
    turn = PROMPT[:100] + reply_of(output).tokens + tokens(10, seed=1)
    wait_until(lambda: module_daemon.client().match(engine.digests(turn)) == 4)
    engine.settle()
    reply = engine.run(turn)
    assert engine.loaded == 4
    assert reply.matches(engine.recompute(turn))


@pytest.mark.parametrize(("limit", "blocks"), [(0, 0), (100, 3), ("0", 0), (-1, 0), (None, 6)])
def test_a_request_can_keep_its_blocks_out(engine, module_daemon, limit, blocks):
    client = module_daemon.client()
    puts = client.stats().puts
    engine.run(
        PROMPT, sampling={"extra_args": {"kv_transfer_params": {"max_offload_tokens": limit}}}
    )
    assert client.match(engine.digests(PROMPT)) == client.stats().puts - puts == blocks


def test_a_request_can_limit_its_load(engine):
    cold = engine.run(PROMPT)
    limit = {"extra_args": {"kv_transfer_params": {"max_load_tokens": 70}}}
    assert engine.run(PROMPT, sampling=limit).matches(cold)
    assert engine.loaded == 2


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.8, "top_p": 0.9, "top_k": 5, "seed": 1, "repetition_penalty": 1.1},
        {"stop_token_ids": [5], "min_tokens": 2, "logit_bias": {9: 1.0}, "logprobs": 3},
    ],
)
def test_sampling_options_still_hit(engine, sampling):
    cold = engine.run(PROMPT, sampling=sampling)
    assert engine.run(PROMPT, sampling=sampling).matches(cold)
    assert engine.loaded == 6


def test_a_request_that_scores_its_prompt_computes_it_and_saves_it(engine):
    for _ in range(2):
        engine.run(PROMPT, sampling={"prompt_logprobs": 1})
        assert engine.loaded == 0
    engine.run(PROMPT)
    assert engine.loaded == 6


def test_an_unknown_argument_is_neither_loaded_nor_saved(engine, module_daemon, our_log):
    engine.run(PROMPT[:100])
    before = engine.uncached("extra_args")
    for _ in range(2):
        engine.run(PROMPT, sampling={"extra_args": {"steer": 3}})
        assert engine.loaded == 0
    assert module_daemon.client().match(engine.digests(PROMPT)) == 3
    assert engine.uncached("extra_args") == before + 2
    (line,) = our_log(logging.WARNING)
    assert "extra_args" in line


def test_serving_never_has_all_the_weights_read(engine, monkeypatch):
    reads = []
    monkeypatch.setattr(_weights, "_checksum", lambda *slots: reads.append(1) or "")
    engine.run_all([PROMPT, tokens(100, seed=1)])
    engine.run(PROMPT)
    assert engine.loaded == 6
    assert engine.llm.reset_prefix_cache()
    engine.run(PROMPT)
    assert not reads


def test_an_idle_engine_lets_its_loads_have_the_gil(engine, monkeypatch):
    cold = engine.run(PROMPT)
    original = Pages.write

    def needs_the_gil_often(*arguments):
        for _ in range(100):
            time.sleep(0)
        return original(*arguments)

    monkeypatch.setattr(Pages, "write", needs_the_gil_often)
    # A thread now gets the GIL only when the engine's loop gives it up.
    interval, steps = sys.getswitchinterval(), engine.half._step.number
    sys.setswitchinterval(60)
    try:
        assert engine.run(PROMPT).matches(cold)
    finally:
        sys.setswitchinterval(interval)
    assert engine.loaded == 6
    assert engine.half._step.number - steps < 2000


def test_a_prompt_that_branches_loads_what_it_shares(engine):
    engine.run(PROMPT)
    branch = PROMPT[:100] + tokens(100, seed=1)
    reply = engine.run(branch)
    assert engine.loaded == 3
    assert reply.matches(engine.recompute(branch))


def test_salts_keep_tenants_apart(engine):
    for salt, expected in [("a", 0), ("b", 0), (None, 0), ("a", 6)]:
        engine.run(PROMPT, cache_salt=salt)
        assert engine.loaded == expected


def test_preempted_requests_resume_from_the_daemon_and_save_true_blocks(engine, monkeypatch):
    prompts = [tokens(130, seed) for seed in range(4)]
    alone = [engine.recompute(prompt, 100) for prompt in prompts]
    original = Pages.read
    # Slow copies are still under way when their pages are given to another request.
    monkeypatch.setattr(Pages, "read", lambda *a: threading.Event().wait(0.05) or original(*a))
    together = engine.run_all(prompts, 100)
    assert engine.preempted and engine.loaded
    assert all(map(lambda ours, true: ours.matches(true), together, alone))
    for prompt, reply in zip(prompts, alone, strict=True):
        again = engine.run(prompt + reply.tokens[:95], 5)
        assert engine.loaded == 7
        assert again.logprobs == pytest.approx(reply.logprobs[95:], abs=1e-3)


def test_a_save_that_loses_its_pages_stores_nothing(engine, module_daemon, monkeypatch):
    gate = Gate(monkeypatch, Pages, "read")
    monkeypatch.setattr(worker_half()._link, "timeout", 0.01)
    engine.add(PROMPT)
    engine.drain()
    assert gate.reached.wait(60)
    engine.add(tokens(500, seed=1))
    engine.drain()
    gate.open.set()
    engine.settle()
    assert module_daemon.client().get(engine.digests(PROMPT)) == [None] * 6


def test_nothing_is_saved_before_it_is_computed(engine, module_daemon, monkeypatch):
    kind = engine.llm.apply_model(type)[0]
    client, digests, held, forward = (
        module_daemon.client(),
        engine.digests(PROMPT),
        [],
        kind.forward,
    )

    def look_and_compute(*arguments, **options):
        finish_saves(worker_half())
        held.append(client.match(digests))
        return forward(*arguments, **options)

    monkeypatch.setattr(kind, "forward", look_and_compute)
    engine.run(PROMPT, 2)
    assert held == [0, 80 // BLOCK, 160 // BLOCK, 200 // BLOCK]


@pytest.mark.parametrize("stage", [(Client, "match"), (Pages, "write")], ids=["lookup", "load"])
def test_an_abort_leaves_no_pins_and_no_pages(engine, monkeypatch, stage):
    cold = engine.run(PROMPT)
    gate = Gate(monkeypatch, *stage)
    engine.add(PROMPT)
    engine.step_until(gate.reached.is_set)
    engine.llm.llm_engine.abort_request(["request"])
    gate.open.set()
    wait_until(lambda: engine.llm.llm_engine.step() or not engine.scheduler.requests)
    assert engine.run(PROMPT).matches(cold)
    assert engine.loaded == 6


@pytest.mark.parametrize("stage", [(Client, "prefetch"), (Pages, "write")], ids=["lookup", "load"])
def test_other_requests_go_on_while_one_waits(engine, monkeypatch, stage):
    cold = engine.run(PROMPT)
    gate = Gate(monkeypatch, *stage)
    engine.add(PROMPT, "waits")
    engine.step_until(gate.reached.is_set)
    engine.add(tokens(50, seed=1), "runs")
    (finished,) = engine.step_until(lambda: len(engine.scheduler.requests) == 1)
    assert finished.request_id == "runs"
    gate.open.set()
    assert reply_of(*engine.drain()).matches(cold)


def test_a_queued_request_has_its_blocks_brought_into_ram(engine, module_daemon):
    engine.run(PROMPT)
    module_daemon.client(timeout=60).flush()
    module_daemon.restart()
    engine.wait_for_hits(tokens(40, seed=1))
    engine.add(PROMPT)
    client = module_daemon.client()
    wait_until(lambda: {tier.name for tier in client.locate(engine.digests(PROMPT))} == {"RAM"})
    engine.drain()


@pytest.mark.parametrize("lost", [0, 3])
def test_a_block_lost_after_the_lookup_is_recomputed(engine, module_daemon, monkeypatch, lost):
    cold = engine.run(PROMPT)
    damage(module_daemon, engine.digests(PROMPT)[lost])
    engine.wait_for_hits(tokens(40, seed=1))
    # A prefetch could find the damage before the lookup has ended.
    monkeypatch.setattr(Client, "prefetch", lambda *_: None)
    assert engine.run(PROMPT).matches(cold)
    assert (engine.loaded, engine.failed) == (lost, 6 - lost)
    assert engine.run(PROMPT).matches(cold)
    assert engine.loaded == 6


def test_a_daemon_killed_between_lookup_and_load_costs_a_recompute(
    engine, module_daemon, monkeypatch
):
    cold = engine.run(PROMPT)
    gate = Gate(monkeypatch, transfer, "load")
    engine.add(PROMPT)
    engine.step_until(gate.reached.is_set)
    module_daemon.kill()
    gate.open.set()
    assert reply_of(*engine.drain()).matches(cold)
    module_daemon.start()


def pause(engine):
    engine.core.pause_scheduler("keep")
    engine.core.resume_scheduler()


def sleep(engine):
    engine.llm.sleep(level=1, mode="keep")
    engine.llm.wake_up()


def reset(engine):
    assert engine.llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True)


@pytest.mark.parametrize("interrupt", [pause, sleep, reset])
def test_a_load_in_flight_gives_way_and_its_request_goes_on(engine, monkeypatch, interrupt):
    others = [tokens(330, seed) for seed in (1, 2)]
    expected = [engine.run(PROMPT), *map(engine.recompute, others)]
    gate = Gate(monkeypatch, Pages, "write")
    engine.add(others[0], "1")
    engine.add(PROMPT, "0")
    engine.step_until(gate.reached.is_set)
    interrupt(engine)
    assert engine.scheduler.kv_cache_manager.usage == 0
    # These two take the pages that the load is about to write.
    engine.add(others[1], "2")
    threading.Timer(0.3, gate.open.set).start()
    replies = map(reply_of, sorted(engine.drain(), key=lambda output: output.request_id))
    assert all(reply.matches(true) for reply, true in zip(replies, expected, strict=True))
    engine.run(PROMPT)
    assert engine.loaded == 6


def test_a_pause_that_aborts_a_load_works(engine, monkeypatch):
    cold = engine.run(PROMPT)
    gate = Gate(monkeypatch, Pages, "write")
    engine.add(PROMPT)
    engine.step_until(gate.reached.is_set)
    engine.llm.llm_engine.abort_request(["request"])
    engine.core.pause_scheduler("abort")
    engine.core.resume_scheduler()
    gate.open.set()
    assert engine.run(PROMPT).matches(cold)
    assert engine.loaded == 6


def test_no_copy_outlasts_the_memory_that_sleep_takes_away(engine, module_daemon, monkeypatch):
    """On a GPU, vLLM makes this call before it unmaps the pages."""
    cold, other = engine.run(PROMPT), tokens(70, seed=1)
    gates = [Gate(monkeypatch, Pages, name) for name in ("write", "read")]
    engine.add(PROMPT, "loads")
    engine.add(other, "saves", new_tokens=100)
    engine.step_until(lambda: all(gate.reached.is_set() for gate in gates))
    engine.core.pause_scheduler("keep")
    for gate in gates:
        threading.Timer(0.2, gate.open.set).start()
    get_kv_transfer_group().unregister_kv_caches()
    half = worker_half()
    assert all(each.result.done() for each in half._loading)
    assert all(each.read.done() for each in half._saving)
    engine.settle()
    engine.core.resume_scheduler()
    replies = {output.request_id: reply_of(output) for output in engine.drain()}
    assert replies["loads"].matches(cold)
    assert replies["saves"].matches(engine.recompute(other, 100))


def test_a_pause_clears_nothing_and_keeps_the_scope(engine, module_daemon, our_log):
    cold, scopes = engine.run(PROMPT), engine.half.scopes
    engine.core.pause_scheduler("abort")
    engine.core.resume_scheduler()
    assert engine.run(PROMPT).matches(cold)
    assert (engine.loaded, engine.half.scopes, our_log(logging.INFO)) == (6, scopes, [])


def test_the_measured_prefill_rate_reaches_the_daemon(engine, monkeypatch):
    rates, original = [], Client.match

    def match(client, digests, prefill_tokens_per_sec):
        rates.append(prefill_tokens_per_sec)
        return original(client, digests)

    monkeypatch.setattr(Client, "match", match)
    engine.run(tokens(400, seed=1))
    engine.run(PROMPT)
    assert set(rates) == {None}
    monkeypatch.setattr(engine.half._rate, "_enabled", True)
    monkeypatch.setattr(engine.half._rate, "tokens_per_sec", None)
    start = time.monotonic()
    engine.run(tokens(400, seed=2))
    slowest = 400 / (time.monotonic() - start)
    engine.run(PROMPT)
    assert rates[-1] >= slowest


def test_a_healthy_run_logs_nothing(engine, our_log):
    engine.run_all([PROMPT, PROMPT])
    assert not our_log(logging.WARNING)
