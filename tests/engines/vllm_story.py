"""Two engines share a daemon through random trouble, and must reply as an uncached one does.

DIFFERENTIAL_REQUESTS says how many, and DIFFERENTIAL_SEED which.
"""

import itertools
import os
import random
from dataclasses import dataclass, field

import pytest
from vllm.lora.request import LoRARequest

from tests.connectors.models import tokens
from tests.engines import vllm_changes as changes
from tests.engines.vllm_engine import SMALL, Reply, greedy, reply_of, write_adapter
from tests.engines.vllm_remote import Remote
from tests.engines.vllm_support import running_llm

REQUESTS = int(os.environ.get("DIFFERENTIAL_REQUESTS", 200))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
STEMS = [tokens(70) + tokens(70, seed) for seed in (1, 2, 3)]
NEW_TOKENS = 3
ADAPTERS = {"enable_lora": True, "max_cpu_loras": 64}
ADAPTER_SEEDS = (1, 2, 3)


class Differs(AssertionError):
    pass


class Reference:
    """An engine with no connector and no prefix cache."""

    def __init__(self, llm, adapters):
        self.llm, self._adapters, self._weights = llm, adapters, None

    def reply(self, prompt, weights, adapter_seed):
        if weights is not None and weights != self._weights:
            changes.by_own_call(self, weights)
            self._weights = weights
        path = self._adapters.get(adapter_seed)
        lora = path and LoRARequest(str(adapter_seed), adapter_seed, path)
        inputs = {"prompt_token_ids": prompt}
        outputs = self.llm.generate(inputs, greedy(NEW_TOKENS), lora_request=lora, use_tqdm=False)
        return reply_of(*outputs)


@dataclass
class Side:
    """An engine, and what it should be computing with."""

    engine: Remote
    options: dict
    weights: object = None
    adapter: tuple | None = None
    adapter_seed: int | None = None
    ids: itertools.count = field(default_factory=lambda: itertools.count(1))


class Story:
    """vLLM's own cache is stale after a change. What it answers until the reset is not compared."""

    stems = STEMS
    cuts = (100, 140)
    own_caches = (True, False)

    def __init__(self, remotes, reference, daemon, models, folder, bug, options):
        self.random = random.Random(SEED)
        self.reference, self.daemon, self.models, self.folder = reference, daemon, models, folder
        self.bug = bug
        self.compared = self.loaded = 0
        self.sides = [
            Side(remote, options | {"enable_prefix_caching": caches})
            for remote, caches in zip(remotes, self.own_caches, strict=True)
        ]
        for side in self.sides:
            self.restart(side)

    def tell(self, requests, events):
        while self.compared < requests:
            (event,) = self.random.choices(list(events), events.values())
            getattr(self, event)(self.random.choice(self.sides))

    def prompt(self):
        stem = self.random.choice(self.stems)[: self.random.choice(self.cuts)]
        return stem + tokens(self.random.randrange(1, 40), self.random.randrange(6))

    def ask(self, side, prompts=None, with_adapter=None):
        prompts = prompts or [self.prompt() for _ in range(self.random.choice([1, 1, 1, 3]))]
        with_adapter = self.random.random() < 0.4 if with_adapter is None else with_adapter
        adapter = side.adapter if with_adapter else None
        salt = self.random.choice([None] * 7 + ["tenant"])
        limit = self.random.choice([None] * 9 + [0])
        sampling = {"extra_args": {"kv_transfer_params": {"max_offload_tokens": limit}}}
        replies, loads = side.engine.run(
            prompts, NEW_TOKENS, adapter, cache_salt=salt, sampling=sampling
        )
        self.loaded += loads
        for prompt, reply in zip(prompts, replies, strict=True):
            self.compared += 1
            true = self.reference.reply(prompt, side.weights, adapter and side.adapter_seed)
            if not self.agrees(Reply(*reply), true):
                raise Differs(f"request {self.compared}: {reply} where {true} is right")

    def agrees(self, reply, true):
        if self.sides[0].options.get("dtype") != "bfloat16":
            return reply.matches(true)
        # It rounds differently after any hit, even in vLLM's own cache, which can turn a near tie.
        pairs = enumerate(zip(reply.tokens, true.tokens, strict=True), 1)
        count = next((count for count, (ours, its) in pairs if ours != its), NEW_TOKENS)
        return reply.logprobs[:count] == pytest.approx(true.logprobs[:count], abs=0.1)

    def reset(self, side):
        side.engine.reset(connector=self.random.random() < 0.3)

    def pause(self, side):
        side.engine.pause()

    def restart(self, side):
        side.engine.start(self.models[0], str(self.daemon.uds), self.bug, side.options)
        side.weights = self.models[0] if len(self.models) > 1 else None
        side.adapter = None

    def restart_daemon(self, side):
        self.daemon.client(timeout=60).flush()
        self.daemon.restart(kill=True)

    def change_weights(self, side):
        side.weights = self.random.choice([self.models[0], *self.models])
        running = self.random.choice([None, self.prompt()])
        side.engine.change_weights(self.random.choice(list(changes.WAYS)), side.weights, running)
        self.outlive_stale_pages(side, with_adapter=False)

    def steer(self, side):
        side.engine.run_steered(self.prompt())
        self.outlive_stale_pages(side, with_adapter=False)

    def load_adapter(self, side):
        """New files, under the name and in the folder that the last one had."""
        if side.adapter:
            side.engine.run([self.prompt()], 1, side.adapter)
            side.engine.remove_adapter(side.adapter[1])
        side.adapter_seed = self.random.choice(ADAPTER_SEEDS)
        path = write_adapter(self.folder / str(self.sides.index(side)), side.adapter_seed)
        side.adapter = "adapter", next(side.ids), path
        side.engine.add_adapter(side.adapter)
        if self.random.random() < 0.3:  # The engine keeps what it has read.
            write_adapter(
                self.folder / str(self.sides.index(side)), self.random.choice(ADAPTER_SEEDS)
            )
        self.outlive_stale_pages(side, with_adapter=True)

    def outlive_stale_pages(self, side, with_adapter):
        prompts = [self.prompt(), self.prompt()]
        for prompt in prompts:
            side.engine.run([prompt], 1, side.adapter if with_adapter else None)
        self.reset(side)
        self.ask(side, prompts, with_adapter)


def tell_story(
    remotes, daemon, folder, models, events, requests, bug=None, options=ADAPTERS, kind=Story
):
    adapters = {seed: write_adapter(folder / f"true {seed}", seed) for seed in ADAPTER_SEEDS}
    uncached = {"enable_prefix_caching": False, "mamba_block_size": None}
    with running_llm(models[0], **SMALL | options | uncached) as llm:
        story = kind(remotes, Reference(llm, adapters), daemon, models, folder, bug, options)
        story.tell(requests, events)
    print(f"{story.compared} requests compared, of which {story.loaded} loaded")
    return story
