"""Real bfloat16 KV: small trained models, each run on prose, code and chat."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, AutoTokenizer, DynamicCache

from kvcached.connectors.transformers._probe import cache_keyword

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "EleutherAI/pythia-160m",
    "openai-community/gpt2",
)
TOKENS = 512
BLOCK_TOKENS = 16
_KEPT = Path(".cache/bench-packing")


class Sample(NamedTuple):
    model: str
    text: str
    kv: torch.Tensor
    """By layer, keys or values, head, token and channel."""


def samples(model: str) -> Iterator[Sample]:
    """The first call for a model downloads and runs it. Its KV is then kept on disk."""
    kept = _KEPT / f"{model.replace('/', '--')}.safetensors"
    if not kept.exists():
        _KEPT.mkdir(parents=True, exist_ok=True)
        save_file(_compute(model), kept)
    for text, kv in load_file(kept).items():
        yield Sample(model.partition("/")[2] or model, text, kv)


def paged(kv: torch.Tensor) -> list[torch.Tensor]:
    """A tensor for each layer, by block, keys or values, head, token and channel."""
    blocks = kv.shape[3] // BLOCK_TOKENS
    whole = kv[:, :, :, : blocks * BLOCK_TOKENS].unflatten(3, (blocks, BLOCK_TOKENS))
    return list(whole.permute(0, 3, 1, 2, 4, 5).contiguous())


def _compute(name: str) -> dict[str, torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    found = {}
    for kind, text in texts(tokenizer).items():
        tokens, cache = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS], DynamicCache()
        with torch.inference_mode(), WideProducts():
            model(tokens, use_cache=True, **{cache_keyword(model.forward): cache})
        found[kind] = torch.stack([torch.cat([each.keys, each.values]) for each in cache.layers])
    return found


def texts(tokenizer: Any) -> dict[str, str]:
    turns = []
    for topic in ("truth", "pass", "lambda", "while", "del", "assert"):
        turns.append({"role": "user", "content": f"Thanks! And how does `{topic}` work in Python?"})
        turns.append({"role": "assistant", "content": " ".join(topics[topic].split())})
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template(turns, tokenize=False)
    else:
        chat = "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in turns)
    return {
        "prose": " ".join(topics["objects"].split())[:3500],
        "code": Path(textwrap.__file__).read_text()[-3500:],
        "chat": chat[:3500],
    }


class WideProducts(TorchFunctionMode):
    """Sums products in float32 and rounds once, as a GPU does. Most CPUs are slow in bfloat16."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.nn.functional.linear, torch.addmm):
            return func(*args, **kwargs or {})
        return func(*(each if each is None else each.float() for each in args)).bfloat16()
