"""Finds out what a model's cache looks like, and what it depends on."""

import inspect
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from blake3 import blake3

from kvcached import Scope
from kvcached.connectors import Unsupported
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors.transformers._state import Stamp, as_bytes, named_tensors, stamp

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# These rescale every position as the sequence grows, so a prefix's keys depend on what follows.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


class Part(NamedTuple):
    """The keys or the values of one layer."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device


class Description(NamedTuple):
    scope: Scope
    parts: list[Part]
    stamp: Stamp
    """The model's state when this was made."""

    @property
    def layers(self) -> int:
        """How many equal layers a block has: one, if the model's differ in size."""
        sizes = [part.heads * part.width * part.dtype.itemsize for part in self.parts]
        per_layer = [keys + values for keys, values in zip(sizes[::2], sizes[1::2], strict=True)]
        return len(per_layer) if len(set(per_layer)) == 1 else 1


def describe(model: Any, block_size: int, salt: str | None) -> Description:
    """Hashes the weights as they are in memory, so that any way of changing them counts."""
    _check(model)
    parts = _probe(model)
    state = stamp(model)
    extra = {} if salt is None else {"salt": fingerprint(salt)}
    scope = Scope(
        model=model.config.name_or_path or type(model).__name__,
        dtype=str(parts[0].dtype).removeprefix("torch."),
        block_size=block_size,
        engine=f"transformers {transformers.__version__}",
        layout="layer,kv,head,token,dim/" + fingerprint([part[:3] for part in parts]),
        config=state.config,
        weights=_weights_fingerprint(model),
        modules=state.modules,
        attention=state.attention,
        compute=state.compute,
        **extra,
    )
    return Description(scope, parts, state)


def decoder_of(model: Any) -> Any:
    """The module that turns tokens into KV, whichever wrapper is called."""
    return _bare(model).base_model.get_decoder()


def cache_keyword(function: Any) -> str:
    """transformers 5.27 has `cache` where earlier versions have `past_key_values`."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


def _bare(model: Any) -> Any:
    """The model inside PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _refuse(model: Any, reason: str) -> NoReturn:
    name = type(_bare(model)).__name__
    raise Unsupported(f"kvcached cannot cache {name}: {reason}. Run it without PrefixCache.")


def _check(model: Any) -> None:
    if not hasattr(transformers.DynamicCache(), "layers"):
        raise Unsupported(
            f"transformers {transformers.__version__} has an older cache interface: "
            "kvcached needs version 5 or later"
        )
    if not (hasattr(model, "config") and hasattr(model, "generate")):
        _refuse(model, "it is not a transformers model that generates text")
    config = model.config
    if getattr(config, "is_encoder_decoder", False):
        _refuse(model, "its decoder's cache depends on the encoder's input")
    if config.get_text_config(decoder=True) is not config:
        _refuse(model, "it takes images or sound, which token ids do not identify")
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        _refuse(model, f"its {', '.join(sorted(others))} layers do not keep KV for each token")
    if getattr(model, "_is_stateful", False):
        _refuse(model, "it keeps a recurrent state, not KV for each token")
    rope = repr(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    for kind in _LENGTH_DEPENDENT_ROPE:
        if repr(kind) in rope:
            _refuse(model, f"with {kind} rope scaling, a prefix's keys depend on the whole length")
    if any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()):
        _refuse(model, "its adapter adds virtual tokens")
    if any(parameter.is_meta for parameter in model.parameters()):
        _refuse(model, "some of its weights are offloaded, and cannot be identified")


def _probe(model: Any) -> list[Part]:
    """Runs two prompts that begin alike, and looks at the cache that they leave."""
    cache = transformers.DynamicCache()
    tokens = torch.tensor([[3, 4, 5], [3, 4, 6]], device=model.device)
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                use_cache=True,
                **{cache_keyword(_bare(model).forward): cache},
            )
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        _refuse(model, f"it does not run with a plain DynamicCache ({error})")
    finally:
        for module, training in modes.items():
            module.training = training
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if not tensors or any(t is None or t.ndim != 4 or t.shape[::2] != (2, 3) for t in tensors):
        _refuse(model, "it does not keep keys and values for each token in a DynamicCache")
    # Rounding differs between rows and grows with depth. Looking ahead shows by the second layer.
    for tensor in tensors[:4]:
        shared, rounding = tensor[:, :, :2].float(), max(1e-3, 16 * torch.finfo(tensor.dtype).eps)
        if (shared[0] - shared[1]).norm() > rounding * shared[0].norm():
            _refuse(model, "a token's KV depends on the tokens after it")
    return [Part(t.shape[1], t.shape[3], t.dtype, t.device) for t in tensors]


def _weights_fingerprint(model: Any) -> str:
    hasher = blake3(max_threads=blake3.AUTO)
    # The state dict has quantisation's scales, and the buffers have rotary frequencies.
    for name, tensor in (dict(named_tensors(model)) | model.state_dict()).items():
        if not isinstance(tensor, torch.Tensor) or type(tensor.data) is not torch.Tensor:
            _refuse(model, f"{name} is a {type(tensor).__name__}, which cannot be identified")
        hasher.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        hasher.update(as_bytes(tensor.data.cpu()).numpy())
    return hasher.hexdigest(16)
