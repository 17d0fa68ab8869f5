"""All that the connector uses of vLLM beyond the documented connector interface.

vLLM is imported inside the functions, so that a release which lacks something is refused by
`check_interface`, and can still run uncached.
"""

import copy
import logging
from contextlib import suppress
from typing import Any

from kvcached import Tier
from kvcached.connectors._shared.engine import Engine
from kvcached.connectors.vllm._internals.layout import (
    CacheGroup,
    Layer,
    attention_backends,
    groups,
    is_written_early,
    layers,
    own_rank,
    paged,
    total_kv_heads,
)
from kvcached.connectors.vllm._internals.publisher import Publisher, reports_reused_blocks
from kvcached.connectors.vllm._internals.scheduler import (
    NO_PAGE,
    Scheduler,
    SideWrites,
    loop_waker,
    side_writes,
)
from kvcached.connectors.vllm._internals.worker import Worker

__all__ = [
    "NO_PAGE",
    "CacheGroup",
    "Layer",
    "Publisher",
    "Scheduler",
    "SideWrites",
    "Worker",
    "attention_backends",
    "groups",
    "is_written_early",
    "layers",
    "loop_waker",
    "own_rank",
    "paged",
    "reports_reused_blocks",
    "side_writes",
    "total_kv_heads",
]

VLLM = Engine("vLLM", "vllm", "0.36")

# vLLM silently ignores a hook that it does not have, and without these, wrong bytes could be saved.
_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_NEEDED = (
    (_BASE, "KVConnectorBase_V1.bind_kv_cache_manager"),
    (_BASE, "KVConnectorBase_V1.build_connector_worker_meta"),
    (_BASE, "KVConnectorBase_V1.get_transfer_results"),
    (_BASE, "KVConnectorBase_V1.handle_preemptions"),
    (_BASE, "KVConnectorBase_V1.on_kv_cache_ready"),
    (_BASE, "KVConnectorBase_V1.on_new_request"),
    (_BASE, "KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware"),
    (_BASE, "KVConnectorBase_V1.unregister_kv_caches"),
    ("vllm.config", "VllmConfig.max_concurrent_batches"),
    ("vllm.distributed.kv_transfer.kv_connector.utils", "get_current_attn_backends"),
    ("vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter"),
    ("vllm.multimodal.hasher", "MultiModalHasher.hash_kwargs"),
    ("vllm.v1.core.block_pool", "BlockPool.touch"),
    ("vllm.v1.core.kv_cache_manager", "KVCacheManager.evict_blocks"),
    ("vllm.v1.core.kv_cache_manager", "KVCacheManager.take_boundary_state_offloads"),
    ("vllm.v1.core.kv_cache_utils", "make_block_hash_with_group_id"),
    ("vllm.v1.core.sched.scheduler", "Scheduler._reserve_parked"),
    ("vllm.v1.core.sched.scheduler", "Scheduler.reset_prefix_cache"),
    ("vllm.v1.kv_cache_interface", "group_kernel_blocks"),
    ("vllm.v1.metrics.cache_hit_source", "CacheHitSource"),
    ("vllm.v1.request", "Request.skip_reading_external_kv"),
    ("vllm.v1.request", "RequestStatus.WAITING_FOR_REMOTE_KVS"),
    ("vllm.v1.worker.worker_base", "WorkerWrapperBase.__getattr__"),
)
_HIT_SOURCES = {
    Tier.RAM: "HOST",
    Tier.SSD: "DISK",
    Tier.REMOTE: "P2P",
    None: "P2P",  # It matched, and this node does not hold it.
    Tier.GPU: "EXTERNAL_UNSPECIFIED",  # Another engine's report hides the tier.
}


def check_interface() -> None:
    VLLM.require(_NEEDED)


def register(connector: type) -> None:
    """`MultiConnector` finds a child's statistics by name, in vLLM's own registry."""
    with suppress(ImportError, AttributeError, ValueError):  # the last if it is there already
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        name = connector.__name__
        KVConnectorFactory.register_connector(name, connector.__module__, name)


def log_through_vllm() -> None:
    """Give our log lines the level, format and destination of vLLM's."""
    ours = logging.getLogger("kvcached")
    ours.parent = logging.getLogger("vllm")
    ours.setLevel(ours.level)  # forgets the levels that were worked out under the root logger


def hit_source(tier: Tier | None) -> Any:
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return CacheHitSource[_HIT_SOURCES[tier]]


def request_types() -> dict[str, type]:
    """The classes whose fields make up a request."""
    from vllm import PoolingParams, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.request import Request

    kinds = Request, SamplingParams, PoolingParams, LoRARequest
    return {kind.__name__: kind for kind in (*kinds, MultiModalFeatureSpec, PlaceholderRange)}


def media_content_hash(feature: Any) -> str | None:
    """A hash of an image or a sound as the model gets it, if the request carries that."""
    from vllm.multimodal.hasher import MultiModalHasher

    if feature.data is None or feature.is_metadata_only:
        return None
    return str(MultiModalHasher.hash_kwargs("blake3", **feature.data.get_data()))


def awaits_load(request: Any) -> bool:
    """True until vLLM has put the loaded pages into its own prefix cache."""
    return bool(request.status.name == "WAITING_FOR_REMOTE_KVS")


# The configuration.


def configured_at_ns(config: Any) -> int | None:
    """A Unix time before the weights were read, if vLLM shows one."""
    return int(config.instance_id) if config.instance_id.isdigit() else None


def model_forbids_prefixes(config: Any) -> bool:
    """Whether the model's own set-up turns off prefix caching or chunked prefill.

    The flags do not tell that from the user's choice, so the set-up runs again on a copy.
    """

    def allows(each: Any) -> bool:
        caches = each.cache_config.enable_prefix_caching
        return bool(caches and each.scheduler_config.enable_chunked_prefill)

    if allows(config):
        return False
    trial = copy.copy(config)
    for name, section in vars(config).items():
        if name.endswith("_config"):
            vars(trial)[name] = copy.copy(section)
    model = trial.model_config
    model.hf_config, model.hf_text_config = copy.deepcopy((model.hf_config, model.hf_text_config))
    model.config_updated = False
    trial.cache_config.enable_prefix_caching = trial.scheduler_config.enable_chunked_prefill = True
    try:
        trial.try_verify_and_update_config()
    except (ValueError, AssertionError, NotImplementedError):
        return True
    return not allows(trial)


def backends_without_prefixes() -> set[str]:
    """The attention backends for which vLLM turns its own prefix cache off."""
    from vllm import envs

    return {"CPU_MLA", *(("FLASHINFER", "TRITON_MLA") if envs.VLLM_BATCH_INVARIANT else ())}
