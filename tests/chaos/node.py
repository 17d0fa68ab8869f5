"""One daemon with its engines: the faults that can befall them, and the checks after each."""

import contextlib
import shutil
import tempfile
import time
from itertools import count
from pathlib import Path

from kvcached import Tier
from tests.chaos.chains import content
from tests.chaos.leaks import Inventory
from tests.chaos.promises import Promises
from tests.chaos.seat import Seat
from tests.support import Daemon, wait_until

TIMEOUT_SECONDS = 1.0
# The rest is for a busy machine's scheduler. A long freeze outlasts it.
DEADLINE_SECONDS = 3.0
_MIB = 1 / 1024
KINDS = {
    "warm": {"is_warm": True, "ssd_gib": 24 * _MIB},
    "warm-only": {"is_warm": True, "ssd_gib": 0, "ram_high_watermark": 1},
    # Its SSD never fills, so it has no excuse for losing a block that it has flushed.
    "cold": {"is_warm": False, "ssd_gib": 2},
}


class Node:
    """Seat 0 is never killed, so that one client lives through every restart."""

    def __init__(self, kind, record, *, seed=0, seats=3, engine=None, **settings):
        self.kind, self.record, self.promises = kind, record, Promises()
        settings = {"ram_gib": 8 * _MIB, "peer_timeout_ms": 500, **KINDS[kind], **settings}
        self._engine = {"timeout": TIMEOUT_SECONDS, "deadline": DEADLINE_SECONDS, "pause": 0.12}
        self._engine |= engine or {}
        self._names = (f"{kind}-{seed}-{number}" for number in count())
        self.seats = []
        self.arena = None
        self._start_seconds = 0.0
        self._log_bytes = 0
        with contextlib.ExitStack() as cleanup:
            if settings.pop("is_warm"):
                self.arena = Path(tempfile.mkdtemp(prefix="kvc-", dir="/dev/shm"), "arena")
                cleanup.callback(shutil.rmtree, self.arena.parent)
            self.daemon = cleanup.enter_context(Daemon(ram_path=self.arena, **settings))
            self.cache = self.daemon.client(timeout=60)
            self.cache.clear()
            self._inventory = Inventory(self.daemon, self.cache)
            cleanup.callback(lambda: [seat.kill() for seat in self.seats])
            self.seats += [self._new_seat(is_native=number % 2 == 0) for number in range(seats)]
            self.close = cleanup.pop_all().close

    def hurry(self):
        """Load is light between faults and heavy around them, where it finds the most."""
        for seat in self.seats:
            seat.hurry()

    def restart(self, *, kill=True, meanwhile=lambda: None):
        self.cache.stats()
        # The table outlives its daemon, and says which blocks had not been evicted at the end.
        table = self.cache._link.session().mapping.table
        if kill:
            self.daemon.kill()
        elif status := self.daemon.stop():
            self.record.find(f"crash: {self.kind} stopped with status {status}")
        self.listen()
        held = set()
        if table and self.arena:
            held = {d for d in self.promises.committed if isinstance(table.locate(d, 0), Tier)}
        del table
        is_unaccounted = meanwhile()
        started = time.monotonic()
        self.daemon.start()
        self._start_seconds = time.monotonic() - started
        self._audit(set() if is_unaccounted else held)

    def kill_while_starting(self, share):
        """For `restart`'s `meanwhile`. Returns whether that daemon may have evicted blocks."""
        self._read_log()
        self.daemon.start(wait=False)
        time.sleep(share * self._start_seconds)
        self._check_lives()
        self.daemon.kill()
        return "ready:" in self._read_log() or self.kind == "warm"

    def replace_engine(self, position, *, is_native):
        self.seats[position].kill()
        self._hear(self.seats[position])
        self.seats[position] = self._new_seat(is_native=is_native)

    def listen(self):
        """Read the journals."""
        for seat in self.seats:
            self._hear(seat)

    def check_health(self):
        self.listen()
        self._check_lives()
        self._read_log()
        for position, seat in enumerate(self.seats):
            if (status := seat.process.poll()) is not None:
                self.record.find(f"crash: the engine {seat.name} ended with status {status}")
                self.replace_engine(position, is_native=True)

    def await_mortal_engines(self):
        """The positions of the engines that are at work and may be killed, once there is one."""

        def at_work():
            self.listen()
            return [n for n, seat in enumerate(self.seats) if n and seat.is_started]

        return wait_until(at_work, "an engine to start")

    @contextlib.contextmanager
    def at_rest(self):
        wait_until(lambda: self.listen() or all(s.is_started for s in self.seats), "the engines")
        for seat in self.seats:
            seat.rest_or_go_on()
        wait_until(lambda: self.listen() or all(s.is_resting for s in self.seats), "a rest")
        yield
        for seat in self.seats:
            seat.rest_or_go_on()

    def check_leaks(self, patience=30):
        """At rest: empty the daemon, and see that nothing is left."""
        self._audit(set())
        self.cache.clear()
        self.promises.clear_all()
        pids, deadline = [seat.process.pid for seat in self.seats], time.monotonic() + patience
        while (leaks := list(self._inventory.leaks(pids))) and time.monotonic() < deadline:
            time.sleep(0.2)
            self.cache.clear()  # A prefetch may have been on its way.
        for leak in leaks:
            self.record.find(f"leak: on {self.kind}, {leak}")
        self.record.count(leak_checks=1)

    def _audit(self, held):
        """`held` are committed blocks that a warm daemon had when it ended."""
        flushed = self.promises.flushed if self.kind == "cold" else set()
        cleared, owed = list(self.promises.cleared), list(held | flushed)
        # The engines are back already and may push blocks out, so the quick look comes first.
        places = dict(zip(owed, self.cache.locate(owed), strict=True))
        excused = self._count_evictions()
        blocks = dict(zip(owed, self.cache.get(owed), strict=True))
        self.listen()  # Some may have been cleared meanwhile.
        held, flushed = held & self.promises.committed, flushed & self.promises.flushed
        lost = sum(not places[digest] for digest in held)
        unread = sum(not blocks[digest] for digest in held)
        if lost > excused or unread > self._count_evictions():
            self.record.find(f"lost commit: {unread} of {len(held)} blocks on {self.kind}")
        if lost_flushed := sum(not (places[digest] and blocks[digest]) for digest in flushed):
            self.record.find(f"lost flush: {lost_flushed} of {len(flushed)} blocks")
        if wrong := sum(block not in (None, content(d)) for d, block in blocks.items()):
            self.record.find(f"wrong bytes: {wrong} blocks after a restart of {self.kind}")
        stats = self.cache.stats()
        if stats.read_failures or stats.checksum_failures:
            self.record.find(f"damage: {self.kind} could not read back a block that it had listed")
        if returned := sum(map(bool, self.cache.locate(cleared))):
            self.record.find(f"lost clear: {returned} blocks are back on {self.kind}")
        self.record.count(
            commits_audited=len(held),
            commits_evicted_before_audit=lost,
            flushes_audited=len(flushed),
            clears_audited=len(cleared),
            audited_blocks_read=sum(block is not None for block in blocks.values()),
        )

    def _count_evictions(self):
        stats = self.cache.stats()
        return stats.dropped + stats.ssd_evictions

    def _new_seat(self, *, is_native):
        return Seat(self.daemon, next(self._names), is_native=is_native, **self._engine)

    def _hear(self, seat):
        for kind, details in seat.news():
            if kind == "broken":
                self.record.find(f"{details['what']} ({seat.name})")
            elif kind == "call":
                self.record.time(**details)
            elif kind == "count":
                self.record.count(**details)
            else:
                self.promises.hear(kind, **details)

    def _check_lives(self):
        if not self.daemon.running:
            raise RuntimeError(f"{self.kind} ended by itself:\n{self.daemon.log[-5000:]}")

    def _read_log(self):
        with self.daemon.log_path.open("rb") as log:
            log.seek(self._log_bytes)
            text = log.read().decode(errors="replace")
            self._log_bytes = log.tell()
        if "Traceback" in text:
            self.record.find(f"crash: {self.kind} logged\n{text[text.index('Traceback') :][:5000]}")
        return text
