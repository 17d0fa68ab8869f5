"""A rank's pages as the streams that it saves, and as those of engines with other numbers of ranks.

An engine stores one block for each distinct shard of a group's heads, so ranks that repeat heads
share a stream. To load another engine's, a rank reads each block that has some of its heads, and
sends the other heads' bytes to scratch memory. A block's bytes are always those of the pages that
were saved.
"""

import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors.vllm import _fit, _internals
from kvcached.connectors.vllm._groups import Group, Kind
from kvcached.connectors.vllm._messages import RankLayout, Stream

MAX_SHARED_RANKS = 64
"""The greatest tensor-parallel size whose blocks an engine of another size looks for."""
# These keep each head's keys and values the same way, however many heads a rank has.
_BACKENDS_BY_HEAD = {"CPU_ATTN", "FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"}
# In a page's dimensions as vLLM has them: kernel blocks if any, heads, tokens and content.
_HEADS, _TOKENS = -3, -2


class _Layer(NamedTuple):
    name: str
    cache: torch.Tensor
    """With a page in each row."""
    total_heads: int | None
    """Over all ranks, if it is known how they divide them. 1 if each has the whole layer."""
    can_be_cut: bool
    """Whether some of its heads have the bytes that a rank with only those would have."""
    encoding: object

    def heads(self, shards: int, shard: int) -> range:
        assert self.total_heads is not None
        first = shard * self.total_heads // shards
        return range(first, first + max(1, self.total_heads // shards))


class Shards:
    """Made on the model's thread. After `start`, any thread may call `pages`."""

    def __init__(
        self,
        config: Any,
        layout: Any,
        caches: Mapping[str, torch.Tensor],
        total_heads: Mapping[str, int],
        *,
        pack: bool = False,
    ) -> None:
        self._pack = pack
        self._config = config
        self._order: str = layout.kv_cache_layout
        self._size: int = config.parallel_config.tensor_parallel_size
        self.rank = _internals.own_rank(config)
        self._stage, self._position = divmod(self.rank, self._size)
        groups = _fit.cached_groups(config, layout)
        self._groups = {group.id: group for group in groups}
        self._is_only_group = len(layout.kv_cache_groups) == 1
        self._layers: dict[int, list[_Layer]] = {}
        self._backends: dict[int, list[str]] = {}
        for group in groups:
            # A stage of a pipeline may have none of a group's layers.
            if layers := _internals.layers(config, layout, group.id):
                backends = _internals.attention_backends(config, [each.name for each in layers])
                _fit.check_backends(config, backends)
                self._backends[group.id] = backends
                self._layers[group.id] = [
                    self._layer(
                        each, _internals.paged(caches[each.name], layout), total_heads, backends
                    )
                    for each in layers
                ]
        self.device = next(iter(caches.values())).device
        self._fields: dict[tuple[int, int], dict[str, str]] = {}
        own = self._sharding(self._size)
        assert own is not None
        others = {size: self._sharding(size) for size in range(1, MAX_SHARED_RANKS + 1)}
        if self._is_only_group:
            # The first release stored repeated heads once for each rank.
            others[self._size] = {
                stream: fields
                for group in self._layers
                for stream, fields in self._streams(group, self._size)
            }
        self.own = {
            stream: transfer.pages_of(
                [_in_memory_order(e.cache) for e in self._layers[stream.group]], pack=pack
            )
            for stream in own
        }
        self.layout = RankLayout(
            self.rank,
            own,
            {size: other for size, other in others.items() if other is not None},
            {stream: memory.block_bytes for stream, memory in self.own.items()},
        )
        self.readable = set(own).union(*self.layout.others.values())
        self._others: dict[Stream, Pages] = {}
        self._making = threading.Lock()

    def start(self) -> None:
        """Test each group's copies. Call once the graphs are captured."""
        layers = list(itertools.chain(*self._layers.values()))
        largest = max(
            (each.cache[0].nbytes * self._size for each in layers if each.can_be_cut), default=0
        )
        # Now, since later it could be memory that the engine's queued work still uses.
        size = largest if self._size > 1 else 0
        self._scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        for memory in self.own.values():
            last = len(memory.tensors[0]) - 1
            transfer.self_test(memory, sorted({0, last // 3, last // 2, last}))

    def equal_layers(self, stream: Stream) -> int:
        """Into how many layers of one size a block of one of `own` divides."""
        layers = self._layers[stream.group]
        return len(layers) if len({each.cache[0].nbytes for each in layers}) == 1 else 1

    def pages(self, stream: Stream) -> Pages:
        """Where the blocks of one of `readable` go."""
        if stream in self.own:
            return self.own[stream]
        with self._making:
            if stream not in self._others:
                own = next(each for each in self.own if each.group == stream.group)
                layers = self._layers[stream.group]
                cuts = [cut for layer in layers for cut in self._cut(layer, stream)]
                memory = self._others[stream] = transfer.pages_of(cuts, pack=self._pack)
                memory.trust_only(self.own[own].way)
            return self._others[stream]

    def _layer(
        self,
        layer: _internals.Layer,
        cache: torch.Tensor,
        total_heads: Mapping[str, int],
        backends: Sequence[str],
    ) -> _Layer:
        if cache[0].nbytes != layer.content_bytes:
            _fit.refuse(
                self._config, f"the KV pages of {layer.name} are not of the size it declares"
            )
        total = 1 if layer.is_whole else total_heads.get(layer.name)
        if not layer.is_whole and total and layer.heads != max(1, total // self._size):
            total = None
        can_be_cut = bool(
            total
            and layer.is_plain
            and layer.heads
            and _BACKENDS_BY_HEAD.issuperset(backends)
            and cache.ndim >= 4
            and cache.shape[_HEADS] == layer.heads
            and self._shape(cache, layer.heads) == _in_memory_order(cache).shape[1:]
        )
        return _Layer(layer.name, cache, total, can_be_cut, layer.encoding)

    def _sharding(self, size: int) -> dict[Stream, dict[str, str]] | None:
        """What this rank needs of an engine with `size` ranks, or None if it cannot read that."""
        found: dict[Stream, dict[str, str]] = {}
        for group, layers in self._layers.items():
            totals = [each.total_heads or 0 for each in layers]
            if not all(totals):
                if size != self._size:
                    return None
                shards = size
            else:
                shards = min(size, max(totals))
                if any(total % size and size % total for total in totals) or not all(
                    each.can_be_cut or self._is_same_shape(each, shards) for each in layers
                ):
                    return None
            found.update(self._streams(group, shards))
        return found

    def _streams(self, group: int, shards: int) -> Iterator[tuple[Stream, dict[str, str]]]:
        """Those of a group's `shards` that have some of this rank's heads."""
        if (group, shards) not in self._fields:
            self._fields[group, shards] = self._group_fields(self._groups[group], shards)
        first = self._position * shards // self._size
        for shard in range(first, -(-(self._position + 1) * shards // self._size)):
            rank = {"rank": str(self._stage * shards + shard)}
            yield Stream(group, self._stage, shards, shard), self._fields[group, shards] | rank

    def _group_fields(self, group: Group, shards: int) -> dict[str, str]:
        layers = self._layers[group.id]
        shapes = [
            tuple(_in_memory_order(each.cache).shape[1:])
            if self._is_same_shape(each, shards)
            else self._shape(each.cache, len(each.heads(shards, 0)))
            for each in layers
        ]
        described: list[object] = [
            [each.name for each in layers],
            [(each.cache.dtype, shape) for each, shape in zip(layers, shapes, strict=True)],
        ]
        if any(each.encoding for each in layers):
            described.append([each.encoding for each in layers])
        fields = {
            "block_size": str(group.block_size),
            "parallel": f"tp{shards} pp{self._config.parallel_config.pipeline_parallel_size}",
            "attention": "+".join(self._backends[group.id]),
            "layout": f"{self._order}/{fingerprint(described)}",
            "device": _device_kind(self.device),
        }
        if not self._is_only_group:
            fields["group"] = str(group.id)
        if group.kind is not Kind.FULL:
            fields["kind"] = group.kind.value
            if all(each.kind is not Kind.FULL for each in self._groups.values()):
                fields["needs"] = "none"
        return fields

    def _is_same_shape(self, layer: _Layer, shards: int) -> bool:
        if layer.total_heads is None:
            return True  # Only this engine's own size is ever asked for.
        return len(layer.heads(shards, 0)) == len(layer.heads(self._size, 0))

    def _dimensions(self, cache: torch.Tensor) -> list[int]:
        """A page's dimensions, counted from the last, as vLLM's layout orders them in memory."""
        named = {"H": _HEADS, "N": _TOKENS, "C": -1} | ({"B": -4} if cache.ndim > 4 else {})
        return [named[letter] for letter in self._order if letter in named]

    def _shape(self, cache: torch.Tensor, heads: int) -> tuple[int, ...]:
        """The shape that `_in_memory_order` gives a page, on a rank that has so many `heads`."""
        order = self._dimensions(cache)
        if heads == 1 and order[-3:-1] == [_TOKENS, _HEADS]:
            order[-3:-1] = _HEADS, _TOKENS  # Their strides are equal.
        return tuple(heads if each == _HEADS else cache.shape[each] for each in order)

    def _cut(self, layer: _Layer, stream: Stream) -> list[torch.Tensor]:
        """Where a layer's part of the stream's blocks goes, piece by piece."""
        if self._is_same_shape(layer, stream.shards):
            return [_in_memory_order(layer.cache)]
        ours, theirs = (
            layer.heads(self._size, self._position),
            layer.heads(stream.shards, stream.shard),
        )
        first, last = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
        order = self._dimensions(layer.cache)
        wanted = layer.cache.narrow(_HEADS, first - ours.start, last - first).permute(0, *order)
        if last - first == len(theirs):
            return [wanted]
        outer = wanted.shape[1 : 1 + order.index(_HEADS)]
        head_bytes = wanted[0].nbytes // outer.numel() // (last - first)
        before, after = (
            [self._scratch[: heads * head_bytes].view(wanted.dtype).expand(len(wanted), -1)]
            * bool(heads)
            for heads in (first - theirs.start, theirs.stop - last)
        )
        rows = itertools.product([slice(None)], *map(range, outer))
        return [piece for row in rows for piece in (*before, wanted[row], *after)]


def _in_memory_order(cache: torch.Tensor) -> torch.Tensor:
    """Pages first, and the other dimensions as they lie in memory, so that copies are plain."""
    inner = sorted(range(1, cache.ndim - 1), key=cache.stride, reverse=True)
    return cache.permute(0, *inner, cache.ndim - 1)


def _device_kind(device: torch.device) -> str:
    """Kernels pack a page in a way of their own, and are chosen by the hardware."""
    if device.type == "cuda":
        return f"cuda {torch.cuda.get_device_capability(device)}"
    features = (torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported())
    return f"cpu {features[0]}{' AMX' if features[1] else ''}"
