"""A real model behind the transformers connector, with packing and without."""

import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.figures import Row
from bench.packing.capacity import SCOPE
from bench.packing.samples import MODELS, TOKENS, WideProducts, paged, samples, texts
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link
from kvcached.connectors.transformers import PrefixCache
from tests.support import Daemon

_PROMPT_TOKENS = 129
_GREEDY = {
    "do_sample": False,
    "max_new_tokens": 4,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def with_a_model() -> Iterator[Row]:
    model = AutoModelForCausalLM.from_pretrained(MODELS[0], dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(MODELS[0])
    prompt = tokenizer(texts(tokenizer)["chat"], return_tensors="pt").input_ids
    with Daemon(ssd_gib=0) as daemon:
        yield _outputs(model, prompt[:, :_PROMPT_TOKENS], daemon)
        yield _cost_of_saving(model, prompt[:, :TOKENS], daemon)


def _outputs(model, prompt: torch.Tensor, daemon: Daemon) -> Row:
    hits, ratios, client = [], [], daemon.client()
    options = _GREEDY | {"attention_mask": torch.ones_like(prompt)}
    for pack in (False, True):
        client.clear()
        with PrefixCache(model, daemon.uds, timeout=60, pack=pack) as prefixes, WideProducts():
            prefixes.generate(prompt, **options)
            restored = prefixes.restore(prompt, options["attention_mask"]).get_seq_length()
            assert restored == _PROMPT_TOKENS - 1, "the prompt was not cached"
            hits.append(prefixes.generate(prompt, **options))
            saved = prefixes.saved_bytes
            ratios.append(saved["saved_kv_bytes"] / saved["saved_stored_bytes"])
    plain, packed = ([hit.sequences, *hit.logits] for hit in hits)
    is_same = all(map(torch.equal, plain, packed))
    figure = f"{'the same' if is_same else 'OTHERS'}, from blocks {ratios[1]:.3f} times smaller"
    is_met = is_same and ratios[1] > ratios[0]
    return Row("Tokens and logits of a hit", figure, "as without packing", is_met)


def _cost_of_saving(model, prompt: torch.Tensor, daemon: Daemon) -> Row:
    """In float32, which prefills fastest on a CPU with no instructions for bfloat16."""
    model, layers = model.float().model, paged(next(samples(MODELS[0])).kv)
    link, memory = Link(daemon.uds, 60), transfer.pages_of(layers, pack=True)
    pages, prefills, saves = range(len(layers[0])), [], []
    for number in range(3):
        start = time.process_time()
        with torch.inference_mode():
            model(prompt)
        prefills.append((time.process_time() - start) / prompt.shape[1])
        digests, start = SCOPE.digests([number] * len(pages)), time.process_time()
        held = transfer.save(link, memory, SCOPE, digests, pages, parent=None, layers=1, fence=None)
        saves.append((time.process_time() - start) / TOKENS)
        assert held == len(pages), "a block was lost"
    transfer.close(link)
    save, prefill = sorted(saves)[1], sorted(prefills)[1]
    figure = f"{1e6 * save:.0f} µs a token, {save / prefill:.2%} of its prefill"
    return Row("The engine's CPU time in a packed save", figure, "2%", save <= 0.02 * prefill)
