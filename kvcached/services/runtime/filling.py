"""Getting the RAM tier's memory, while the daemon answers probes and signals."""

import logging
import threading

import trio

from kvcached.abc import RamStorage
from kvcached.services.runtime.layers import Service
from kvcached.services.runtime.process import start_seconds
from kvcached.services.runtime.systemd import notify_progress

logger = logging.getLogger(__name__)

REPORT_SECONDS = 5.0
# So little takes too short a time for anyone to wait on it.
_AT_ONCE_BYTES = 64 << 20


class _Abandoned(Exception):
    """Ends the plugin's work when the daemon stops."""


async def fill(ram: RamStorage, meanwhile: Service | None = None) -> None:
    """Prefault `ram` off the event loop, and report the progress. Raises `StartupError`."""
    size = len(ram.buffer)
    if size <= _AT_ONCE_BYTES:
        return ram.prefault(lambda _: None)
    done: list[int] = []
    is_abandoned, began = threading.Event(), trio.current_time()

    def advance(length: int) -> None:
        if is_abandoned.is_set():
            raise _Abandoned
        done.append(length)

    async def report() -> None:
        reported = None
        try:
            while True:
                text = f"filling RAM: {(filled := sum(done)) >> 20} of {size >> 20} MiB"
                logger.info("%s", text)
                # A fill that has stalled earns no more time.
                if filled != reported:
                    notify_progress(start_seconds(size), text)
                reported = filled
                await trio.sleep(REPORT_SECONDS)
        finally:
            is_abandoned.set()

    async with trio.open_nursery() as nursery:
        if meanwhile:
            await nursery.start(meanwhile)
        nursery.start_soon(report)
        try:
            await trio.to_thread.run_sync(ram.prefault, advance)
        except _Abandoned:
            await trio.sleep_forever()  # Only a cancellation ends `report`.
        nursery.cancel_scope.cancel()
    await trio.lowlevel.checkpoint()
    logger.info("filled %d MiB of RAM in %.1f s", size >> 20, trio.current_time() - began)
    notify_progress(start_seconds(size))
