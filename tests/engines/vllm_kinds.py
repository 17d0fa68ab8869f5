"""Tiny models of each kind of KV cache, with what vLLM needs to run them on a CPU."""

from typing import NamedTuple

from tests.connectors.models import model_of

_COMMON = {"enable_prefix_caching": True, "max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20}
# On a CPU, a Mamba layer takes no more than a block in a step.
_BLOCK_A_STEP = {"block_size": 128, "max_num_batched_tokens": 128, "max_num_seqs": 4}
_FIVE_TO_ONE = ["sliding_attention"] * 5 + ["full_attention"]


class Kind(NamedTuple):
    architecture: str
    groups: set
    """The managers of vLLM's groups."""
    changes: dict = {}  # noqa: RUF012
    own_options: dict = {}  # noqa: RUF012

    @property
    def options(self):
        return _COMMON | self.own_options

    def save(self, folder, seed=0):
        model_of(self.architecture, seed, **self.changes).save_pretrained(folder)
        return folder


KINDS = {
    "Llama": Kind("llama", {"FullAttention"}),
    "Mistral": Kind("mistral", {"SlidingWindow"}),
    "Gemma 3": Kind(
        "gemma3_text",
        {"FullAttention", "SlidingWindow"},
        {"num_hidden_layers": 6, "layer_types": _FIVE_TO_ONE, "sliding_window": 64},
    ),
    "gpt-oss": Kind("gpt_oss", {"FullAttention", "SlidingWindow"}, {}, {"dtype": "bfloat16"}),
    "Llama 4": Kind(
        "llama4_text",
        {"FullAttention", "ChunkedLocalAttention"},
        {"attention_chunk_size": 128, "moe_layers": [], "interleave_moe_layer_step": 4},
    ),
    "Granite": Kind(
        "granitemoehybrid", {"FullAttention", "Mamba"}, {"num_local_experts": 0}, _BLOCK_A_STEP
    ),
    "Nemotron-H": Kind("nemotron_h", {"FullAttention", "Mamba"}, {}, _BLOCK_A_STEP),
    "Qwen3.5": Kind(
        "qwen3_5_text",
        {"FullAttention", "Mamba"},
        {
            "head_dim": 256,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
        },
        {"dtype": "bfloat16", "block_size": 128},
    ),
    "Mamba 2": Kind(
        "mamba2", {"Mamba"}, {"intermediate_size": 256}, _BLOCK_A_STEP | {"mamba_block_size": 128}
    ),
}
