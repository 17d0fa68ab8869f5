"""Starts whole SGLang engines through sglang_engine.py, and talks to them."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.adapters.sglang_support import ARGUMENTS, BACKEND, PAGE
from tests.adapters.support import offline
from tests.connectors.models import tokens
from tests.support import wait_until

PAGES = 12
# No page ends among the tokens that are generated.
PROMPT = tokens(PAGES * PAGE + 3)
WHOLE = PAGES * PAGE
BLOCKS = 2 * PAGES  # One for each KV head.


class Engines:
    """The process that engines are forked from."""

    def __init__(self):
        self._numbers = itertools.count()
        self._process = subprocess.Popen(
            offline(sys.executable, Path(__file__).with_name("sglang_engine.py")),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONHASHSEED": "1234"},
            start_new_session=True,
        )

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def start(self, daemon, model, timeout=30, settings=(), **changes):
        extra = {**BACKEND, "prefetch_threshold": PAGE, "uds": str(daemon.uds), "timeout": timeout}
        extra |= dict(settings)
        arguments = {
            "model_path": str(model),
            "hicache_storage_backend_extra_config": json.dumps(extra),
            "hicache_storage_prefetch_policy": "wait_complete",
        }
        return Engine(self._process, next(self._numbers), ARGUMENTS | arguments | changes)

    def running(self, *arguments, **options):
        return contextlib.closing(self.start(*arguments, **options))


class Engine:
    def __init__(self, process, number, arguments):
        self._process, self._number = process, number
        self._ask(arguments)

    def close(self):
        if self._running:
            self._ask(None)

    def call(self, method, **arguments):
        return self._ask({"call": method, **arguments})

    def flush(self):
        wait_until(lambda: self.call("flush_cache")["success"], "SGLang to drop its own cache")

    def reply(self, prompt, sampling=(), **fields):
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, **dict(sampling)}
        return self.call("generate", input_ids=prompt, sampling_params=sampling, **fields)

    def complete(self, prompt, sampling=(), **fields):
        """The tokens, and how many of the prompt's SGLang ascribes to storage."""
        reply = self.reply(prompt, sampling, **fields)
        return reply["output_ids"], loaded_tokens(reply)

    def generate(self, prompt=PROMPT, **fields):
        """`complete`, with nothing in SGLang's own cache."""
        self.flush()
        return self.complete(prompt, **fields)

    def cached_by_itself(self, prompt):
        """How many of the prompt's tokens SGLang finds in its own cache."""
        return self.reply(prompt)["meta_info"]["cached_tokens_details"]["device"]

    def compute(self, daemon, blocks=BLOCKS, **fields):
        """Generate on a miss, and wait until the prompt is saved."""
        client = daemon.client()
        before = client.stats().warm_blocks
        output, loaded = self.generate(**fields)
        assert loaded == 0
        wait_until(lambda: client.stats().warm_blocks == before + blocks, "the save")
        return output

    def change_weights(self, way, model):
        match way:
            case "disk":
                self.flush()
                assert self.call("update_weights_from_disk", model_path=str(model))[0]
            case "session":
                assert self.call("begin_weight_update")[0]
                assert self.call("end_weight_update")[0]
            case "version":
                self.call("update_weight_version", new_version="next")

    def _ask(self, order):
        print(json.dumps([self._number, order]), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline())
        self._running = not (isinstance(reply, dict) and "exited" in reply)
        assert self._running or order is None, f"the engine ended: {reply}"
        return reply


def loaded_tokens(reply):
    return (reply["meta_info"]["cached_tokens_details"] or {"storage": 0})["storage"]


def save_adapter(folder, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": torch.randn(
            shape, generator=generator
        )
        for layer in range(2)
        for side, shape in (("A", (8, 128)), ("B", (128, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
