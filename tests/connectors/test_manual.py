import re
from pathlib import Path

import torch
from transformers import BatchEncoding

from tests.connectors.models import tiny_model, tokens
from tests.connectors.support import CACHE_KEYWORD


def test_the_examples_run_and_the_second_reuses_the_first(daemon, monkeypatch):
    monkeypatch.setenv("KVCACHED_UDS", str(daemon.uds))
    page = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    prompt = torch.tensor([tokens(100)])
    names = {
        "model": tiny_model("llama"),
        "inputs": BatchEncoding({"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}),
    }
    for example in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        # A loaded machine must not look like an absent daemon.
        example = example.replace("cache=cache)", f"{CACHE_KEYWORD}=cache)")
        exec(example.replace("PrefixCache(model)", "PrefixCache(model, timeout=30)"), names)
    names["prefixes"].close()
    assert daemon.client().stats().hits == 100 // 16
