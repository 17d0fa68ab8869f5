"""Overwriting what cleared and expired blocks left in the arena's file."""

import trio

from kvcached.core.memory.arena import Arena

# A step takes a fraction of the pause, so requests keep most of the event loop.
_PAGES_PER_STEP = 256
_PAUSE_SECONDS = 0.001
_SECONDS_BETWEEN_PASSES = 1.0


class Wiper:
    """A pass zeroes all free pages that were ever used: evictions and slides leave copies too.

    Make it after recovery. `is_reused` says that an earlier daemon has used the pages.
    """

    def __init__(self, arena: Arena, *, is_reused: bool) -> None:
        self._arena = arena
        self._residue = arena.track_residue(is_reused=is_reused)
        self._wanted = trio.Event()

    def request(self) -> None:
        self._wanted.set()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        # Open views and unfinished puts keep their slots, so another pass follows each one's end.
        leased: set[int] = set()
        while True:
            if not leased:
                await self._wanted.wait()
            unowned = self._arena.unowned_slots()
            if self._wanted.is_set():
                self._wanted, leased = trio.Event(), unowned
                await self._wipe()
            elif not leased <= unowned:
                leased &= unowned
                await self._wipe()
            await trio.sleep(_SECONDS_BETWEEN_PASSES)

    async def _wipe(self) -> None:
        page = 0
        while page < self._residue.pages:
            page = self._residue.wipe_next(page, _PAGES_PER_STEP)
            await trio.sleep(_PAUSE_SECONDS)
