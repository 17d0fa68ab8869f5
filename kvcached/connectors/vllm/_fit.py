"""Refuses, at start-up and by name, whatever the connector cannot restore exactly."""

from typing import Any, NoReturn

from kvcached.connectors import Unsupported
from kvcached.connectors.vllm import _internals

_PLAIN_PAGES = {"AttentionSpec", "MLAAttentionSpec"}


def refuse(config: Any, reason: str) -> NoReturn:
    model = config.model_config
    raise Unsupported(f"kvcached cannot cache {model.architecture} ({model.model}): {reason}.")


def check_model(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    if model.is_hybrid or model.is_attention_free:
        refuse(config, "it is a hybrid or state-space model, whose state is not kept by token")
    if (
        model.is_encoder_decoder
        or model.is_diffusion
        or config.attention_config.use_non_causal
        or not getattr(model.hf_text_config, "is_causal", True)
    ):
        refuse(config, "a token's KV depends on more than the tokens before it")
    if not model.is_prefix_caching_supported or _internals.model_forbids_prefixes(config):
        refuse(config, "vLLM itself does not continue this model from a cached prefix")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse(config, "context parallelism spreads a block's tokens over ranks")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        refuse(config, "each rank has a scheduler of its own, and they could disagree on a hit")
    if config.cache_config.prefix_match_unit not in (None, config.cache_config.block_size):
        refuse(config, "--prefix-match-unit makes vLLM rewrite parts of blocks")


def check_backends(config: Any, names: list[str]) -> None:
    for name in _internals.backends_without_prefixes().intersection(names):
        refuse(config, f"its attention backend, {name}, cannot continue from a cached prefix")


def only_group(config: Any, layout: Any) -> _internals.Group:
    """The one group of layers that the KV cache must consist of."""
    groups = _internals.groups(layout)
    kinds = [group.kind for group in groups]
    if kinds != ["FullAttention"]:
        remedy = ": try --disable-hybrid-kv-cache-manager" if "FullAttention" in kinds else ""
        refuse(
            config,
            f"its KV cache is of kind {' + '.join(kinds) or 'none'}, and only one group that "
            f"keeps every token, as for full attention, can be restored{remedy}",
        )
    for kind in groups[0].page_kinds - _PLAIN_PAGES:
        refuse(config, f"its KV cache has pages of kind {kind}")
    if not groups[0].is_dense:
        refuse(config, "its KV cache is sparse or compressed")
    if layout.needs_kv_cache_zeroing:
        refuse(config, "its layers keep KV in different precisions")
    return groups[0]
