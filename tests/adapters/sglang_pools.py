"""SGLang's further host pools, and its own controller's calls to a backend that has several."""

import threading
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.deepseek_v4_buffer_info import DSV4StateBufferInfo
from sglang.srt.mem_cache.device_pool_info import (
    IndexKeyBufferInfo,
    IndexKeyLayout,
    MambaStateBufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import (
    HybridCacheController,
    StorageOperation,
)
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKOnlyPoolHost
from sglang.srt.mem_cache.pool_host.qsa import QSAIndexerPoolHost

from tests.adapters.sglang_support import PAGE, host_pool, slots

HOST_PAGES = 65


def pool_of(kind, layout="page_first"):
    rows = tuple(torch.zeros(512, 1, 32, dtype=torch.bfloat16) for _ in range(2))
    keys = {"page_size": PAGE, "compress_ratio": 1}
    common = {"layout": layout, "pin_memory": False}
    match kind:
        case "mha" | "mla":
            return host_pool(kind, layout)
        case "asymmetric":
            return host_pool("mha", layout, v_head_dim=16)
        case "mamba" | "convolution":
            info = MambaStateBufferInfo(
                temporal=torch.zeros(2, 32, 4, 16, 16 * (kind == "mamba")),
                conv=(torch.zeros(2, 32, 96, 3, dtype=torch.bfloat16),),
                extra_checkpoint_buffers=(torch.zeros(32, 3, dtype=torch.int64),),
            )
            return MambaPoolHost(info, 2, 0, device_capacity=32, **common)
        case "dsa":
            paged = next(each for each in IndexKeyLayout if each is not IndexKeyLayout.KEY_ROWS)
            pages = tuple(torch.zeros(32, paged.page_bytes(PAGE), dtype=torch.uint8) for _ in rows)
            return DSAIndexerPoolHost(
                IndexKeyBufferInfo(buffers=pages, key_layout=paged, **keys),
                layer_mapping={0: 0, 1: 1},
                target_device_layer_num=2,
                num_host_pages=HOST_PAGES,
                transfer_page_size=PAGE,
                buffer_device="cpu",
                dtype=torch.bfloat16,
                **common,
            )
        case "qsa" | "keys_only":
            info = IndexKeyBufferInfo(buffers=rows, key_layout=IndexKeyLayout.KEY_ROWS, **keys)
            if kind == "qsa":
                return QSAIndexerPoolHost(info, num_host_pages=HOST_PAGES, **common)
            return MHATokenToKOnlyPoolHost(info, host_pool(), **common)
        case "v4_pages":
            pages = [torch.zeros(32, 4096, dtype=torch.uint8) for _ in rows]
            return memory_pool_host.DeepSeekV4PagedHostPool(
                kind, pages, 4096, HOST_PAGES, PAGE, **common
            )
        case "v4_state":
            pages = torch.zeros(32, 512, dtype=torch.uint8)
            infos = [DSV4StateBufferInfo(pages=pages, ring_size=8, dtype=torch.float32)] * 2
            return memory_pool_host.DeepSeekV4StateHostPool(kind, infos, HOST_PAGES, PAGE, **common)
        case "v4_anchor":
            return memory_pool_host.LogicalHostPool(HOST_PAGES * PAGE, PAGE, layout)


def everywhere(name):
    """A pool that has a page for each of the first pool's."""
    return PoolTransfer(name, indices_from_pool="kv")


def trailing(name, keys, pages=None, size=PAGE):
    indices = None if pages is None else slots(pages, size)
    return PoolTransfer(name, indices, keys=list(keys), hit_policy=PoolHitPolicy.TRAILING_PAGES)


def back_up(backend, keys, pages, others=(), earlier=()):
    """Run the controller's backup of a node. Returns how many tokens it takes to be saved."""
    controller = HybridCacheController.__new__(HybridCacheController)
    vars(controller).update(
        storage_backend=backend,
        storage_stop_event=threading.Event(),
        page_size=PAGE,
        page_set_func=controller._page_set_zero_copy,
        mem_pool_host=SimpleNamespace(entry_map={}),
    )
    operation = StorageOperation(
        slots(pages), [], None, list(keys), list(earlier), list(others) or None
    )
    controller._page_backup_with_stable_layout(operation)
    return operation.completed_tokens
