"""vLLM's publisher of KV events, and its way of naming and describing a block."""

import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from kvcached.connectors._shared.listing import Block, News
from kvcached.wire.table import IN_RAM, IN_SSD

_MEDIA = {IN_RAM: "CPU", IN_SSD: "STORAGE"}


class _Details(msgspec.Struct, gc=False):
    """What an event says of a block beside its hash, which a router may work out again."""

    tokens: bytes
    """The block's, and then those that a draft model looks ahead to."""
    extra_keys: tuple[Any, ...] | None
    adapter: tuple[int, str] | tuple[None, None]


class Publisher:
    """Lets a thread of ours publish between the scheduler's own batches.

    A block's name is vLLM's hash with the group, as in its own prefix cache.
    """

    def __init__(self, scheduler: Any, manager: Any) -> None:
        from vllm.distributed import kv_events
        from vllm.v1.core import kv_cache_utils

        self._events, self._hashing = kv_events, kv_cache_utils
        self._pool = manager.block_pool
        self._extra_keys = self._pool.generate_event_extra_keys
        self._lookahead: int = self._pool.num_hash_lookahead_tokens
        self._kinds = manager.kv_cache_event_metadata
        self._block_sizes = [each.block_size for each in manager.coordinator.single_type_managers]
        # A plugin's publisher need not be thread-safe.
        self._lock = threading.Lock()
        self._has_cleared = self._is_closed = False
        publisher = scheduler.kv_event_publisher
        self._publish, self._shutdown = publisher.publish, publisher.shutdown
        publisher.publish, publisher.shutdown = self._publish_for_vllm, self._shut_down_for_vllm

    def has_cleared(self) -> bool:
        """Whether vLLM has told routers to forget every tier, since the last call."""
        with self._lock:
            has_cleared, self._has_cleared = self._has_cleared, False
        return has_cleared

    def describe(
        self, request: Any, group: int, positions: Sequence[int]
    ) -> Iterator[tuple[bytes, bytes | None, _Details]]:
        """The name, the parent's name and the details of blocks of a request, in rising order."""
        size, lora = self._block_sizes[group], request.lora_request
        hashing, token_ids = self._hashing, request.all_token_ids
        hashes = hashing.resolve_block_hashes(
            request.block_hashes, self._pool.hash_block_size, size
        )
        suffix = hashing.make_block_hash_with_group_id(b"", group)
        adapter = (lora.adapter_id, lora.name) if lora else (None, None)
        name, latest, media_item = None, -1, 0
        for at in positions:
            parent = name if at == latest + 1 else hashes[at - 1] + suffix
            name, latest, start = hashes[at] + suffix, at, at * size
            keys, media_item = self._extra_keys(request, start, start + size, media_item)
            tokens = array("I", token_ids[start : start + size + self._lookahead])
            yield name, parent, _Details(tokens.tobytes(), keys, adapter)

    def publish(self, news: Sequence[News]) -> None:
        events = [event for each in news for event in self._as_events(each)]
        with self._lock:
            if not self._is_closed:
                self._publish(self._events.KVEventBatch(time.time(), events))

    def _as_events(self, news: News) -> Iterator[Any]:
        medium = _MEDIA[news.tier]
        if news.has_entered:
            yield self._stored(news.blocks, medium)
            return
        for group, blocks in groupby(sorted(news.blocks, key=self._group), self._group):
            hashes = [self._hash(block.name) for block in blocks]
            yield self._events.BlockRemoved(block_hashes=hashes, medium=medium, group_idx=group)

    def _stored(self, blocks: list[Block], medium: str) -> Any:
        first = blocks[0]
        group = self._group(first)
        size, (kind, window) = self._block_sizes[group], self._kinds[group]
        tokens = [array("I", block.details.tokens).tolist() for block in blocks]
        return self._events.BlockStored(
            block_hashes=[self._hash(block.name) for block in blocks],
            parent_block_hash=first.parent and self._hash(first.parent),
            token_ids=[token for each in tokens for token in each[:size]],
            block_size=size,
            lora_id=first.details.adapter[0],
            lora_name=first.details.adapter[1],
            medium=medium,
            extra_keys=self._hashing.to_event_extra_keys([b.details.extra_keys for b in blocks]),
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=[each[size:] for each in tokens] if self._lookahead else None,
        )

    def _group(self, block: Block) -> int:
        return int(self._hashing.get_group_id(block.name))

    def _hash(self, name: bytes) -> Any:
        return self._hashing.maybe_convert_block_hash(self._hashing.get_block_hash(name))

    def _publish_for_vllm(self, batch: Any) -> None:
        with self._lock:
            self._publish(batch)
            self._has_cleared |= self._events.AllBlocksCleared in map(type, batch.events)

    def _shut_down_for_vllm(self) -> None:
        with self._lock:
            self._is_closed = True
        self._shutdown()


def reports_reused_blocks(request: Any) -> bool:
    """Whether a router has asked to hear again of the blocks that this request finds."""
    return getattr(request, "kv_cache_report_mode", None) == "full"
