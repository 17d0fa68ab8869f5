"""What was put, cleared and promised, and so what a read may return.

Every put writes bytes of its own, so the bytes of a read say which put they came from.
"""

import math
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import attrs
import trio

from kvcached.address import Scope
from tests.simulation.disk import name_of
from tests.simulation.world import Broken

# A stamp passes the clock by a nanosecond for each put in the same instant.
_STAMP_SLACK_NS = 10_000


class Block(NamedTuple):
    label: str
    digest: bytes
    scope: Scope
    layers: int
    size: int


@attrs.define(eq=False)
class Version:
    data: bytes
    latest_stamp_ns: int
    """No clock had shown a later time when it was put."""
    seen: dict
    """When each daemon that knows of it first did, in the order of the model's events."""
    is_committed: bool = False


class Clear(NamedTuple):
    model: str | None
    salt: str | None
    process: object
    began: int
    earliest_mark_ns: int

    def covers(self, block, version):
        """Between daemons, `clear` goes by wall clocks; within one, by the order of events."""
        is_selected = self.model in (None, block.scope.model) and self.salt in (
            None,
            block.scope.fields.get("salt"),
        )
        return is_selected and (
            version.seen.get(self.process, math.inf) < self.began
            or version.latest_stamp_ns < self.earliest_mark_ns
        )


class Debt(NamedTuple):
    first_put_ns: int
    until: float


class Model:
    def __init__(self, world, machines):
        self.blocks = {}
        self.clears = defaultdict(list)
        """For each machine, those that it has acknowledged."""
        self.flushed = defaultdict(dict)
        self.retained = defaultdict(dict)
        self.upsets = Counter()
        """For each machine, a count of the events that can end a retention early."""
        self._world = world
        self._machines = machines
        self._versions = defaultdict(list)
        self._events = 0
        for machine in machines:
            machine.on_ready = partial(self._check_start, machine)
            machine.on_death = partial(self._excuse_cleared, machine)
            machine.on_broken_chain = partial(self._excuse_orphans, machine)
            machine.on_stored = partial(self._backdate, machine)
            machine.disk.on_damage = partial(self._excuse, machine)
            machine.disk.on_last_removed = partial(self._check_removal, machine)
            machine.disk.on_namesake_removed = partial(self._excuse_evicted, machine)

    def now(self):
        """A number that orders events, which the clock does not."""
        self._events += 1
        return self._events

    def highest_wall_ns(self):
        machine = self._machines[0]
        highest_offset = max(max(each.clock_offsets_ns) for each in self._machines)
        return machine.wall_ns() - machine.clock_offsets_ns[-1] + highest_offset + _STAMP_SLACK_NS

    def new_version(self, block, process):
        data = self._world.dice.randbytes(block.size)
        version = Version(data, self.highest_wall_ns(), {process: self.now()})
        self._versions[block.digest].append(version)
        return version

    def check_read(self, process, block, layer, data, clears):
        """`clears` are those that were acknowledged before the read began."""
        where = f"{block.label} from {process.machine.name}"
        size = block.size if layer is None else block.size // block.layers
        start = (layer or 0) * size
        for version in self._versions[block.digest]:
            if version.is_committed and version.data[start : start + size] == data:
                break
        else:
            return self._world.fail(Broken.WRONG_BYTES, f"{where} is what no put committed")
        if any(clear.covers(block, version) for clear in clears):
            self._world.fail(Broken.CAME_BACK, where)
        version.seen.setdefault(process, self.now())
        self._world.reached("read checked against a clear", bool(clears))

    def promise(self, debts, process, held_before, until=math.inf):
        """The daemon owes whichever of `held_before` it has held ever since."""
        catalog, disk = process.node.tiers.store.catalog, process.machine.disk
        for digest, token in held_before.items():
            is_owed = token and process.held.get(digest) is token
            if is_owed and name_of(digest) not in disk.suspect:
                first_put_ns = catalog.first_puts[catalog.find(digest, 0)]
                debts[process.machine][digest] = Debt(first_put_ns, until)
        for digest, block in self.owed(process.machine).items():
            if not disk.has_synced(name_of(digest)):
                self._world.fail(
                    Broken.LOST, f"{process.machine.name} has not synced {block.label}"
                )

    def forget_retentions(self, machine):
        self.retained[machine].clear()
        self.upsets[machine] += 1

    def owed(self, machine):
        """The blocks that `flush` or `retain` acknowledged, and that nothing has excused since."""
        debts = [*self.flushed[machine].items(), *self.retained[machine].items()]
        return {
            digest: self.blocks[digest]
            for digest, debt in debts
            if trio.current_time() < debt.until
            and not self._is_cleared(machine, digest, debt.first_put_ns)
        }

    def _is_cleared(self, machine, digest, first_put_ns):
        marks = machine.process.node.tiers.store.marks
        return marks.refuses(self.blocks[digest].scope, first_put_ns)

    def _backdate(self, machine, digest, first_put_ns):
        """An earlier put that returns with its drive stands, so clears go by its time."""
        for debts in (self.flushed[machine], self.retained[machine]):
            if digest in debts and first_put_ns < debts[digest].first_put_ns:
                debts[digest] = debts[digest]._replace(first_put_ns=first_put_ns)

    def _excuse(self, machine, name):
        for debts in (self.flushed[machine], self.retained[machine]):
            for digest in [digest for digest in debts if name_of(digest) == name]:
                del debts[digest]

    def _excuse_orphans(self, machine, digests):
        """A flushed block goes with an ancestor that came after the flush. A retained one stays."""
        for digest in digests:
            self.flushed[machine].pop(digest, None)

    def _excuse_cleared(self, machine):
        """A clear removes blocks even if its mark was not saved for the next daemon to see."""
        for debts in (self.flushed[machine], self.retained[machine]):
            for digest, debt in list(debts.items()):
                if self._is_cleared(machine, digest, debt.first_put_ns):
                    del debts[digest]

    def _excuse_evicted(self, machine, digest):
        """Its file system was full, and then old blocks give way unless they are retained."""
        if machine.process.node.tiers.store.counters.ssd_evictions:
            self.flushed[machine].pop(digest, None)

    def _check_removal(self, machine, name):
        for digest in [digest for digest in self.flushed[machine] if name_of(digest) == name]:
            self._excuse_evicted(machine, digest)
        for digest, block in self.owed(machine).items():
            if name_of(digest) == name:
                self._world.fail(Broken.LOST, f"{machine.name} removed the file of {block.label}")

    def _check_listing(self, process):
        machine, drives = process.machine, process.node.tiers.drives
        if process.is_dead or (drives and len(drives.readable) < len(drives.all)):
            return  # The audit asks for them again.
        for digest, block in self.owed(machine).items():
            self._world.reached("saved block checked after a restart")
            if digest not in process.ever_held:
                self._world.fail(Broken.LOST, f"{machine.name} had saved {block.label}")

    def _check_start(self, machine):
        process = machine.process
        found, drives, checks = process.ever_held, process.node.tiers.drives, [self._check_listing]

        def check_once_listed():
            if checks and process.has_listed:
                checks.pop()(process)

        check_once_listed()
        if checks:
            self._world.reached("served while listing")
            drives.listeners.append(check_once_listed)
        warm, machine.owed_warm = machine.owed_warm, {}
        for digest, first_put_ns in warm.items():
            self._world.reached("warm block checked after a restart")
            if digest not in found and not self._is_cleared(machine, digest, first_put_ns):
                label = self.blocks[digest].label
                self._world.fail(Broken.LOST, f"{machine.name} had {label} in warm RAM")
