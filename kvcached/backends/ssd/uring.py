"""File operations through io_uring: the trio side of `native/src/files/`."""

from collections.abc import Sequence

import trio

from kvcached.abc import LeaseRun
from kvcached.accel import native
from kvcached.backends.ssd import ring_lock
from kvcached.backends.ssd.engine import MAX_READS, MAX_UNLINKS, MAX_WRITES, Outcome


def try_ring() -> None:
    """Raises `OSError` where io_uring is refused. It needs the native extension."""
    native.FileRing(-1, -1, (MAX_READS, MAX_WRITES, MAX_UNLINKS)).close()


class UringEngine:
    """It needs the native extension. Raises `OSError` where io_uring is refused."""

    def __init__(self, folder_fd: int) -> None:
        self._lock = ring_lock.take(folder_fd)
        try:
            self._ring = native.FileRing(
                folder_fd, self._lock, (MAX_READS, MAX_WRITES, MAX_UNLINKS)
            )
        except OSError:
            ring_lock.drop(self._lock)
            raise
        self._waiting: dict[int, trio.lowlevel.Task] = {}
        self._outcomes: dict[int, Outcome] = {}

    async def run(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._ring.fileno())
            for ticket, errors, checksums, opened in self._ring.collect():
                self._outcomes[ticket] = Outcome(errors, checksums, opened)
                trio.lowlevel.reschedule(self._waiting.pop(ticket))

    async def transfer(self, names: Sequence[bytes], flags: int, run: LeaseRun) -> Outcome:
        return await self._finish(self._ring.transfer(names, flags, run.metas, run.pages))

    async def unlink(self, names: Sequence[bytes]) -> list[int]:
        return (await self._finish(self._ring.unlink(names))).errors

    def close(self) -> None:
        if self._lock >= 0:
            self._ring.close()
            ring_lock.drop(self._lock)
            self._lock = -1

    async def _finish(self, ticket: int) -> Outcome:
        """Even if it is cancelled, it waits until the kernel has let go of the call's memory."""

        def abort(_: object) -> trio.lowlevel.Abort:
            self._ring.cancel(ticket)
            return trio.lowlevel.Abort.FAILED

        self._waiting[ticket] = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(abort)
        outcome = self._outcomes.pop(ticket)
        await trio.lowlevel.checkpoint_if_cancelled()
        return outcome
