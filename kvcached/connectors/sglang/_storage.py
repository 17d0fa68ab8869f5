"""The backend. A prefix needs all its full attention, and only the end of a window or a state."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult

from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.settings import StorageSettings
from kvcached.connectors.sglang import _safe_settings, _watch
from kvcached.connectors.sglang._fit import SGLANG, refuse
from kvcached.connectors.sglang._pool import KV, Owner, Pool
from kvcached.connectors.sglang._requests import Source
from kvcached.connectors.sglang._safe_settings import setting
from kvcached.connectors.sglang._scope import (
    HOW_TO_NAME_WEIGHTS,
    common_fields,
    identify_weights,
    setting_that_hides_weights,
)
from kvcached.connectors.sglang._sharding import MIN_PAGE_TOKENS

logger = logging.getLogger(__name__)

_SGLANG_KEYS = (
    *("backend_name", "module_path", "class_name", "interface_v1"),
    # SGLang takes these out for its cache, but leaves them in for its decode offload.
    *("hicache_storage_pass_prefix_keys", "prefetch_threshold", "prefetch_timeout_base"),
    "prefetch_timeout_per_ki_token",
)


class _Backup(NamedTuple):
    """What is known of the run of pages that SGLang is backing up."""

    saved: dict[str, set[str]]
    """The keys that are done, for each pool that was saved ahead."""
    fork: str | None = None
    """The last key that was stored before, where this prompt parts from another."""


class KvcachedStorage(HiCacheStorage):  # type: ignore[misc]
    """SGLang calls this from its prefetch and backup threads, and makes its ranks agree."""

    # Ranks that hold the same pages take turns here, where SGLang would leave it all to the first.
    requires_rank_local_backup = True

    _fields: dict[str, Any]

    def __init__(self, storage_config: Any, _factory_arguments: object = None) -> None:
        extra = storage_config.extra_config
        self._settings = settings = StorageSettings.parse(
            extra, "--hicache-storage-backend-extra-config", _SGLANG_KEYS
        )
        # SGLang reads this next, to choose the calls that copy straight to and from its pool.
        extra["interface_v1"] = 1
        # SGLang fills this setting in only after it has attached a backend to a running engine.
        if not (_watch.current or setting("hicache_storage_backend")):
            refuse("it is running already, and may have had its weights changed: attach at launch")
        self._watcher = _watch.current or _watch.start()
        self._config = config = storage_config
        self._is_first_rank = not (config.tp_rank or config.pp_rank or config.attn_cp_rank)
        _watch.logger.disabled = not self._is_first_rank
        self._link = Link(
            settings.uds, settings.timeout, quiet=not self._is_first_rank, engine=settings.engine
        )
        self._watcher.saved_bytes = lambda: transfer.saved_bytes(self._link)
        self._pools: dict[str, Pool] = {}
        self._cleared = ""
        self._backup = _Backup({})

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        for name in _safe_settings.changed("unsafe"):
            self._watcher.stop(name, f"the setting {name} is not known to be safe with stored KV")
        revision = self._settings.revision or self._identify_weights()
        self._fields = common_fields(self._settings, mem_pool_host.page_size, revision)
        self._add_pool(KV, mem_pool_host)
        if mem_pool_host.page_size < MIN_PAGE_TOKENS and self._is_first_rank:
            logger.warning(
                "kvcached stores each page as a block, and at a page size of %d those are slow to "
                "look up and to copy. Set --page-size to 64, or at least to %d.",
                mem_pool_host.page_size,
                MIN_PAGE_TOKENS,
            )
        self._link.connect()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool is self.mem_pool_host:
            return
        is_state = type(host_pool).__name__ == "MambaPoolHost"
        if not is_state and host_pool.page_size != self.mem_pool_host.page_size:
            refuse(f"its {host_pool_name} pool has pages of another size than --page-size")
        self._add_pool(str(host_pool_name), host_pool)

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        if not (owner := self._owner_of(keys, extra_info)):
            return 0
        return self._anchor.match(owner, keys, self._settings.prefill_tokens_per_sec)

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        keys = keys[: self.batch_exists(keys, extra_info)]
        hits, lengths = {KV: len(keys)}, range(1, len(keys) + 1)
        restorable = set(lengths)
        for each in pool_transfers or ():
            pool, found = self._pools.get(each.name), set()
            if pool and (owner := self._owner_of(keys, extra_info)):
                if each.hit_policy == PoolHitPolicy.ALL_PAGES:
                    found = set(lengths[: pool.match(owner, keys)])
                elif each.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                    found = _window_ends(pool.find(owner, keys), len(each.keys or ()) or 1)
            hits[each.name] = max(found, default=0)
            restorable &= found
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._load(KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {
            each.name: self._load(each.name, each.keys or (), each.host_indices, extra_info)
            for each in transfers
        }

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._save(KV, keys, host_indices, extra_info and extra_info.prefix_keys)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        earlier, results = extra_info and extra_info.prefix_keys, {}
        for each in transfers:
            is_trailing = each.hit_policy == PoolHitPolicy.TRAILING_PAGES
            results[each.name] = self._save(
                each.name, each.keys or (), each.host_indices, earlier, is_trailing
            )
        return results

    @contextlib.contextmanager
    def whole_prefix_first(self, operation: Any) -> Iterator[None]:
        """Wraps a backup, which SGLang begins with windows and states, ahead of their prefix."""
        keys, earlier = operation.hash_value, operation.prefix_keys
        others = operation.pool_transfers or ()
        fork, saved = None, {}
        if any(len(each.keys or ()) > 1 and each.indices_from_pool != KV for each in others):
            fork = self._fork(keys, earlier)
        for name in (KV, *(each.name for each in others if each.indices_from_pool == KV)):
            count = sum(self._save(name, keys, operation.host_indices, earlier))
            saved[name] = set(keys[:count])
        self._backup = _Backup(saved, fork)
        try:
            yield
        finally:
            self._backup = _Backup({})

    def source(self, first_key: str | None) -> Source | None:
        """What a report needs for a chain. Only the first rank reports."""
        if not self._is_first_rank:
            return None
        salt = self._watcher.salt_of(first_key) if first_key else None
        owner = Owner(salt or "", self._cleared)
        pools = {self._anchor.name: self._anchor} | self._pools
        scopes = {name: pool.scopes(owner) for name, pool in pools.items() if pool.has_bytes}
        return Source(self._link, scopes, self._settings.prefill_tokens_per_sec)

    def clear(self) -> None:
        """Moves this engine to an empty scope. The old one's blocks are other engines' too."""
        # All ranks must arrive at the same name, and each machine has a run id of its own.
        run = os.environ.get("SGLANG_RUN_ID") if setting("nnodes") == 1 else None
        self._cleared = fingerprint([self._cleared, run, setting("random_seed")])
        logger.warning(
            "kvcached starts an empty cache for this engine, and removes nothing. To remove the "
            "blocks of every engine, run: kvcached clear --model %r",
            str(self._fields["model"]),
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

    def _add_pool(self, name: str, host: Any) -> None:
        with SGLANG.expecting_tested_interface():
            pool = Pool(name, host, self._link, self._config, self._fields, self._settings.pack)
        self._pools = self._pools | {name: pool}  # A draft's pool comes after the threads start.

    @property
    def _anchor(self) -> Pool:
        """The full-attention pool that windows hang from. DeepSeek V4's first pool is empty."""
        whole = (pool for name, pool in self._pools.items() if pool.has_bytes and name != "swa")
        return next(whole, self._pools[KV])

    def _owner_of(self, keys: Sequence[str], extra_info: Any) -> Owner | None:
        return self._owner((extra_info and extra_info.prefix_keys) or keys) if keys else None

    def _owner(self, chain: Sequence[str]) -> Owner | None:
        """Whose pages follow from a chain's first key, or None if they are not cached."""
        if not chain or (salt := self._watcher.salt_of(chain[0])) is None:
            return None
        return Owner(salt, self._cleared) if self._anchor.has_bytes else None

    def _load(
        self, name: str, keys: Sequence[str], indices: torch.Tensor | None, extra_info: Any
    ) -> list[bool]:
        count, pool = 0, self._pools.get(name)
        if pool and (owner := self._owner_of(keys, extra_info)):
            pages = pool.pages(indices)
            count = pool.load(owner, keys, pages) if len(pages) == len(keys) else 0
        return [position < count for position in range(len(keys))]

    def _save(
        self,
        name: str,
        keys: Sequence[str],
        indices: torch.Tensor | None,
        earlier: Sequence[str] | None,
        is_trailing: bool = False,
    ) -> list[bool]:
        if name in self._backup.saved:
            return [key in self._backup.saved[name] for key in keys]
        pool, owner = self._pools[name], self._owner(earlier or keys)
        if not (keys and owner and self._watcher.saves and pool.saves(keys[-1])):
            # Left out on purpose, or to another rank. SGLang would log each as a failure.
            return [True] * len(keys)
        if len(pages := pool.pages(indices)) != len(keys):
            count = 0
        elif is_trailing:
            count = len(keys) * self._save_windows(pool, owner, keys, pages)
        else:
            count = pool.save(owner, keys, pages, (pool, earlier[-1]) if earlier else None)
        return [position < count for position in range(len(keys))]

    def _save_windows(
        self, pool: Pool, owner: Owner, keys: Sequence[str], pages: list[int]
    ) -> bool:
        """Only where a later hit is likely to end: after the last page, and at a fork."""
        tokens, size = self._watcher.window_tokens, self.mem_pool_host.page_size
        length = -(-tokens // size) if tokens else len(keys)
        ends = [at + 1 for at, key in enumerate(keys) if key in (keys[-1], self._backup.fork)]
        is_whole = True
        for end in ends:
            # Newest first, so that eviction takes a window from its far end and before its prefix.
            window, parent = keys[:end][::-1][:length], (self._anchor, keys[end - 1])
            is_whole &= pool.save(owner, window, pages[:end][::-1][:length], parent) == len(window)
        return is_whole

    def _fork(self, keys: Sequence[str], earlier: Sequence[str] | None) -> str | None:
        if not (keys and (owner := self._owner(earlier or keys))):
            return None
        held = self._anchor.find(owner, keys)
        return keys[held[-1]] if held else None


def _window_ends(held: Sequence[int], length: int) -> set[int]:
    """The lengths of the prefixes whose last `length` pages, or all if fewer, are in `held`."""
    ends, run = set(), 0
    for index, position in enumerate(held):
        run = run + 1 if index and held[index - 1] == position - 1 else 1
        if run >= min(length, position + 1):
            ends.add(position + 1)
    return ends
