"""These need SGLang and LMCache: `make test-adapters` runs them in .venv-adapters."""

import contextlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import Daemon

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    # SGLang compiles its hash function with ninja.
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}

collect_ignore_glob = []
if find_spec("sglang") and find_spec("lmcache"):
    os.environ.update(ENVIRONMENT)
else:
    collect_ignore_glob.append("test_*.py")


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def server(shared_daemon):
    """Makes an LMCache server's storage."""
    from tests.adapters.lmcache_support import Server

    made = []

    def make(daemon=shared_daemon, **params):
        made.append(Server(daemon, {"revision": "1", "timeout": 30, **params}))
        return made[-1]

    yield make
    for each in made:
        each.manager.close()


@pytest.fixture(scope="session")
def engines():
    from tests.adapters.sglang_engines import Engines

    with contextlib.closing(Engines()) as engines:
        yield engines


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Two folders with one architecture and different weights."""
    from tests.connectors.models import tiny_model

    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tiny_model(seed=seed).save_pretrained(folder)
    return folders


@pytest.fixture(scope="session", params=["window", "state", "latent"])
def kind(request, tmp_path_factory):
    """The folder of a model with more than plain attention, and what SGLang needs to run it."""
    from tests.connectors.models import LATENT_ATTENTION, model_of, tiny_model

    # On a CPU, SGLang's DeepSeek has no other kind.
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
    latent = LATENT_ATTENTION | {"rope_parameters": yarn | {"rope_theta": 10000.0}}
    latent |= {"moe_layer_freq": 1, "topk_method": "greedy"}
    make, arguments = {
        "window": (lambda: model_of("gemma3_text"), {"max_running_requests": 4}),
        "state": (lambda: model_of("lfm2"), {"page_size": 1, "max_mamba_cache_size": 32}),
        "latent": (lambda: tiny_model("deepseek_v3", **latent), {}),
    }[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    make().save_pretrained(folder)
    return SimpleNamespace(name=request.param, folder=folder, arguments=arguments)
