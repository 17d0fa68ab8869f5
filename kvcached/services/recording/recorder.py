"""Writing the trace's file, off the event loop and within its cap."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import trio

from kvcached.abc import Use
from kvcached.core.store import Store
from kvcached.errors import StartupError
from kvcached.services.recording.requests import Requests
from kvcached.services.runtime.private import tighten

logger = logging.getLogger(__name__)

_WRITE_PERIOD_SECONDS = 0.25
_MAX_UNWRITTEN_BYTES = 16 << 20
_LAST_WRITE_SECONDS = 2.0


class Recorder:
    """Appends to the file until it is full. Trouble stops the recording and nothing else."""

    def __init__(self, store: Store, path: Path, max_bytes: int) -> None:
        self._store = store
        self._path = path
        self._requests = Requests(store.catalog)
        self._unwritten = bytearray()
        self._thread = trio.CapacityLimiter(1)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._room = max_bytes - _append(path, b"")
            tighten(path)
        except OSError as error:
            raise StartupError(
                f"cannot write kv.trace_path {path}: {error.strerror}; choose another file"
            ) from None
        store.listeners.append(self._requests.notice_change)
        store.use_listeners.append(self._hear)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        try:
            while self._is_recording:
                await trio.sleep(_WRITE_PERIOD_SECONDS)
                while self._close_request():
                    await trio.lowlevel.checkpoint()
                await self._write()
        finally:
            while self._close_request(force=True):
                pass
            with trio.move_on_after(_LAST_WRITE_SECONDS, shield=True):
                await self._write()

    @property
    def _is_recording(self) -> bool:
        return self._hear in self._store.use_listeners

    def _hear(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        self._requests.hear(use, run, missing, now)
        while self._requests.is_crowded and self._close_request(force=True):
            pass

    def _close_request(self, *, force: bool = False) -> bool:
        line = self._is_recording and self._requests.take_line(trio.current_time(), force=force)
        if not line:
            return False
        if len(line) > self._room:
            self._stop("it has reached kv.trace_max_mib")
        elif len(self._unwritten) > _MAX_UNWRITTEN_BYTES:
            self._stop("its disk cannot keep up")
        else:
            self._room -= len(line)
            self._unwritten += line
        return True

    async def _write(self) -> None:
        if not self._unwritten:
            return
        content, self._unwritten = bytes(self._unwritten), bytearray()
        try:
            # A shutdown waits for lines that are on their way, but not for a hung disk.
            with trio.CancelScope(shield=True, relative_deadline=_LAST_WRITE_SECONDS):
                await trio.to_thread.run_sync(
                    _append, self._path, content, limiter=self._thread, abandon_on_cancel=True
                )
        except OSError as error:
            self._unwritten.clear()
            self._stop(str(error))

    def _stop(self, cause: str) -> None:
        if self._is_recording:
            self._store.listeners.remove(self._requests.notice_change)
            self._store.use_listeners.remove(self._hear)
            logger.warning("no longer recording to %s: %s", self._path, cause)


def _append(path: Path, content: bytes) -> int:
    """Add whole lines or nothing, and return the file's size before."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
    descriptor = os.open(path, flags, 0o600)
    try:
        size, rest = os.fstat(descriptor).st_size, memoryview(content)
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            if len(rest) < len(content):
                os.ftruncate(descriptor, size)
            raise
        return size
    finally:
        os.close(descriptor)
