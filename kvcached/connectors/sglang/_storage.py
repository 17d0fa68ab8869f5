"""The backend: each page of SGLang's host pool is one block."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from kvcached import Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors._shared.settings import StorageSettings
from kvcached.connectors.sglang import _safe_settings, _watch
from kvcached.connectors.sglang._fit import check_pool, refuse
from kvcached.connectors.sglang._safe_settings import setting
from kvcached.connectors.sglang._scope import (
    HOW_TO_NAME_WEIGHTS,
    identify_weights,
    scope_of,
    setting_that_hides_weights,
)

logger = logging.getLogger(__name__)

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
        # SGLang fills this setting in only after it has attached a backend to a running engine.
        if not (_watch.current or setting("hicache_storage_backend")):
            refuse("it is running already, and may have had its weights changed: attach at launch")
        self._watcher = _watch.current or _watch.start()
        self._config = storage_config
        first_rank = not (storage_config.tp_rank or storage_config.pp_rank)
        _watch.logger.disabled = not first_rank
        self._link = Link(self._settings.uds, self._settings.timeout, quiet=not first_rank)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        check_pool(mem_pool_host)
        super().register_mem_pool_host(mem_pool_host)
        for name in _safe_settings.changed("unsafe"):
            self._watcher.stop(name, f"the setting {name} is not known to be safe with stored KV")
        revision = self._settings.revision or self._identify_weights()
        self._scope = scope_of(self._config, mem_pool_host, self._settings.model, revision)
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
        if not (scope := self._scope_of(keys, extra_info)):
            return 0
        digests, rate = list(map(scope.key_digest, keys)), self._settings.prefill_tokens_per_sec
        return self._link.call(lambda client: client.match(digests, prefill_tokens_per_sec=rate), 0)

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        count = 0
        if scope := self._scope_of(keys, extra_info):
            digests, pages = list(map(scope.key_digest, keys)), self._pages(host_indices)
            count = transfer.load(self._link, self._memory, digests, pages, fence=None)
        return [position < count for position in range(len(keys))]

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        if not (self._watcher.saves and (scope := self._scope_of(keys, extra_info))):
            # Left out on purpose, and counted by the watcher. SGLang would log each as a failure.
            return [True] * len(keys)
        earlier = extra_info and extra_info.prefix_keys
        count = transfer.save(
            self._link,
            self._memory,
            scope,
            list(map(scope.key_digest, keys)),
            self._pages(host_indices),
            parent=scope.key_digest(earlier[-1]) if earlier else None,
            layers=1,  # Most layouts interleave the layers, so a block is not divided into them.
            fence=None,
        )
        return [position < count for position in range(len(keys))]

    def clear(self) -> None:
        """Moves this engine to an empty scope. The old one's blocks are other engines' too."""
        # All ranks must arrive at the same name, and each machine has a run id of its own.
        run = os.environ.get("SGLANG_RUN_ID") if setting("nnodes") == 1 else None
        name = fingerprint([self._scope.fields.get("cleared"), run, setting("random_seed")])
        self._scope = _with_fields(self._scope, cleared=name)
        logger.warning(
            "kvcached starts an empty cache for this engine, and removes nothing. To remove the "
            "blocks of every engine, run: kvcached clear --model %r",
            self._scope.model,
        )

    def close(self) -> None:
        transfer.close(self._link)

    # SGLang requires its older calls, but makes none with `interface_v1`. They do not say which
    # chain a page belongs to, so nothing is cached through them.

    def exists(self, key: str) -> bool:
        return False

    def get(self, *_: Any, **__: Any) -> None:
        return None

    def set(self, *_: Any, **__: Any) -> bool:
        return False

    def batch_get(self, keys: Sequence[str], *_: Any, **__: Any) -> list[None]:
        return [None] * len(keys)

    def batch_set(self, *_: Any, **__: Any) -> bool:
        return False

    def _identify_weights(self) -> str:
        if name := setting_that_hides_weights():
            self._watcher.stop(name, f"{name} hides which weights run ({HOW_TO_NAME_WEIGHTS})")
            return "unknown"
        weights = identify_weights()
        self._watcher.files_changed_at = weights.changed_at
        return weights.name

    def _scope_of(self, keys: Sequence[str], extra_info: Any) -> Scope | None:
        """The scope of the chain that `keys` continue, or None if that is not cached."""
        chain = (extra_info and extra_info.prefix_keys) or keys
        if not chain or (salt := self._watcher.salt_of(chain[0])) is None:
            return None
        return _with_fields(self._scope, salt=salt) if salt else self._scope

    def _pages(self, host_indices: torch.Tensor) -> list[int]:
        return [slot // self._page_size for slot in host_indices[:: self._page_size].tolist()]


def _with_fields(scope: Scope, **more: str) -> Scope:
    fields: dict[str, Any] = {**scope.fields, **more}
    return Scope(**fields)


def _by_page(pool: Any) -> torch.Tensor:
    """The pool's memory with pages as its first dimension, from the pool's own idea of a page."""

    def page(number: int) -> Any:
        return pool.get_data_page(number * pool.page_size, flat=False)

    first, last = page(0), page(pool.page_num - 1)
    step = (last.storage_offset() - first.storage_offset()) // max(1, pool.page_num - 1)
    pages: torch.Tensor = first.as_strided((pool.page_num, *first.shape), (step, *first.stride()))
    return pages
