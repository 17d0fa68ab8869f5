"""The `DynamicCache` that `restore` returns."""

import math
import time
from typing import Any

import numpy
import torch
from transformers import DynamicCache

from kvcached import InvalidRequest
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.transformers._model import Description, Part


class RestoredCache(DynamicCache):  # type: ignore[misc]
    """Keeps every token in every layer, and remembers which prompt it belongs to."""

    def __init__(self, prompt: torch.Tensor, description: Description, rate: PrefillRate) -> None:
        super().__init__()
        self.prompt = prompt
        self.description = description
        self.restored_blocks = 0
        self.rows_moved = False
        self._rate = rate
        self._previous_step = (0, 0.0)
        self._room: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def allocate(self) -> list[torch.Tensor]:
        """Each layer's keys and values in turn, with room for the whole prompt."""
        parts, (rows, tokens) = self.description.parts, self.prompt.shape
        if len(set(parts)) == 1:  # One allocation lets a block be copied at once.
            return list(_empty(parts[0], (len(parts), rows), tokens))
        return [_empty(part, (rows,), tokens) for part in parts]

    def adopt(self, tensors: list[torch.Tensor], blocks: int) -> None:
        """Start from the first `blocks` of what `allocate` returned."""
        self.restored_blocks = blocks
        self._room = dict(enumerate(zip(tensors[::2], tensors[1::2], strict=True)))
        for layer, (keys, values) in self._room.items():
            super().update(keys[:, :, :0], values[:, :, :0], layer)
            self._show(layer, keys, values, blocks * self.description.scope.block_size)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *a: Any,
        **k: Any,
    ) -> Any:
        if layer_idx == 0:
            self._begin_step(key_states)
        # The rest of the prompt goes in place. `DynamicCache` would copy all that was restored.
        if room := self._room.pop(layer_idx, None):
            held = self.layers[layer_idx].keys
            start, end = held.shape[2], held.shape[2] + key_states.shape[2]
            if (
                held.data_ptr() == room[0].data_ptr()
                and end <= room[0].shape[2]
                and (key_states.dtype, value_states.dtype) == (room[0].dtype, room[1].dtype)
                and not (torch.is_grad_enabled() or room[0].is_inference())
            ):
                room[0][:, :, start:end], room[1][:, :, start:end] = key_states, value_states
                return self._show(layer_idx, *room, end)
        return super().update(key_states, value_states, layer_idx, *a, **k)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._follow(beam_idx)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._follow(indices)
        super().batch_select_indices(indices)

    def prompt_of_each_row(self) -> torch.Tensor:
        """`generate` repeats each prompt for its beams or samples."""
        rows = self.layers[0].keys.shape[0]
        return self.prompt.repeat_interleave(rows // len(self.prompt), dim=0)

    def _follow(self, rows: torch.Tensor) -> None:
        """A row that moves takes its prompt along, or it would be saved under another's."""
        if self.get_seq_length():
            self.rows_moved = True
            self.prompt = self.prompt_of_each_row()[torch.as_tensor(rows).cpu()]

    def _show(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor, tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shown = keys[:, :, :tokens], values[:, :, :tokens]
        self.layers[layer].keys, self.layers[layer].values = shown
        return shown

    def _begin_step(self, keys: torch.Tensor) -> None:
        tokens, began = self._previous_step
        if not tokens and self.get_seq_length() and keys.shape[2] >= self.prompt.shape[1]:
            raise InvalidRequest(
                "the model was given the whole prompt, though this cache holds its start: "
                "pass input_ids[:, cache.get_seq_length():], or use PrefixCache.generate"
            )
        self._previous_step = (keys.shape[0] * keys.shape[2], time.monotonic())
        self._rate.observe(tokens, self._previous_step[1] - began)


def _empty(part: Part, leading: tuple[int, ...], tokens: int) -> torch.Tensor:
    shape = (*leading, part.heads, tokens, part.width)
    if part.device.type != "cpu":
        return torch.empty(shape, dtype=part.dtype, device=part.device)
    # NumPy asks for huge pages. With torch's small ones, page faults take longer than the copy.
    memory = numpy.empty(math.prod(shape) * part.dtype.itemsize, numpy.uint8)
    return torch.from_numpy(memory).view(part.dtype).view(shape)
