from ipaddress import ip_network

import pytest
import trio

from kvcached.abc import Endpoint, FormatError
from kvcached.cluster.gate import AddressGate
from kvcached.services.tiers.peers.guard import GuardedHost
from kvcached.testing import MemoryHost
from tests.cluster.helpers import until
from tests.support import free_port


class Unfilterable:
    """Its port belongs to no TCP socket of this process, as with UDP or a helper program."""

    engine = "other"

    async def serve(self, host, *, task_status):
        task_status.started(Endpoint("0.0.0.0", free_port()))
        await trio.sleep_forever()


async def test_a_plugin_that_cannot_be_shielded_serves_nobody_until_told_to(nursery, caplog):
    host, gate = MemoryHost(1 << 20), AddressGate()
    held, offered = host.add(1, 10), MemoryHost(1 << 20).add(2, 10)
    guarded = GuardedHost(host, Unfilterable(), gate)
    await nursery.start(guarded.serve)
    await until(lambda: "no peer is served" in caplog.text)
    assert guarded.reserve(offered.meta) is None
    async with guarded.lend([held.meta.address]) as lent:
        assert lent == [None]
    with pytest.raises(FormatError, match=r"security\.allow"):
        await guarded.answer(b"list")

    gate.set_allow([ip_network("0.0.0.0/0")])
    await until(lambda: guarded.reserve(offered.meta))
    async with guarded.lend([held.meta.address]) as lent:
        assert lent == [held]
