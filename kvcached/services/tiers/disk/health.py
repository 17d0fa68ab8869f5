"""Judging a drive. Every call goes through here; trouble prompts a probe, and the probe decides."""

import errno
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import attrs
import trio

from kvcached.abc import Address, LeaseRun, SsdStorage
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.runtime.shared_call import SharedCall
from kvcached.stats import SsdState

logger = logging.getLogger(__name__)

# Waits are counted in ticks, so that a daemon that was frozen does not blame its disk.
_TICK_SECONDS = 0.5
_SLOW_TICKS = 2
_SILENT_TICKS = 10
_STUCK_TICKS = 60
_ROUTINE_PROBE_TICKS = 20
_MAX_FAULTS = 16
_FAULT_SECONDS = 60
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_Result = TypeVar("_Result")


@attrs.define
class _Calls:
    """Those of one kind."""

    name: str
    open: int = 0
    ticks: int = 0
    """For how long none has ended while some were open."""


class SsdHealth:
    """Passes calls to the SSD plugin, and decides whether the disk is in service."""

    def __init__(self, ssd: SsdStorage, name: str) -> None:
        self._ssd = ssd
        self.name = name
        """For the log."""
        self._calls = list(map(_Calls, ("read", "write", "deletion", "sync", "probe", "listing")))
        self._reads, self._writes, self._deletions, self._syncs, self._probes = self._calls[:5]
        self._prober, self._syncer = SharedCall(self._probe), SharedCall(self._sync)
        self._faults: deque[float] = deque(maxlen=_MAX_FAULTS)
        self._scopes: dict[trio.CancelScope, None] = {}
        self._ticks_since_probe = self._ticks_since_answer = self.outages = 0
        self._is_suspect = False
        self.state = SsdState.OK
        self.trouble = ""
        self.is_readable = self.is_writable = True
        self.answered_at = -math.inf
        self.losses = 0
        """How often a probe has found everything gone."""
        self.syncs_begun = self.syncs_passed = self.syncs_failed = 0
        """The number of the last sync that began, passed and failed."""
        self.changed = Pulse()
        self.listeners: list[Callable[[], None]] = [self.changed.fire]

    @property
    def is_idle(self) -> bool:
        return not any(calls.open for calls in self._calls)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._prober.run)
            nursery.start_soon(self._syncer.run)
            task_status.started()
            while True:
                await trio.sleep(_TICK_SECONDS)
                self._tick()

    async def read(self, run: LeaseRun, locations: Sequence[int]) -> list[int | None]:
        return await self._call(self._reads, self._ssd.read_run(run, locations))

    async def write(self, run: LeaseRun) -> Sequence[int | None]:
        locations: Sequence[int | None] = [None] * len(run.metas)
        try:
            locations = await self._call(self._writes, self._ssd.write_run(run))
        except OSError as error:
            self.note_error("write", error, len(run.metas))
        self._is_suspect |= None in locations
        return locations

    async def listing(self, call: Awaitable[_Result]) -> _Result:
        """Await a call of the plugin's `Listing`."""
        return await self._call(self._calls[-1], call)

    async def delete(self, batch: Sequence[tuple[Address, int]]) -> None:
        try:
            await self._call(self._deletions, self._ssd.delete(batch))
        except OSError as error:
            self.note_error("remove", error, len(batch))

    async def sync(self) -> None:
        """Raises `OSError`, and the disk is then out of service. It can be cancelled at once."""
        await self._syncer()

    async def check(self) -> None:
        """Return once a new probe has had its say, or the disk is out of service."""
        with self.until_out():
            await self._prober()

    @contextmanager
    def until_out(self) -> Iterator[trio.CancelScope]:
        """A scope that is cancelled when the disk is out of service."""
        with trio.CancelScope() as scope:
            if not self.is_readable:
                scope.cancel()
            self._scopes[scope] = None
            try:
                yield scope
            finally:
                del self._scopes[scope]

    def note_error(self, action: str, error: OSError, blocks: int) -> None:
        self._is_suspect = True
        if error.errno not in _NO_ROOM and self.is_readable:
            logger.warning("cannot %s %d blocks on %s: %s", action, blocks, self.name, error)
            self.note_faults(blocks, f"cannot {action}: {_reason(error)}")

    def note_faults(self, blocks: int, last: str) -> None:
        """A disk that keeps failing is sick, even if it passes every probe."""
        now = trio.current_time()
        self._faults.extend([now] * min(blocks, _MAX_FAULTS))
        if len(self._faults) == _MAX_FAULTS and now - self._faults[0] < _FAULT_SECONDS:
            self.take_out(f"{_MAX_FAULTS} blocks failed within {_FAULT_SECONDS} s; {last}")

    async def try_again(self) -> bool:
        """Test a disk that is out of service. If it passes, it may be read again."""
        if not self.is_idle:
            return False
        if (error := await self._try_probe()) is None or error.errno in _NO_ROOM:
            try:
                await self.sync()
                error = None
            except OSError as failure:
                error = None if failure.errno in _NO_ROOM else failure
        if error:
            self.trouble = _reason(error)
            return False
        self._faults.clear()
        self._become(SsdState.RETURNING)
        return True

    def resume(self) -> None:
        """End `RETURNING`."""
        self._is_suspect = True  # It may be full.
        self._become(SsdState.OK)

    def take_out(self, why: str) -> None:
        if self.is_readable:
            logger.error("%s is out of service, while all else goes on: %s", self.name, why)
            self.outages += 1
            self._become(SsdState.OUT_OF_SERVICE, why)
            for scope in self._scopes:
                scope.cancel()

    async def _call(self, calls: _Calls, call: Awaitable[_Result]) -> _Result:
        calls.open += 1
        try:
            return await call
        finally:
            calls.open -= 1
            calls.ticks = self._ticks_since_answer = 0
            self.answered_at = trio.current_time()

    def _tick(self) -> None:
        self._ticks_since_probe += 1
        self._ticks_since_answer += 1
        for calls in self._calls:
            calls.ticks += calls.open > 0
        slowest = max(self._calls, key=lambda calls: calls.ticks)
        if min(self._probes.ticks, self._ticks_since_answer) > _SILENT_TICKS:
            self.take_out(f"it has not answered for {_SILENT_TICKS * _TICK_SECONDS:g} s")
        elif slowest.ticks > _STUCK_TICKS:
            self.take_out(f"a {slowest.name} has hung for {_STUCK_TICKS * _TICK_SECONDS:g} s")
        is_urgent = self._is_suspect or slowest.ticks >= _SLOW_TICKS or self.state is SsdState.FULL
        if self._ticks_since_probe >= (_SLOW_TICKS if is_urgent else _ROUTINE_PROBE_TICKS):
            self._prober.request()

    async def _probe(self) -> None:
        if not self.is_readable:
            return
        error = await self._try_probe()
        if error and error.errno not in _NO_ROOM:
            self.take_out(_reason(error))
        elif error and self.state is SsdState.OK:
            logger.warning(
                "%s is full; reads go on, and writes when they fit: %s", self.name, error
            )
            self._become(SsdState.FULL, _reason(error))
        elif not error and self.state is SsdState.FULL:
            logger.info("%s has room again", self.name)
            self._become(SsdState.OK)

    async def _try_probe(self) -> OSError | None:
        self._ticks_since_probe, self._is_suspect = 0, False
        try:
            is_intact = await self._call(self._probes, self._ssd.probe())
        except OSError as error:
            return error
        if not is_intact:
            self.losses += 1
            if self.is_readable:
                self._become(SsdState.RETURNING)
        return None

    async def _sync(self) -> None:
        number = self.syncs_begun = self.syncs_begun + 1
        try:
            await self._call(self._syncs, self._ssd.sync())
        except OSError as error:
            self.syncs_failed = number
            self.take_out(f"sync failed: {_reason(error)}")
            raise
        self.syncs_passed = number

    def _become(self, state: SsdState, trouble: str = "") -> None:
        self.state, self.trouble = state, trouble
        self.is_readable = state is not SsdState.OUT_OF_SERVICE
        self.is_writable = state in (SsdState.OK, SsdState.FULL)
        for listener in self.listeners:
            listener()


def _reason(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__
