"""Two nodes, each a `vllm serve` with its daemon, and `vllm-router` in front of them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from typing import NamedTuple

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.connectors.models import VOCABULARY, tiny_model
from tests.engines.vllm_support import Endpoint, Server, transfer_config
from tests.support import Daemon, free_port, wait_until

MODEL = "tiny"
BLOCK = 32
TIMEOUT = 5
GPU_TOKENS = 640
"""What vLLM's own cache holds."""


def complete(endpoint, prompt, new_tokens=4, **more):
    # With `return_token_ids` the router would credit no prefix, not even on a GPU.
    options = {"temperature": 0, "ignore_eos": True}
    return endpoint.post(
        "/v1/completions", model=MODEL, prompt=prompt, max_tokens=new_tokens, **options | more
    )


def new_tokens_of(reply):
    found = [int(number) for number in re.findall(r"w(\d+)", reply["choices"][0]["text"])]
    assert len(found) == reply["usage"]["completion_tokens"]
    return found


class Node(NamedTuple):
    daemon: Daemon
    server: Server

    @property
    def event_source(self):
        with self.server.open("/kv_event_sources") as response:
            endpoint = json.load(response)["0"]["endpoint"]
        assert endpoint.startswith("tcp://127.0.0.1:")
        return endpoint

    def prompt_tokens(self, source):
        return self.server.metric("vllm:prompt_tokens_by_source_total", source)

    def handoffs(self, outcome):
        return self.server.metric("vllm:kvcached_handoffs_total", f'"{outcome}"')

    def await_gauge(self, value, process=""):
        """With no request, so the engine is idle all along."""

        def samples():
            with self.server.open("/metrics") as response:
                lines = response.read().decode().splitlines()
            ours = (line for line in lines if line.startswith("vllm:kvcached_connected{"))
            return {float(line.split()[-1]) for line in ours if process in line}

        wait_until(lambda: samples() == {value}, f"the gauge to be {value}")

    def revive(self):
        if not self.daemon.running:
            self.daemon.start()
        self.await_gauge(1)


def start_nodes(stack, folder):
    tiny_model().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)

    daemons = [stack.enter_context(contextlib.closing(Daemon())) for _ in range(2)]
    nodes = []
    for number, daemon in enumerate(daemons):
        daemon.configure(cluster={"peers": [each.quic_listen for each in daemons]})
        setting = transfer_config(daemon.uds, timeout=TIMEOUT, engine_name=f"engine-{number}")
        # With port 0, vLLM binds VLLM_HOST_IP alone.
        events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}
        server = Server(
            folder,
            f"--served-model-name={MODEL}",
            f"--kv-transfer-config={json.dumps(setting)}",
            f"--kv-events-config={json.dumps(events)}",
            f"--block-size={BLOCK}",
            f"--num-gpu-blocks-override={GPU_TOKENS // BLOCK + 1}",
            "--kv-cache-memory-bytes=4000000",
            f"--max-model-len={GPU_TOKENS}",
        )
        stack.push(server)
        nodes.append(Node(daemon, server))
    for node in nodes:
        node.server.wait_ready()
        # An engine that has had neither a request nor a daemon must say so.
        node.await_gauge(0, "scheduler")
        node.daemon.start()
    return nodes


def await_peers(nodes):
    for node in nodes:
        with node.daemon.client(timeout=60) as client:
            wait_until(lambda: client.stats().peers == 1, "the daemons to meet")


@contextlib.contextmanager
def running_router(*arguments):
    router = Endpoint(port := free_port())
    command = [os.environ["VLLM_ROUTER"], "--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    # A retry would hide a request that failed.
    command += ["--worker-startup-check-interval=1", "--disable-retries", *arguments]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"},
            start_new_session=True,
        )
        try:
            wait_until(lambda: process.poll() is not None or router.is_healthy, "the router")
            assert process.poll() is None, "the router exited"
            yield router
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(os.pread(log.fileno(), 1 << 24, 0).decode(errors="replace")[-6000:])
