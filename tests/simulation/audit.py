"""What must hold once the faults have ended: the cache works, and nothing has leaked."""

import math
import os
from collections import Counter
from contextlib import closing
from pathlib import Path

import trio

from kvcached.services.warm.cells import SUFFIX
from kvcached.transports import responder
from kvcached.wire import ledger
from kvcached.wire.table import IN_SSD
from tests.simulation.client import Client
from tests.simulation.disk import name_of
from tests.simulation.scenario import draw_chain
from tests.simulation.world import Broken

# Past the longest back-off and the longest wait for a stalled peer.
_PATIENCE_SECONDS = 100


class Audit:
    """Make it while the daemons are idle, so that it knows which tasks they always have."""

    def __init__(self, world, model, machines):
        self._world = world
        self._model = model
        self._machines = machines
        self._idle_tasks = {machine: _tasks(machine) for machine in machines}

    def heal(self):
        self._machines[0].network.heal()
        if self._world.bucket:
            self._world.bucket.heal()
        latest_ns = max(max(machine.clock_offsets_ns) for machine in self._machines)
        for machine in self._machines:
            machine.disk.heal()
            machine.next_fuse = math.inf
            machine.process.fuse = math.inf
            if machine.clock_offsets_ns[-1] != latest_ns:
                machine.clock_offsets_ns.append(latest_ns)
                self._model.forget_retentions(machine)

    async def run(self):
        for kind, check in (
            (Broken.UNHEALED, self._serves),
            (Broken.LOST, self._has_what_it_owes),
            (Broken.UNHEALED, self._works),
            (Broken.UNHEALED, self._uses_the_object_store),
            (Broken.UNHEALED, self._drains),
            (Broken.LEAK, self._is_at_rest),
            (Broken.LEAK, self._empties),
        ):
            for machine in self._machines:
                await self._eventually(kind, machine, check)
        for machine in self._machines:
            machine.is_retired = True
            if not await machine.process.stop():
                self._world.fail(Broken.HANG, f"{machine.name} does not stop")
        await trio.sleep(0.001)
        for machine in self._machines:
            if tasks := sorted(task.name for task in machine.process.tasks()):
                self._world.fail(Broken.LEAK, f"tasks outlive {machine.name}: {tasks}")

    async def _eventually(self, kind, machine, check):
        """`check` returns what is wrong, if anything."""
        give_up_at, pause = trio.current_time() + _PATIENCE_SECONDS, 0.06
        while True:
            with closing(Client(self._world, self._model, machine)) as client:
                problem = await check(client, machine)
            if not problem:
                return
            if trio.current_time() > give_up_at:
                self._world.fail(kind, f"{machine.name}: {problem}")
            await trio.sleep(pause)
            pause *= 1.6

    async def _serves(self, client, machine):
        if not machine.is_serving:
            return "it does not start"
        state = machine.process.node.tiers.stats().ssd_state
        return None if state in ("ok", "off") else f"its SSD is {state}"

    async def _has_what_it_owes(self, client, machine):
        for digest, block in self._model.owed(machine).items():
            if not await client.do(Client.read, [block]) and digest in self._model.owed(machine):
                return f"it had saved {block.label}"
            self._world.reached("saved block read at the end")
        return None

    async def _works(self, client, machine):
        chain = draw_chain(self._world, self._model, "late", "late", [100])
        if await client.do(Client.put, chain) != 1 or await client.do(Client.read, chain) != 1:
            return "it cannot store and read a block"
        if machine.keeps_what_it_saves and not await client.do(Client.flush):
            return "it cannot flush"
        other = self._machines[self._machines.index(machine) - 1]
        if other is not machine:
            await trio.sleep(4 * machine.network.latency_seconds + 0.03)
            with closing(Client(self._world, self._model, other)) as stranger:
                if await stranger.do(Client.read, chain) != 1:
                    return f"{other.name} cannot read its block"
        return None

    async def _uses_the_object_store(self, client, machine):
        if not (bucket := self._world.bucket):
            return None
        tiers = machine.process.node.tiers
        written = tiers.stats().object_bytes_written
        await client.do(Client.put, draw_chain(self._world, self._model, "late", "late", [100]))
        await trio.sleep(0.3)
        if (stats := tiers.stats()).object_state != "ok" or stats.object_bytes_written == written:
            return f"it writes no object, and the tier is {stats.object_state}"
        if sum(map(len, bucket.packs().values())) > stats.object_cap_bytes:
            return "the object tier is over its cap"
        return None

    async def _drains(self, client, machine):
        """Amid faults, a retention seldom finds a peer that could take it."""
        if len(self._machines) > 1 and self._world.chance(0.1):
            chain = draw_chain(self._world, self._model, "late", "late", [100, 100])
            await client.do(Client.put, chain)
            await client.do(Client.retain, chain, 1000)
            await client.do(Client.drain, 3, False)

    async def _is_at_rest(self, client, machine):
        process = machine.process
        store, network = process.node.tiers.store, machine.network
        catalog, arena = store.catalog, store.arena
        listed = [b for b in range(1, catalog.end) if catalog.tiers[b] & IN_SSD]
        wanted = sorted(name_of(catalog.digest(block)) for block in listed)
        files = [Path(path).name[:16] for path in self._block_files(machine)]
        for name in wanted:
            if name in files:
                files.remove(name)
        leaks = {
            "pinned bytes": arena.pinned_bytes,
            "slots with no block": arena.slots - store.ram_blocks,
            "GPU entries": store.gpu_blocks,
            "fetches": len(process.node.tiers.reader.fetches.flights),
            "tasks": dict(_tasks(machine) - self._idle_tasks[machine]),
            "files with no block": files,
            # Each peer has a poll open in each direction, and perhaps swaps clear marks.
            "streams": max(
                0, sum(s.process is process for s in network.streams) - 4 * _peers(machine)
            ),
        }
        return ", ".join(f"{name}: {left}" for name, left in leaks.items() if left)

    async def _empties(self, client, machine):
        if not await client.do(Client.clear, None):
            return "it cannot clear"
        store, ram_path = machine.process.node.tiers.store, machine.config.kv.ram_path
        leaks = {
            "bytes of RAM": store.arena.used_bytes,
            "bytes of SSD": store.ssd_bytes,
            "catalog entries": len(store.catalog),
            "files": [Path(path).name for path in self._block_files(machine)],
            "objects": self._world.bucket and list(self._world.bucket.packs()),
            "ledger cells": ram_path and _cells_in_use(Path(f"{ram_path}{SUFFIX}")),
        }
        return ", ".join(f"{name} after a clear: {left}" for name, left in leaks.items() if left)

    def _block_files(self, machine):
        return [path for path in machine.disk.block_files() if path not in machine.disk.stranded]


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def _tasks(machine):
    """By name. Those that answer a peer come and go, and are counted as streams."""
    names = sorted(task.name for task in machine.process.tasks())
    return Counter(name for name in names if not name.startswith(responder.__name__))


def _peers(machine):
    return len(machine.config.cluster.peers)


def _cells_in_use(path):
    raw, size = path.read_bytes(), ledger.CELL_BYTES
    return sum(bool(ledger.unpack_cell(raw[at : at + size])) for at in range(size, len(raw), size))
