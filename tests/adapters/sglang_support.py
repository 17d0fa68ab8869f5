"""SGLang's own settings, pools and factory, put together as its scheduler does."""

import functools
import json

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

from kvcached.connectors.sglang import _memory, _watch
from kvcached.connectors.sglang._pool import Owner

PAGE = 16
BACKEND = {
    "backend_name": "kvcached",
    "module_path": "kvcached.connectors.sglang",
    "class_name": "KvcachedStorage",
}
ARGUMENTS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "sleep_on_idle": True,
    "max_total_tokens": 2048,
    "page_size": PAGE,
    "host": "127.0.0.1",
    "log_level": "warning",
    "enable_hierarchical_cache": True,
    "hicache_storage_backend": "dynamic",
}


@functools.cache
def _server_args(text):
    return ServerArgs(**json.loads(text))


def configure(model, **changes):
    """Make this process an engine's, as far as its settings go."""
    arguments = {**ARGUMENTS, "model_path": str(model), **changes}
    publish(_server_args(json.dumps(arguments)), role="scheduler")


def host_pool(kind="mha", layout="page_first", dtype=torch.float32, page=PAGE, **changes):
    sizes = {"size": 512, "page_size": page, "dtype": dtype, "layer_num": 2, "device": "cpu"}
    sizes |= {"start_layer": 0, "end_layer": 2, "enable_memory_saver": False, **changes}
    if kind == "mha":
        device = MHATokenToKVPool(head_dim=32, enable_alt_stream=False, **{"head_num": 2, **sizes})
    else:
        device = MLATokenToKVPool(kv_lora_rank=48, qk_rope_head_dim=16, **sizes)
    info = device.get_device_pool_infos()[0].buffer_info
    build = (
        get_mha_host_pool_cls(info)
        if kind == "mha"
        else functools.partial(MLATokenToKVPoolHost, target_layer_num=2)
    )
    return build(
        *(info, 2, 0, page, layout),
        pin_memory=False,
        device_capacity_tokens=device.size,
        start_layer=device.start_layer,
        end_layer=device.end_layer,
    )


def create_backend(pool, extra, others=(), **ranks):
    """`others` are further pools, by name."""
    config = {
        "tp_rank": 0,
        "tp_size": 1,
        "pp_rank": 0,
        "pp_size": 1,
        "attn_cp_rank": 0,
        "attn_cp_size": 1,
        "is_mla_model": isinstance(pool, MLATokenToKVPoolHost),
        **ranks,
        "enable_storage_metrics": False,
        "is_page_first_layout": pool.layout == "page_first",
        "model_name": "the name that clients use",
        "extra_config": {**BACKEND, **extra},
    }
    _watch.current = None  # Each backend stands for an engine of its own.
    backend = StorageBackendFactory.create_backend("dynamic", HiCacheStorageConfig(**config), pool)
    try:
        backend.register_mem_pool_host(pool)
        for name, each in {"kv": pool, **dict(others)}.items():
            backend.register_mem_host_pool_v2(each, name)
    except BaseException:
        backend.close()
        raise
    return backend


def digest_of(backend, key, pool="kv", shard=0):
    return backend._pools[pool].scopes(Owner())[shard].key_digest(key)


def slots(pages, size=PAGE):
    return torch.cat([torch.arange(page * size, (page + 1) * size) for page in pages])


def fill(pool, seed):
    generator = torch.Generator().manual_seed(seed)
    buffers = getattr(pool, "index_k_with_scale_buffer", None)
    for name in ("kv_buffer", "k_buffer"):
        buffers = getattr(pool, name, None) if buffers is None else buffers
    for buffer in [buffers] if isinstance(buffers, torch.Tensor) else buffers or ():
        buffer.view(torch.uint8).random_(generator=generator)


def page_bytes(pool, pages):
    """By SGLang's own account of where a page lies."""
    return [_memory.page_bytes(pool, page) for page in pages]
