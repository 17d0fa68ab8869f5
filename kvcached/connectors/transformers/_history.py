"""Follows what is done to a restored cache, so that only KV of known origin is saved.

The caller runs the model. Two hooks on its decoder see each step that is given our cache.
"""

import contextlib
import inspect
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from kvcached import InvalidRequest
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.transformers._cache import RestoredCache
from kvcached.connectors.transformers._layers import tensors_of
from kvcached.connectors.transformers._model import Description
from kvcached.connectors.transformers._probe import cache_keyword, decoder_of
from kvcached.connectors.transformers._safe import Reason, unsafe_input, unsafe_model
from kvcached.connectors.transformers._state import Stamp, quick_stamp, stamp, version

_CHANGED = Reason("model_changed", "the model changed after the cache was restored")
_EDITED = Reason("cache_edited", "the cache was written by something other than this model")


class StalePrefix(InvalidRequest):
    """The restored prefix is not what this run of the model would have computed."""


class Origin:
    """The model that a cache belongs to, in the state that its scope names."""

    def __init__(self, model: Any, expected: Stamp) -> None:
        self.model = model
        self.decoder = decoder_of(model)
        self._expected = expected
        self._modules = list(model.modules())
        self._quick = quick_stamp(model, self._modules)

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a cache belongs to the same model."""
        return self

    def change(self, *, read_weights: bool) -> Reason | None:
        quick = quick_stamp(self.model, self._modules)
        if read_weights or quick != self._quick:
            if reason := unsafe_model(self.model):
                return reason
            if stamp(self.model) != self._expected:
                return _CHANGED
            self._quick = quick
        return None


class WatchedCache(RestoredCache):
    """Knows the tokens that its KV was computed from, or has a `doubt` about it."""

    def __init__(
        self, prompt: torch.Tensor, description: Description, rate: PrefillRate, origin: Origin
    ) -> None:
        with _counting_writes():
            super().__init__(prompt, description, origin.model.config)
        self.origin = origin
        self.tokens = prompt[:, :0]
        self.doubt: Reason | None = None
        self.in_callers_hands = True
        self._has_run = False
        self._rate = rate
        self._previous_step = (0, 0.0)
        self._seen: list[tuple[torch.Tensor, int]] = []

    def run_until(self, length: int) -> None:
        """Compute the prompt as far as `length`, ahead of the caller's first step."""
        decoder, device = self.origin.decoder, self.origin.model.device
        with torch.no_grad():
            decoder(
                input_ids=self.prompt[:, self.length : length].to(device),
                use_cache=True,
                **{cache_keyword(decoder.forward): self},
            )
        self._has_run = False

    def begin_step(self, decoder: Any, inputs: dict[str, Any]) -> None:
        is_first, length = not self._has_run, self.length
        self.notice_edits()
        self._seen = []  # The step replaces these tensors, and they must be free to go.
        if decoder is not self.origin.decoder:
            self.doubt = self.doubt or _EDITED
            return
        if self.doubt and not is_first:
            return
        reason = unsafe_input(inputs, length) or self.origin.change(
            read_weights=is_first and self.in_callers_hands
        )
        self.doubt = self.doubt or reason
        if reason and is_first and length:
            raise StalePrefix(
                f"the restored prefix does not fit this run, because {reason.explanation}. "
                "Use PrefixCache.generate, which then runs uncached, or run without this cache"
            )
        if not reason:
            new = inputs["input_ids"].to("cpu", copy=True)
            if is_first and length and new.shape[1] >= self.prompt.shape[1]:
                raise InvalidRequest(
                    "the model was given the whole prompt, though this cache holds its start: "
                    "pass input_ids[:, cache.get_seq_length():], or use PrefixCache.generate"
                )
            self._time_step(new.numel())
            if not self.doubt:
                self.tokens = torch.cat([self.tokens[:, :length], new], dim=1) if length else new
        self._has_run = True

    def end_step(self) -> None:
        if not self.doubt:
            self.keep_states()
        self._note_tensors()

    def notice_edits(self) -> None:
        now = [(id(tensor), version(tensor)) for tensor in self._tensors()]
        if now != [(id(tensor), count) for tensor, count in self._seen]:
            self.doubt = self.doubt or _EDITED

    def allocate(self, number: int, end: int) -> list[torch.Tensor]:
        with _counting_writes():
            return super().allocate(number, end)

    def adopt(self, loaded: Mapping[int, list[torch.Tensor]], blocks: int) -> None:
        with self._own_change():
            super().adopt(loaded, blocks)
        self.tokens = self.prompt[:, : self.length]

    def update(self, *arguments: Any, **options: Any) -> Any:
        with _counting_writes():
            return super().update(*arguments, **options)

    def update_conv_state(self, *arguments: Any, **options: Any) -> Any:
        with _counting_writes():
            return super().update_conv_state(*arguments, **options)

    def update_recurrent_state(self, *arguments: Any, **options: Any) -> Any:
        with _counting_writes():
            return super().update_recurrent_state(*arguments, **options)

    def crop(self, *arguments: Any, **options: Any) -> None:
        with self._own_change():
            super().crop(*arguments, **options)

    def select_rows(self, rows: torch.Tensor) -> None:
        with self._own_change():
            super().select_rows(rows)
        if not self.doubt:
            self.tokens = self.tokens[rows]

    def _time_step(self, tokens: int) -> None:
        """A step has surely ended when the next one's tokens have reached the host."""
        (earlier, began), self._previous_step = self._previous_step, (tokens, time.monotonic())
        self._rate.observe(earlier, self._previous_step[1] - began)

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for layer in self.layers for *_, tensor in tensors_of(layer)]

    def _note_tensors(self) -> None:
        self._seen = [(tensor, version(tensor)) for tensor in self._tensors()]

    @contextlib.contextmanager
    def _own_change(self) -> Iterator[None]:
        self.notice_edits()
        with _counting_writes():
            yield
        self._note_tensors()


def watch(model: Any) -> list[Any]:
    """Hook the model's decoder unless that is done, and return the handles of what was added."""
    decoder = decoder_of(model)
    if _before_step in decoder._forward_pre_hooks.values():
        return []
    return [
        decoder.register_forward_pre_hook(_before_step, with_kwargs=True),
        decoder.register_forward_hook(_after_step, with_kwargs=True),
    ]


def _before_step(decoder: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    for value in (*arguments, *keywords.values()):
        if isinstance(value, WatchedCache):
            torch.compiler.disable(_begin_step)(value, decoder, arguments, keywords)


def _after_step(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], __: Any) -> None:
    for value in (*arguments, *keywords.values()):
        if isinstance(value, WatchedCache):
            torch.compiler.disable(value.end_step)()


def _begin_step(
    cache: WatchedCache, decoder: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    names = list(inspect.signature(decoder.forward).parameters) if arguments else []
    inputs = dict(zip(names, arguments, strict=False)) | keywords
    cache.begin_step(decoder, {name: each for name, each in inputs.items() if each is not cache})


@contextlib.contextmanager
def _counting_writes() -> Iterator[None]:
    """Leaves inference mode, whose tensors would not show that they were written to."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
