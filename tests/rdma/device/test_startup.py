import contextlib
import os
import resource

import pytest

from kvcached.abc import StartupError
from kvcached.transports.rdma import ports
from tests.rdma.nodes import KIB, MIB, start_node

NOBODY = 65534


@contextlib.contextmanager
def locked_memory_limit(limit):
    before, user = resource.getrlimit(resource.RLIMIT_MEMLOCK), os.geteuid()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, before[1]))
    os.seteuid(user or NOBODY)  # The limit does not bind root.
    try:
        yield
    finally:
        os.seteuid(user)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


async def test_too_little_locked_memory_is_explained(nursery, near):
    explained = pytest.raises(StartupError, match=f"{32 * MIB} bytes.* {MIB}: set LimitMEMLOCK")
    with locked_memory_limit(MIB), explained:
        await start_node(nursery)


async def test_a_named_port_is_used(nursery, far):
    port = far.transport.devices[0].port
    options = {"device": port.device, "port": port.number, "gid_index": port.gid_index}
    named = await start_node(nursery, options={**options, "max_connections": 8})
    await named.fetch(far, [far.host.add(1, KIB)])
    assert named.transport.devices[0].port == port
    assert named.count("bytes_received") == KIB


async def test_an_unknown_device_gets_a_list_of_the_known(nursery):
    with pytest.raises(StartupError, match=f"name one of {ports.survey()[0].device} port"):
        await start_node(nursery, options={"device": "no-such-device"})
