"""The connector's counters, in vLLM's log and on its /metrics page.

They travel as one flat dictionary. A key with a colon has a label's value after it.
"""

import logging
from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvcached.connectors._shared.uncached import Uncached

logger = logging.getLogger(__name__)

_BLOCK_COUNTERS = {
    "loaded_blocks": "Blocks loaded from kvcached, over all ranks.",
    "failed_blocks": "Blocks that matched, could not be loaded, and were recomputed.",
    "saved_blocks": "Blocks that kvcached stored or already had.",
    "unsaved_blocks": "Blocks that were offered to kvcached, and that it did not store.",
    "skipped_blocks": "Blocks that were not offered to kvcached, because it was away.",
    "saved_kv_bytes": "Bytes of KV in the new blocks that kvcached stored.",
    "saved_stored_bytes": "Bytes that those blocks take in kvcached, after any packing.",
}
_UNCACHED, _CONNECTED, _HANDOFFS = "uncached_requests", "connected", "handoffs"


class Stats(KVConnectorStats):  # type: ignore[misc]
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.data = self.data | {
            key: value if key.startswith(_CONNECTED) else value + self.data.get(key, 0)
            for key, value in other.data.items()
        }
        return self

    def reduce(self) -> dict[str, int]:
        return dict.fromkeys(_BLOCK_COUNTERS, 0) | self.data

    def is_empty(self) -> bool:
        return not self.data


class Tally:
    """What one of the engine's processes has to say since vLLM last asked."""

    def __init__(self) -> None:
        self._uncached = Uncached(logger)
        self._news: Counter[str] = Counter()
        self._is_up: bool | None = None

    def note_uncached(self, reason: str, explanation: str | None = None) -> None:
        """With no `explanation`, the reason is in the log already."""
        if explanation is not None:
            reason = self._uncached.note(reason, explanation)
        self._news[f"{_UNCACHED}:{reason}"] += 1

    def note_handoff(self, outcome: str) -> None:
        self._news[f"{_HANDOFFS}:{outcome}"] += 1

    def note_link(self, process: str, is_up: bool) -> None:
        if is_up != self._is_up:
            self._is_up = is_up
            self._news[f"{_CONNECTED}:{process}"] = is_up

    def take(self, blocks: Counter[str]) -> Stats | None:
        news, self._news = self._news, Counter()
        data = {key: int(value) for key, value in (*news.items(), *(+blocks).items())}
        return Stats(data) if data else None


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def family(kind: Any, name: str, meaning: str, *labels: str) -> Any:
            names = [*self._labelnames, *labels]
            return kind(name=f"vllm:kvcached_{name}", documentation=meaning, labelnames=names)

        counter, gauge = self._counter_cls, self._gauge_cls
        self._families = {
            _UNCACHED: family(counter, _UNCACHED, "Requests not known to be safe.", "reason"),
            _CONNECTED: family(gauge, _CONNECTED, "1 while kvcached answers.", "process"),
            _HANDOFFS: family(counter, _HANDOFFS, "Prompts handed to a decoder.", "outcome"),
        }
        for name, meaning in _BLOCK_COUNTERS.items():
            self._families[name] = family(counter, name, meaning)
            for labels in self.per_engine_labelvalues.values():
                self._families[name].labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            name, *label = key.split(":", 1)
            metric = self._families[name].labels(*self.per_engine_labelvalues[engine_idx], *label)
            if name == _CONNECTED:
                metric.set(value)
            else:
                metric.inc(value)
