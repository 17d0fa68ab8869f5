"""The pipeline behind a save: reserve, copy, then checksum and commit on another thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import compress

from kvcached import Client, InvalidRequest
from kvcached.client.leases import Slots
from kvcached.client.runs import session_of
from kvcached.client.session import Session
from kvcached.connectors._shared.link import Link
from kvcached.wire.local import HELD, MAX_BATCH, Reserve

# Batches that are copied and not yet committed. One more is being copied, and one being reserved.
MAX_UNCOMMITTED_BATCHES = 3
MAX_BATCH_BYTES = 256 << 20
# A shorter save is cut in four, so that its first checksums run beside its last copies.
_MIN_BATCH_BYTES = 16 << 20
# Reserved room cannot be evicted, so a batch is at most this share of the arena.
_ARENA_SHARES = 16

Copy = Callable[[Session, Sequence[int], Sequence[int]], None]
"""Fills the blocks at some offsets, the last argument, from as many pages."""


class Committer:
    """Checksums and commits the batches of one link's saves, in the order of their copies."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        """Held by the one save that is adding batches."""
        self.uncommitted: dict[bytes, Slots] = {}
        """Batches by their last digest, for the next one of their chain to follow."""
        self._thread = ThreadPoolExecutor(1, "kvcached-commit")
        self._jobs: deque[Future[None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs) and not self._jobs[-1].done()

    def add(self, job: Callable[[], None]) -> Future[None]:
        """Waits while the pipeline is full. Each job's call to the daemon has a timeout."""
        if len(self._jobs) >= MAX_UNCOMMITTED_BATCHES:
            wait([self._jobs.popleft()])
        self._jobs.append(self._thread.submit(job))
        return self._jobs[-1]

    def drain(self) -> None:
        wait(self._jobs)

    def close(self) -> None:
        with self.turn:
            self._thread.shutdown()


class Save:
    """One run of a chain on its way to the daemon. `whole` may be too long for one message."""

    def __init__(
        self,
        link: Link,
        committer: Committer,
        whole: Reserve,
        pages: Sequence[int],
        copy: Copy,
        intact: Callable[[], bool],
    ) -> None:
        self._link = link
        self._committer = committer
        self._whole = whole
        self._pages = pages
        self._copy = copy
        self._intact = intact
        self._held = 0
        self._is_cut_short = False
        self._copy_error: BaseException | None = None
        self._last_job: Future[None] | None = None

    def start(self) -> Future[int]:
        """Returns once the pages are read, with the future number of leading blocks held."""
        with self._committer.turn:
            if self._whole.digests and self._intact():
                self._link.call(self._copy_batches, None)
        if self._copy_error:
            error, self._copy_error = self._copy_error, None
            try:
                raise error
            finally:
                del error  # Or a cycle through its traceback would keep the arena mapped.
        held: Future[int] = Future()
        held.set_running_or_notify_cancel()
        last, self._last_job = self._last_job, None
        if last:
            last.add_done_callback(lambda job: self._resolve(held, job))
        else:
            held.set_result(0)
        return held

    def _resolve(self, held: Future[int], job: Future[None]) -> None:
        if error := job.exception():
            held.set_exception(error)
        else:
            held.set_result(self._held)

    def _copy_batches(self, client: Client) -> None:
        session, total = session_of(client), len(self._whole.digests)
        step, start = self._batch_blocks(session), 0
        was_busy = self._committer.is_busy
        slots = self._reserve(session, start, step)
        while not self._is_cut_short:
            end = start + len(slots.offsets)
            if end == start + step < total:
                # The daemon finds room for the next batch during this one's copy.
                was_busy = True
                slots = self._reserve(session, end, step, (slots, start))
            else:
                self._hand_over(slots, start)
                if end == total or not was_busy:
                    return
                # Our own uncommitted batches may be what left no room.
                self._committer.drain()
                was_busy = False
                slots = self._reserve(session, end, step)
            start = end

    def _reserve(
        self, session: Session, start: int, step: int, to_copy: tuple[Slots, int] | None = None
    ) -> Slots:
        whole, span = self._whole, slice(start, start + step)
        parent = whole.digests[start - 1] if start else whole.parent
        request = Reserve(
            whole.scope, whole.digests[span], whole.sizes[span], whole.layer, whole.layers, parent
        )
        earlier = to_copy[0] if to_copy else self._committer.uncommitted.get(parent or b"")
        if earlier and earlier.session is session:
            request.follows = earlier.ticket
        try:
            return Slots(session, request, to_copy and (lambda: self._hand_over(*to_copy)))
        except InvalidRequest:
            if not request.follows:
                raise
        request.follows = 0  # That batch was committed before the daemon read this request.
        return Slots(session, request)

    def _hand_over(self, slots: Slots, start: int) -> None:
        """Copy a batch and queue its commit. An error is kept for `start` to raise."""
        if not slots.offsets:
            return
        end = start + len(slots.offsets)
        is_new = list(map(HELD.__ne__, slots.offsets))
        pages, last = list(compress(self._pages[start:end], is_new)), self._whole.digests[end - 1]
        try:
            self._copy(slots.session, pages, list(compress(slots.offsets, is_new)))
            if self._intact():
                self._committer.uncommitted[last] = slots
                self._last_job = self._committer.add(lambda: self._commit(slots, start, last))
                return
        except Exception as error:
            self._copy_error = error
        self._committer.uncommitted.pop(last, None)
        self._is_cut_short = True
        slots.release()

    def _commit(self, slots: Slots, start: int, last: bytes) -> None:
        try:
            # After a gap, the rest of the chain would be useless.
            if self._held == start:
                self._held += self._link.call(lambda _: slots.commit(), 0)
        finally:
            self._committer.uncommitted.pop(last, None)
            if self._held < start + len(slots.offsets):
                self._is_cut_short = True
            slots.release()

    def _batch_blocks(self, session: Session) -> int:
        size, count = self._whole.sizes[0], len(self._whole.sizes)
        most = min(MAX_BATCH_BYTES, session.welcome.arena_bytes // _ARENA_SHARES) // size
        return max(1, min(MAX_BATCH, most, max(-(-count // 4), _MIN_BATCH_BYTES // size)))
