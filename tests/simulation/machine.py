"""A machine, and what outlasts its daemons: disk, clock and warm RAM."""

import math

import trio

from kvcached.block import PAGE_BYTES
from kvcached.services.runtime.pulse import Pulse
from tests.simulation.disk import Disk
from tests.simulation.index import LoggedIndex
from tests.simulation.process import Process

ROOMY_SSD_BYTES = 4 << 20

_WALL_ORIGIN_NS = 1_800_000_000 * 10**9


class Machine:
    def __init__(self, world, network, config):
        self.world = world
        self.network = network
        self.config = config
        self.name = config.cluster.node_id
        self.disk = Disk(world, self.name, config.kv)
        self.index = LoggedIndex(world, self.disk)
        self.process = None
        self.changed = Pulse()
        self.on_ready = self.on_death = lambda: None
        self.on_broken_chain = lambda digests: None
        self.on_stored = lambda digest, first_put_ns: None
        self.clock_offsets_ns = [0]
        """Every setting that the wall clock has had."""
        self.owed_warm = {}
        """The blocks that the next daemon must find in the arena, with their first-put times."""
        self.arena_flips = self.releases_in_flight = 0
        self.afterwards = []
        """What happens once the present daemon is gone."""
        self.next_fuse = math.inf
        self.is_retired = False

    @property
    def is_serving(self):
        process = self.process
        return bool(process) and process.is_ready and not (process.is_dead or process.is_stopping)

    @property
    def keeps_what_it_saves(self):
        """Whether its SSD never has cause to evict."""
        return self.config.kv.ssd_bytes >= ROOMY_SSD_BYTES and not self.config.kv.ssd_ttl_secs

    def wall_ns(self):
        return _WALL_ORIGIN_NS + int(trio.current_time() * 1e9) + self.clock_offsets_ns[-1]

    async def serving(self):
        while not self.is_serving:
            await self.changed.wait()
        return self.process

    def notice_ready(self):
        drives = self.process.node.tiers.drives
        if drives and len(drives.all) < len(self.config.kv.ssd_dir):
            self._restart_for_a_drive()
        if not self.process.is_dead:
            self.process.is_ready = True
            self.world.note(f"{self.name} is ready")
            self.on_ready()
            self.changed.fire()

    def _restart_for_a_drive(self):
        """One that could not be opened comes back only so."""
        self.world.reached("start without a drive")
        self.process.kill()

    async def run(self):
        """Start a daemon whenever the last one is gone, as a supervisor would."""
        while not self.is_retired:
            self.process = process = Process(self)
            process.fuse, self.next_fuse = self.next_fuse, math.inf
            async with trio.open_nursery() as nursery:
                nursery.start_soon(process.run)
                nursery.start_soon(process.await_end)
            self.world.note(f"{self.name} is down")
            if self.config.kv.ram_path and process.in_ram_at_death and not process.lacked_ledger:
                self.owed_warm = process.in_ram_at_death
            while self.afterwards:
                self.afterwards.pop(0)()
            if not self.is_retired:
                await trio.sleep(self.world.pick(0.001, 0.001, 0.05, 0.5))

    def cut_power(self):
        self.world.struck("power cut", self.name)
        self.disk.cut_power()
        self.index.cut_power()
        self.owed_warm = {}
        if path := self.config.kv.ram_path:
            for file in path.parent.glob("*"):
                file.unlink()

    def lose_index(self):
        self.world.struck("lost index", self.name)
        self.index.wipe()
        if self.config.kv.ssd_bytes:  # Otherwise that folder has the only copy of the clear marks.
            self.disk.wipe_index_dir()

    def damage_arena(self):
        path, dice = self.config.kv.ram_path, self.world.dice
        if not (path and path.exists() and path.stat().st_size):
            return
        self.world.struck("bit flip in warm RAM", self.name)
        self.owed_warm = {}
        self.arena_flips += 1
        with open(path, "r+b", buffering=0) as file:
            for start in dice.sample(range(0, file.seek(0, 2), PAGE_BYTES), 4):
                at = file.seek(start + dice.randrange(64))
                (byte,) = file.read(1)
                file.seek(at)
                file.write(bytes([byte ^ 1 << dice.randrange(8)]))
