"""The shared table's memory, and the daemon's signs of life in it."""

import contextlib
import ctypes
import mmap
import os
import secrets
import threading
from collections.abc import Callable, Iterator

import trio

from kvcached.libc import address_of, libc, memory_file
from kvcached.wire import table
from kvcached.wire.table import Layout

_MUTEX_BYTES = 64
_PTHREAD_PROCESS_SHARED = _PTHREAD_MUTEX_ROBUST = 1


class SharedTable:
    """The memory file that holds the catalog, which clients map."""

    def __init__(self, layout: Layout) -> None:
        self.fd = memory_file("kvcached-table", layout.total_bytes)
        self.memory = memoryview(mmap.mmap(self.fd, layout.total_bytes))
        self._header = layout.header(self.memory)

    def close(self) -> None:
        os.close(self.fd)

    async def run(
        self,
        safe_until: Callable[[], float],
        heartbeat_seconds: float,
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Show clients that the daemon lives, until cancelled.

        The heartbeat reveals a frozen daemon. A killed one shows at once, through `_death_notice`.
        It also lapses at `safe_until()`, from when the table may list an expired block.
        """
        words, times = self._header.cast("Q"), self._header.cast("d")

        def beat() -> None:
            times[table.HEARTBEAT] = min(trio.current_time(), safe_until() - table.SILENCE_SECONDS)

        with self._death_notice() as word:
            words[table.LIFE_WORD] = word
            beat()
            words[table.EPOCH] = secrets.randbits(62) + 1
            task_status.started()
            try:
                while True:
                    await trio.sleep(heartbeat_seconds)
                    beat()
            finally:
                words[table.EPOCH] = 0

    @contextlib.contextmanager
    def _death_notice(self) -> Iterator[int]:
        """Hold a robust mutex, whose owner word the kernel marks when this thread dies.

        Clients read that word instead of making a system call. Yields its index, or 0.
        """
        mutex = ctypes.c_void_p(address_of(self._header) + table.LIFE_MUTEX_OFFSET)
        attributes = (ctypes.c_uint64 * 2)()
        if (
            libc.pthread_mutexattr_init(attributes)
            or libc.pthread_mutexattr_setpshared(attributes, _PTHREAD_PROCESS_SHARED)
            or libc.pthread_mutexattr_setrobust(attributes, _PTHREAD_MUTEX_ROBUST)
            or libc.pthread_mutex_init(mutex, attributes)
            or libc.pthread_mutex_lock(mutex)
        ):
            yield 0
            return
        try:
            # glibc keeps that word first and musl second: it is the first to name this thread.
            words, first = self._header.cast("I"), table.LIFE_MUTEX_OFFSET // 4
            indexes = range(first, first + _MUTEX_BYTES // 4)
            yield next((i for i in indexes if words[i] == threading.get_native_id()), 0)
        finally:
            libc.pthread_mutex_unlock(mutex)
