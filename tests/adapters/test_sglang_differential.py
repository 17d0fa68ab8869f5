"""Random requests and changes on two SGLang engines that share a daemon, against uncached runs.

The uncached run is the same request on the same engine, under an `extra_key` that no other has.
`DIFFERENTIAL_REQUESTS` sets the length of the run.
"""

import os
import random
from functools import partial

import pytest
from sglang.srt.lora.lora_registry import LoRARef

from tests.adapters.sglang_engines import loaded_tokens, save_adapter
from tests.connectors.models import tokens

REQUESTS = int(os.environ.get("DIFFERENTIAL_REQUESTS", 60))
SEED = 0
WEIGHT_CHANGES = ("disk", "session", "version")
EVENTS = (*WEIGHT_CHANGES, "adapter_files", "restart", "clear", *["load_adapter"] * 3)
REQUESTS_BEFORE_A_RESTART = 6

pytestmark = pytest.mark.timeout(600 + 3 * REQUESTS)


class Fleet:
    """Two engines with an adapter from their launch, and one that is loaded later."""

    def __init__(self, engines, daemon, models, folder, bug):
        self._other_model, self._launched, self._later = models[1], folder / "a", folder / "b"
        for each in (self._launched, self._later):
            each.mkdir()
            save_adapter(each, seed=0)
        self.adapter_id = LoRARef.deterministic_id("launched", str(self._launched))
        options = {"lora_paths": [f"launched={self._launched}"], "lora_backend": "torch_native"}
        self._start = lambda: engines.start(daemon, models[0], planted_bug=bug, **options)
        self.engines, self.adapters = {}, {}
        self.restart_at = {}

    def close(self):
        for engine in self.engines.values():
            engine.close()

    def restart(self, which):
        if which in self.engines:
            self.engines[which].close()
        self.engines[which], self.adapters[which] = self._start(), ["launched"]
        self.restart_at.pop(which, None)

    def disturb(self, which, event, number, rng):
        engine = self.engines[which]
        match event:
            case "restart":
                self.restart(which)
            case "clear":
                engine.call("clear")
            case "adapter_files":
                save_adapter(self._launched, seed=number)
                self.restart(which)
                self.restart_at[1 - which] = number + REQUESTS_BEFORE_A_RESTART
            case "load_adapter":
                if "later" in self.adapters[which]:
                    assert engine.call("unload_lora_adapter", lora_name="later")["success"]
                save_adapter(self._later, seed=rng.randrange(3))
                loaded = engine.call(
                    "load_lora_adapter", lora_name="later", lora_path=str(self._later)
                )
                assert loaded["success"]
                self.adapters[which] = ["launched", "later"]
            case _:
                engine.change_weights(event, self._other_model)
                # This builds on old pages in SGLang's own cache. It is wrong, and must not spread.
                engine.complete(topic(number, rng))
                engine.flush()
                self.restart_at[which] = number + REQUESTS_BEFORE_A_RESTART
        # A cleared engine shares with no other, as one with new weights does.
        if event == "clear":
            self.restart_at[which] = number + 5 * REQUESTS_BEFORE_A_RESTART


def topic(number, rng):
    """Topics come and go, so that every kind of request is sometimes a topic's first."""
    return tokens(rng.choice((40, 70)), seed=number // 40 + rng.randrange(2))


def compare(fleet, requests, events, every):
    """Returns the first request whose output differs, if any, and how many requests loaded."""
    rng, loads, coming = random.Random(SEED), 0, []
    for which in (0, 1):
        fleet.restart(which)
    for number in range(requests):
        which = rng.randrange(2)
        if number >= fleet.restart_at.get(which, requests):
            fleet.restart(which)
        if events and number % every == every // 2:
            coming = coming or rng.sample(events, len(events))
            fleet.disturb(which, coming.pop(), number, rng)
        engine = fleet.engines[which]
        if rng.random() < 0.8:
            engine.flush()
        prompt = topic(number, rng) + tokens(rng.randrange(1, 9), seed=-number - 1)
        sampling = {"max_new_tokens": 4} | rng.choice(({}, {"repetition_penalty": 1.3}))
        fields = {"lora_path": rng.choice(fleet.adapters[which])} if rng.random() < 0.3 else {}
        if rng.random() < 0.2:
            fields |= rng.choice(
                (
                    {"cache_salt": "a"},
                    {"extra_key": "kvcached:off"},
                    {"extra_key": fleet.adapter_id},
                    {"return_logprob": True},
                )
            )
        output, loaded = engine.complete(prompt, sampling, **fields)
        alone = {"extra_key": f"kvcached:off {number}"}
        if (output, 0) != engine.complete(prompt, sampling, **fields | alone):
            return (number, fields), loads
        loads += loaded > 0
    return None, loads


@pytest.fixture
def fleet(engines, daemon, models, tmp_path, request):
    fleet = Fleet(engines, daemon, models, tmp_path, getattr(request, "param", None))
    yield fleet
    fleet.close()


def test_no_output_differs_from_an_uncached_run(fleet):
    # Most events cost an engine's start. A long run has each of them three times.
    every = max(15, REQUESTS // (3 * len(EVENTS)))
    difference, loads = compare(fleet, REQUESTS, EVENTS, every)
    print(f"{loads} of {REQUESTS} requests loaded")
    assert difference is None
    assert loads >= REQUESTS / 3


@pytest.mark.parametrize(
    ("fleet", "events"),
    [
        ("session", ["session"]),
        ("version", ["version"]),
        ("adapter_files", ["adapter_files"]),
        ("extra_key", []),
    ],
    indirect=["fleet"],
    ids=str,
)
def test_a_planted_bug_is_found(fleet, events):
    difference, _ = compare(fleet, 200, events, every=16)
    print(difference)
    assert difference


def converse(pair, requests):
    """As `compare`, with prompts that continue, cut and branch off earlier turns."""
    rng, loads, history = random.Random(SEED), 0, [tokens(90)]
    for number in range(requests):
        engine, earlier = rng.choice(pair), rng.choice(history[-4:])
        kept = rng.choice((*[len(earlier)] * 3, 70, rng.randrange(len(earlier))))
        prompt = earlier[: kept if kept < 300 else 70] + tokens(rng.randrange(1, 20), -number - 1)
        sampling = {"max_new_tokens": rng.choice((2, 2, 18))}
        if rng.random() < 0.8:
            engine.flush()
        # Logprobs show a fault in a state that is too small to change a token.
        ours = engine.reply(prompt, sampling, return_logprob=True)
        plain = engine.reply(
            prompt, sampling, return_logprob=True, extra_key=f"kvcached:off {number}"
        )
        first = [each["meta_info"]["output_token_logprobs"][0][0] for each in (ours, plain)]
        if ours["output_ids"] != plain["output_ids"] or abs(first[0] - first[1]) > 1e-3:
            print(ours, plain, sep="\n")
            return number, loads
        history.append(prompt + ours["output_ids"])
        loads += loaded_tokens(ours) > 0
    return None, loads


def test_no_output_differs_with_windows_states_or_latent_attention(engines, daemon, kind):
    requests, start = REQUESTS // 2, partial(engines.running, daemon, kind.folder, **kind.arguments)
    with start() as first, start(chunked_prefill_size=64) as second:
        difference, loads = converse((first, second), requests)
    print(f"{loads} of {requests} requests loaded")
    assert difference is None
    assert loads >= requests / 3


@pytest.mark.parametrize("kind", ["window", "state"], indirect=True)
def test_a_window_or_a_state_that_is_not_loaded_is_found(engines, daemon, kind):
    with engines.running(daemon, kind.folder, planted_bug="tails", **kind.arguments) as engine:
        assert converse([engine], 100)[0] is not None
