"""Refuses, at start-up and by name, whatever the connector cannot restore exactly."""

from typing import Any, NoReturn

from kvcached.connectors import Unsupported
from kvcached.connectors._shared.engine import Engine

VLLM = Engine("vLLM", "vllm", "0.35")

# vLLM silently ignores a hook that it does not have, and without these, wrong bytes could be saved.
_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_NEEDED = (
    (_BASE, "KVConnectorBase_V1.bind_kv_cache_manager"),
    (_BASE, "KVConnectorBase_V1.handle_preemptions"),
    (_BASE, "KVConnectorBase_V1.on_new_request"),
    (_BASE, "KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware"),
    ("vllm.distributed.kv_transfer.kv_connector.utils", "get_current_attn_backends"),
    ("vllm.v1.kv_cache_interface", "KVCacheGroup.distinct_specs"),
    ("vllm.v1.kv_cache_interface", "group_kernel_blocks"),
    ("vllm.v1.metrics.cache_hit_source", "CacheHitSource"),
)
_PLAIN_SPECS = ("AttentionSpec", "MLAAttentionSpec")
# These prefill as if nothing came before, and vLLM turns its own prefix cache off for them.
_BACKENDS_WITHOUT_PREFIXES = ["CPU_MLA"]


def check_interface() -> None:
    VLLM.require(_NEEDED)


def refuse(config: Any, reason: str) -> NoReturn:
    model = config.model_config
    raise Unsupported(
        f"kvcached cannot cache {model.architecture} ({model.model}): {reason}. "
        "To run without kvcached, leave out --kv-transfer-config."
    )


def check_model(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    if model.is_hybrid or model.is_attention_free:
        refuse(config, "it is a hybrid or state-space model, whose state is not kept by token")
    if model.is_encoder_decoder or model.is_diffusion or config.attention_config.use_non_causal:
        refuse(config, "a token's KV depends on more than the tokens before it")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse(config, "context parallelism spreads a block's tokens over ranks")
    if config.cache_config.prefix_match_unit not in (None, config.cache_config.block_size):
        refuse(config, "--prefix-match-unit makes vLLM rewrite parts of blocks")


def check_backends(config: Any, names: list[str]) -> None:
    for name in set(names).intersection(_BACKENDS_WITHOUT_PREFIXES):
        refuse(config, f"its attention backend, {name}, cannot continue from a cached prefix")


def check_layout(config: Any, layout: Any) -> None:
    groups = layout.kv_cache_groups
    kinds = [group.manager_cls.__name__.removesuffix("Manager") for group in groups]
    if kinds != ["FullAttention"]:
        refuse(
            config,
            f"its KV cache is of kind {' + '.join(kinds) or 'none'}, and only one group that "
            "keeps every token, as for full attention, can be restored",
        )
    for spec in groups[0].distinct_specs:
        if type(spec).__name__ not in _PLAIN_SPECS:
            refuse(config, f"its KV cache has pages of kind {type(spec).__name__}")
        if spec.cache_role is not None or spec.tokens_per_state != 1:
            refuse(config, "its KV cache is sparse or compressed")
    if layout.needs_kv_cache_zeroing:
        refuse(config, "its layers keep KV in different precisions")
