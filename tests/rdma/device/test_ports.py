"""Several ports, and addresses that do not answer. These add interfaces, so only in the guest."""

import subprocess
import time
from ipaddress import IPv6Address

import pytest
import trio

from kvcached.abc import StartupError
from kvcached.transports.rdma.device import VerbsError
from kvcached.transports.rdma.pair import Pair
from tests.rdma.nodes import EMULATED, KIB, start_node

pytestmark = pytest.mark.skipif(not EMULATED, reason="it would change this host's interfaces")
SILENT = IPv6Address("::ffff:198.51.100.9")


@pytest.fixture(scope="module", autouse=True)
def _second_device():
    """On an interface that leads nowhere, and asks in vain for its neighbours."""
    for command in (
        "ip link add d1 mtu 9000 arp on type dummy",
        "ip address add 198.51.100.1/24 dev d1",
        "ip link set d1 up",
        "rdma link add rxe1 type rxe netdev d1",
    ):
        subprocess.run(command.split(), check=True)
    yield
    # Deleting it would wait for ever on whatever a failed test has left open.
    subprocess.run(["ip", "link", "set", "d1", "down"], check=True)


async def fetch_at_once(near, far, blocks):
    async with trio.open_nursery() as calls:
        for block in blocks:
            calls.start_soon(near.fetch, far, [block])
    assert near.holds(blocks)


async def test_overlapping_fetches_use_every_port(near, far):
    await fetch_at_once(near, far, [far.host.add(seed, 64 * KIB) for seed in range(4)])
    assert near.count("calls_on_rxe0_1") == near.count("calls_on_rxe1_1") == 2
    assert [device.pairs for device in far.transport.devices] == [2, 2]
    assert (near.count("ports"), near.count("fallbacks")) == (2, 0)


async def test_a_port_that_fails_is_left_to_the_others(near, far, monkeypatch):
    connect = Pair.connect

    async def connect_unless_second(pair, remote):
        if pair.device is near.transport.devices[1]:
            remote = remote._replace(gid=SILENT)
        await connect(pair, remote)

    monkeypatch.setattr(Pair, "connect", connect_unless_second)
    await fetch_at_once(near, far, [far.host.add(seed, KIB) for seed in range(2)])
    await fetch_at_once(near, far, [far.host.add(seed, KIB) for seed in range(2, 6)])
    assert (near.count("fallbacks"), near.count("calls_on_rxe0_1")) == (1, 5)


async def test_the_loop_runs_while_a_gid_does_not_answer(nursery):
    node = await start_node(nursery, options={"device": "rxe1"})
    pair, turns = Pair(node.transport.devices[0], lending=False, patience=1), []

    async def count_turns():
        while True:
            turns.append(time.monotonic())
            await trio.sleep(0.01)

    nursery.start_soon(count_turns)
    began = time.monotonic()
    with pytest.raises(VerbsError, match="cannot connect"):
        await pair.connect(pair.address._replace(gid=SILENT))
    pair.close()
    assert any(began + 0.3 < turn < began + 0.9 for turn in turns)


async def test_a_pkey_index_that_the_port_lacks_stops_the_start(nursery):
    with pytest.raises(StartupError, match="pkey_index"):
        await start_node(nursery, options={"pkey_index": 60000})
