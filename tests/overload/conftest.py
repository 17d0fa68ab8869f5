import resource

import pytest

from tests.overload.greedy import Greedy
from tests.support import Daemon, wait_until


@pytest.fixture(scope="package", autouse=True)
def _many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(before[1], 65536), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture(scope="package")
def _long_lived():
    with Daemon() as daemon:
        yield daemon
        assert daemon.stop() == 0, daemon.log
        assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture
def shared(_long_lived):
    """An empty daemon with the real limits and 64 MiB of RAM. Each test must leave it whole."""
    with _long_lived.client(timeout=60) as cache:
        cache.clear()
        yield _long_lived

        def is_back_to_normal():
            stats = cache.stats()
            return not (stats.pinned_bytes or stats.reserved_bytes or stats.hot_blocks)

        wait_until(is_back_to_normal, "the greedy client's holdings to go")


@pytest.fixture
def greedy():
    """Ask for it after the daemon, so that it closes first."""
    with Greedy() as stack:
        yield stack
