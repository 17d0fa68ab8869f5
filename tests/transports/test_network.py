"""Transports between network namespaces."""

import functools
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

from kvcached.endpoint import Endpoint
from tests.support import netns
from tests.transports.rigs import QUIC, on

ENGINES = ("tcp", *QUIC)


@pytest.fixture
def network():
    if reason := netns.unavailable(netns.ShapedNetwork):
        pytest.skip(reason)
    with netns.ShapedNetwork(2, mtu=9000) as made:
        yield made


@asynccontextmanager
async def nodes(rig, network, *, listen=None, **settings):
    """A listener's socket stays where it was made. Only the near node dials."""
    here, there = network
    with there.entered():
        async with attrs.evolve(rig, host=listen or there.address).node(**settings) as far:
            far = attrs.evolve(far, endpoint=Endpoint(there.address, far.endpoint.port))
            with here.entered():
                async with attrs.evolve(rig, host=here.address).node(**settings) as near:
                    yield near, far


@on(*ENGINES)
async def test_exact_bytes_through_loss_and_delay(rig, network, mtls):
    network.shape(delay_ms=2, loss_percent=3)
    async with nodes(rig, network, mtls=mtls) as (near, far):
        assert await near.fetch(far, *(far.host.add(seed, 250_000) for seed in range(4)))
        block = near.host.add(9, 500_000)
        assert await near.transport.push(far.endpoint, [block]) == [True]
        assert far.host.holds(block)


@on(*ENGINES)
async def test_a_partition_in_mid_transfer_is_a_prompt_error_and_heals(rig, network):
    network.shape(delay_ms=5)
    async with nodes(attrs.evolve(rig, stall_seconds=1), network, impatient=True) as (near, far):
        block = far.host.add(1, 20 << 20)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.fails, near.fetch(far, block), "a partition")
            await rig.eventually(lambda: near.host.reserved, "the transfer has begun")
            network.cut(network.hosts[1])
        assert not near.host.reserved
        assert not near.host.blocks
        await rig.eventually(lambda: not far.host.lent, "the sender gives up too")
        network.heal(network.hosts[1])
        await rig.until_it_works(functools.partial(near.fetch, far, far.host.add(2, 10)), "healed")


@on(*QUIC)
async def test_a_path_that_narrows_in_silence(rig, network):
    async with nodes(rig, network) as (near, far):
        for seed, path_mtu in enumerate((9000, 1500, 1300)):
            network.shape(path_mtu=path_mtu)
            assert await near.fetch(far, far.host.add(seed, 500_000))


@on(*ENGINES)
@pytest.mark.parametrize("listen", ["0.0.0.0", "::"])
async def test_a_wildcard_listener_answers_on_any_address(rig, network, listen):
    network.hosts[1].ip("address", "flush", "dev", "eth0")
    for address in ("10.77.0.200/24", f"{network.hosts[1].address}/24"):
        network.hosts[1].ip("address", "add", address, "dev", "eth0")
    async with nodes(rig, network, listen=listen) as (near, far):
        assert await near.fetch(far, far.host.add(1, 100_000))
