"""Runs a few tokens through a model, to see what its cache holds and that it can be restored."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from transformers import DynamicCache

from kvcached.connectors import Unsupported
from kvcached.connectors.transformers._layers import (
    FULL,
    KNOWN_LAYERS,
    STATE,
    Group,
    empty_layers,
    groups_of,
    put_back,
    tensors_of,
)

_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
# Both parts are longer than a convolution's kernel.
_TOKENS, _FIRST_PART = 14, 8


def bare(model: Any) -> Any:
    """The model inside PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder_of(model: Any) -> Any:
    """The module that turns tokens into KV, whichever wrapper is called."""
    return bare(model).base_model.get_decoder()


def cache_keyword(function: Any) -> str:
    """transformers 5.27 has `cache` where earlier versions have `past_key_values`."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


def refuse(model: Any, reason: str) -> NoReturn:
    name = type(bare(model)).__name__
    raise Unsupported(f"kvcached cannot cache {name}: {reason}. Run it without PrefixCache.")


def probe(model: Any, block_size: int) -> list[Group]:
    """The groups of the model's cache. Raises `Unsupported` unless all can be restored exactly."""
    with _evaluating(model):
        is_plain = _has_only_full_attention(model)
        cache = DynamicCache() if is_plain else _empty_cache(model, block_size)
        _run(model, torch.tensor([[3, 4, 5], [3, 4, 6]]), cache)
        groups = groups_of(cache.layers, model.config, block_size)
        _check_attention(model, groups, cache.layers)
        if any(group.kind == STATE for group in groups):
            _check_states(model, block_size, groups)
        elif getattr(model, "_is_stateful", False):
            refuse(model, "it keeps a recurrent state outside transformers' cache")
    return groups


def _has_only_full_attention(model: Any) -> bool:
    layers = DynamicCache(config=model.config).layers
    kinds = {type(layer).__name__ for layer in layers}
    if unknown := kinds.difference(KNOWN_LAYERS):
        refuse(model, f"its cache has a {min(unknown)}, which cannot be restored")
    windows = [layer.sliding_window for layer in layers if getattr(layer, "is_sliding", False)]
    code = sys.modules[type(decoder_of(model)).__module__]
    if not windows or any(hasattr(code, name) for name in _WINDOW_MASKS):
        return kinds <= {"DynamicLayer"}
    # Configurations that were converted from other models can name a window that is never reached.
    if min(windows) < getattr(model.config, "max_position_embeddings", sys.maxsize):
        refuse(model, "its cache has a sliding window, but its attention mask has none")
    return kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def _check_attention(model: Any, groups: Sequence[Group], layers: Sequence[Any]) -> None:
    """`layers` hold two prompts of three tokens that begin alike."""
    tensors = [t for layer in layers for _, number, t in tensors_of(layer) if number is None]
    if not groups or any(t.ndim != 4 or t.shape[::2] != (2, 3) for t in tensors):
        refuse(model, "it does not keep keys and values for each token in a DynamicCache")
    # Rounding differs between rows and grows with depth. Looking ahead shows by the second layer.
    for tensor in tensors[:4]:
        if _differ(tensor[0, :, :2], tensor[1, :, :2], tensor.dtype, 1e-3):
            refuse(model, "a token's KV depends on the tokens after it")


def _check_states(model: Any, block_size: int, groups: Sequence[Group]) -> None:
    """Runs one prompt whole, in two parts, and in two parts with its cache restored between."""
    tokens = torch.arange(3, 3 + _TOKENS)[None]
    whole, live, restored, spoiled = (_empty_cache(model, block_size) for _ in range(4))
    _run(model, tokens[:, :_FIRST_PART], live)
    for group in groups:
        tensors = [part.of(live.layers) for part in group.parts]
        _restore(restored, group, tensors)
        # The last of the states is the recurrent one, where the model has such.
        last = group.parts[-1].field if group.kind == STATE else None
        changes = [100 * (part.field == last) for part in group.parts]
        _restore(spoiled, group, list(map(torch.add, tensors, changes)))
    expected = _run(model, tokens[:, _FIRST_PART:], live)
    _run(model, tokens, whole)
    if _differ(expected, _run(model, tokens[:, _FIRST_PART:], restored), model.dtype, 1e-2):
        refuse(model, "it keeps a recurrent state outside transformers' cache")
    (states,) = (group for group in groups if group.kind == STATE)
    if torch.equal(expected, _run(model, tokens[:, _FIRST_PART:], spoiled)) or any(
        _differ(part.of(whole.layers), part.of(live.layers), model.dtype, 1e-2)
        for part in states.parts[:4]
    ):
        refuse(model, "it cannot continue from a recurrent state by several tokens at once")


def _restore(cache: DynamicCache, group: Group, tensors: list[torch.Tensor]) -> None:
    if group.kind != FULL:
        return put_back(cache.layers, group, tensors, _FIRST_PART)
    for part, keys, values in zip(group.parts[::2], tensors[::2], tensors[1::2], strict=True):
        cache.update(keys, values, part.layer)


def _differ(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype, least: float) -> bool:
    rounding = max(least, 16 * torch.finfo(dtype).eps)
    return bool((first.float() - second.float()).norm() > rounding * first.float().norm())


def _empty_cache(model: Any, block_size: int) -> DynamicCache:
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = empty_layers(model.config, block_size), None
    return cache


def _run(model: Any, tokens: torch.Tensor, cache: DynamicCache) -> torch.Tensor:
    logits: torch.Tensor = model(
        input_ids=tokens.to(model.device),
        use_cache=True,
        **{cache_keyword(bare(model).forward): cache},
    )[0]
    return logits


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    except Unsupported:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        refuse(model, f"it does not run with a DynamicCache ({error})")
    finally:
        for module, training in modes.items():
            module.training = training
