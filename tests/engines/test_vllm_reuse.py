"""One engine computes a prompt, and `vllm serve` in another process loads it."""

import json
import re

import pytest

from tests.connectors.models import tokens
from tests.engines.vllm_engine import BLOCK, running_engine
from tests.engines.vllm_support import Server, transfer_config
from tests.support import wait_until

pytestmark = pytest.mark.timeout(900)


def test_a_second_process_loads_from_ram_and_from_ssd(llama, daemon):
    prompts = {"host": tokens(300), "disk": tokens(300, seed=1)}
    with running_engine(llama, daemon) as first:
        cold = {"disk": first.run(prompts["disk"])}
        daemon.client(timeout=60).flush()
        daemon.restart(kill=True)
        first.wait_for_hits(tokens(40, seed=2))
        cold["host"] = first.run(prompts["host"])

    # The README's setting, and patience for a busy machine.
    setting = transfer_config(daemon.uds) | {"kv_connector_extra_config": {"timeout": 30}}
    arguments = [
        f"--kv-transfer-config={json.dumps(setting)}",
        f"--block-size={BLOCK}",
        "--no-enable-prefix-caching",
        "--kv-cache-memory-bytes=4000000",
        "--max-model-len=400",
        "--skip-tokenizer-init",
    ]
    # As users run it: the API server, the scheduler and the worker each have a process.
    variables = {"PYTHONHASHSEED": "7", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    variables |= {"KVCACHED_UDS": str(daemon.uds), "VLLM_SERVER_DEV_MODE": "1"}
    with Server(llama, *arguments, env=variables) as server:
        for source, prompt in prompts.items():
            reply = server.post(
                "/v1/completions",
                prompt=prompt,
                temperature=0,
                max_tokens=8,
                ignore_eos=True,
                return_token_ids=True,
            )
            assert reply["choices"][0]["token_ids"] == cold[source].tokens
            # This must leave the daemon's blocks, and this engine's claim to them, alone.
            server.post("/pause")
            server.post("/resume")
        wait_until(lambda: server.metric("vllm:kvcached_loaded_blocks_total") == 18)
        assert server.metric("vllm:kvcached_connected") == 2
        assert re.search(r"INFO .*kvcached's scope for rank 0", server.log)
        assert server.metric("vllm:kvcached_failed_blocks_total") == 0
        assert server.metric("vllm:external_prefix_cache_hits_total") == 18 * BLOCK
        for source in prompts:
            assert server.metric("vllm:prompt_tokens_cached_by_source_total", source) == 9 * BLOCK
