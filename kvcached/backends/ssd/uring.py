"""File operations through io_uring. Kernel workers do all that can block."""

import mmap
import os
import struct
from collections.abc import Sequence

import trio

from kvcached.backends.ssd import ring, ring_lock
from kvcached.backends.ssd.engine import (
    FILE_MODE,
    MAX_READS,
    MAX_UNLINKS,
    MAX_WRITES,
    Transfer,
)
from kvcached.backends.ssd.lanes import Call, Lane
from kvcached.libc import address_of
from kvcached.wire.kvb import HEADER_BYTES, pack_header

_SLOTS = MAX_READS + MAX_WRITES + MAX_UNLINKS
# A tag is a slot's number times _STEPS, plus the step.
_OPEN, _MOVE, _CLOSE, _CANCEL = range(4)
_STEPS = 4
# The header's address and length, the block's, and the file's name.
_ARGUMENTS = struct.Struct("<4Q64s")
_IOVEC_BYTES, _NAME_OFFSET = 16, 32
# A block this large is written before its header, so that it gets an aligned extent of its own.
# On a virtual disk that is about 50% faster; for smaller blocks the second write only costs.
_OWN_EXTENT_BYTES = 2 << 20
_SLOT_BYTES = 2 * HEADER_BYTES
_RESUBMIT_SECONDS = 0.01


class _Slot:
    """One operation in flight, with the memory that the kernel reads for it."""

    def __init__(self, number: int, memory: memoryview, folder_fd: int) -> None:
        self.tag = number * _STEPS
        self.header, self._arguments = memory[:HEADER_BYTES], memory[HEADER_BYTES:]
        self._number, self._folder_fd = number, folder_fd
        self._header_at = address_of(memory)
        self._iovecs_at = self._header_at + HEADER_BYTES
        self._name_at = self._iovecs_at + _NAME_OFFSET
        self._chains: dict[tuple[int, int], bytes] = {}
        self.steps_left = self.moves = self.result = 0
        self.is_opened = False

    def transfer(self, transfer: Transfer) -> bytes:
        """The operations, which are the same each time but for the memory that they point to."""
        block = transfer.pages_at, len(transfer.lease.pages)
        _ARGUMENTS.pack_into(
            self._arguments, 0, self._header_at, HEADER_BYTES, *block, transfer.name
        )
        self.moves = 2 if transfer.flags & os.O_WRONLY and block[1] >= _OWN_EXTENT_BYTES else 1
        self.steps_left, self.result, self.is_opened = self.moves + 1, 0, True
        if (shape := (transfer.flags, self.moves)) not in self._chains:
            self._chains[shape] = self._make_chain(*shape)
        return self._chains[shape]

    def unlink(self, name: bytes) -> bytes:
        _ARGUMENTS.pack_into(self._arguments, 0, 0, 0, 0, 0, name)
        self.steps_left, self.result = 1, 0
        where = self._folder_fd, self._name_at
        return ring.operation(self.tag + _MOVE, ring.UNLINK, ring.ASYNC, *where)

    def cancel(self) -> bytes:
        self.steps_left += 2
        targets = (self.tag + step for step in (_OPEN, _MOVE))
        return b"".join(ring.operation(self.tag + _CANCEL, ring.CANCEL, 0, -1, t) for t in targets)

    def _make_chain(self, flags: int, moves: int) -> bytes:
        tag, file = self.tag, self._number
        # Without ASYNC the kernel first tries on this thread, where some file systems block.
        # An open reports only its failure, and the steps after it then report nothing.
        opening = ring.ASYNC | ring.LINK | ring.SILENT_SUCCESS, self._folder_fd, self._name_at
        opcode = ring.WRITEV if flags & os.O_WRONLY else ring.READV
        move = tag + _MOVE, opcode, ring.ASYNC | ring.FIXED_FILE | ring.HARD_LINK, file
        if moves == 1:
            moving = ring.operation(*move, self._iovecs_at, 2)
        else:
            moving = ring.operation(*move, self._iovecs_at + _IOVEC_BYTES, 1, offset=HEADER_BYTES)
            moving += ring.operation(*move, self._iovecs_at, 1)
        return (
            ring.operation(tag + _OPEN, ring.OPEN, *opening, FILE_MODE, flags, file)
            + moving
            + ring.operation(tag + _CLOSE, ring.CLOSE, 0, 0, slot=file)
        )


class UringEngine:
    """Raises `OSError` where io_uring is refused."""

    def __init__(self, folder_fd: int) -> None:
        self._lock = ring_lock.take(folder_fd)
        try:
            # At most five steps and cancellations a slot. A worker each, so none holds up another.
            self._ring = ring.Ring(5 * _SLOTS, _SLOTS, workers=_SLOTS, kept_fd=self._lock)
        except OSError:
            ring_lock.drop(self._lock)
            raise
        memory = memoryview(mmap.mmap(-1, _SLOTS * _SLOT_BYTES))
        slots = self._slots = [
            _Slot(number, memory[number * _SLOT_BYTES :][:_SLOT_BYTES], folder_fd)
            for number in range(_SLOTS)
        ]
        self._reads = Lane(slots[:MAX_READS], is_paced=True)
        self._writes = Lane(slots[MAX_READS:-MAX_UNLINKS])
        self._unlinks = Lane(slots[-MAX_UNLINKS:])
        self._lane_of = [self._reads] * MAX_READS + [self._writes] * MAX_WRITES
        self._lane_of += [self._unlinks] * MAX_UNLINKS
        self._idle = trio.CancelScope()

    async def run(self) -> None:
        while True:
            with trio.CancelScope() as self._idle:
                self._submit()
                await trio.lowlevel.wait_readable(self._ring.fd)
            self._complete(self._ring.reap())

    async def read(self, transfers: Sequence[Transfer]) -> None:
        await self._transfer(self._reads, transfers)

    async def write(self, transfers: Sequence[Transfer]) -> None:
        await self._transfer(self._writes, transfers)

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        errors = [0] * len(names)

        def start(slot: _Slot, position: int) -> None:
            self._ring.queued += slot.unlink(names[position])

        def finish(slot: _Slot, position: int) -> None:
            errors[position] = -slot.result

        await self._perform(self._unlinks, Call([0] * len(names), start, finish))
        return errors

    def close(self) -> None:
        if self._lock >= 0:
            self._ring.close()
            ring_lock.drop(self._lock)
            self._lock = -1

    async def _transfer(self, lane: Lane[_Slot], transfers: Sequence[Transfer]) -> None:
        def start(slot: _Slot, position: int) -> None:
            if lane is self._writes:
                slot.header[:] = pack_header(transfers[position].lease.meta)
            self._ring.queued += slot.transfer(transfers[position])

        def finish(slot: _Slot, position: int) -> None:
            transfer = transfers[position]
            transfer.opened = slot.is_opened
            transfer.finish(slot.result, slot.header)

        sizes = [len(transfer.lease.pages) for transfer in transfers]
        await self._perform(lane, Call(sizes, start, finish))

    async def _perform(self, lane: Lane[_Slot], call: Call[_Slot]) -> None:
        if not call.sizes:
            return await trio.lowlevel.checkpoint()
        lane.add(call)
        self._submit()
        try:
            await call.done.wait()
        except BaseException:
            running = lane.abandon(call)
            if lane is self._reads:
                self._ring.queued += b"".join(slot.cancel() for slot in running)
                self._submit()
            if not call.done.is_set():
                with trio.CancelScope(shield=True):
                    await call.done.wait()
            raise

    def _submit(self) -> None:
        now = trio.current_time()
        again = min(lane.start_some(now) for lane in (self._reads, self._writes, self._unlinks))
        if not self._ring.submit():
            again = now + _RESUBMIT_SECONDS
        if again < self._idle.deadline:
            self._idle.deadline = again

    def _complete(self, results: list[tuple[int, int]]) -> None:
        for tag, result in results:
            number, step = divmod(tag, _STEPS)
            slot = self._slots[number]
            slot.steps_left -= 1
            if step == _MOVE and slot.result >= 0:
                slot.result = result if result < 0 else slot.result + result
            elif step == _OPEN:
                slot.result, slot.is_opened = result, False
                slot.steps_left -= slot.moves
            if not slot.steps_left:
                self._lane_of[number].finish(slot)
