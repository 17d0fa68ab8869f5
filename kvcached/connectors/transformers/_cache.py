"""The `DynamicCache` that `restore` returns."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch
from transformers import DynamicCache

from kvcached import InvalidRequest
from kvcached.connectors.transformers._layers import FULL, STATE, Part, empty_layers, put_back
from kvcached.connectors.transformers._model import Description


class Checkpoint(NamedTuple):
    """A copy of a group's window or state at a block's end, which the cache itself moves past."""

    tensors: dict[Part, torch.Tensor]
    rows: torch.Tensor
    """For each row of the cache, its row in `tensors`."""


class RestoredCache(DynamicCache):  # type: ignore[misc]
    """Remembers which prompt it belongs to, and keeps the windows and states that a save needs."""

    def __init__(self, prompt: torch.Tensor, description: Description, config: Any) -> None:
        super().__init__()
        if description.trailing:
            self.layers = empty_layers(config, description.block_size)
            self.layer_class_to_replicate = None
        self.prompt = prompt
        self.description = description
        self.restored_blocks = 0
        self.rows_moved = False
        self.rows = len(prompt)
        self.keeps_checkpoints = True
        self.wanted: set[int] = set()
        """The lengths, in blocks, at which another prompt is likely to resume."""
        self.checkpoints: dict[tuple[int, int], Checkpoint] = {}
        """By the group's number and the length in blocks."""
        self._room: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._windows = {
            keys.layer: (number, (keys, values))
            for number, group in enumerate(description.groups)
            if group.span
            for keys, values in zip(group.parts[::2], group.parts[1::2], strict=True)
        }

    @property
    def length(self) -> int:
        """`get_seq_length`, which a recurrent layer answers with a tensor."""
        return int(self.get_seq_length())

    def allocate(self, number: int, end: int) -> list[torch.Tensor]:
        """Room for what a prefix of `end` blocks needs of a group, or in full attention for all."""
        group, size = self.description.groups[number], self.description.block_size
        parts, (rows, tokens) = group.parts, self.prompt.shape
        if group.kind == STATE:
            return [empty(part, (rows, *part.shape)) for part in parts]
        if group.kind != FULL:
            tokens = (end - group.first_block(end, size)) * size
        shapes = [(rows, part.shape[0], tokens, part.shape[1]) for part in parts]
        # One allocation lets a block be copied at once.
        if len({(part.shape, part.dtype, part.device) for part in parts}) == 1:
            return list(empty(parts[0], (len(parts), *shapes[0])))
        return list(map(empty, parts, shapes))

    def adopt(self, loaded: Mapping[int, list[torch.Tensor]], blocks: int) -> None:
        """Start after `blocks`, from what `allocate` returned for each group."""
        self.restored_blocks, length = blocks, blocks * self.description.block_size
        for number, tensors in loaded.items():
            if (group := self.description.groups[number]).kind != FULL:
                put_back(self.layers, group, tensors, length)
                continue
            for part, keys, values in zip(
                group.parts[::2], tensors[::2], tensors[1::2], strict=True
            ):
                self._room[part.layer] = keys, values
                super().update(keys[:, :, :0], values[:, :, :0], part.layer)
                self._show(part.layer, keys, values, length)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *a: Any,
        **k: Any,
    ) -> Any:
        self.rows = len(key_states)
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
        visible = super().update(key_states, value_states, layer_idx, *a, **k)
        if self.keeps_checkpoints and layer_idx in self._windows:
            self._keep_windows(layer_idx, key_states.shape[2], visible)
        return visible

    def update_conv_state(self, conv_states: torch.Tensor, *a: Any, **k: Any) -> Any:
        self.rows = len(conv_states)
        return super().update_conv_state(conv_states, *a, **k)

    def keep_states(self) -> None:
        """Call after each step. A state cannot be rewound, so it is copied at each block's end."""
        if not (self.keeps_checkpoints and self.description.has_states):
            return
        end, rest = divmod(self.length, self.description.block_size)
        if rest:
            return
        for number, group in enumerate(self.description.groups):
            if group.kind == STATE:
                tensors = {part: _copy(part.of(self.layers)) for part in group.parts}
                self.checkpoints[number, end] = Checkpoint(tensors, torch.arange(self.rows))
        # Two are kept, because `generate` may take its last step back.
        for key in [key for key in self.checkpoints if key[1] not in self.wanted][:-2]:
            del self.checkpoints[key]

    def checkpoint(self, number: int, end: int) -> Checkpoint | None:
        """What a prefix of `end` blocks needs of a window or a state, if that is still at hand."""
        group = self.description.groups[number]
        if (number, end) in self.checkpoints or group.kind == STATE:
            return self.checkpoints.get((number, end))
        found = {}
        for part in group.parts:
            if (window := self._cut(number, end, part.of(self.layers), self.length)) is None:
                return None
            found[part] = window
        return Checkpoint(found, torch.arange(self.rows))

    def crop(self, *arguments: Any, **options: Any) -> None:
        super().crop(*arguments, **options)
        blocks = self.length // self.description.block_size
        self.checkpoints = {key: each for key, each in self.checkpoints.items() if key[1] <= blocks}
        if self.description.trailing and blocks < self.restored_blocks:
            raise InvalidRequest(
                "this cache cannot be cropped to less than was restored, because its windows and "
                "states were loaded for that length: restore the shorter prompt instead"
            )

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._move_rows(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._move_rows(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.length:
            self.select_rows(torch.arange(self.rows).repeat_interleave(repeats))

    def select_rows(self, rows: torch.Tensor) -> None:
        # This is the one way to move rows that every kind of layer has.
        super().reorder_cache(rows)
        self.rows = len(rows)
        for key, each in self.checkpoints.items():
            self.checkpoints[key] = each._replace(rows=each.rows[rows])

    def prompt_of_each_row(self) -> torch.Tensor:
        """`generate` repeats each prompt for its beams or samples."""
        return self.prompt.repeat_interleave(self.rows // len(self.prompt), dim=0)

    def _move_rows(self, chosen: torch.Tensor) -> None:
        """A row that moves takes its prompt along, or it would be saved under another's."""
        if self.length:
            rows = torch.arange(self.rows)[torch.as_tensor(chosen).cpu()]
            self.rows_moved, self.prompt = True, self.prompt_of_each_row()[rows]
            self.select_rows(rows)

    def _keep_windows(self, layer: int, new_tokens: int, visible: tuple[torch.Tensor, ...]) -> None:
        number, parts = self._windows[layer]
        length = self.layers[layer].get_seq_length()
        for end in self.wanted:
            if length - new_tokens < end * self.description.block_size <= length:
                new = Checkpoint({}, torch.arange(self.rows))
                tensors = self.checkpoints.setdefault((number, end), new).tensors
                for part, tensor in zip(parts, visible, strict=True):
                    if (window := self._cut(number, end, tensor, length)) is not None:
                        tensors[part] = _copy(window)

    def _cut(self, number: int, end: int, tensor: torch.Tensor, length: int) -> torch.Tensor | None:
        """The window for `end` blocks, out of a tensor that has the last tokens before `length`."""
        size, offset = self.description.block_size, length - tensor.shape[2]
        start = self.description.groups[number].first_block(end, size) * size - offset
        return tensor[:, :, start : end * size - offset] if start >= 0 else None

    def _show(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor, tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shown = keys[:, :, :tokens], values[:, :, :tokens]
        self.layers[layer].keys, self.layers[layer].values = shown
        return shown


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def empty(part: Part, shape: tuple[int, ...]) -> torch.Tensor:
    if part.device.type != "cpu" or not math.prod(shape):
        return torch.empty(shape, dtype=part.dtype, device=part.device)
    # NumPy asks for huge pages. With torch's small ones, page faults take longer than the copy.
    memory = numpy.empty(math.prod(shape) * part.dtype.itemsize, numpy.uint8)
    return torch.from_numpy(memory).view(part.dtype).view(shape)
