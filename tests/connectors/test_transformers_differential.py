"""Random requests and changes on two models that share a daemon, against uncached runs.

`DIFFERENTIAL_REQUESTS` sets the length of the run. A longer one covers every kind of model.
"""

import contextlib
import os
import random

import pytest
import torch

from kvcached.connectors.transformers import _cache, _history, _layers, _prefix_cache, _safe, _state
from tests.connectors.models import KINDS, model_of, tiny_model, tokens
from tests.connectors.support import lora, module_named, steered, using, with_lora

REQUESTS = int(os.environ.get("DIFFERENTIAL_REQUESTS", 60))
SEED = 0
NEW_TOKENS = {"max_new_tokens": 4, "min_new_tokens": 4}
INVOCATION = [250, 251]
ORDINARY = ("greedy", "sampled", "beams", "own_cache", "not_stored", "adapter_off")
QUICK_KINDS = ("gemma3_text", "llama4_text", "mamba2", "qwen3_5_text")
UNUSUAL = ("adapter_names", "hook", "is_causal", "hidden_states", "own_cache_steered")


class Engine:
    """A model with two adapters, or with one activated LoRA, and its `PrefixCache`."""

    def __init__(self, connect, activated=False):
        # In float64, running a prompt in two parts cannot round to another token.
        changes = {"alora_invocation_tokens": INVOCATION} if activated else {}
        self.model = with_lora(tiny_model(), **changes).double()
        self._beams = 1 if activated else 2  # PEFT has no beam search for it.
        self.load_adapter(seed=2)
        self.prefixes = connect(self.model)

    def load_adapter(self, seed):
        self.model.set_adapter("default")
        if "two" in self.model.peft_config:
            self.model.delete_adapter("two")
        torch.manual_seed(seed)
        self.model.add_adapter("two", lora())
        self.model.double().eval()

    def change(self, rng):
        match rng.choice(("adapter", "switch", "weights", "few_weights")):
            case "adapter":
                self.load_adapter(rng.choice((2, 3)))
            case "switch":
                self.model.set_adapter(rng.choice(("default", "two")))
            case "weights":
                with torch.no_grad():
                    module_named(self.model, "layers.0.mlp.up_proj").weight.neg_()
            case "few_weights":
                module_named(self.model, "layers.0.self_attn.o_proj").weight.data[:, 1:40].neg_()

    def run(self, kind, prompt, cached):
        """The tokens, and how many positions have hidden states."""
        options = {"input_ids": prompt, "return_dict_in_generate": True, **NEW_TOKENS} | {
            "sampled": {"do_sample": True, "top_k": 4},
            "beams": {"num_beams": self._beams},
            "adapter_names": {"adapter_names": ["two"]},
            "is_causal": {"is_causal": False},
            "hidden_states": {"output_hidden_states": True},
        }.get(kind, {})
        context = {"hook": steered, "adapter_off": type(self.model).disable_adapter}
        with context.get(kind, contextlib.nullcontext)(self.model):
            torch.manual_seed(0)
            if kind.startswith("own_cache"):
                output = self._run_with_own_cache(options, cached, kind.endswith("steered"))
            elif cached:
                output = self.prefixes.generate(**options, store=kind != "not_stored")
            else:
                output = self.model.generate(**options)
        positions = output.hidden_states and output.hidden_states[0][0].shape[1]
        return output.sequences.tolist(), positions

    def _run_with_own_cache(self, options, cached, steer):
        cache = self.prefixes.restore(options["input_ids"]) if cached else None
        # A caller who steers knows not to use a prefix that was computed without.
        if cache is not None and steer and cache.get_seq_length():
            cache = None
        with steered(self.model) if steer else contextlib.nullcontext():
            output = self.model.generate(**options, **({} if cache is None else using(cache)))
        if cache is not None:
            self.prefixes.save(cache, output.sequences)
        return output


def compare(connect, daemon, requests, unusual=UNUSUAL):
    """Returns the first request whose output differs, if any, and how many requests loaded."""
    rng, client, loads = random.Random(SEED), daemon.client(), 0
    engines = [Engine(connect), Engine(connect)]
    for number in range(requests):
        which, event = rng.randrange(2), rng.random()
        if event < 0.08:
            engines[which].prefixes.close()
            engines[which] = Engine(connect, activated=rng.random() < 0.2)
        elif event < 0.16:
            engines[which].change(rng)
        elif event < 0.17:
            client.clear()
        kind = rng.choice(unusual if rng.random() < 0.2 else ORDINARY)
        # Topics come and go, so that every kind of request is sometimes a topic's first.
        prompt = tokens(rng.choice((40, 70)), seed=number // 25 + rng.randrange(2))
        prompt[rng.choice((5, 36)) : 0] = INVOCATION if rng.random() < 0.15 else []
        prompt += [*tokens(rng.randrange(1, 9), seed=-number), *rng.choice(([], INVOCATION)), 9]
        request = kind, torch.tensor([prompt])
        hits = client.stats().hits
        if engines[which].run(*request, cached=True) != engines[which].run(*request, cached=False):
            return (number, kind), loads
        loads += client.stats().hits > hits
    return None, loads


@pytest.mark.timeout(120 + REQUESTS)
def test_no_output_differs_from_an_uncached_run(connect, shared_daemon):
    difference, loads = compare(connect, shared_daemon, REQUESTS)
    print(f"{loads} of {REQUESTS} requests loaded")
    assert difference is None
    assert loads >= REQUESTS / 3


def converse(connect, daemon, kind, requests):
    """As `compare`, with prompts that continue, cut and branch off earlier turns."""
    rng, client, loads = random.Random(SEED), daemon.client(), 0
    model = model_of(kind)
    caches, history = [connect(model), connect(model)], [tokens(90)]
    for number in range(requests):
        earlier = rng.choice(history[-4:])
        kept = rng.choice((len(earlier), len(earlier), 70, rng.randrange(len(earlier)))) % 200
        prompt = torch.tensor([earlier[:kept] + tokens(rng.randrange(1, 20), seed=-number - 1)])
        length = rng.choice((2, 2, 18))
        options = {"max_new_tokens": length, "min_new_tokens": length, "output_logits": True}
        options |= {"return_dict_in_generate": True, "num_beams": rng.choice((1, 1, 1, 2))}
        prefixes, hits = rng.choice(caches), client.stats().hits
        if options["num_beams"] == 1 and rng.random() < 0.3:
            cache = prefixes.restore(prompt)
            ours = model.generate(prompt, **using(cache), **options)
            prefixes.save(cache, ours.sequences)
        else:
            ours = prefixes.generate(prompt, **options)
        plain = model.generate(prompt, **options)
        # Logits show a fault in a state that is too small to change a token.
        if not (
            torch.equal(ours.sequences, plain.sequences)
            and torch.allclose(ours.logits[0], plain.logits[0], atol=2e-3)
        ):
            return number, loads
        history.append(ours.sequences[0].tolist())
        loads += client.stats().hits > hits
    return None, loads


@pytest.mark.timeout(120 + REQUESTS)
@pytest.mark.parametrize("kind", KINDS if REQUESTS > 60 else QUICK_KINDS)
def test_no_output_differs_with_windows_or_states(connect, shared_daemon, kind):
    requests = REQUESTS // 6
    difference, loads = converse(connect, shared_daemon, kind, requests)
    print(f"{loads} of {requests} requests loaded")
    assert difference is None
    assert loads >= requests / 4


def shorten_windows(patch):
    first = _layers.Group.first_block

    def later(group, end, size):
        return first(group, end, size) + bool(group.span)

    patch.setattr(_layers.Group, "first_block", later)


@pytest.mark.parametrize(
    ("kind", "plant"),
    [
        ("gemma3_text", shorten_windows),
        ("qwen3_5_text", lambda patch: patch.setattr(_cache, "_copy", lambda tensor: tensor)),
    ],
    ids=["short_window", "state_not_copied"],
)
def test_a_planted_bug_in_a_window_or_a_state_is_found(
    connect, shared_daemon, monkeypatch, kind, plant
):
    plant(monkeypatch)
    assert converse(connect, shared_daemon, kind, 100)[0] is not None


def allow(monkeypatch, option):
    monkeypatch.setattr(_safe, "HARMLESS_OPTIONS", _safe.HARMLESS_OPTIONS | {option})


def ignore_steps(monkeypatch):
    monkeypatch.setattr(_history, "unsafe_input", lambda *_: None)
    monkeypatch.setattr(_history.Origin, "change", lambda *_, **__: None)


def ignore_hooks(monkeypatch):
    monkeypatch.setattr(_safe, "_KNOWN_HOOKS", (*_safe._KNOWN_HOOKS, steered.__module__))


def trust_alora(monkeypatch):
    monkeypatch.setattr(_prefix_cache, "unsafe_model", lambda _: None)
    ignore_steps(monkeypatch)


BUGS = {
    "adapter_names": lambda patch: (allow(patch, "adapter_names"), ignore_steps(patch)),
    "is_causal": lambda patch: (allow(patch, "is_causal"), ignore_steps(patch)),
    "hidden_states": lambda patch: allow(patch, "output_hidden_states"),
    "hook": ignore_hooks,
    "own_cache_steered": ignore_steps,
    "alora": trust_alora,
    "few_weights": lambda patch: patch.setattr(_state, "checksum", lambda _: 0),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(connect, shared_daemon, monkeypatch, bug):
    BUGS[bug](monkeypatch)
    # No other unusual request is made, so that the difference is this bug's.
    unusual = [bug] if bug in UNUSUAL else ORDINARY
    difference, _ = compare(connect, shared_daemon, 1000, unusual)
    print(difference)
    assert difference
