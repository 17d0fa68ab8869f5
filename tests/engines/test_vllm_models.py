"""Each kind of model gives the right output, or is refused at start-up by name."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvcached.connectors import Unsupported
from kvcached.connectors.vllm import _fit
from tests.connectors.models import LATENT_ATTENTION, MIXED_WINDOWS, tokens
from tests.engines.vllm_engine import running_engine

PROMPT = tokens(200)
HYBRID = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "num_local_experts": 0}


def test_a_model_that_mixes_windows_with_full_attention_is_exact(model_folder, daemon):
    with running_engine(model_folder("gemma2", **MIXED_WINDOWS), daemon) as engine:
        turn = PROMPT + engine.run(PROMPT, 60).tokens + tokens(10)
        reply = engine.run(turn)
        assert engine.loaded == 8
        assert reply.matches(engine.recompute(turn))


def test_latent_attention_pages_are_restored_exactly(model_folder, daemon, monkeypatch):
    # The CPU's backend can decode after a prefix, though not prefill: so leave it one token.
    monkeypatch.setattr(_fit, "_BACKENDS_WITHOUT_PREFIXES", [])
    folder = model_folder("deepseek_v2", **LATENT_ATTENTION)
    with running_engine(folder, daemon, block_size=16) as engine:
        cold = engine.run(PROMPT[:192], 9)
        warm = engine.run(PROMPT[:192] + cold.tokens[:1])
        assert engine.loaded == 12
        assert warm == (cold.tokens[1:], cold.logprobs[1:])


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("mistral", {"sliding_window": 48}, "MistralForCausalLM.*SlidingWindow"),
        ("deepseek_v2", LATENT_ATTENTION, "DeepseekV2ForCausalLM.*CPU_MLA"),
        ("granitemoehybrid", HYBRID, "GraniteMoeHybridForCausalLM.*hybrid"),
    ],
    ids=["sliding window", "latent attention on a CPU", "hybrid"],
)
def test_the_rest_are_refused_by_name(model_folder, daemon, kind, changes, name):
    folder = model_folder(kind, **changes)
    with pytest.raises(Unsupported, match=name), running_engine(folder, daemon):
        pass


def test_a_version_whose_interface_does_not_fit_is_told_so(monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "handle_preemptions")
    with pytest.raises(Unsupported, match=r"does not fit.*handle_preemptions.*Install vLLM 0\.35"):
        _fit.check_interface()
