"""A seed's cluster, its blocks, and the work of its clients."""

import attrs
import trio

from kvcached.address import Scope
from kvcached.block import PAGE_BYTES
from kvcached.config.schema import GIB, ClusterConfig, Config, KvConfig, SecurityConfig
from kvcached.config.tenants import Quota
from kvcached.endpoint import Endpoint
from tests.simulation.bucket import SimulatedBucket
from tests.simulation.client import Client
from tests.simulation.machine import ROOMY_SSD_BYTES
from tests.simulation.model import Block
from tests.simulation.wiring import PLUGIN_NAME, with_mtls

_MODELS = ("a", "b")
_SIZES = (64, 1000, PAGE_BYTES, PAGE_BYTES + 4, 3 * PAGE_BYTES)
_TENANTS = ({"tenant": "t"}, {"tenant": "u"})
_ACTIONS = 80


def draw_configs(world, root):
    endpoints = [Endpoint(f"127.0.0.{n + 1}", 7091) for n in range(world.pick(1, 2, 2, 2, 3))]
    security = with_mtls(root) if len(endpoints) > 1 and world.chance(0.25) else SecurityConfig()
    timeout_ms, configs = world.pick(1000, 2000), []
    objects = _draw_object_tier(world) if world.chance(0.3) else {}
    for number, endpoint in enumerate(endpoints):
        home = root / f"n{number}"
        tight_bytes = world.pick(24, 64) * PAGE_BYTES
        kv = KvConfig(
            uds=home / "kv.sock",
            admin_listen=None,
            ram_gib=world.pick(12, 20, 40) * PAGE_BYTES / GIB,
            ram_path=world.pick(None, home / "tmpfs" / "arena"),
            ram_high_watermark=world.pick(0.5, 0.9, 1.0),
            ssd_dir=tuple(home / "disk" / f"ssd{n}" for n in range(world.pick(1, 1, 1, 2, 3))),
            index_dir=home / "disk" / "index",
            ssd_gib=world.pick(0, *[tight_bytes] * 3, *[ROOMY_SSD_BYTES] * 4) / GIB,
            ssd_ttl_secs=world.pick(0, 0, 0, 0, 1),
            transport=PLUGIN_NAME,
            quic_listen=endpoint,
            peer_timeout_ms=timeout_ms,
            policy="learned" if world.chance(0.05) else "lru",
            index=PLUGIN_NAME,
            plugins={"files": {"io_uring": False, "direct_io": False}},
            **objects,
        )
        if objects and world.chance(0.6):  # Or it would seldom need to read from there.
            kv = attrs.evolve(kv, ram_gib=12 * PAGE_BYTES / GIB, ssd_gib=0)
        # A limit is cause to evict, which would excuse every loss from a roomy SSD.
        if world.chance(0.25):
            limit = world.pick(0.4, 1.0) if kv.ssd_bytes < ROOMY_SSD_BYTES else 1.0
            kv = attrs.evolve(kv, tenants={"t": Quota(0.3, limit), "u": Quota(world.pick(0, 0.3))})
        peers = tuple(other for other in endpoints if other != endpoint)
        cluster = ClusterConfig(node_id=home.name, peers=peers)
        configs.append(Config(kv=kv, cluster=cluster, security=security))
    return configs


def _draw_object_tier(world):
    world.bucket = SimulatedBucket(world)
    return {
        "object_url": "s3://simulated",
        # With the smallest, a pack has a block or two, and a few dozen fill the tier.
        "object_gib": world.pick(24, 52, 1024) * PAGE_BYTES * world.pick(1, 4) / GIB,
        "object_ttl_secs": world.pick(0, 0, 3600, 2),
    }


def draw_chain(world, model, name, label, sizes, start=()):
    """Blocks that continue `start`. A few share a file name with another block."""
    fields = world.pick({}, {"salt": "x"}, {"salt": "y"}) | world.pick({}, *_TENANTS)
    scope = start[0].scope if start else Scope(model=name, dtype="uint8", block_size=16, **fields)
    layers, chain = start[0].layers if start else world.pick(1, 2, 4), list(start)
    for size in sizes:
        digest = world.dice.randbytes(32)
        if chain and world.chance(0.05):
            digest = chain[-1].digest[:8] + digest[8:]
        chain.append(Block(f"{label}.{len(chain)}", digest, scope, layers, size))
        model.blocks[digest] = chain[-1]
    return chain


class Workload:
    def __init__(self, world, model, machines, faults):
        self._world = world
        self._model = model
        self._machines = machines
        self._faults = faults
        self._actions_left = _ACTIONS
        self._chains = []
        for number in range(world.pick(3, 6, 10)):
            sizes = world.dice.choices(_SIZES, k=world.dice.randint(1, 5))
            start = world.dice.choice(self._chains)[:2] if number and world.chance(0.3) else ()
            name = start[0].scope.model if start else world.dice.choice(_MODELS)
            self._chains.append(draw_chain(world, model, name, f"{name}{number}", sizes, start))
        self._weights = {
            self._put: 10,
            self._get: 8,
            self._view: 2,
            self._get_unpinned: 3,
            self._hint: 2,
            self._flush: world.pick(0.5, 2),
            self._clear: world.pick(0, 0.5, 1.5),
            self._save: world.pick(0, 3, 6) if world.bucket else 0,
            self._drain: world.pick(0, 0.5, 2) if len(machines) > 1 or world.bucket else 0,
            self._retain: world.pick(0, 2),
            self._transfer: world.pick(0, 2) if len(machines) > 1 else 0,
        }

    async def run(self):
        async with trio.open_nursery() as nursery:
            for machine in self._machines:
                for _ in range(self._world.pick(2, 3, 4)):
                    nursery.start_soon(self._work, machine)

    async def _work(self, machine):
        world = self._world
        client = Client(world, self._model, machine, self._faults.of_clients)
        try:
            while self._actions_left:
                self._actions_left -= 1
                self._faults.maybe_begin(machine)
                (action,) = world.dice.choices(list(self._weights), self._weights.values())
                # While its daemon cannot start, a client gives up and tries something else.
                with trio.move_on_after(1):
                    await machine.serving()
                if machine.is_serving:
                    await action(client, world.dice.choice(self._chains))
                if pause := world.pick(0, 0, 0, 0.001, 0.02, 0.15):
                    await trio.sleep(pause)
        finally:
            client.close()

    def _layer(self, chain):
        return self._world.pick(None, self._world.dice.randrange(chain[0].layers))

    async def _put(self, client, chain):
        start = self._world.pick(0, 0, 0, self._world.dice.randrange(len(chain)))
        parent = chain[start - 1].digest if start else None
        await client.do(Client.put, chain[start:], parent, self._world.pick(None, None, 1, 2))

    async def _get(self, client, chain):
        seconds = self._world.pick(0, 0.003, 0.3, 0.3, 3)
        await client.do(
            self._world.pick(Client.get, Client.read), chain, self._layer(chain), seconds
        )

    async def _view(self, client, chain):
        await client.do(Client.view, chain)

    async def _get_unpinned(self, client, chain):
        if self._world.chance(0.5):
            await client.do(Client.get_slowly, chain)
        else:
            await client.do(Client.get_unpinned, chain, self._layer(chain))

    async def _hint(self, client, chain):
        if self._world.chance(0.3):
            await client.do(Client.report_gpu, chain, self._world.chance(0.7))
        else:
            await client.do(self._world.pick(Client.prefetch, Client.match), chain)

    async def _flush(self, client, chain):
        if await client.do(Client.flush) and self._world.chance(0.15):
            self._faults.restart(client.machine)

    async def _clear(self, client, chain):
        model = self._world.pick(None, chain[0].scope.model, chain[0].scope.model)
        salt = self._world.pick(None, chain[0].scope.fields.get("salt"))
        if client.machine.config.security.require_mtls and self._world.chance(0.6):
            await client.do(Client.clear_cluster, model, self._machines, salt)
        elif await client.do(Client.clear, model, salt) and self._world.chance(0.15):
            self._faults.restart(client.machine)

    async def _save(self, client, chain):
        await client.do(Client.save, chain)

    async def _drain(self, client, chain):
        await client.do(Client.drain, self._world.pick(0.01, 0.3, 3), self._world.chance(0.2))

    async def _retain(self, client, chain):
        if self._world.chance(0.25):
            await client.do(Client.release, chain)
        else:
            await client.do(Client.retain, chain[:2], self._world.pick(0.2, 1000))

    async def _transfer(self, client, chain):
        other = self._world.dice.choice([m for m in self._machines if m is not client.machine])
        await client.do(
            Client.transfer, self._world.dice.choice(chain), other, self._world.chance(0.5)
        )
