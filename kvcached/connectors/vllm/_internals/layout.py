"""How vLLM groups the layers, and what their pages hold."""

from typing import Any, NamedTuple

import torch


class CacheGroup(NamedTuple):
    """Layers that share a block table."""

    manager: str
    block_size: int
    span: int
    """How many tokens a window looks back, or how many a chunk has."""
    is_cached: bool
    """Whether a hit in vLLM's own cache needs it. It rebuilds the others."""
    is_transferable: bool
    page_kinds: set[str]


class Layer(NamedTuple):
    """One layer's page on this rank."""

    name: str
    content_bytes: int
    """Without padding, and with the scales of quantised KV."""
    heads: int | None
    is_whole: bool
    """Whether every rank holds all of it."""
    is_plain: bool
    """Whether it is a key and a value for each head and token, and nothing else."""
    encoding: object
    """What its tensor's type and shape do not show of a state, or None."""


def groups(layout: Any) -> list[CacheGroup]:
    def describe(group: Any) -> CacheGroup:
        chunk = getattr(group.manager_config.params, "attention_chunk_size", 0)
        return CacheGroup(
            group.manager_cls.__name__.removesuffix("Manager"),
            group.block_size,
            chunk or group.sliding_window_reach,
            group.prefix_cacheable,
            group.enable_kv_transfer and not group.host_resident,
            {type(spec).__name__ for spec in group.kv_cache_specs.values()},
        )

    return [describe(group) for group in layout.kv_cache_groups]


def layers(config: Any, layout: Any, group: int) -> list[Layer]:
    def describe(name: str, spec: Any) -> Layer:
        content_bytes = spec.real_page_size_bytes
        if type(spec).__name__ == "MambaSpec":
            kernels = spec.mamba_type.name, config.mamba_config.backend.name
            encoding = spec.shapes, spec.dtypes, kernels
            return Layer(name, content_bytes, None, spec.tp_replicated, False, encoding)
        is_plain = (
            type(spec).__name__ == "AttentionSpec"
            and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR")
            and (spec.num_head_slots, spec.state_content_bytes, spec.cache_role) == (None,) * 3
            and spec.tokens_per_state == 1
        )
        return Layer(
            name, content_bytes, spec.num_kv_heads, spec.max_tp_shards == 1, is_plain, None
        )

    return [describe(*each) for each in layout.kv_cache_groups[group].kv_cache_specs.items()]


def is_written_early(layout: Any) -> bool:
    """Whether a step may zero pages, or copy states, before its forward pass."""
    return bool(layout.needs_kv_cache_zeroing or layout.has_mamba_layers)


def paged(cache: torch.Tensor, layout: Any) -> torch.Tensor:
    """A layer's cache with one of the scheduler's pages in each row."""
    from vllm.v1.kv_cache_interface import group_kernel_blocks

    return group_kernel_blocks(cache, layout.num_blocks)


def attention_backends(config: Any, layer_names: list[str]) -> list[str]:
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

    return sorted(each.get_name() for each in get_current_attn_backends(config, layer_names))


def own_rank(config: Any) -> int:
    from vllm.distributed import get_pp_group, get_tp_group

    stage, ranks = get_pp_group().rank_in_group, config.parallel_config.tensor_parallel_size
    return int(stage * ranks + get_tp_group().rank_in_group)


def total_kv_heads(config: Any, model: torch.nn.Module) -> dict[str, int]:
    """By layer, where a projection beside it deals its heads out to all ranks in order."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import QKVParallelLinear

    def plain(module: Any) -> Any:
        return getattr(module, "base_layer", module)  # inside a LoRA adapter's wrapper

    found = {}
    for parent in model.modules():
        children = list(map(plain, parent.children()))
        attentions = [each for each in children if isinstance(each, Attention)]
        projections = [each for each in children if type(each) is QKVParallelLinear]
        if len(attentions) == len(projections) == 1:
            (attention,), (projection,) = attentions, projections
            if (
                projection.tp_size == config.parallel_config.tensor_parallel_size
                and projection.num_kv_heads == attention.num_kv_heads
            ):
                found[attention.layer_name] = projection.total_num_kv_heads
    return found
