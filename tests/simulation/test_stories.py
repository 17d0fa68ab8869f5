"""Fixed sequences of events on one simulated node. The model and the audit judge them as usual."""

import itertools
import math
from contextlib import closing

import attrs
import pytest
import trio

from kvcached.config.schema import GIB
from tests.simulation.client import Client
from tests.simulation.machine import ROOMY_SSD_BYTES
from tests.simulation.run import simulate
from tests.simulation.scenario import draw_chain, draw_configs


def one_warm_node(world, root):
    config = draw_configs(world, root)[0]
    settings = {"ssd_gib": ROOMY_SSD_BYTES / GIB, "ssd_ttl_secs": 0, "ram_path": root / "ram" / "a"}
    settings["object_url"] = world.bucket = None
    kv, cluster = attrs.evolve(config.kv, **settings), attrs.evolve(config.cluster, peers=())
    return [attrs.evolve(config, kv=kv, cluster=cluster)]


async def restart(machine):
    machine.process.kill()
    await machine.serving()


async def until_ssd_is(state, machine):
    with trio.fail_after(100):
        while machine.process.node.tiers.stats().ssd_state != state:
            await trio.sleep(0.5)


async def a_kill_at_every_point_of_start_up_loses_nothing(machine, client, chain):
    assert await client.do(Client.flush)
    for steps in itertools.count(1):
        machine.next_fuse = steps
        await restart(machine)
        if machine.process.fuse < math.inf:
            break
    machine.process.fuse = math.inf
    assert steps > 20


async def flush_syncs_the_files_that_a_killed_daemon_wrote(machine, client, chain):
    tiers = machine.process.node.tiers
    await spill(machine)
    assert tiers.store.ssd_blocks == len(chain)
    await restart(machine)
    assert await client.do(Client.read, chain) == len(chain)
    assert await client.do(Client.flush)


async def spill(machine):
    machine.process.node.tiers.evictor.configure(watermark=0.001, interval_seconds=1)
    await trio.sleep(1)


async def a_put_during_an_outage_leaves_the_flushed_copy(machine, client, chain):
    assert await client.do(Client.flush)
    await spill(machine)
    machine.process.node.tiers.evictor.configure(watermark=1, interval_seconds=1)
    machine.disk.stalled_until = math.inf
    await until_ssd_is("out_of_service", machine)
    assert await client.do(Client.put, chain) == len(chain)
    machine.disk.heal()
    await until_ssd_is("ok", machine)
    assert machine.process.node.tiers.stats().cold_blocks == len(chain)


@pytest.mark.parametrize(
    "tell",
    [
        a_kill_at_every_point_of_start_up_loses_nothing,
        flush_syncs_the_files_that_a_killed_daemon_wrote,
        a_put_during_an_outage_leaves_the_flushed_copy,
    ],
)
def test_that(tell):
    async def story(world, model, machines, nursery):
        chain = draw_chain(world, model, "m", "m", [100, 5000])
        with closing(Client(world, model, machines[0])) as client:
            assert await client.do(Client.put, chain) == len(chain)
            await tell(machines[0], client, chain)

    assert not simulate(0, story=story, configure=one_warm_node).violation
