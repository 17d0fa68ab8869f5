"""Tells the daemon what became of each request's lookup, for its figures and its records."""

from collections.abc import Iterable
from typing import Any

from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.recent import Recent
from kvcached.connectors.lmcache import _watch
from kvcached.connectors.lmcache._names import ENGINE_TOKENS_OPTION, Names


class Requests:
    """Thread-safe. What L1 or another adapter served counts as the engine's own."""

    def __init__(self, link: Link, names: Names, chunk_size: int, rate: float | None) -> None:
        self._link, self._names, self._chunk_size, self._rate = link, names, chunk_size, rate
        self._pending: Recent[int, tuple[Any, float]] = Recent(_watch.MAX_REQUESTS)
        self._reported: Recent[str, bool] = Recent(_watch.MAX_REQUESTS)
        self._loaded: Recent[Any, bool] = Recent(_watch.MAX_CHUNKS)

    def begin(self, spec: Any, handle: Any) -> None:
        # An engine looks a request up again after a preemption.
        if not handle.external_request_id or self._reported.put(handle.external_request_id, True):
            self._pending.put(handle.prefetch_request_id, (spec, handle.submit_time))

    def note_loaded(self, keys: Iterable[Any]) -> None:
        for key in keys:
            self._loaded.put(key.identity, True)

    def end(self, handle: Any, result: Any) -> None:
        pending = self._pending.pop(handle.prefetch_request_id)
        if not pending or not pending[0].group_size:
            return
        (spec, began), size = pending, self._chunk_size
        chunks = max(max(row.get_indices_list(), default=-1) for row in result.hit_cells) + 1
        ours = {
            position
            for group, cells in zip(spec.key_groups, result.l2_hit_cells, strict=True)
            for position in cells.get_indices_list()
            if self._loaded.pop(group.keys[position].identity)
        }
        groups = sorted(spec.key_groups, key=lambda group: group.sliding_window_size >= 0)
        first_key = groups[0].keys[0]
        # A lookup that leaves out a prefix is reported as if the rest were the prompt.
        skipped = (_watch.lookup_starts.pop(handle.external_request_id) or 0) // size * size
        hint = first_key.extra_attributes.get(ENGINE_TOKENS_OPTION)
        held = max(0, hint - skipped) if isinstance(hint, int) else 0
        if groups[0].sliding_window_size >= 0 and ours:  # A window stands for its whole prefix.
            ours = set(range(chunks))
        loaded = sum(min(size, max(0, (position + 1) * size - held)) for position in ours)
        rows, refusal = self._names.of_request(groups)
        reason = "not_cacheable" if refusal else None if self._link.up else "daemon_away"
        self._link.client.report_request(
            handle.external_request_id,
            [(row.scope, row.digests) for row in rows],
            tokens=spec.group_size * size,
            engine_tokens=max(held, chunks * size - loaded),
            matched_tokens=chunks * size,
            loaded_tokens=loaded,
            looked_up_at=began,
            prefill_tokens_per_sec=self._rate,
            keys=rows[0].names,
            reason=reason,
            detail=refusal,
        )
