"""Refuses, at start-up and by name, whatever the connector cannot restore exactly."""

from typing import Any, NoReturn

from kvcached.connectors import Unsupported
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._groups import Group, Kind

_KINDS = {
    "FullAttention": Kind.FULL,
    "SlidingWindow": Kind.WINDOW,
    "ChunkedLocalAttention": Kind.CHUNKED,
    "Mamba": Kind.STATE,
}
# vLLM's own hits do without these, and compute again what they held.
_REBUILT = {"SlidingWindow", "CircularBuffer"}
# A page of these means the same wherever it lies.
_PAGE_KINDS = {"AttentionSpec", "MLAAttentionSpec", "NVFP4AttentionSpec", "MambaSpec"}


def refuse(config: Any, reason: str) -> NoReturn:
    model = config.model_config
    raise Unsupported(f"kvcached cannot cache {model.architecture} ({model.model}): {reason}.")


def check_model(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    if (
        model.is_encoder_decoder
        or model.is_diffusion
        or config.attention_config.use_non_causal
        or not getattr(model.hf_text_config, "is_causal", True)
    ):
        refuse(config, "a token's KV depends on more than the tokens before it")
    # For a model with only recurrent layers, vLLM leaves prefix caching to the user.
    is_recurrent = model.is_attention_free and model.runner_type == "generate"
    has_prefixes = model.is_prefix_caching_supported or is_recurrent
    if not has_prefixes or _internals.model_forbids_prefixes(config):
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


def cached_groups(config: Any, layout: Any) -> list[Group]:
    """The groups of layers that a hit must restore."""
    found = []
    for number, group in enumerate(_internals.groups(layout)):
        if not group.is_cached and group.manager in _REBUILT:
            continue
        if group.manager not in _KINDS or not (group.is_cached and group.is_transferable):
            is_window = group.manager.endswith("SlidingWindow")
            remedy = ": try --disable-hybrid-kv-cache-manager" if is_window else ""
            refuse(config, f"its KV cache has a group of kind {group.manager}{remedy}")
        for kind in sorted(group.page_kinds - _PAGE_KINDS):
            refuse(config, f"its KV cache has pages of kind {kind}")
        if _KINDS[group.manager] is Kind.STATE:
            _check_states(config)
        found.append(Group(number, _KINDS[group.manager], group.block_size, group.span))
    return found or refuse(config, "it has no KV that a later request could reuse")


def _check_states(config: Any) -> None:
    cache = config.cache_config
    if not cache.enable_prefix_caching:
        refuse(config, "vLLM keeps its recurrent states only with --enable-prefix-caching")
    if cache.use_replayssm or cache.use_kda_recoverssm:
        refuse(config, "--use-replayssm keeps a part of each state outside the KV pages")
