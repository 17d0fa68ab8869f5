"""Real vLLM on a CPU, in this process or as a server. Benchmarks use it too."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request

from tests.support import free_port, wait_until

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Even in eager mode vLLM compiles a few functions, which takes longer than the tests.
    "TORCHDYNAMO_DISABLE": "1",
    # Nothing leaves this machine, and nothing listens beyond loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # With one rank, the scheduler and the worker share a process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def transfer_config(uds, **extra):
    return {
        "kv_connector": "KvcachedConnector",
        "kv_connector_module_path": "kvcached.connectors.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"uds": str(uds), **extra},
    }


@contextlib.contextmanager
def running_llm(model, **options):
    """One at a time: vLLM keeps its connector in a global."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
    from vllm.model_executor.models import registry

    # vLLM would import itself once more, in another process, to look at each new architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    defaults = {"dtype": "float32", "enforce_eager": True, "use_tqdm_on_load": False}
    try:
        llm = LLM(str(model), **defaults | options)
    except BaseException:
        ensure_kv_transfer_shutdown()
        cleanup_dist_env_and_memory()
        raise
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


class Endpoint:
    """An HTTP server on a loopback port."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        return _DIRECT.open(request, timeout=300)

    def post(self, path, **body):
        with self.open(path, body) as response:
            return json.load(response)

    @property
    def is_healthy(self):
        try:
            self.open("/health").close()
        except OSError:
            return False
        return True


class Server(Endpoint):
    """`vllm serve MODEL ARGUMENTS` on a free loopback port. It starts at once."""

    def __init__(self, model, *arguments, env=None):
        super().__init__(port := free_port())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
        self._process = subprocess.Popen(
            [*map(str, command), *arguments],
            env=os.environ | ENVIRONMENT | (env or {}),
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def metric(self, name, *labels):
        """The sum of the samples of `name` whose labels mention every one of `labels`."""
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        samples = (line for line in lines if line.startswith(name + "{"))
        return sum(float(s.split()[-1]) for s in samples if all(label in s for label in labels))

    def wait_ready(self):
        wait_until(self._answers, "vLLM's server", timeout=600)

    def __enter__(self):
        try:
            self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def _answers(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"vLLM's server exited:\n{self.log}")
        return self.is_healthy
