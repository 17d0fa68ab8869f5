"""Refuses, at start-up and by name, whatever the backend cannot restore exactly."""

from typing import NoReturn

from kvcached.connectors import Unsupported
from kvcached.connectors._shared.engine import Engine

SGLANG = Engine("SGLang", "sglang", "1.0.1")

_CONTROLLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller"
_NEEDED = (
    ("sglang.srt.mem_cache.hicache_storage", "HiCacheStorage.batch_get_v1"),
    ("sglang.srt.mem_cache.hicache_storage", "HiCacheStorage.register_mem_host_pool_v2"),
    ("sglang.srt.mem_cache.hicache_storage", "HiCacheStorageConfig.is_rank_replicated"),
    # Without these two, keys leave out adapters, salts and images.
    ("sglang.srt.mem_cache.utils", "storage_namespace_seed"),
    ("sglang.srt.managers.req", "Req.bind_multimodal_cache_namespace"),
    # Without these, requests and changes of weights cannot be seen.
    ("sglang.srt.managers.scheduler", "Scheduler._process_input_request"),
    ("sglang.srt.managers.scheduler", "Scheduler._tokenized_requests"),
    ("sglang.srt.managers.scheduler", "Scheduler.get_internal_state"),
    ("sglang.srt.managers.scheduler", "Scheduler.init_startup_timing_begin"),
    ("sglang.srt.mem_cache.radix_cache", "RadixKey.request_cache_salt"),
    ("sglang.srt.mem_cache.unified_radix_cache", "UnifiedRadixCache.insert"),
    ("sglang.srt.mem_cache.unified_radix_cache", "UnifiedRadixCache.match_prefix"),
    # Without these, pages cannot be saved in order, nor requests reported.
    (_CONTROLLER, "HybridCacheController._page_backup_with_stable_layout"),
    (_CONTROLLER, "HybridCacheController.submit_prefetch"),
    ("sglang.srt.managers.schedule_batch", "ScheduleBatch.prepare_for_extend"),
    ("sglang.srt.managers.schedule_batch", "ScheduleBatch.prepare_for_prebuilt"),
    ("sglang.srt.managers.scheduler", "Scheduler.process_batch_result"),
    ("sglang.srt.runtime_context", "RuntimeContext.config_leaf"),
    ("sglang.srt.runtime_context", "process_model_config"),
)


def check_interface() -> None:
    SGLANG.require(_NEEDED)


def refuse(reason: str) -> NoReturn:
    raise Unsupported(
        f"kvcached cannot cache this SGLang engine: {reason}. "
        "To run without kvcached, leave out --hicache-storage-backend."
    )
