"""Prefill and decode apart. With its own cache off, one engine can play both parts."""

import logging
import threading
import time
from collections import Counter

import pytest

from kvcached.client.leases import Slots
from tests.connectors.models import tokens
from tests.engines.vllm_engine import (
    BLOCK,
    Gate,
    allow_async_scheduling,
    greedy,
    reply_of,
    running_engine,
)
from tests.engines.vllm_kinds import KINDS
from tests.engines.vllm_support import transfer_config

pytestmark = pytest.mark.timeout(600)
# What vLLM's proxies send.
TO_PREFILLER = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}


def send(engine, prompt, parameters, new_tokens=8, **fields):
    options = greedy(new_tokens, extra_args={"kv_transfer_params": parameters})
    engine.llm.llm_engine.add_request("request", {"prompt_token_ids": prompt, **fields}, options)


def prefill(engine, prompt, **more):
    """Returns the parameters for the decoder, without waiting for the saves."""
    send(engine, prompt, TO_PREFILLER | more, 1)
    return engine.drain()[0].kv_transfer_params


def decode(engine, prompt, parameters, **fields):
    """Returns the reply, the tokens that it did not compute, and the hand-off's outcomes."""
    before, computed = outcomes(engine), computed_tokens(engine)
    send(engine, prompt, parameters, **fields)
    (output,) = engine.drain()
    after = outcomes(engine)
    return reply_of(output), len(prompt) - (computed_tokens(engine) - computed), after - before


def computed_tokens(engine):
    return engine.counter("prompt_tokens_by_source", source="local_compute")


def outcomes(engine):
    metrics = [m for m in engine.llm.get_metrics() if m.name == "vllm:kvcached_handoffs"]
    return Counter({metric.labels["outcome"]: metric.value for metric in metrics})


def test_a_decoder_waits_for_the_blocks_and_only_when_they_may_come(
    llama, daemon, monkeypatch, our_log
):
    with running_engine(llama, daemon) as engine:
        # The reply outruns the save.
        prompt = tokens(200)
        cold = engine.recompute(prompt)
        with monkeypatch.context() as patch:
            gate = Gate(patch, Slots, "commit")
            parameters = prefill(engine, prompt)
            assert parameters["do_remote_prefill"] and not parameters["do_remote_decode"]
            threading.Timer(0.5, gate.open.set).start()
            reply, cached, outcome = decode(engine, prompt, parameters)
        assert reply.matches(cold) and (cached, outcome) == (6 * BLOCK, {"received": 1})

        # However slow the load looks, a decoder is not there to prefill.
        engine.settle()
        daemon.client(timeout=60).flush()
        daemon.restart()
        engine.wait_for_hits(tokens(40, seed=1))
        with monkeypatch.context() as patch:
            patch.setattr(engine.half._rate, "tokens_per_sec", 1e14)
            assert decode(engine, prompt, parameters)[1:] == (6 * BLOCK, {"received": 1})

        # None of these may wait for the engine's timeout, which is 30 s.
        began = time.monotonic()
        assert decode(engine, prompt, parameters, cache_salt="s")[1:] == (0, {"other_scope": 1})
        other = tokens(200)[:100] + tokens(100, seed=3)
        assert decode(engine, other, parameters)[1:] == (3 * BLOCK, {"other_scope": 1})
        unsaved = prefill(engine, tokens(200, seed=2), max_offload_tokens=0)
        assert outcomes(engine)["nothing_to_send"] == 1
        assert decode(engine, tokens(200, seed=2), unsaved)[1:] == (0, {})
        for seed, garbled in enumerate([5, "1:", "2:192:" + 32 * "0", None], 10):
            given = parameters | {"kvcached_handoff": garbled}
            assert decode(engine, tokens(200, seed), given)[1:] == (0, {})
        assert time.monotonic() - began < 25

        engine.settle()
        daemon.client(timeout=60).clear()
        monkeypatch.setattr(engine.half._link, "timeout", 0.3)
        reply, cached, outcome = decode(engine, prompt, parameters)
        assert reply.matches(cold) and (cached, outcome) == (0, {"late": 1})
        advice = [line for line in our_log(logging.WARNING) if "handed off" in line]
        assert ["scopes" in advice[0], "peers" in advice[1]] == [True, True]

        engine.settle()
        daemon.kill()
        reply, cached, outcome = decode(engine, prompt, parameters)
        assert reply.matches(cold) and (cached, outcome) == (0, {"daemon_away": 1})


@pytest.mark.parametrize("name", ["Mistral", "Gemma 3", "Granite"])
def test_windows_and_states_are_handed_off_too(name, daemon, tmp_path, monkeypatch):
    kind = KINDS[name]
    allow_async_scheduling(monkeypatch)
    options = kind.options | {"enable_prefix_caching": True, "async_scheduling": True}
    block = options.get("block_size", BLOCK)
    with running_engine(kind.save(tmp_path), daemon, **options) as engine:
        for length in (256, 257, 300):
            prompt = tokens(length, seed=length)
            cold = engine.recompute(prompt)
            parameters = prefill(engine, prompt)
            engine.settle()
            engine.forget()
            reply, cached, outcome = decode(engine, prompt, parameters)
            assert reply.matches(cold)
            assert (cached, outcome) == ((length - 1) // block * block, {"received": 1})


def test_a_prefiller_with_two_ranks_sends_its_blocks_before_it_rests(llama, daemon, monkeypatch):
    """After a remote call, ranks hold their saves back for as many steps as can be in flight."""
    allow_async_scheduling(monkeypatch)
    with running_engine(llama, daemon, tensor_parallel_size=2, async_scheduling=True) as engine:
        engine.settle()
        prefill(engine, prompt := tokens(200))
        engine.settle()
        held = [daemon.client().match(engine.digests(prompt, rank)) for rank in range(2)]
        assert held == [6, 6]


def test_beside_another_connector_the_hand_off_is_that_connector_s(llama, daemon):
    """vLLM stops if two connectors answer with the same keys."""
    other = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    config = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [transfer_config(daemon.uds), other]},
    }
    with running_engine(llama, daemon, kv_transfer_config=config) as engine:
        assert prefill(engine, tokens(200)) is None
