"""Which faults a seed has, and when they begin."""

import trio

from tests.simulation import bucket

_DISK_SPELLS = (
    "failed read",
    "failed open",
    "failed write",
    "short write",
    "torn write",
    "lost write",
    "full disk",
    "read-only file system",
    "failed sync",
    "failed unlink",
    "failed index write",
    "full tmpfs",
)
_NETWORK_SPELLS = (
    "dropped frame",
    "delayed frame",
    "damaged frame",
    "damaged block in flight",
    "reset stream",
    "repeated request",
)
_ROT = ("bit flip on disk", "removed file", "misdirected write")
_CLIENT_FAULTS = (
    "client dies in a request",
    *(
        f"{what} {holding}"
        for what in ("client stalls with", "client dies with", "socket breaks under")
        for holding in ("a pin", "a reservation")
    ),
)
_ENDINGS = ("power cut", "lost index", "bit flip in warm RAM", "kill during start-up")

FAULTS = (
    *_DISK_SPELLS,
    *_NETWORK_SPELLS,
    *bucket.SPELLS,
    *bucket.ROT,
    bucket.DAMAGE,
    *_ROT,
    *_CLIENT_FAULTS,
    *_ENDINGS,
    "disk stall",
    "partition",
    "clock jump",
    "clean stop",
    "kill at an await",
    "kill in a system call",
    "unsynced name undone",
    "unsynced data lost",
)
"""Every fault that a run can report."""


class Faults:
    """A seed turns on only some. With all at once, every loss would have an excuse."""

    def __init__(self, world, model, machines, nursery):
        self._world = world
        self._model = model
        self._machines = machines
        self._nursery = nursery
        self._network = machines[0].network
        share = world.pick(0.1, 0.25, 0.5)
        starters = {
            **dict.fromkeys(_DISK_SPELLS, self._disk_spell),
            **dict.fromkeys(_ROT, self._rot),
        }
        if len(machines) > 1:
            starters |= dict.fromkeys(_NETWORK_SPELLS, self._network_spell)
        self._starters = [each for each in starters.items() if world.chance(share)]
        common = {"disk stall": self._stall, "clock jump": self._jump, "partition": self._part}
        common["bit flip on disk"] = self._rot
        self._starters += [each for each in common.items() if world.chance(0.35)]
        if world.bucket:
            world.bucket.damage_odds = world.pick(0, 0.4, 0.8)
            theirs = dict.fromkeys(bucket.SPELLS, self._bucket_spell)
            theirs |= dict.fromkeys(bucket.ROT, lambda fault, machine: world.bucket.rot(fault))
            self._starters += [each for each in theirs.items() if world.chance(0.4)]
        self._endings = [ending for ending in _ENDINGS if world.chance(0.6)]
        self._restart_odds = world.pick(0, 0.015, 0.03, 0.05)
        self.of_clients = [fault for fault in _CLIENT_FAULTS if world.chance(0.5)]

    def maybe_begin(self, machine):
        """Called before each of a client's actions, so that faults come when there is work."""
        world = self._world
        if self._starters and world.chance(0.15):
            fault, start = world.dice.choice(self._starters)
            start(fault, machine)
        if world.chance(self._restart_odds):
            self.restart(machine)

    def restart(self, machine):
        world, process = self._world, machine.process
        if not machine.is_serving or machine.afterwards:
            return
        ending = world.dice.choice([None, *self._endings])
        if ending == "kill during start-up":
            machine.next_fuse = world.dice.randrange(60)
        elif ending == "bit flip in warm RAM":
            machine.afterwards.append(machine.damage_arena)
        elif ending == "lost index":
            machine.afterwards.append(machine.lose_index)
        if ending == "power cut" or ("power cut" in self._endings and world.chance(0.2)):
            machine.afterwards.append(machine.cut_power)
        if world.chance(0.2):
            world.struck("clean stop", machine.name)
            self._nursery.start_soon(process.stop)
        else:
            process.fuse = world.dice.randrange(world.pick(10, 60))

    def _spell(self):
        world = self._world
        return world.pick(0.2, 0.5, 1), trio.current_time() + world.pick(0.05, 0.3, 1.5)

    def _disk_spell(self, fault, machine):
        machine.disk.odds[fault] = self._spell()

    def _network_spell(self, fault, machine):
        self._network.odds[fault] = self._spell()

    def _bucket_spell(self, fault, machine):
        self._world.bucket.odds[fault] = self._spell()

    def _rot(self, fault, machine):
        for _ in range(3):
            machine.disk.rot(fault)

    def _stall(self, fault, machine):
        seconds = self._world.pick(0.1, 0.1, 0.6, 0.6, 0.6, 2.5, 2.5, 8)
        machine.disk.stalled_until = max(machine.disk.stalled_until, trio.current_time() + seconds)

    def _part(self, fault, machine):
        world, here = self._world, machine.config.kv.quic_listen.host
        until = trio.current_time() + world.pick(0.3, 1, 3)
        for other in self._machines:
            there = other.config.kv.quic_listen.host
            for route in ((here, there), (there, here)):
                if world.chance(0.7):
                    self._network.cut_until[route] = until

    def _jump(self, fault, machine):
        self._world.struck(fault, machine.name)
        step_ns = self._world.pick(-1, 1) * self._world.pick(10**7, 10**9, 3600 * 10**9)
        machine.clock_offsets_ns.append(machine.clock_offsets_ns[-1] + step_ns)
        self._model.forget_retentions(machine)
