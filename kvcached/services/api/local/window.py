"""What clients map as "the arena"."""

import mmap
import os
from collections import Counter
from collections.abc import Sequence

import trio

from kvcached.block import PAGE_BYTES
from kvcached.libc import memory_file
from kvcached.services.cache import Cache

# The event loop gets a turn after each step of a copy.
_COPY_STEP = 4 << 20


class Window:
    """The RAM tier's own memory, where there is nothing to copy."""

    is_direct = True
    room_bytes = 0
    """What all clients hold of it in advance of their puts."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def enter(self, slots: Sequence[int]) -> None:
        """A client is about to use these pinned slots, until `leave`."""

    async def show(self, slot: int) -> None:
        """Let clients read an entered slot's bytes."""

    async def collect(self, slot: int) -> None:
        """Take what a client wrote into an entered slot."""

    def leave(self, slots: Sequence[int]) -> None:
        pass

    def close(self) -> None:
        pass


class CopyingWindow(Window):
    """For a RAM plugin that cannot share: a sparse twin of the arena, filled only while in use."""

    is_direct = False

    def __init__(self, cache: Cache) -> None:
        super().__init__(memory_file("kvcached-window", cache.ram_bytes))
        self._view = cache.view
        self._map = mmap.mmap(self.fd, cache.ram_bytes)
        self._users: Counter[int] = Counter()

    def enter(self, slots: Sequence[int]) -> None:
        self._users.update(slots)

    async def show(self, slot: int) -> None:
        await _copy(self._view(slot), self._twin(slot))

    async def collect(self, slot: int) -> None:
        await _copy(self._twin(slot), self._view(slot))

    def leave(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._users[slot] -= 1
            if self._users[slot]:
                continue
            del self._users[slot]
            start, length = slot * PAGE_BYTES, len(self._view(slot))
            if start % mmap.PAGESIZE == 0 and length % mmap.PAGESIZE == 0:
                self._map.madvise(mmap.MADV_REMOVE, start, length)

    def close(self) -> None:
        os.close(self.fd)

    def _twin(self, slot: int) -> memoryview:
        start = slot * PAGE_BYTES
        return memoryview(self._map)[start : start + len(self._view(slot))]


async def _copy(source: memoryview, target: memoryview) -> None:
    for start in range(0, len(source), _COPY_STEP):
        target[start : start + _COPY_STEP] = source[start : start + _COPY_STEP]
        await trio.lowlevel.checkpoint()
