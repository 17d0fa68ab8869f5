"""Refuses, at start-up and by name, whatever the backend cannot restore exactly."""

from typing import Any, NoReturn

from kvcached.connectors import Unsupported
from kvcached.connectors._shared.engine import Engine

SGLANG = Engine("SGLang", "sglang", "1.0.1")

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
    ("sglang.srt.runtime_context", "RuntimeContext.config_leaf"),
    ("sglang.srt.runtime_context", "process_model_config"),
)
# By exact class: subclasses keep scales or parts of a page in further buffers.
_LAYOUTS = {
    "MHATokenToKVPoolHost": ("layer_first", "page_first", "page_first_direct", "page_head"),
    "MLATokenToKVPoolHost": ("layer_first", "page_first", "page_first_direct"),
}


def check_interface() -> None:
    SGLANG.require(_NEEDED)


def refuse(reason: str) -> NoReturn:
    raise Unsupported(
        f"kvcached cannot cache this SGLang engine: {reason}. "
        "To run without kvcached, leave out --hicache-storage-backend."
    )


def check_pool(pool: Any) -> None:
    kind = type(pool).__name__
    if kind not in _LAYOUTS:
        refuse(f"its host pool is a {kind}, and only {' and '.join(_LAYOUTS)} can be restored")
    if pool.layout not in _LAYOUTS[kind]:
        refuse(f"--hicache-mem-layout is {pool.layout}, not one of {', '.join(_LAYOUTS[kind])}")
    if pool.dcp_size > 1:
        refuse("decode context parallelism spreads a page's tokens over ranks")
    if getattr(pool, "kv_buffer", None) is None:
        refuse("this rank's host pool holds no pages of its own")
