"""The layers of transformers' cache, sorted into groups whose tensors are stored together."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

FULL, SLIDING, CHUNKED, STATE = "full", "sliding", "chunked", "state"
# By exact class: others keep further tensors, such as a sparse model's index.
KNOWN_LAYERS = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
)
_STATE_FIELDS = ("conv_states", "recurrent_states")


class Part(NamedTuple):
    """One tensor of one layer: its keys, its values, or one of its states."""

    layer: int
    field: str
    number: int | None
    """Which of the layer's states this is."""
    shape: tuple[int, ...]
    """Of one row, and for keys and values without the tokens."""
    dtype: torch.dtype
    device: torch.device

    def of(self, layers: Sequence[Any]) -> torch.Tensor:
        found = getattr(layers[self.layer], self.field)
        # A convolution's state grows while `generate` may yet take a step back.
        tensor: torch.Tensor = (
            found if self.number is None else found[self.number][..., -self.shape[-1] :]
        )
        return tensor


class Group(NamedTuple):
    """The parts of which a prefix needs the same blocks."""

    kind: str
    span: int
    """The tokens in a window or a chunk."""
    parts: tuple[Part, ...]

    def first_block(self, end: int, block_size: int) -> int:
        """The first block that a prefix of `end` blocks needs."""
        tokens = end * block_size
        if self.kind == SLIDING:
            return max(0, tokens - self.span + 1) // block_size
        if self.kind == CHUNKED:
            return (tokens - tokens % self.span) // block_size
        return end - 1 if self.kind == STATE else 0


def empty_layers(config: Any, block_size: int) -> list[Any]:
    """The layers that transformers would make, with windows long enough to hold whole blocks.

    The attention mask hides the further tokens.
    """
    layers: list[Any] = DynamicCache(config=config).layers
    for layer in layers:
        if getattr(layer, "is_sliding", False):
            layer.sliding_window += _margin(block_size)
    return layers


def groups_of(layers: Sequence[Any], config: Any, block_size: int) -> list[Group]:
    """Sorts the tensors of layers that have run. Full attention comes first, if there is any."""
    found: dict[tuple[str, int], list[Part]] = {(FULL, 0): []}
    types = getattr(config, "layer_types", None)
    for index, layer in enumerate(layers):
        kind = FULL, 0
        if getattr(layer, "is_sliding", False):
            is_chunked = types and types[index] == "chunked_attention"
            kind = CHUNKED if is_chunked else SLIDING, layer.sliding_window - _margin(block_size)
        for field, number, tensor in tensors_of(layer):
            shape = tensor.shape[1::2] if number is None else tensor.shape[1:]
            part = Part(index, field, number, tuple(shape), tensor.dtype, tensor.device)
            found.setdefault(kind if number is None else (STATE, 0), []).append(part)
    return [Group(*kind, tuple(parts)) for kind, parts in found.items() if parts]


def tensors_of(layer: Any) -> Iterator[tuple[str, int | None, torch.Tensor]]:
    """What a layer holds, with each tensor's field and, for a state, its number."""
    for field in ("keys", "values"):
        if (tensor := getattr(layer, field, None)) is not None:
            yield field, None, tensor
    for field in _STATE_FIELDS:
        states = getattr(layer, field, None)
        for number, tensor in states.items() if states is not None else ():
            if tensor is not None:
                yield field, number, tensor


def put_back(
    layers: Sequence[Any], group: Group, tensors: Sequence[torch.Tensor], length: int
) -> None:
    """Make empty layers hold a window or a state, as they would after `length` tokens."""
    if group.kind != STATE:
        for part, keys, values in zip(group.parts[::2], tensors[::2], tensors[1::2], strict=True):
            layer = layers[part.layer]
            # What lies before the window is masked, but the mask counts on its being there.
            gap = min(length, layer.sliding_window - 1) - keys.shape[2]
            layer.update(*(torch.nn.functional.pad(t, (0, 0, gap, 0)) for t in (keys, values)))
            layer.cumulative_length = length
        return
    for part, tensor in zip(group.parts, tensors, strict=True):
        layer = layers[part.layer]
        if part.field == "conv_states":
            layer.update_conv_state(tensor, part.number)
        else:
            layer.update_recurrent_state(tensor, part.number)
        layer.cumulative_length_linear.fill_(length)


def _margin(block_size: int) -> int:
    """A window is stored from a block's start, and ends up to a block before the last token."""
    return 2 * block_size
