"""Testing the folder, and mending what can be mended."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import trio

from kvcached.backends.ssd.engine import NO_ROOM
from kvcached.backends.ssd.held import HeldFolder


class Prober:
    def __init__(self, held: HeldFolder) -> None:
        self._held = held
        self._thread = trio.CapacityLimiter(1)
        self._refused_bytes = 0
        """The size of the last file that found no room, which a page might have."""
        self._is_probed = True
        """Until then the refusal stands: a write that ends later may have taken the last room."""
        self._reads: dict[object, Sequence[bytes]] = {}
        self._reads_at_last_probe: dict[object, Sequence[bytes]] = {}
        self.stubborn: dict[bytes, None] = {}
        """Files that the disk would not remove. Probes try again, so their names are not free."""

    @contextlib.contextmanager
    def watching(self, reads: Sequence[bytes]) -> Iterator[None]:
        self._reads[key := object()] = reads
        try:
            yield
        finally:
            del self._reads[key]

    def note_write(self, file_bytes: int, error: int) -> None:
        if error in NO_ROOM:
            self._refused_bytes, self._is_probed = file_bytes, False
        elif not error and self._is_probed and file_bytes >= self._refused_bytes:
            self._refused_bytes = 0

    async def probe(self, *, is_direct: bool) -> bool:
        """As `SsdStorage.probe`."""
        held, stubborn = self._held, list(self.stubborn)
        earlier, self._reads_at_last_probe = self._reads_at_last_probe, dict(self._reads)
        slow = [name for key in earlier if key in self._reads for name in earlier[key]]
        removed: list[bytes] = []
        refused_bytes, self._is_probed = self._refused_bytes, True

        def examine() -> bool:
            if not held.is_in_place():
                held.start_anew()
                return False
            for name in slow:
                held.release_pipe(name)
            removed.extend(filter(held.remove, stubborn))
            held.try_a_page(os.O_DIRECT if is_direct else 0)
            held.require_room(refused_bytes)
            return True

        try:
            is_intact = await trio.to_thread.run_sync(
                examine, abandon_on_cancel=True, limiter=self._thread
            )
        finally:
            for name in removed:
                self.stubborn.pop(name, None)
        if self._is_probed:
            self._refused_bytes = 0
        return is_intact
