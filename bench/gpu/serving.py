"""The same requests to vLLM with no connector, with its own, and with ours."""

import contextlib
import dataclasses
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.figures import GIB, KIB
from bench.gpu.engine import Engine, running
from bench.gpu.plan import Plan
from tests.support import Daemon

Figures = Iterator[dict[str, object]]

SHARED_MEMORY = Path("/dev/shm")
DOCUMENTS_AT_ONCE = 4
DECODERS = 8
REPEATS = 3
# On either side of the size at which the connectors change their way of copying.
_STEP_PAGE_SIZES = (8 * KIB, 64 * KIB)


def with_no_connector(plan: Plan) -> Figures:
    with running(plan, None) as engine:
        _warm_up(engine, plan)
        yield from _batch(engine, plan, has_hits=False)


def with_vllms_own(plan: Plan) -> Figures:
    connector = {
        "kv_connector": "SimpleCPUOffloadConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": int(plan.host_cache_gib * GIB)},
    }
    with running(plan, connector) as engine:
        _warm_up(engine, plan)
        yield from _first_tokens(engine, plan)
        yield from _batch(engine, plan, has_hits=True)
        yield from _documents(engine, plan, None)


def with_ours(plan: Plan) -> Figures:
    with _daemon(plan) as daemon, running(plan, _our_connector(daemon)) as engine:
        _warm_up(engine, plan)
        yield from _first_tokens(engine, plan)
        daemon.client(timeout=60).clear()
        yield from _batch(engine, plan, has_hits=True)
        yield from _decode_steps(engine, plan)
        daemon.client(timeout=60).clear()
        yield from _documents(engine, plan, daemon)


def with_packing(plan: Plan) -> Figures:
    plan = dataclasses.replace(plan, model=plan.model | {"torch_dtype": "bfloat16"})
    with _daemon(plan) as daemon, running(plan, _our_connector(daemon, pack=True)) as engine:
        _warm_up(engine, plan)
        yield from _first_tokens(engine, plan)
        (client := daemon.client(timeout=60)).clear()
        yield from _batch(engine, plan, has_hits=True)
        stats, model = client.stats(), plan.model
        channels = model["hidden_size"] // model["num_attention_heads"]
        values = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * channels
        tokens = stats.warm_blocks * engine.llm.llm_engine.vllm_config.cache_config.block_size
        yield {"kind": "capacity", "ratio": 2 * values * tokens / stats.ram_used_bytes}


def _our_connector(daemon: Daemon, **more: object) -> dict[str, object]:
    return {
        "kv_connector": "KvcachedConnector",
        "kv_connector_module_path": "kvcached.connectors.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"uds": str(daemon.uds), "revision": "random", **more},
    }


@contextlib.contextmanager
def _daemon(plan: Plan) -> Iterator[Daemon]:
    """With `ram_path` if shared memory has the room."""
    has_room = shutil.disk_usage(SHARED_MEMORY).free > 1.02 * plan.host_cache_gib * GIB
    with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as folder:
        path = Path(folder, "arena") if has_room else None
        with Daemon(ram_gib=plan.host_cache_gib, ssd_gib=0, ram_path=path) as daemon:
            yield daemon


def _warm_up(engine: Engine, plan: Plan) -> None:
    """Compile the kernels for every size, and give a connector time to pin its memory."""
    count, tokens = plan.batch
    prompts = [engine.prompt(tokens // 2) for _ in range(count // 2)]
    prompts.append(engine.prompt(max(plan.prompt_tokens)))
    for _ in range(2):
        engine.ask(prompts, 4)
        engine.forget()
    time.sleep(plan.host_cache_gib / 4)


def _first_tokens(engine: Engine, plan: Plan) -> Figures:
    for tokens in plan.prompt_tokens:
        prompt = engine.prompt(tokens)
        (cold,) = engine.ask([prompt], 1)
        # A hit rounds as one in the GPU's own cache does, and not as the cold run.
        (expected,) = engine.ask([prompt], 12)
        hits = []
        for _ in range(REPEATS):
            engine.forget()
            hits += engine.ask([prompt], 12)
        yield {
            "kind": "first token",
            "tokens": tokens,
            "cold": cold.first_token_seconds,
            "seconds": statistics.median(hit.first_token_seconds for hit in hits),
            "cached": min(hit.cached_tokens for hit in hits) / tokens,
            "is_same": all(hit.tokens == expected.tokens for hit in hits),
        }


def _batch(engine: Engine, plan: Plan, *, has_hits: bool) -> Figures:
    count, tokens = plan.batch
    misses, hits, cached = [], [], []
    for _ in range(REPEATS):
        prompts = [engine.prompt(tokens) for _ in range(count)]
        for times in (misses, hits) if has_hits else (misses,):
            engine.forget()
            start = time.perf_counter()
            answers = engine.ask(prompts, plan.new_tokens)
            times.append(time.perf_counter() - start)
        cached.append(sum(answer.cached_tokens for answer in answers) / (count * tokens))
    # What hit afterwards is what was saved.
    yield {"kind": "no reuse", "seconds": statistics.median(misses), "cached": min(cached)}
    if has_hits:
        yield {"kind": "all hits", "seconds": statistics.median(hits), "cached": min(cached)}


def _decode_steps(engine: Engine, plan: Plan) -> Figures:
    def mean_step() -> float:
        engine.ask([[0]], 2)  # After a call to the worker, our connector compares the weights.
        engine.ask([engine.prompt(16) for _ in range(DECODERS)], plan.decode_steps)
        return statistics.mean(engine.step_seconds[len(engine.step_seconds) // 10 :])

    with Daemon(ram_gib=4 * plan.sweep_bytes / GIB, ssd_gib=0) as daemon:
        mean_step()
        for width, way in itertools.product(_STEP_PAGE_SIZES, plan.ways):
            alone = mean_step()
            arguments = str(daemon.uds), width, plan.sweep_bytes, way
            engine.llm.collective_rpc("start_loading", args=arguments)
            beside = mean_step()
            (rate,) = engine.llm.collective_rpc("stop_loading")
            figures = {"width": width, "way": way, "alone": alone, "beside": beside, "rate": rate}
            yield {"kind": "steps", **figures}


def _documents(engine: Engine, plan: Plan, daemon: Daemon | None) -> Figures:
    count, tokens = plan.documents
    documents = [engine.prompt(tokens) for _ in range(count)]

    def ask(prompts):
        return engine.ask(prompts, plan.new_tokens, DOCUMENTS_AT_ONCE, time_every_step=True)

    def share_cached(answers) -> float:
        return statistics.mean(answer.cached_tokens / tokens for answer in answers)

    engine.forget()
    ask(documents)
    # While the daemon is away, steps prefill as these did.
    usual_longest = max(engine.step_seconds)
    answers = ask(documents)
    seconds = statistics.mean(answer.first_token_seconds for answer in answers)
    yield {"kind": "documents", "seconds": seconds, "cached": share_cached(answers)}
    if not daemon:
        return
    if not daemon.settings["kv"]["ram_path"]:
        raise RuntimeError(f"the restart needs {plan.host_cache_gib} GiB free in {SHARED_MEMORY}")

    def around_a_restart(pool: ThreadPoolExecutor) -> Iterator[list[int]]:
        endless = itertools.cycle(documents)
        yield from itertools.islice(endless, 2 * DOCUMENTS_AT_ONCE)
        restart = pool.submit(daemon.restart, kill=True)
        while not restart.done():
            yield next(endless)
        restart.result()
        yield from itertools.islice(endless, 3 * count)

    with ThreadPoolExecutor(1) as pool:
        answers = ask(around_a_restart(pool))
    yield {
        "kind": "restart",
        "failed": sum(answer.failed for answer in answers),
        "longer": max(engine.step_seconds) - usual_longest,
        "cached": share_cached(answers[-count:]),
    }
