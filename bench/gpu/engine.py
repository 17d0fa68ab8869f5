"""vLLM as a server runs it, in a process of its own, with a Llama of random weights."""

import contextlib
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bench.figures import GIB
from bench.gpu.plan import Plan
from tests.engines.vllm_support import ENVIRONMENT as CPU_ENVIRONMENT

VOCABULARY = 32000
# Weights and KV together. What is left for KV holds a third of the documents.
_GPU_BYTES = 40 * GIB
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_ANSWER_SECONDS = 60


@dataclass
class Answer:
    asked_at: float
    first_token_seconds: float = 0
    cached_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    failed: bool = False


class Engine:
    def __init__(self, llm) -> None:
        self.llm = llm
        self.step_seconds: list[float] = []
        """The time between two outputs, during the latest `ask`."""
        self._names = map(str, itertools.count())
        self._draw = random.Random(0)

    def prompt(self, tokens: int) -> list[int]:
        """With one more token, which is left to compute after a hit."""
        return self._draw.choices(range(VOCABULARY), k=tokens + 1)

    def ask(
        self,
        prompts: Iterable[list[int]],
        new_tokens: int,
        at_once: int = 1 << 30,
        *,
        time_every_step: bool = False,
    ) -> list[Answer]:
        """With `time_every_step`, one more request decodes throughout, so that each has output."""
        engine, waiting = self.llm.llm_engine, iter(prompts)
        answers: dict[str, Answer] = {}
        running, ticker, previous = 0, None, None
        self.step_seconds = []
        while True:
            for prompt in itertools.islice(waiting, at_once - running):
                answer = Answer(time.perf_counter())
                answers[self._add(prompt, new_tokens)] = answer
                running += 1
            if not running:
                break
            if time_every_step and not ticker:
                ticker = self._add([0], engine.model_config.max_model_len - 2)
            if not (outputs := engine.step()):
                continue
            now = time.perf_counter()
            if previous:
                self.step_seconds.append(now - previous)
            previous = now
            for output in outputs:
                if answer := answers.get(output.request_id):
                    if not answer.tokens:
                        answer.first_token_seconds = now - answer.asked_at
                        answer.cached_tokens = output.num_cached_tokens or 0
                    answer.tokens += output.outputs[0].token_ids
                    answer.failed = len(answer.tokens) != new_tokens
                    running -= output.finished
                elif output.finished:
                    ticker = None
        if ticker:
            engine.abort_request([ticker])
        return list(answers.values())

    def forget(self) -> None:
        """Empty the GPU's own cache, once the saves have let go of it."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.2)
            self.ask([[0]], 2)  # A connector reports finished saves only in a step.
            if self.llm.reset_prefix_cache():
                return
        raise TimeoutError("vLLM did not reset its prefix cache")

    def _add(self, prompt: list[int], new_tokens: int) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        greedy = SamplingParams(
            temperature=0,
            max_tokens=new_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        name = next(self._names)
        self.llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        return name


@contextlib.contextmanager
def running(plan: Plan, connector: dict[str, object] | None) -> Iterator[Engine]:
    on_gpu = plan.device == "cuda"
    in_own_process = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    os.environ.update({} if on_gpu else CPU_ENVIRONMENT)
    os.environ.update(_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING=in_own_process)
    from vllm import LLM

    longest = max(plan.prompt_tokens) + 256
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": longest,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | plan.model))
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=longest,
            max_num_seqs=32,
            kv_transfer_config=connector,
            worker_extension_cls="bench.gpu.worker.Extension",
            **(_gpu_arguments() if on_gpu else _CPU_ARGUMENTS),
        )
        try:
            llm.collective_rpc("randomize_weights")
            yield Engine(llm)
        finally:
            llm.llm_engine.engine_core.shutdown()


_CPU_ARGUMENTS = {
    "block_size": 32,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 3 << 20,
}


def _gpu_arguments() -> dict[str, object]:
    """Only Triton and torch compute, so that vLLM runs without its compiled kernels too."""
    import torch

    operators = (
        "rms_norm",
        "fused_add_rms_norm",
        "rotary_embedding",
        "rotary_embedding_query_only",
    )
    warm_ups = ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune")
    return {
        # `kv_cache_memory_bytes` would change how vLLM lays out its cache.
        "gpu_memory_utilization": _GPU_BYTES / torch.cuda.get_device_properties(0).total_memory,
        "attention_backend": "TRITON_ATTN",
        "kernel_config": {
            "ir_op_priority": {name: ["native"] for name in operators},
            **dict.fromkeys(warm_ups, False),
        },
        "compilation_config": {
            "mode": 0,
            "custom_ops": ["none"],
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 8, 32],
        },
    }
