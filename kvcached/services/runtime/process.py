"""What the daemon asks of the process that it runs in."""

import contextlib
import errno
import fcntl
import gc
import logging
import os
import resource
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import trio

from kvcached.errors import StartupError, UnwritableFolder
from kvcached.services.runtime.systemd import notify_progress, notify_stopping

logger = logging.getLogger(__name__)

# The Helm chart has the same figures.
START_SECONDS, START_SECONDS_PER_GIB = 600.0, 2.0
STOP_SECONDS, STOP_SECONDS_PER_GIB = 10.0, 0.2
_MAX_DESCRIPTORS = 65536


class MonotonicClock(trio.abc.Clock):
    """trio's clock without its random offset, so that times in shared memory mean one thing."""

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return time.monotonic()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - time.monotonic()


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For start-up, which makes objects without cycles that the collector would walk many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def start_seconds(ram_bytes: int) -> float:
    """How long a start may take: it fills or verifies all of RAM."""
    return START_SECONDS + START_SECONDS_PER_GIB * ram_bytes / 2**30


def stop_seconds(ram_bytes: int) -> float:
    """How long a stop may take: it unmaps or frees every page."""
    return STOP_SECONDS + STOP_SECONDS_PER_GIB * ram_bytes / 2**30


async def cancel_on_signal(
    scope: trio.CancelScope,
    seconds: float,
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """The process exits `seconds` after the signal, if it is still there."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        async for number in signals:
            if not scope.cancel_called:
                logger.info("stopping on %s", signal.Signals(number).name)
                notify_stopping()
                notify_progress(seconds + STOP_SECONDS)
                # Cancellation cannot end a call that is stuck in the kernel.
                watchdog = threading.Timer(seconds, _give_up, [seconds])
                watchdog.daemon = True
                watchdog.start()
                scope.cancel()


def _give_up(seconds: float) -> None:
    logger.error("still not stopped after %.0f s, probably for a stalled disk: exiting", seconds)
    os._exit(1)


@contextlib.contextmanager
def own_folders(folders: Mapping[str, Path]) -> Iterator[None]:
    """Create the folders, which are named by their settings, and keep other daemons out."""
    with contextlib.ExitStack() as locks:
        owned = set()
        for key, folder in folders.items():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                _try_writing(folder)
                if folder.resolve() not in owned:
                    owned.add(folder.resolve())
                    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                    locks.callback(os.close, fd)
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(
                    f"another daemon is using {folder}: stop it, or change {key}"
                ) from None
            except OSError as error:
                raise UnwritableFolder(
                    f"cannot write to {folder} ({error.strerror}): "
                    f"set {key} to a folder that this user can write to"
                ) from None
        yield


def _try_writing(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk can still be read.
            raise
