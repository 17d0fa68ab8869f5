"""Tells a `Type=notify` service manager how the daemon is doing. Without one, does nothing."""

import logging
import os
import socket

import trio

log = logging.getLogger(__name__)


def notify_ready() -> None:
    _notify(b"READY=1")


def notify_progress(seconds: float, status: str = "") -> None:
    """Ask for `seconds` from now to finish the start or the stop, and say what it is doing."""
    _notify(f"STATUS={status}\nEXTEND_TIMEOUT_USEC={int(seconds * 1e6)}".encode())


def notify_stopping() -> None:
    _notify(b"STOPPING=1")


async def feed_watchdog(*, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
    """Runs on the event loop, so a daemon whose loop hangs is restarted."""
    task_status.started()
    microseconds, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if (
        microseconds.isdecimal()
        and int(microseconds)
        and os.environ.get("WATCHDOG_PID", pid) == pid
    ):
        while True:
            _notify(b"WATCHDOG=1")
            await trio.sleep(int(microseconds) / 1e6 / 3)


def _notify(state: bytes) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(1)
            manager.sendto(state, f"\0{address[1:]}" if address.startswith("@") else address)
    except OSError as error:
        log.warning("cannot notify the service manager at %s: %s", address, error)
