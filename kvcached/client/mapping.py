"""A client's view of one daemon's shared memory."""

import ctypes
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import repeat

from kvcached import accel
from kvcached.client.table import TableReader
from kvcached.libc import map_for_huge_pages, populate
from kvcached.wire import local, table
from kvcached.wire.table import EPOCH, HEARTBEAT, OWNER_DIED, Layout

_SILENCE_SECONDS = table.SILENCE_SECONDS
# Small steps, because each holds up the process's other calls to mmap.
_POPULATE_STEP = 8 << 20


class Mapping:
    """Its memory stays mapped for as long as any view of it lives."""

    def __init__(
        self, welcome: local.Welcome, table_fd: int, arena_fd: int, asked_at: float
    ) -> None:
        header = os.pread(table_fd, table.HEADER_BYTES, 0)
        layout = Layout.unpack(header, os.fstat(table_fd).st_size)
        # Read-only, so that a stray write in the engine cannot mislead the daemon.
        memory = memoryview(mmap.mmap(table_fd, layout.touches_offset, prot=mmap.PROT_READ))
        touches = mmap.mmap(table_fd, 8 * layout.capacity, offset=layout.touches_offset)
        self._map = map_for_huge_pages(arena_fd, welcome.arena_bytes)
        self._exporter = ctypes.c_ubyte * welcome.arena_bytes
        self._touches = memoryview(touches).cast("d")
        self._words = layout.header(memory).cast("Q")
        self._times = layout.header(memory).cast("d")
        self._epoch = self._words[EPOCH]
        life_word = self._words[table.LIFE_WORD]
        self._life = layout.header(memory).cast("I")[life_word:] if life_word else [0]
        # The clocks differ only across time namespaces.
        now = time.monotonic()
        self.clock_offset = 0.0 if asked_at <= welcome.now <= now else welcome.now - now
        self.arena = memoryview(self._map)
        self.table = TableReader(layout, memory, self.arena) if TableReader.is_usable else None
        # A successor may reuse a warm arena, so a read with no pin must see a death at once.
        self.direct_table = self.table if welcome.direct and life_word else None
        self._is_direct = welcome.direct
        self.hits = None
        if self.direct_table and (native := self.direct_table.native):
            self.hits = accel.native.Hits(
                native, touches, self._epoch, self.clock_offset, _SILENCE_SECONDS
            )

    def is_current(self) -> bool:
        """False once the daemon has stopped or died."""
        return self._words[EPOCH] == self._epoch != 0 and not self._life[0] & OWNER_DIED

    def is_beating(self) -> bool:
        return time.monotonic() + self.clock_offset - self._times[HEARTBEAT] < _SILENCE_SECONDS

    def has_peers(self) -> bool:
        return self._words[table.HAS_PEERS] != 0

    def touch(self, blocks: Iterable[int]) -> None:
        now = time.monotonic() + self.clock_offset
        # A loop that runs in C: runs have thousands of blocks.
        deque(map(self._touches.__setitem__, blocks, repeat(now)), 0)

    def export(self) -> "ctypes.Array[ctypes.c_ubyte]":
        """A new exporter of the arena, which lives exactly as long as the buffers made from it."""
        return self._exporter.from_buffer(self._map)

    def prefault(self, stop: threading.Event) -> None:
        """Map every page ahead of its first use, which would otherwise be several times slower."""
        for start in range(0, len(self.arena) if self._is_direct else 0, _POPULATE_STEP):
            length = min(_POPULATE_STEP, len(self.arena) - start)
            if stop.is_set() or populate(self._map, start, length, write=False):
                return
