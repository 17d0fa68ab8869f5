"""What the tests of the transformers connector share."""

import contextlib

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaModel

from kvcached.connectors.transformers._probe import cache_keyword
from tests.connectors.models import tokens

GREEDY = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8}
PROMPT = torch.tensor([tokens(100)])
CACHE_KEYWORD = cache_keyword(LlamaModel.forward)
torch.set_num_threads(1)


def using(cache):
    return {CACHE_KEYWORD: cache}


def restored(prefixes, prompt=PROMPT):
    cache = prefixes.restore(prompt, torch.ones_like(prompt))
    return int(cache.get_seq_length())


def lora(**changes):
    options = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
    return LoraConfig(task_type="CAUSAL_LM", **options | changes)


def with_lora(model, seed=1, **changes):
    torch.manual_seed(seed)
    return get_peft_model(model, lora(**changes))


def module_named(model, ending):
    return next(module for name, module in model.named_modules() if name.endswith(ending))


@contextlib.contextmanager
def steered(model):
    """Adds a vector to what the first layer computes."""
    with module_named(model, "layers.0.mlp").register_forward_hook(lambda _, __, out: out + 3):
        yield
