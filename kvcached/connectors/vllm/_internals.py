"""All that the connector uses of vLLM beyond the documented connector interface.

vLLM is imported inside the functions, so that a release which lacks something is refused by
`check_interface`, and can still run uncached.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from kvcached import Tier
from kvcached.connectors._shared.engine import Engine

VLLM = Engine("vLLM", "vllm", "0.36")

# vLLM silently ignores a hook that it does not have, and without these, wrong bytes could be saved.
_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_NEEDED = (
    (_BASE, "KVConnectorBase_V1.bind_kv_cache_manager"),
    (_BASE, "KVConnectorBase_V1.build_connector_worker_meta"),
    (_BASE, "KVConnectorBase_V1.handle_preemptions"),
    (_BASE, "KVConnectorBase_V1.on_kv_cache_ready"),
    (_BASE, "KVConnectorBase_V1.on_new_request"),
    (_BASE, "KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware"),
    (_BASE, "KVConnectorBase_V1.unregister_kv_caches"),
    ("vllm.config", "VllmConfig.max_concurrent_batches"),
    ("vllm.distributed.kv_transfer.kv_connector.utils", "get_current_attn_backends"),
    ("vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter"),
    ("vllm.multimodal.hasher", "MultiModalHasher.hash_kwargs"),
    ("vllm.v1.core.kv_cache_manager", "KVCacheManager.evict_blocks"),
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


def keep_one_group(config: Any) -> None:
    """Have sliding-window layers keep every token, in one group with the others."""
    config.scheduler_config.disable_hybrid_kv_cache_manager = True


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


# The layout of the KV cache.


class Group(NamedTuple):
    """Layers that share a block table."""

    kind: str
    block_size: int
    page_bytes: int
    layer_names: list[str]
    page_kinds: set[str]
    is_dense: bool


def groups(layout: Any) -> list[Group]:
    def describe(group: Any) -> Group:
        specs = group.kv_cache_specs.values()
        return Group(
            group.manager_cls.__name__.removesuffix("Manager"),
            group.block_size,
            group.page_size_bytes,
            list(group.kv_cache_specs),
            {type(spec).__name__ for spec in specs},
            all(not getattr(s, "cache_role", None) and s.tokens_per_state == 1 for s in specs),
        )

    return [describe(group) for group in layout.kv_cache_groups]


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


# The objects that own the connector. vLLM does not hand them over, but they are its callers.


def _caller(kind: type) -> Any:
    def callers() -> Iterator[object]:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            yield frame.f_locals.get("self")

    for caller in callers():
        if isinstance(caller, kind):
            return caller
    raise AttributeError(f"no {kind.__name__} sets the connector up")


class Scheduler:
    """vLLM's scheduler. Make this while the scheduler binds its cache manager."""

    def __init__(self, manager: Any, connector: object) -> None:
        from vllm.v1.core.sched import scheduler

        self._scheduler = _caller(scheduler.Scheduler)
        self._manager = manager
        self.has_only_our_connector = self._scheduler.connector is connector
        # The default fails the request. Inside `MultiConnector` the setting is out of our reach.
        self._scheduler.recompute_kv_load_failures = True
        if self.has_only_our_connector:
            # Our loads are ordered after the steps in flight, so freed pages need not wait for
            # those. Pages that wait would make a pause or a reset fail.
            self._scheduler.defer_block_free = False

    def around_reset(self, before: Callable[[bool], None], after: Callable[[], None]) -> None:
        """`before` is told whether running requests give up their pages too."""
        reset = self._scheduler.reset_prefix_cache

        def reset_prefix_cache(
            reset_running_requests: bool = False, *more: Any, **named: Any
        ) -> Any:
            before(reset_running_requests)
            succeeded = reset(reset_running_requests, *more, **named)
            after()
            return succeeded

        self._scheduler.reset_prefix_cache = reset_prefix_cache

    @property
    def is_running(self) -> bool:
        return bool(self._scheduler.running)

    def pages(self, request: Any, first: int = 0, last: int | None = None) -> list[int]:
        blocks = self._manager.get_blocks(request.request_id).blocks[0]
        return [block.block_id for block in blocks[first:last]]

    def take_pages_from(self, request: Any) -> None:
        """Leave a request that has not run yet as a load that failed at once would."""
        self._manager.free(request)
        request.num_computed_tokens = 0
        if not request.is_finished():
            # It stays ahead of later loads, which would wait behind it for ever with its room.
            self._scheduler._reserve_parked(request)

    def stop_caching(self, pages: Sequence[int]) -> None:
        """Take pages out of vLLM's prefix cache. Requests that use them keep them."""
        self._manager.evict_blocks(set(pages))

    def has_forgotten(self, page: int) -> bool:
        """Whether vLLM neither uses nor caches the page."""
        block = self._manager.block_pool.blocks[page]
        return block.block_hash is None and not block.ref_cnt


class Worker:
    """vLLM's worker. Make this while the worker registers its KV cache."""

    def __init__(self) -> None:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        self._wrapper = _caller(WorkerWrapperBase)
        self._worker = self._wrapper.worker

    @property
    def model(self) -> Any:
        return self._worker.get_model()

    def on_use(self, note: Callable[[str], None]) -> None:
        """Pass on the name of whatever a remote call, or a trainer, takes from the worker."""
        plain = type(self._wrapper)

        def noting(wrapper: Any, name: str) -> Any:
            note(name)
            return plain.__getattr__(wrapper, name)

        self._wrapper.__class__ = type(plain.__name__, (plain,), {"__getattr__": noting})

    def tag_adapters(self, reading: Callable[[Any], Callable[[], str | None]]) -> None:
        """`reading(request)` precedes each load of an adapter. Its result names what was read."""
        manager = self._worker.model_runner.lora_manager
        load = manager._load_adapter

        def load_and_tag(request: Any) -> Any:
            identify = reading(request)
            adapter = load(request)
            adapter.kvcached_identity = identify()
            return adapter

        manager._load_adapter = load_and_tag

    def adapters(self, ids: Sequence[int]) -> dict[int, str | None]:
        """The tags of those of `ids` that are loaded."""
        held = self._worker.model_runner.lora_manager._adapter_manager.list_adapters()
        return {
            each: getattr(held[each], "kvcached_identity", None) for each in ids if each in held
        }
