"""Names a model's cache by all that it depends on."""

import math
from typing import Any, NamedTuple

import torch
import transformers
from blake3 import blake3

from kvcached import Scope
from kvcached.connectors import Unsupported
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors.transformers._layers import FULL, STATE, Group
from kvcached.connectors.transformers._probe import probe, refuse
from kvcached.connectors.transformers._state import Stamp, as_bytes, named_tensors, stamp

# These rescale every position as the sequence grows, so a prefix's keys depend on what follows.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


class Description(NamedTuple):
    groups: list[Group]
    scopes: list[Scope]
    """One for each group."""
    stamp: Stamp
    """The model's state when this was made."""

    @property
    def block_size(self) -> int:
        return self.scopes[0].block_size

    @property
    def has_full_attention(self) -> bool:
        return self.groups[0].kind == FULL

    @property
    def has_states(self) -> bool:
        return any(group.kind == STATE for group in self.groups)

    @property
    def trailing(self) -> range:
        """The numbers of the groups of which a prefix needs only the end."""
        return range(self.has_full_attention, len(self.groups))

    @property
    def layers(self) -> int:
        """How many equal layers a full-attention block has: one, if they differ in size."""
        sizes = [math.prod(part.shape) * part.dtype.itemsize for part in self.groups[0].parts]
        per_layer = [keys + values for keys, values in zip(sizes[::2], sizes[1::2], strict=True)]
        return len(per_layer) if len(set(per_layer)) == 1 else 1


def describe(model: Any, block_size: int, owner: dict[str, str]) -> Description:
    """Hashes the weights as they are in memory, so that any way of changing them counts.

    `owner` has further fields for the scopes, such as the salt.
    """
    Scope(model="", dtype="", block_size=block_size)  # Checks the size before the probe uses it.
    _check(model)
    groups = probe(model, block_size)
    state = stamp(model)
    fields: dict[str, Any] = {
        "model": model.config.name_or_path or type(model).__name__,
        "block_size": block_size,
        "engine": f"transformers {transformers.__version__}",
        "config": state.config,
        "weights": _weights_fingerprint(model),
        "modules": state.modules,
        "attention": state.attention,
        "compute": state.compute,
        **owner,
    }
    if groups[0].kind != FULL:
        fields["needs"] = "none"
    return Description(groups, [Scope(**fields, **_fields_of(group)) for group in groups], state)


def _fields_of(group: Group) -> dict[str, Any]:
    order = "layer,state/" if group.kind == STATE else "layer,kv,head,token,dim/"
    fields = {
        "dtype": str(group.parts[0].dtype).removeprefix("torch."),
        "layout": order + fingerprint([(*part.shape, part.dtype) for part in group.parts]),
    }
    return fields if group.kind == FULL else fields | {"group": f"{group.kind} {group.span}"}


def _check(model: Any) -> None:
    if not hasattr(transformers.DynamicCache(), "layers"):
        raise Unsupported(
            f"transformers {transformers.__version__} has an older cache interface: "
            "kvcached needs version 5 or later"
        )
    if not (hasattr(model, "config") and hasattr(model, "generate")):
        refuse(model, "it is not a transformers model that generates text")
    config = model.config
    if getattr(config, "is_encoder_decoder", False):
        refuse(model, "its decoder's cache depends on the encoder's input")
    if config.get_text_config(decoder=True) is not config:
        refuse(model, "it takes images or sound, which token ids do not identify")
    rope = repr(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    for kind in _LENGTH_DEPENDENT_ROPE:
        if repr(kind) in rope:
            refuse(model, f"with {kind} rope scaling, a prefix's keys depend on the whole length")
    if any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()):
        refuse(model, "its adapter adds virtual tokens")
    if any(parameter.is_meta for parameter in model.parameters()):
        refuse(model, "some of its weights are offloaded, and cannot be identified")


def _weights_fingerprint(model: Any) -> str:
    hasher = blake3(max_threads=blake3.AUTO)
    # The state dict has quantisation's scales, and the buffers have rotary frequencies.
    for name, tensor in (dict(named_tensors(model)) | model.state_dict()).items():
        if not isinstance(tensor, torch.Tensor) or type(tensor.data) is not torch.Tensor:
            refuse(model, f"{name} is a {type(tensor).__name__}, which cannot be identified")
        hasher.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        hasher.update(as_bytes(tensor.data.cpu()).numpy())
    return hasher.hexdigest(16)
