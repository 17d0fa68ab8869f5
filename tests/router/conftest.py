"""These need real engines and vllm-router: `make test-router` runs them in .venv-vllm."""

import contextlib
import os

import pytest

collect_ignore_glob = [] if "VLLM_ROUTER" in os.environ else ["test_*.py"]


@pytest.fixture(scope="package")
def _two_nodes(tmp_path_factory):
    from tests.router.fleet import start_nodes

    with contextlib.ExitStack() as stack:
        yield start_nodes(stack, tmp_path_factory.mktemp("model"))


@pytest.fixture
def nodes(_two_nodes):
    """Two engines, each with a daemon. The daemons are peers."""
    for node in _two_nodes:
        node.revive()
    yield _two_nodes
    for node in _two_nodes:
        print(node.server.log[-6000:], node.daemon.log[-2000:])
