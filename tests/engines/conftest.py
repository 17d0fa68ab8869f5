"""These need real engines: `make test-engines` runs them in .venv-vllm."""

import functools
import logging
import os
from importlib.util import find_spec

import pytest

from tests.engines.vllm_support import ENVIRONMENT
from tests.support import Daemon

collect_ignore_glob = []
if find_spec("vllm"):
    os.environ.update(ENVIRONMENT)
else:
    collect_ignore_glob.append("test_vllm_*.py")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Saves a `tiny_model` and returns where."""
    from tests.connectors.models import tiny_model

    def save(*arguments, **changes):
        folder = tmp_path_factory.mktemp("model")
        tiny_model(*arguments, **changes).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def llama(model_folder):
    return model_folder()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Where the model with a name in `vllm_kinds.KINDS` is saved."""
    from tests.engines.vllm_kinds import KINDS

    return functools.cache(lambda name: KINDS[name].save(tmp_path_factory.mktemp("model")))


@pytest.fixture
def our_log(caplog):
    """Gives the lines of a level or above that the connector has logged."""
    # `caplog` misses them, and vLLM drops handlers from its own logger as it starts.
    logger, handler = logging.getLogger("kvcached"), type(caplog.handler)()
    logger.addHandler(handler)

    def take(level):
        records, handler.records = handler.records, []
        return [record.getMessage() for record in records if record.levelno >= level]

    yield take
    logger.removeHandler(handler)


@pytest.fixture(scope="module")
def module_daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def remotes():
    """Two processes for engines."""
    from tests.engines.vllm_remote import Remote

    with Remote() as first, Remote() as second:
        yield first, second
