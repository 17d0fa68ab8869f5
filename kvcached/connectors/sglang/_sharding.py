"""How tensor parallelism divides a pool's pages, and which rank saves what several hold.

A page is stored as shards. Where it is certain what each rank holds, the shards do not depend on
the number of ranks, so that engines of different sizes share them.
"""

import math
from typing import Any, NamedTuple

from sglang.srt.runtime_context import process_model_config

from kvcached.connectors.sglang._memory import head_axis
from kvcached.connectors.sglang._safe_settings import setting
from kvcached.connectors.sglang._scope import weights_depend_on_ranks

# Their attention layers all divide one number of KV heads as `QKVParallelLinear` does: in order,
# and with each head on neighbouring ranks if there are more ranks than heads.
EVENLY_DIVIDED = frozenset(
    """Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration Glm4MoeForCausalLM
    GptOssForCausalLM GraniteMoeHybridForCausalLM LlamaForCausalLM MistralForCausalLM
    MixtralForCausalLM NemotronHForCausalLM Phi3ForCausalLM Qwen2ForCausalLM Qwen2MoeForCausalLM
    Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM Qwen3_5ForConditionalGeneration
    Qwen3_5MoeForConditionalGeneration""".split()  # noqa: SIM905
)
MIN_PAGE_TOKENS = 16
"""Smaller pages make blocks that are too small to be cheap, and are not cut further."""
_PORTABLE_SHARDS = 8


class Sharding(NamedTuple):
    ranks: int
    shards: int
    """One of the two divides the other."""
    is_portable: bool = False
    """Whether another number of ranks would have the same bytes in them."""

    def of_rank(self, rank: int) -> range:
        first = rank * self.shards // self.ranks
        return range(first, first + max(1, self.shards // self.ranks))

    @property
    def replicas(self) -> int:
        """How many neighbouring ranks hold each shard."""
        return max(1, self.ranks // self.shards)


def sharding_of(pool: Any, storage: Any) -> Sharding:
    """`storage` is SGLang's `HiCacheStorageConfig`."""
    ranks, kind = storage.tp_size, type(pool).__name__
    is_portable = storage.attn_cp_size == 1 and not weights_depend_on_ranks()
    # Beside latent attention, states and the heads of a draft are still divided.
    if storage.is_rank_replicated and not ("MHA" in kind or "Mamba" in kind):
        return Sharding(ranks, 1, is_portable)
    if not (heads := _total_heads(pool, storage)):
        return Sharding(ranks, ranks)
    shards = min(ranks, heads)
    if is_portable and pool.page_size >= MIN_PAGE_TOKENS:
        return Sharding(ranks, math.lcm(shards, math.gcd(heads, _PORTABLE_SHARDS)), True)
    return Sharding(ranks, shards)


def writers(sharding: Sharding, storage: Any) -> int:
    """How many neighbouring ranks take turns to save a shard: its replicas on one machine."""
    if storage.attn_cp_size > 1:
        return 1
    machines_per_stage = max(1, setting("nnodes") // storage.pp_size)
    if machines_per_stage == 1:
        return sharding.replicas
    return math.gcd(sharding.replicas, max(1, setting("tp_size") // machines_per_stage))


def _total_heads(pool: Any, storage: Any) -> int | None:
    """The model's KV heads, if it is certain which of them this rank's pool holds."""
    model, ranks = process_model_config(), storage.tp_size
    if (
        head_axis(pool) is None
        or pool.pool_label not in ("kv", "full", "swa")
        or pool.layer_num != pool.target_layer_num  # The others are a draft's.
        or storage.attn_cp_size > 1
        or model.hf_config.architectures[0] not in EVENLY_DIVIDED
        or str(getattr(model.model_impl, "value", model.model_impl)) not in ("auto", "sglang")
    ):
        return None
    heads: int = model.get_total_num_kv_heads()
    divides = heads % ranks == 0 or ranks % heads == 0
    return heads if divides and pool.head_num == max(1, heads // ranks) else None
