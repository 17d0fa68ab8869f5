"""The backend: each page of SGLang's host pool is one block."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from kvcached import Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors._shared.settings import StorageSettings
from kvcached.connectors.sglang import _weights
from kvcached.connectors.sglang._fit import check_pool, refuse
from kvcached.connectors.sglang._scope import scope_of

_SGLANG_KEYS = ("backend_name", "module_path", "class_name", "interface_v1")


class KvcachedStorage(HiCacheStorage):  # type: ignore[misc]
    """SGLang calls this from its prefetch and backup threads, and makes its ranks agree."""

    _scope: Scope
    _memory: Pages
    _page_size: int

    def __init__(self, storage_config: Any, _factory_arguments: object = None) -> None:
        extra = storage_config.extra_config
        self._settings = StorageSettings.parse(
            extra, "--hicache-storage-backend-extra-config", _SGLANG_KEYS
        )
        # SGLang reads this next, to choose the calls that copy straight to and from its pool.
        extra["interface_v1"] = 1
        _weights.watch()
        if _weights.replaced.is_set():
            refuse("its weights were updated, and only a restart can identify them")
        self._config = storage_config
        first_rank = not (storage_config.tp_rank or storage_config.pp_rank)
        self._link = Link(self._settings.uds, self._settings.timeout, quiet=not first_rank)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        check_pool(mem_pool_host)
        super().register_mem_pool_host(mem_pool_host)
        self._scope = scope_of(self._config, mem_pool_host, self._settings.revision)
        self._memory = Pages([_by_page(mem_pool_host)])
        self._page_size = mem_pool_host.page_size
        self._link.connect()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool is not self.mem_pool_host:
            refuse(
                f"it keeps state in a second pool, {host_pool_name}, as hybrid, sliding-window, "
                "sparse and some draft models do"
            )

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        digests, rate = self._digests(keys), self._settings.prefill_tokens_per_sec
        return self._link.call(lambda client: client.match(digests, prefill_tokens_per_sec=rate), 0)

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        count = self._load(keys, self._memory, self._pages(host_indices))
        return [position < count for position in range(len(keys))]

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        earlier = extra_info and extra_info.prefix_keys
        parent = self._scope.key_digest(earlier[-1]) if earlier else None
        count = self._save(keys, self._memory, self._pages(host_indices), parent)
        return [position < count for position in range(len(keys))]

    def clear(self) -> None:
        # Not through the link: an operator must hear that nothing was cleared.
        self._link.client.clear(model=self._scope.model)

    def close(self) -> None:
        self._link.close()

    # SGLang's older calls, which take pages as flat tensors. It still requires them.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        page = target_location
        if page is None:
            page = self.mem_pool_host.get_dummy_flat_data_page()
        return page if self._load([key], Pages([page[None]]), [0]) else None

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self._save([key], Pages([value.contiguous()[None]]), [0], None) == 1

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        return list(map(self.get, keys, target_locations or [None] * len(keys)))

    def batch_set(
        self,
        keys: Sequence[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return all(map(self.set, keys, values))

    def _digests(self, keys: Sequence[str]) -> list[bytes]:
        return [] if _weights.replaced.is_set() else list(map(self._scope.key_digest, keys))

    def _pages(self, host_indices: torch.Tensor) -> list[int]:
        return [slot // self._page_size for slot in host_indices[:: self._page_size].tolist()]

    def _load(self, keys: Sequence[str], memory: Pages, pages: list[int]) -> int:
        return transfer.load(self._link, memory, self._digests(keys), pages, fence=None)

    def _save(
        self, keys: Sequence[str], memory: Pages, pages: list[int], parent: bytes | None
    ) -> int:
        # Most layouts interleave the layers, so a block is not divided into them.
        return transfer.save(
            self._link,
            memory,
            self._scope,
            self._digests(keys),
            pages,
            parent=parent,
            layers=1,
            fence=None,
        )


def _by_page(pool: Any) -> torch.Tensor:
    """The pool's memory with pages as its first dimension, from the pool's own idea of a page."""

    def page(number: int) -> Any:
        return pool.get_data_page(number * pool.page_size, flat=False)

    first, last = page(0), page(pool.page_num - 1)
    step = (last.storage_offset() - first.storage_offset()) // max(1, pool.page_num - 1)
    pages: torch.Tensor = first.as_strided((pool.page_num, *first.shape), (step, *first.stride()))
    return pages
