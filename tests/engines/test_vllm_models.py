"""Each kind of model gives the right output, or is refused at start-up by name."""

import logging
import re

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvcached.connectors import Unsupported
from kvcached.connectors._shared import host, pages, plain
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._shards import Shards
from tests.connectors.models import LATENT_ATTENTION, MIXED_WINDOWS, tokens
from tests.engines.vllm_engine import BIDIRECTIONAL, running_engine
from tests.engines.vllm_kinds import KINDS
from tests.engines.vllm_support import transfer_config

PROMPT = tokens(200)
HYBRID = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "num_local_experts": 0}


def test_without_the_hybrid_manager_every_layer_keeps_every_token(model_folder, daemon):
    folder = model_folder("gemma2", **MIXED_WINDOWS)
    with running_engine(folder, daemon, disable_hybrid_kv_cache_manager=True) as engine:
        turn = PROMPT + engine.run(PROMPT, 60).tokens + tokens(10)
        reply = engine.run(turn)
        assert engine.loaded == 8
        assert reply.matches(engine.recompute(turn))


def test_latent_attention_pages_are_restored_exactly(model_folder, daemon, monkeypatch):
    # The CPU's backend can decode after a prefix, though not prefill: so leave it one token.
    monkeypatch.setattr(_internals, "backends_without_prefixes", set)
    folder = model_folder("deepseek_v2", **LATENT_ATTENTION)
    with running_engine(folder, daemon, block_size=16) as engine:
        cold = engine.run(PROMPT[:192], 9)
        warm = engine.run(PROMPT[:192] + cold.tokens[:1])
        assert engine.loaded == 12
        assert warm == (cold.tokens[1:], cold.logprobs[1:])


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("deepseek_v2", LATENT_ATTENTION, "DeepseekV2ForCausalLM.*CPU_MLA"),
        ("granitemoehybrid", HYBRID, "GraniteMoeHybridForCausalLM.*enable-prefix-caching"),
        ("hrm_text", BIDIRECTIONAL, "HrmTextForCausalLM.*cached prefix"),
    ],
    ids=["latent attention on a CPU", "states with no prefix cache", "bidirectional prefill"],
)
def test_the_rest_are_refused_by_name(model_folder, daemon, our_log, kind, changes, name):
    folder = model_folder(kind, **changes)
    with pytest.raises(Unsupported, match=f"{name}.*run_uncached"), running_engine(folder, daemon):
        pass
    # On a CPU, a recurrent layer takes no more than a block in a step.
    options = {"max_num_batched_tokens": 128, "block_size": 128} if "hybrid" in kind else {}
    assert_runs_uncached(folder, daemon, our_log, name, **options)


def assert_runs_uncached(folder, daemon, our_log, reason, **options):
    with running_engine(folder, daemon, {"on_unsupported": "run_uncached"}, **options) as engine:
        assert engine.run(PROMPT).matches(engine.run(PROMPT))
        assert engine.uncached("unsupported") == 2
    (line,) = our_log(logging.WARNING)
    assert re.search(f"{reason}.*runs uncached", line)
    assert not daemon.client().stats().puts


def test_a_version_whose_interface_does_not_fit_is_told_so(llama, daemon, our_log, monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "handle_preemptions")
    reason = r"does not fit.*handle_preemptions.*Install vLLM 0\.36"
    with pytest.raises(Unsupported, match=reason), running_engine(llama, daemon):
        pass
    assert_runs_uncached(llama, daemon, our_log, reason)


def test_a_worker_falls_back_from_copies_that_fail_its_self_test(
    llama, daemon, our_log, monkeypatch
):
    monkeypatch.setattr(pages, "_failed_ways", set())
    monkeypatch.setattr(host, "copy", lambda *_: None)
    with running_engine(llama, daemon) as engine:
        (line,) = our_log(logging.WARNING)
        assert re.search("plain torch copies.*self-test", line)
        assert engine.run(PROMPT).matches(engine.run(PROMPT))
        assert engine.loaded == 6

    monkeypatch.setattr(plain, "copy", lambda *_: None)
    with pytest.raises(Unsupported, match="self-test"), running_engine(llama, daemon):
        pass


def test_an_engine_with_an_unsafe_setting_runs_uncached(llama, daemon, our_log):
    with running_engine(
        llama, daemon, scheduler_cls="vllm.v1.core.sched.scheduler.Scheduler"
    ) as engine:
        engine.run_all([PROMPT, PROMPT])
        assert engine.uncached("scheduler_config.scheduler_cls") == 2
    (line,) = our_log(logging.WARNING)
    assert "scheduler_cls" in line
    assert not daemon.client().stats().puts


@pytest.mark.parametrize("group", [0, -1], ids=["the first", "the last"])
def test_the_self_test_covers_every_group(folder_of, daemon, monkeypatch, group):
    copy, start = Pages.copy, Shards.start

    def break_one_group(shards):
        broken = list(shards.own.values())[group]
        monkeypatch.setattr(Pages, "copy", lambda m, *a, **n: m is broken or copy(m, *a, **n))
        start(shards)

    monkeypatch.setattr(pages, "_failed_ways", set())
    monkeypatch.setattr(Shards, "start", break_one_group)
    with (
        pytest.raises(Unsupported, match="self-test"),
        running_engine(folder_of("Granite"), daemon, **KINDS["Granite"].options),
    ):
        pass


def test_states_are_cached_inside_a_multi_connector(folder_of, daemon):
    ours = transfer_config(daemon.uds, timeout=30, skip_slow_loads=False)
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    options = KINDS["Granite"].options | {
        "kv_transfer_config": both | {"kv_connector_extra_config": {"connectors": [ours]}}
    }
    with running_engine(folder_of("Granite"), daemon, **options) as engine:
        cold = engine.run(PROMPT)
        engine.forget()
        assert engine.run(PROMPT).matches(cold)
        assert engine.loaded == 2
