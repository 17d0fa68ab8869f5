"""These need torch: `make test` runs them in .venv-torch."""

from importlib.util import find_spec

import pytest

from tests.support import Daemon

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def connect(shared_daemon):
    """Makes a `PrefixCache` on an empty daemon."""
    from kvcached.connectors.transformers import PrefixCache

    shared_daemon.client().clear()
    made = []

    def make(model, uds=shared_daemon.uds, timeout=30, **options):
        made.append(PrefixCache(model, uds, timeout=timeout, skip_slow_loads=False, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
