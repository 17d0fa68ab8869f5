"""One life of a daemon: its real services, until it is stopped or killed."""

import contextlib
import ctypes
import math
import mmap
import traceback

import trio

from kvcached.cluster.gate import AddressGate
from kvcached.daemon import Services
from kvcached.errors import StartupError
from kvcached.libc import address_of, libc
from kvcached.services.node import open_node
from kvcached.services.runtime.filling import fill
from kvcached.services.runtime.process import STOP_SECONDS
from kvcached.stats import Loss
from kvcached.wire.table import IN_RAM, STORED
from tests.simulation.wiring import surroundings
from tests.simulation.world import PROCESS, Broken

_MAP_FIXED = 0x10
_UNWIND_SECONDS = 60
COUNTERS = (
    "puts",
    "spills",
    "promotions",
    "dropped",
    "ssd_evictions",
    "expired",
    "cleared",
    "write_failures",
    "read_failures",
    "checksum_failures",
    "bytes_pushed",
    "bytes_pulled",
    "peer_hits",
    "peer_misses",
    "peer_errors",
    "ssd_outages",
    "index_rebuilds",
    "object_bytes_written",
    "object_bytes_read",
    "object_errors",
    "bytes_lodged",
    "bytes_hosted",
)


class Process:
    """trio cannot end a task without unwinding it, which a real kill would not allow.

    So a kill cuts the process off from its disk, its peers, its clients and its arena in one
    instant, and what it does after that reaches nobody.
    """

    def __init__(self, machine):
        self.machine = machine
        self.node = None
        self.is_ready = self.is_stopping = self.is_dead = self.lacked_ledger = False
        self.has_missed_a_drive = False
        """Of several, one could not be listed at the start, so what it holds was not known."""
        self.fuse = math.inf
        """It is killed after this many more task steps and system calls."""
        self.held = {}
        """For each stored digest, an object that lasts as long as it is stored without a break.

        A peer's guest has None.
        """
        self.ever_held = set()
        self.in_ram_at_death = None
        self.calls, self._calls = trio.open_memory_channel(math.inf)
        self._world = machine.world
        self._scope = trio.CancelScope()
        self._ended = trio.Event()
        self._entered_ram = {}

    async def run(self):
        PROCESS.set(self)
        try:
            with self._scope:
                await self._serve()
        except Exception as error:
            self._judge(error)
        finally:
            if not self.is_dead:
                self._note_ram()
            self._cut_off()
            self._ended.set()

    async def _serve(self):
        """As `daemon.serve`, but with no port, signal or supervisor."""
        config = self.machine.config
        async with contextlib.AsyncExitStack() as stack:
            gate = AddressGate(config.security.allow)
            opened = stack.enter_context(contextlib.ExitStack())
            self._adopt(await open_node(config, gate, opened, fill, surroundings(self.machine)))
            services = Services(config, self.node, config.kv.uds, stack)
            await services.start_cache()
            await services.start(self._take_calls)
            await services.start_block_socket()
            self.machine.notice_ready()
            await trio.sleep_forever()

    async def await_end(self):
        """Whatever keeps a killed daemon from unwinding would also keep it from stopping."""
        with trio.CancelScope(shield=True):
            while not self.is_dead:
                await self.machine.changed.wait()
            while not self._ended.is_set():
                with trio.move_on_after(_UNWIND_SECONDS):
                    return await self._ended.wait()
                self._world.fail(Broken.HANG, f"{self.machine.name} cannot be cancelled")
                for task in self.tasks():
                    task._cancel_status._scope.cancel()  # trio has no public way past a shield.

    @property
    def has_listed(self):
        return not (self.node.tiers.drives and self.node.tiers.drives.is_listing)

    def tasks(self):
        found, waiting = [], [trio.lowlevel.current_root_task()]
        while waiting:
            task = waiting.pop()
            waiting += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
            if task.context.get(PROCESS) is self:
                found.append(task)
        return found

    def _adopt(self, node):
        self.node = node
        if (drives := node.tiers.drives) and len(self.machine.config.kv.ssd_dir) > 1:
            self._notice_drives()
            drives.listeners.append(self._notice_drives)
        # First, because the ledger's listener makes system calls, in which the daemon can die.
        node.tiers.store.listeners.insert(0, self._notice_change)
        node.tiers.store.guests.listeners.insert(0, self._notice_guests)
        node.tiers.store.loss_listeners.append(self._notice_loss)

    async def _take_calls(self, *, task_status):
        """In place of the gRPC server: runs the handlers that clients put in `calls`."""
        async with trio.open_nursery() as nursery:
            task_status.started()
            async for call in self._calls:
                nursery.start_soon(call)

    def burn_fuse(self, *, is_between_steps):
        self.fuse -= 1
        if self.fuse <= 0 and not self.is_dead:
            self._note_ram()
            moment = "at an await" if is_between_steps else "in a system call"
            self._world.struck(f"kill {moment}", self.machine.name)
            if not self.is_ready:
                self._world.struck("kill during start-up", self.machine.name)
            self.kill()

    def kill(self):
        if not self.is_dead:
            if self.node:
                with contextlib.suppress(ValueError):  # It has closed its arena already.
                    _make_private(self.node.ram.buffer)
            self._cut_off()
            self._scope.cancel()

    async def stop(self):
        """SIGTERM, with the real daemon's limit on how long that may take."""
        self.is_stopping = True
        self._scope.cancel()
        with trio.move_on_after(STOP_SECONDS):
            while not self.is_dead:
                await self.machine.changed.wait()
            return True
        self.kill()
        return False

    def _notice_drives(self):
        drives, folders = self.node.tiers.drives, self.machine.config.kv.ssd_dir
        self.has_missed_a_drive |= drives.is_listing and len(drives.readable) < len(folders)

    def _cut_off(self):
        if self.is_dead:
            return
        self.is_dead = True
        if self.is_ready:
            self.machine.on_death()
        # Now, because the errors that it meets while it unwinds are not the daemon's.
        stats = self.is_ready and self.node.tiers.stats()
        for name in COUNTERS if stats else ():
            self._world.reached(name, getattr(stats, name))
        if stats:
            self._world.reached("tenant at its limit", stats.lost_bytes["tenant_limit"])
        self.machine.network.drop(self, is_noticed=self._world.chance(0.5))
        self.machine.disk.changed.fire()
        self.machine.changed.fire()

    def _judge(self, error):
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if self.is_dead:
            return
        if isinstance(error, StartupError) and self.machine.disk.odds:
            self._world.reached("start refused")
        else:
            text = "".join(traceback.format_exception(error))
            self._world.fail(Broken.ERROR, f"{self.machine.name} ended with\n{text}")

    def _note_ram(self):
        """What entered RAM in the present step has not been acknowledged to anyone."""
        if self.is_ready:
            catalog, step = self.node.tiers.store.catalog, self._world.steps
            entered = self._entered_ram.items()
            blocks = [b for b, at in entered if at < step and catalog.tiers[b] & IN_RAM]
            self.in_ram_at_death = {catalog.digest(b): catalog.first_puts[b] for b in blocks}

    def _notice_loss(self, run, cause, now):
        if cause is Loss.BROKEN_CHAIN:
            self.machine.on_broken_chain(map(self.node.tiers.store.catalog.digest, run))

    def _notice_guests(self, run, are_foreign):
        """A peer's block is promised nothing, until it is adopted."""
        catalog = self.node.tiers.store.catalog
        self._world.reached("guest hosted" if are_foreign else "guest adopted", len(run))
        for block in run:
            if are_foreign:
                self._entered_ram[block], self.held[catalog.digest(block)] = math.inf, None
            elif self._entered_ram[block] == math.inf:
                self._entered_ram[block] = self._world.steps
                self.held[catalog.digest(block)] = object()

    def _notice_change(self, block, before, after):
        digest = self.node.tiers.store.catalog.digest(block)
        if after & ~before & IN_RAM:
            self._entered_ram[block] = self._world.steps
        elif before & ~after & IN_RAM:
            del self._entered_ram[block]
            if not (self.is_ready or self.is_dead):
                # The evictor runs before the daemon is ready, and the next one finds what is left.
                self.machine.owed_warm.pop(digest, None)
        if after & STORED and not before & STORED:
            self.held[digest] = object()
            self.ever_held.add(digest)
            first_put_ns, owed = (
                self.node.tiers.store.catalog.first_puts[block],
                self.machine.owed_warm,
            )
            self.machine.on_stored(digest, first_put_ns)
            if not after & IN_RAM and first_put_ns < owed.get(digest, 0):
                del owed[digest]  # The SSD has an earlier put of this address, which stands.
        elif before & STORED and not after & STORED:
            del self.held[digest]


def _make_private(buffer):
    """Put blank memory under a mapping, so that its owner can no longer change the file."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    address, length = ctypes.c_void_p(address_of(buffer)), ctypes.c_size_t(len(buffer))
    libc.mmap(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
