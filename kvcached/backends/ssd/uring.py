"""File operations through io_uring. Kernel workers do all that can block."""

import math
import mmap
import os
import struct
from collections import deque
from collections.abc import Callable, Sequence

import attrs
import trio

from kvcached.backends.ssd import ring, ring_lock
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
# The header's address and length, the block's, and the file's name.
_ARGUMENTS = struct.Struct("<4Q64s")
_NAME_OFFSET = 32
_SLOT_BYTES = 2 * HEADER_BYTES
_RESUBMIT_SECONDS = 0.01
# A device may finish all that it was given at once. So past these amounts it gets only half of
# what is to be read, and works on the rest while the first blocks are verified and copied.
_EAGER_BYTES = 8 << 20
_EAGER_READS = 4
# Calls take turns, so a short one does not wait for the whole of a long one.
_OPERATIONS_A_TURN = 32


@attrs.define(eq=False)
class _Call:
    """Operations 0 to `count - 1` of one call."""

    count: int
    start: Callable[["_Slot", int], bytes]
    finish: Callable[["_Slot", int], None]
    bytes_waiting: int = 0
    started: int = 0
    finished: int = 0
    done: trio.Event = attrs.field(factory=trio.Event)


@attrs.define
class _Lane:
    free: list["_Slot"] = attrs.field(factory=list)
    waiting: deque[_Call] = attrs.field(factory=deque)
    is_paced: bool = False
    in_flight: int = 0
    bytes_in_flight: int = 0
    bytes_waiting: int = 0

    @property
    def may_start(self) -> bool:
        if not (self.free and self.waiting):
            return False
        is_early = self.bytes_in_flight < max(_EAGER_BYTES, self.bytes_waiting)
        return is_early or self.in_flight < _EAGER_READS or not self.is_paced


class _Slot:
    """One operation in flight, with the memory that the kernel reads for it."""

    def __init__(self, number: int, lane: _Lane, memory: memoryview, folder_fd: int) -> None:
        self.tag, self.lane = number * _STEPS, lane
        self.header, self._arguments = memory[:HEADER_BYTES], memory[HEADER_BYTES:]
        self._number, self._folder_fd = number, folder_fd
        self._header_at = address_of(memory)
        self._iovecs_at = self._header_at + HEADER_BYTES
        self._name_at = self._iovecs_at + _NAME_OFFSET
        self._chains: dict[int, bytes] = {}
        self.call: _Call | None = None
        self.position = self.steps_left = self.result = self.size = 0
        self.is_opened = False

    def transfer(self, transfer: Transfer) -> bytes:
        """The operations, which are the same each time but for the memory that they point to."""
        self.size = len(transfer.lease.pages)
        block = transfer.pages_at, self.size
        _ARGUMENTS.pack_into(
            self._arguments, 0, self._header_at, HEADER_BYTES, *block, transfer.name
        )
        self.steps_left, self.is_opened = 2, True
        return self._chains.get(transfer.flags) or self._make_chain(transfer.flags)

    def unlink(self, name: bytes) -> bytes:
        _ARGUMENTS.pack_into(self._arguments, 0, 0, 0, 0, 0, name)
        self.steps_left = 1
        where = self._folder_fd, self._name_at
        return ring.operation(self.tag + _MOVE, ring.UNLINK, ring.ASYNC, *where)

    def _make_chain(self, flags: int) -> bytes:
        tag, file = self.tag, self._number
        # Without ASYNC the kernel first tries on this thread, where some file systems block.
        # An open reports only its failure, and the steps after it then report nothing.
        opening = ring.ASYNC | ring.LINK | ring.SILENT_SUCCESS, self._folder_fd, self._name_at
        moving = ring.ASYNC | ring.FIXED_FILE | ring.HARD_LINK, file, self._iovecs_at, 2
        opcode = ring.WRITEV if flags & os.O_WRONLY else ring.READV
        self._chains[flags] = (
            ring.operation(tag + _OPEN, ring.OPEN, *opening, FILE_MODE, flags, file)
            + ring.operation(tag + _MOVE, opcode, *moving)
            + ring.operation(tag + _CLOSE, ring.CLOSE, 0, 0, slot=file)
        )
        return self._chains[flags]


class UringEngine:
    """Raises `OSError` where io_uring is refused."""

    def __init__(self, folder_fd: int) -> None:
        self._lock = ring_lock.take(folder_fd)
        try:
            # Three steps and two cancellations a slot. A worker each, so none holds up another.
            self._ring = ring.Ring(5 * _SLOTS, _SLOTS, workers=_SLOTS, kept_fd=self._lock)
        except OSError:
            ring_lock.drop(self._lock)
            raise
        self._reads, self._writes, self._unlinks = (
            _Lane(is_paced=True),
            _Lane(),
            _Lane(),
        )
        lanes = [self._reads] * MAX_READS + [self._writes] * MAX_WRITES
        lanes += [self._unlinks] * MAX_UNLINKS
        memory = memoryview(mmap.mmap(-1, _SLOTS * _SLOT_BYTES))
        self._slots = [
            _Slot(number, lane, memory[number * _SLOT_BYTES :][:_SLOT_BYTES], folder_fd)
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
            self._complete(self._ring.reap())

    async def read(self, transfers: Sequence[Transfer]) -> None:
        await self._transfer(self._reads, transfers, lambda slot, n: slot.transfer(transfers[n]))

    async def write(self, transfers: Sequence[Transfer]) -> None:
        def start(slot: _Slot, position: int) -> bytes:
            slot.header[:] = pack_header(transfers[position].lease.meta)
            return slot.transfer(transfers[position])

        await self._transfer(self._writes, transfers, start)

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        errors = [0] * len(names)

        def finish(slot: _Slot, position: int) -> None:
            errors[position] = -slot.result

        call = _Call(len(names), lambda slot, position: slot.unlink(names[position]), finish)
        await self._perform(self._unlinks, call)
        return errors

    def close(self) -> None:
        if self._lock >= 0:
            self._ring.close()
            ring_lock.drop(self._lock)
            self._lock = -1

    async def _transfer(
        self, lane: _Lane, transfers: Sequence[Transfer], start: Callable[[_Slot, int], bytes]
    ) -> None:
        def finish(slot: _Slot, position: int) -> None:
            transfer = transfers[position]
            transfer.opened = slot.is_opened
            transfer.finish(slot.result, slot.header)

        size = sum([len(transfer.lease.pages) for transfer in transfers])
        await self._perform(lane, _Call(len(transfers), start, finish, size))

    async def _perform(self, lane: _Lane, call: _Call) -> None:
        if not call.count:
            return await trio.lowlevel.checkpoint()
        lane.waiting.append(call)
        lane.bytes_waiting += call.bytes_waiting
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
            lane.bytes_waiting -= call.bytes_waiting
            call.count = call.started
        for slot in self._slots:
            if slot.call is call and lane is self._reads:
                slot.steps_left += 2
                for step in (_OPEN, _MOVE):
                    self._ring.queued += ring.operation(
                        slot.tag + _CANCEL, ring.CANCEL, 0, -1, slot.tag + step
                    )
        self._submit()

    def _submit(self) -> None:
        for lane in (self._reads, self._writes, self._unlinks):
            while lane.may_start:
                slot, call = lane.free.pop(), lane.waiting[0]
                slot.call, slot.position = call, call.started
                self._ring.queued += call.start(slot, call.started)
                call.started += 1
                lane.in_flight += 1
                lane.bytes_in_flight += slot.size
                lane.bytes_waiting -= slot.size
                call.bytes_waiting -= slot.size
                if call.started == call.count:
                    lane.waiting.popleft()
                elif call.started % _OPERATIONS_A_TURN == 0:
                    lane.waiting.rotate(-1)
        if not self._ring.submit() and self._idle.deadline == math.inf:
            self._idle.deadline = trio.current_time() + _RESUBMIT_SECONDS

    def _complete(self, results: list[tuple[int, int]]) -> None:
        for tag, result in results:
            number, step = divmod(tag, _STEPS)
            slot = self._slots[number]
            slot.steps_left -= 1
            if step == _MOVE:
                slot.result = result
            elif step == _OPEN:
                slot.result, slot.is_opened = result, False
                slot.steps_left -= 1
            if slot.steps_left:
                continue
            call, slot.call = slot.call, None
            assert call is not None
            call.finish(slot, slot.position)
            slot.lane.free.append(slot)
            slot.lane.in_flight -= 1
            slot.lane.bytes_in_flight -= slot.size
            call.finished += 1
            if call.finished == call.count:
                call.done.set()
