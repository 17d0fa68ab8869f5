"""A small vLLM with the connector, and the means to see what the connector did."""

import contextlib
import json
import secrets
import threading
from typing import NamedTuple

import numpy
import pytest
import torch
from safetensors.torch import save_file
from vllm import EngineArgs, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.request import Request

from tests.engines.vllm_support import running_llm, transfer_config
from tests.support import wait_until

BLOCK = 32
BIDIRECTIONAL = {"num_key_value_heads": 4, "head_dim": 32, "H_cycles": 1, "L_cycles": 1}
"""For a tiny `hrm_text`, whose prompt attends to itself both ways."""
# vLLM's own prefix cache is off, so that a hit can only have come from the daemon.
SMALL = {
    "block_size": BLOCK,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 8 << 20,
    "max_model_len": 512,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
}


class Reply(NamedTuple):
    tokens: list
    logprobs: list

    def matches(self, other, tolerance=1e-3):
        close = self.logprobs == pytest.approx(other.logprobs, abs=tolerance)
        return self.tokens == other.tokens and close


def greedy(new_tokens=8, **changes):
    options = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True, "logprobs": 0}
    return SamplingParams(**options | changes)


def reply_of(output):
    choice = output.outputs[0]
    logprobs = [step[token].logprob for token, step in zip(choice.token_ids, choice.logprobs)]  # noqa: B905
    return Reply(list(choice.token_ids), logprobs)


def worker_half():
    connector = get_kv_transfer_group()
    return ours_of(connector)._worker


def ours_of(connector):
    children = getattr(connector, "sub_connectors", [connector])
    return next(child for child in children if type(child).__name__ == "KvcachedConnector")


def finish_saves(half):
    for saving in list(half._saving):
        if not saving.read.cancelled():
            saving.read.result().result()


def settle_worker(worker, half, scramble):
    finish_saves(half)
    if scramble:  # Or a page would still hold the right bytes from the run before.
        with torch.inference_mode():
            for cache in worker.worker.model_runner.kv_caches:
                cache.fill_(0.5)


def _settle_remotely(worker, scramble):
    settle_worker(worker, worker_half(), scramble)


def _pages_of(worker, tables):
    layers = worker.vllm_config.compilation_config.static_forward_context
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    return {
        name: layers[name].kv_cache[table].view(torch.uint8).numpy()
        for group, table in zip(groups, tables, strict=True)
        for name in group.layer_names
    }


class Engine:
    def __init__(self, llm):
        self.llm = llm
        self.config = llm.llm_engine.vllm_config
        self.core = llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.half = self.scheduler.connector and ours_of(self.scheduler.connector)._scheduler
        self.loaded = self.failed = self.preempted = 0
        """What the latest `run` did, by vLLM's metrics."""
        self.cached = []
        """How many tokens of each of its prompts were not computed."""

    def counter(self, name, **labels):
        metrics = [m for m in self.llm.get_metrics() if m.name == f"vllm:{name}"]
        return sum(m.value for m in metrics if labels.items() <= m.labels.items())

    def uncached(self, reason):
        return self.counter("kvcached_uncached_requests", reason=reason)

    def digests(self, token_ids, rank=0):
        return self.half.scopes[rank].digests(token_ids)

    def settle(self, scramble=False):
        """Let the engine and the saves come to rest."""
        if self._is_busy():
            self.step_until(lambda: not self._is_busy())
        if self.half is None:
            return
        scramble = scramble or not self.config.cache_config.enable_prefix_caching
        if self.config.parallel_config.world_size > 1:
            self.llm.collective_rpc(_settle_remotely, args=(scramble,))
        else:  # A remote call would have the connector look at the weights again.
            settle_worker(self.core.model_executor.driver_worker, worker_half(), scramble)

    def forget(self):
        """Empty vLLM's own cache, so that a hit can only come from the daemon."""
        assert self.llm.reset_prefix_cache()
        self.settle(scramble=True)

    def cached_kv(self, prompt):
        """By layer, the pages that vLLM's own cache has for a prompt, with all ranks' heads."""
        request = Request("", prompt, greedy(), None, block_hasher=self.core.request_block_hasher)
        hit, *_ = self.scheduler.kv_cache_manager.get_computed_blocks(request)
        tables = [[block.block_id for block in table if not block.is_null] for table in hit.blocks]
        ranks = self.llm.collective_rpc(_pages_of, args=(tables,))
        return {name: numpy.concatenate([rank[name] for rank in ranks], 1) for name in ranks[0]}

    def _is_busy(self):
        return self.scheduler.has_requests() or self.core.batch_queue

    def run_all(self, prompts, new_tokens=8, lora=None, sampling=None, **fields):
        names = ("kvcached_loaded_blocks", "kvcached_failed_blocks", "num_preemptions")
        before = [self.counter(name) for name in names]
        inputs = [{"prompt_token_ids": prompt, **fields} for prompt in prompts]
        options = greedy(new_tokens, **sampling or {})
        outputs = self.llm.generate(inputs, options, lora_request=lora, use_tqdm=False)
        self.settle()
        self.loaded, self.failed, self.preempted = (
            self.counter(name) - earlier for name, earlier in zip(names, before, strict=True)
        )
        self.cached = [output.num_cached_tokens for output in outputs]
        return [reply_of(output) for output in outputs]

    def run(self, prompt, new_tokens=8, **options):
        return self.run_all([prompt], new_tokens, **options)[0]

    def recompute(self, prompt, new_tokens=8, **options):
        """The reply with nothing loaded."""
        reply = self.run(prompt, new_tokens, cache_salt=secrets.token_hex(), **options)
        assert not self.loaded
        return reply

    def add(self, prompt, name="request", new_tokens=8):
        self.llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, greedy(new_tokens))

    def step_until(self, condition):
        """Returns the outputs of the requests that ended meanwhile."""
        outputs = []
        wait_until(lambda: outputs.extend(self.llm.llm_engine.step()) or condition())
        return [output for output in outputs if output.finished]

    def drain(self):
        return self.step_until(lambda: not self.scheduler.requests)

    def wait_for_hits(self, prompt, **options):
        """For both halves to have noticed that the daemon is back."""

        def hits():
            self.run(prompt, **options)
            if self.config.cache_config.enable_prefix_caching:
                self.forget()
            return self.loaded

        wait_until(hits, "a hit")


@contextlib.contextmanager
def running_engine(model, daemon, extra=None, **options):
    """With no daemon, it has no connector."""
    extra = {"timeout": 30, "skip_slow_loads": False, **(extra or {})}
    config = daemon and transfer_config(daemon.uds, **extra)
    with running_llm(model, **SMALL | {"kv_transfer_config": config} | options) as llm:
        yield Engine(llm)


def configure(model, **options):
    defaults = {"dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True}
    return EngineArgs(model=str(model), **defaults | options).create_engine_config()


def allow_async_scheduling(patch):
    """It is the default on a GPU. vLLM turns it off on a CPU, where it runs all the same."""
    original = CpuPlatform.check_and_update_config

    def keep_it(_, config):
        wanted = config.scheduler_config.async_scheduling
        original(config)
        config.scheduler_config.async_scheduling = wanted

    patch.setattr(CpuPlatform, "check_and_update_config", keep_it)


class Gate:
    """Holds up a method, on whichever thread calls it, until `open` is set."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.open = threading.Event(), threading.Event()
        original = getattr(owner, name)

        def held(*arguments, **options):
            self.reached.set()
            assert self.open.wait(60)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, held)


def write_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(64, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 1, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def damage(daemon, digest):
    """Leave the daemon believing in a block that it can no longer read, and with RAM empty."""
    daemon.client(timeout=60).flush()
    daemon.restart()
    (file,) = daemon.ssd_dir.rglob(digest.hex()[:16] + "*")
    with file.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"damage")
