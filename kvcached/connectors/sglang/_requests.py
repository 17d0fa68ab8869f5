"""Tells the daemon what became of each request, by SGLang's own count, when it starts to run."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy

from kvcached import Scope
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.sglang._pool import KV
from kvcached.connectors.sglang._safe_settings import setting


class Source(NamedTuple):
    """Where a request's pages would come from."""

    link: Link
    scopes: dict[str, list[Scope]]
    """For each pool, one for each shard. Full attention is first."""
    stated_rate: float | None


@dataclass
class _Waiting:
    refusal: str | None
    looked_up_at: float | None = None
    lookup: Any = None
    """SGLang's latest `PrefetchOperation` for it, which has the hit that the ranks agreed on."""


class Requests:
    """For the scheduler's thread. A request that is aborted while it waits is forgotten."""

    def __init__(self) -> None:
        self._waiting: WeakKeyDictionary[Any, _Waiting] = WeakKeyDictionary()
        self._by_id: WeakValueDictionary[str, _Waiting] = WeakValueDictionary()
        self._rate = PrefillRate()
        self._last_step_end = 0.0

    def add(self, request: Any, refusal: str | None) -> None:
        if not request.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            self._waiting[request] = self._by_id[request.rid] = _Waiting(refusal)

    def note_lookup(self, operation: Any) -> None:
        if waiting := self._by_id.get(operation.request_id):
            waiting.looked_up_at = waiting.looked_up_at or operation.start_time
            waiting.lookup = operation

    @contextlib.contextmanager
    def starting(self, batch: Any) -> Iterator[None]:
        """Wraps the step in which SGLang ascribes a request's cached tokens to its tiers."""
        # A decoding engine starts from the count of the engine that prefilled.
        new = [(each, each.cached_tokens_storage) for each in batch.reqs if each in self._waiting]
        yield
        controller = getattr(batch.tree_cache, "cache_controller", None)
        for request, before in new:
            waiting = self._waiting.pop(request)
            if hasattr(getattr(controller, "storage_backend", None), "source"):
                self._report(request, waiting, request.cached_tokens_storage - before, controller)

    def note_finished(self, batch: Any) -> None:
        """A step that was launched behind another one began when that ended."""
        began, self._last_step_end = self._last_step_end, time.monotonic()
        if batch.forward_mode.is_extend() and batch.launch_ts:
            seconds = self._last_step_end - max(began, batch.launch_ts)
            self._rate.observe(batch.extend_num_tokens or 0, seconds)

    def _report(self, request: Any, waiting: _Waiting, loaded: int, controller: Any) -> None:
        lookup = waiting.lookup
        earlier = lookup.prefix_keys or [] if lookup else []
        keys = [*earlier, *lookup.all_hash_values] if lookup and lookup.all_hash_values else []
        if not (source := controller.storage_backend.source(keys[0] if keys else None)):
            return
        size, tokens = controller.page_size, len(request.origin_input_ids)
        held = max(0, request.prefix_len - loaded)
        matched = lookup.storage_start + lookup.storage_hit_count if keys else 0
        transfers = lookup.pool_transfers or () if keys else ()
        trailing = {t.name for t in transfers if t.hit_policy == PoolHitPolicy.TRAILING_PAGES}
        # Where full attention went further than the hit, it is a window or a state that lacked.
        end = len(earlier) + lookup.query_pool_hit_pages.get(KV, 0) if keys else 0
        ends = keys[end - 1 : end] if end * size > matched else []

        reason, detail = None, ""
        unused = (matched if keys else (tokens - 1) // size * size) - held - loaded
        if waiting.refusal:
            reason, detail = "not_cacheable", waiting.refusal
        elif not source.link.up and tokens - held - loaded > size:
            reason = "daemon_away"
        elif unused >= size:
            reason, detail = _why_unused(unused, lookup, controller.prefetch_threshold)
        source.link.client.report_request(
            request.rid,
            [
                (scope, _Digests(scope, keys))
                for name, scopes in source.scopes.items()
                if name not in trailing
                for scope in scopes
            ],
            tokens=tokens,
            engine_tokens=held,
            matched_tokens=matched,
            loaded_tokens=loaded,
            looked_up_at=waiting.looked_up_at,
            prefill_tokens_per_sec=self._rate.tokens_per_sec or source.stated_rate,
            keys=keys,
            missing=[
                scope.key_digest(key)
                for key in ends
                for name in trailing
                for scope in source.scopes.get(name, ())
            ],
            reason=reason,
            detail=detail,
        )


def _why_unused(tokens: int, lookup: Any, threshold: int) -> tuple[str, str]:
    """For tokens that SGLang did not ask for, or that matched and were computed all the same."""
    if tokens < threshold and not (lookup and lookup.host_indices is not None):
        return "not_cacheable", "prefetch_threshold"
    if not lookup:
        return "not_cacheable", "SGLang did not look it up"
    if lookup.deadline_expired or setting("hicache_storage_prefetch_policy") == "best_effort":
        return "too_slow", "SGLang did not wait: see --hicache-storage-prefetch-policy"
    return "load_failed", ""


class _Digests(Sequence[bytes]):
    """Hashes on demand, since a report reads only one digest of most chains."""

    def __init__(self, scope: Scope, keys: Sequence[str]) -> None:
        self._scope, self._keys = scope, keys

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, at: int) -> bytes: ...
    @overload
    def __getitem__(self, at: slice) -> list[bytes]: ...
    def __getitem__(self, at: int | slice) -> bytes | list[bytes]:
        if isinstance(at, slice):
            return list(map(self._scope.key_digest, self._keys[at]))
        return self._scope.key_digest(self._keys[at])
