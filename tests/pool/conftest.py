from contextlib import ExitStack, closing

import pytest

from tests.cluster.helpers import PATIENT_MS, join
from tests.pool.helpers import Node, gib
from tests.support import Daemon


@pytest.fixture
def start():
    """Takes each node's settings, and joins nodes with 256 blocks of RAM and no SSD."""
    with ExitStack() as stack:
        started = []

        def start_nodes(*settings):
            for name, given in zip("abcd", settings, strict=False):
                kv = {"ram_gib": gib(256), "ssd_gib": 0, "peer_timeout_ms": PATIENT_MS, **given}
                cluster = {"node_id": name, **kv.pop("cluster", {})}
                started.append(stack.enter_context(closing(Daemon(cluster=cluster, **kv))))
            return list(map(Node, started, join(started)))

        yield start_nodes
        for daemon in started:
            print(daemon.log)
        assert not any("Traceback" in daemon.log for daemon in started)
