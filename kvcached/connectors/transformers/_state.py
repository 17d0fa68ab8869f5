"""Reads what a live model's KV depends on, in order to name it and to notice a change."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from kvcached.block import checksum
from kvcached.connectors._shared.checksums import device_checksum
from kvcached.connectors._shared.identity import config_fingerprint, fingerprint
from kvcached.connectors.transformers._safe import global_hooks

# What PEFT changes on a layer without touching a tensor.
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_BOOKKEEPING = ("hf_device_map", "name_or_path", "training", "warnings_issued")


class Stamp(NamedTuple):
    """Equal for two states of a model only if they compute the same KV."""

    weights: list[object]
    modules: str
    config: str
    attention: str
    compute: tuple[str, str | None]


def stamp(model: Any) -> Stamp:
    """Reads every weight where it lies, as one decoding step does.

    Nothing less will do: a write through `.data` or NumPy leaves no other trace.
    """
    tensors = [tensor.data for _, tensor in named_tensors(model)]
    # Other types are refused when the model is described.
    plain = [tensor for tensor in tensors if type(tensor) is torch.Tensor and not tensor.is_meta]
    sums = [device_checksum(as_bytes(tensor)) for tensor in plain if not tensor.is_cpu]
    with ThreadPoolExecutor(torch.get_num_threads(), "kvcached-checksum") as threads:
        on_host = (as_bytes(tensor).numpy().data for tensor in plain if tensor.is_cpu)
        checksums = list(threads.map(checksum, on_host))
    modules = [(name, type(each).__name__, _settings(each)) for name, each in model.named_modules()]
    return Stamp(
        [
            [(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors],
            checksums,
            [each.tolist() for each in sums],
        ],
        fingerprint(modules),
        config_fingerprint(model.config),
        model.config._attn_implementation,
        _compute(model),
    )


def quick_stamp(model: Any, modules: list[Any]) -> list[object]:
    """Cheap enough for every decoding step. It reads no weight, and may change for nothing."""
    found: list[object] = [global_hooks(), _compute(model), *map(id, vars(model.config).values())]
    for module in modules:
        fields = vars(module)
        found += map(id, fields.values())
        found += map(id, module._modules.values())
        found += (*module._forward_pre_hooks, *module._forward_hooks)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                found += (id(tensor), version(tensor))
        if "merged_adapters" in fields:
            found.append(repr([fields.get(name) for name in _ADAPTER_SWITCHES]))
    return found


def named_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers, and tensors that modules hold without registering them."""
    yield from model.named_parameters()
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}", value


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def version(tensor: torch.Tensor) -> int:
    """Counts writes in place. A tensor made in inference mode has no such count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _settings(module: Any) -> dict[str, object]:
    """A module's plain attributes, such as a norm's epsilon or the name of the active adapter."""
    return {
        name: repr(value) if isinstance(value, dict) else value
        for name, value in vars(module).items()
        if (name in _ADAPTER_SWITCHES or not (name[0] == "_" or name in _BOOKKEEPING))
        and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | set | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


def _compute(model: Any) -> tuple[str, str | None]:
    kind = model.device.type
    return kind, str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
