"""EAGLE and MTP on a CPU, through the model runner that GPUs use, in Triton's interpreter."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.connectors.models import tiny_model

ENVIRONMENT = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
"""With these, vLLM believes that it has Triton. They must be set before it is imported."""
_LAYER = "model.layers.0."


def eagle(folder):
    """Saves a model and its draft. Returns where the model is, and its `speculative_config`."""
    weights = _save_model("llama", folder / "model")
    draft = _copy_of_layer(weights, "layers.0.") | {"fc.weight": torch.cat(_mixture(), 1)}
    del draft["layers.0.input_layernorm.weight"]
    (folder / "draft").mkdir()
    save_file(draft, folder / "draft/model.safetensors")
    (folder / "draft/config.json").write_text((folder / "model/config.json").read_text())
    config = {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 2}
    return folder / "model", config


def mtp(folder):
    """The same for MiMo, which is Qwen2 with a layer that predicts a further token."""
    weights, name = _save_model("qwen2", folder), "model.mtp_layers.0."
    weights |= _copy_of_layer(weights, name)
    weights[name + "input_proj.weight"] = torch.cat(_mixture()[::-1], 1)
    for norm in ("token", "hidden", "final"):
        weights[f"{name}{norm}_layernorm.weight"] = torch.ones(128)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, {"method": "mtp", "num_speculative_tokens": 1}


def _save_model(kind, folder):
    """One layer, whose input is normalised already, so that a copy of it is a good draft."""
    model = tiny_model(kind, num_hidden_layers=1)
    embeddings = model.model.embed_tokens.weight.data
    embeddings.copy_(torch.nn.functional.rms_norm(embeddings, [128]))
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def _copy_of_layer(weights, name):
    own = {key: weight for key, weight in weights.items() if key.startswith(_LAYER)}
    return {key.replace(_LAYER, name): weight.clone() for key, weight in own.items()}


def _mixture():
    """Of the token and the model's hidden state. The latter makes some of the drafts wrong."""
    return torch.eye(128), 0.1 * torch.eye(128)
