"""Reads the daemon's records of the requests that connectors report."""

from kvcached.tools.control import Control
from kvcached.wire import local
from tests.support.daemon import wait_until


def requests_of(daemon, engine, count):
    """An engine's, oldest first, once there are so many."""

    def arrived():
        with Control([daemon.uds]) as control:
            records = control.ask(local.GetRequests(engine=engine))["requests"]
        return len(records) >= count and records

    return wait_until(arrived, "the reports")[::-1]
