"""Tiny models of real architectures, with random weights."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256
# Large weights make attention sharp, so that one wrong block changes the output.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "first_k_dense_replace": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
}
MIXED_WINDOWS = {"head_dim": 32, "sliding_window": 48}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Models whose caches have more than full attention, by the changes that make each tiny.
KINDS = {
    "mistral": {"sliding_window": 40},
    "gemma3_text": MIXED_WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": MIXED_WINDOWS | _EXPERTS,
    "llama4_text": _EXPERTS
    | {
        "head_dim": 32,
        "intermediate_size_mlp": 128,
        "attention_chunk_size": 40,
        "no_rope_layers": [1, 0],
    },
    "mamba2": {"num_heads": 8, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 32},
    "granitemoehybrid": _MAMBA
    | _EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64},
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention"],
        "num_hidden_layers": 3,
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _GATED_DELTA,
}


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_SIZES | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def model_of(kind, seed=0, **changes):
    """One of `KINDS`, whose recurrent states fade so slowly that a wrong one shows."""
    model = tiny_model(kind, seed, **KINDS.get(kind, {}) | changes)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return model


def tokens(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(8, VOCABULARY - 8) for _ in range(count)]
