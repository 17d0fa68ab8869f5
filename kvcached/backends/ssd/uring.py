"""File operations through io_uring. Kernel workers do all that can block."""

import math
import mmap
import struct
from collections import deque
from collections.abc import Callable, Sequence

import attrs
import trio

from kvcached.backends.ssd import ring
from kvcached.backends.ssd.engine import (
    FILE_MODE,
    MAX_READS,
    MAX_UNLINKS,
    MAX_WRITES,
    Transfer,
    address_of,
)
from kvcached.wire.kvb import HEADER_BYTES, pack_header

_SLOTS = MAX_READS + MAX_WRITES + MAX_UNLINKS
# A tag is a slot's number times _STEPS, plus the step.
_OPEN, _MOVE, _CLOSE, _CANCEL = range(4)
_STEPS = 4
_IOVECS = struct.Struct("<4Q")
_PATH_BYTES = 4096
_SLOT_BYTES = HEADER_BYTES + 2 * _PATH_BYTES
_RESUBMIT_SECONDS = 0.01


@attrs.define(eq=False)
class _Call:
    """Operations 0 to `count - 1` of one call."""

    count: int
    start: Callable[["_Slot", int], None]
    finish: Callable[["_Slot", int], None]
    started: int = 0
    finished: int = 0
    done: trio.Event = attrs.field(factory=trio.Event)


@attrs.define
class _Lane:
    free: list["_Slot"] = attrs.field(factory=list)
    waiting: deque[_Call] = attrs.field(factory=deque)


class _Slot:
    """One operation in flight, with the memory that the kernel reads for it."""

    def __init__(self, number: int, lane: _Lane, memory: memoryview) -> None:
        self.number, self.tag, self.lane = number, number * _STEPS, lane
        self.header, self.arguments = memory[:HEADER_BYTES], memory[HEADER_BYTES:]
        self.header_at = address_of(memory)
        self.iovecs_at = self.header_at + HEADER_BYTES
        self.path_at = self.iovecs_at + _IOVECS.size
        self.call: _Call | None = None
        self.position = self.steps_left = 0
        self.results = [0] * _STEPS

    def set_path(self, path: bytes) -> None:
        self.arguments[_IOVECS.size : _IOVECS.size + len(path) + 1] = path + b"\0"


class UringEngine:
    """Raises `OSError` where io_uring is refused."""

    def __init__(self, folder_fd: int) -> None:
        self._folder_fd = folder_fd
        # Three steps and two cancellations a slot. A worker each, so a stalled one holds up none.
        self._ring = ring.Ring(entries=5 * _SLOTS, files=_SLOTS, workers=_SLOTS)
        self._reads, self._writes, self._unlinks = _Lane(), _Lane(), _Lane()
        lanes = [self._reads] * MAX_READS + [self._writes] * MAX_WRITES
        lanes += [self._unlinks] * MAX_UNLINKS
        memory = memoryview(mmap.mmap(-1, _SLOTS * _SLOT_BYTES))
        self._slots = [
            _Slot(number, lane, memory[number * _SLOT_BYTES :][:_SLOT_BYTES])
            for number, lane in enumerate(lanes)
        ]
        for slot in self._slots:
            slot.lane.free.append(slot)
        self._idle = trio.CancelScope()

    async def run(self) -> None:
        while True:
            with trio.CancelScope() as self._idle:
                self._submit()
                await trio.lowlevel.wait_readable(self._ring.fd)
            for tag, result in self._ring.reap():
                self._complete(tag, result)

    async def read(self, transfers: Sequence[Transfer]) -> None:
        await self._transfer(self._reads, ring.READV, transfers)

    async def write(self, transfers: Sequence[Transfer]) -> None:
        await self._transfer(self._writes, ring.WRITEV, transfers)

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        errors = [0] * len(names)

        def start(slot: _Slot, position: int) -> None:
            slot.set_path(names[position])
            slot.steps_left = 1
            self._ring.push(
                slot.tag + _MOVE, ring.UNLINK, ring.ASYNC, self._folder_fd, slot.path_at
            )

        def finish(slot: _Slot, position: int) -> None:
            errors[position] = -slot.results[_MOVE]

        await self._perform(self._unlinks, _Call(len(names), start, finish))
        return errors

    def close(self) -> None:
        self._ring.close()

    async def _transfer(self, lane: _Lane, opcode: int, transfers: Sequence[Transfer]) -> None:
        push = self._ring.push

        def start(slot: _Slot, position: int) -> None:
            transfer = transfers[position]
            pages, tag, file = transfer.lease.pages, slot.tag, slot.number
            if opcode == ring.WRITEV:
                slot.header[:] = pack_header(transfer.lease.meta)
            slot.set_path(transfer.name)
            _IOVECS.pack_into(
                slot.arguments, 0, slot.header_at, HEADER_BYTES, address_of(pages), len(pages)
            )
            slot.steps_left = 3
            # Without ASYNC the kernel first tries on this thread, where some file systems block.
            opening = (self._folder_fd, slot.path_at, FILE_MODE, transfer.flags, file)
            push(tag + _OPEN, ring.OPEN, ring.ASYNC | ring.LINK, *opening)
            moving = ring.ASYNC | ring.FIXED_FILE | ring.HARD_LINK
            push(tag + _MOVE, opcode, moving, file, slot.iovecs_at, 2)
            push(tag + _CLOSE, ring.CLOSE, 0, 0, slot=file)

        def finish(slot: _Slot, position: int) -> None:
            transfer = transfers[position]
            transfer.opened = slot.results[_OPEN] >= 0
            transfer.finish(slot.results[_MOVE if transfer.opened else _OPEN], slot.header)

        await self._perform(lane, _Call(len(transfers), start, finish))

    async def _perform(self, lane: _Lane, call: _Call) -> None:
        if not call.count:
            return await trio.lowlevel.checkpoint()
        lane.waiting.append(call)
        self._submit()
        try:
            await call.done.wait()
        except BaseException:
            self._abandon(lane, call)
            if call.finished < call.count:
                with trio.CancelScope(shield=True):
                    await call.done.wait()
            raise

    def _abandon(self, lane: _Lane, call: _Call) -> None:
        if call.started < call.count:
            lane.waiting.remove(call)
            call.count = call.started
        for slot in self._slots:
            if slot.call is call and lane is self._reads:
                slot.steps_left += 2
                for step in (_OPEN, _MOVE):
                    self._ring.push(slot.tag + _CANCEL, ring.CANCEL, 0, -1, slot.tag + step)
        self._submit()

    def _submit(self) -> None:
        for lane in (self._reads, self._writes, self._unlinks):
            while lane.free and lane.waiting:
                # Calls take turns, so a short one does not wait for the whole of a long one.
                slot, call = lane.free.pop(), lane.waiting.popleft()
                slot.call, slot.position = call, call.started
                call.start(slot, call.started)
                call.started += 1
                if call.started < call.count:
                    lane.waiting.append(call)
        if not self._ring.submit() and self._idle.deadline == math.inf:
            self._idle.deadline = trio.current_time() + _RESUBMIT_SECONDS

    def _complete(self, tag: int, result: int) -> None:
        slot = self._slots[tag // _STEPS]
        slot.results[tag % _STEPS] = result
        slot.steps_left -= 1
        if slot.steps_left:
            return
        call, slot.call = slot.call, None
        assert call is not None
        call.finish(slot, slot.position)
        slot.lane.free.append(slot)
        call.finished += 1
        if call.finished == call.count:
            call.done.set()
