"""The pipeline behind a save: reserve, copy, then checksum and commit on another thread."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import compress

from kvcached import Client, InvalidRequest
from kvcached.client.leases import Slots
from kvcached.client.runs import session_of
from kvcached.client.session import Session
from kvcached.client.writing import own_node
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.packing.packer import Packer
from kvcached.wire.local import HELD, MAX_BATCH, Reserve

# Batches that are copied and not yet committed. One more is being copied, and one being reserved.
MAX_UNCOMMITTED_BATCHES = 3
MAX_BATCH_BYTES = 256 << 20
# A shorter save is cut in four, so that its first checksums run beside its last copies.
_MIN_BATCH_BYTES = 16 << 20
# Reserved room cannot be evicted, so a batch is at most this share of the arena.
_ARENA_SHARES = 16


class Committer:
    """Checksums and commits the batches of one link's saves, in the order of their copies."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        """Held by the one save that is adding batches."""
        self.uncommitted: dict[bytes, Slots] = {}
        """Batches by their last digest, for the next one of their chain to follow."""
        self.unfit_sizes: set[int] = set()
        """The plain sizes whose last save had a block that did not pack."""
        self.saved_bytes = Counter(saved_kv_bytes=0, saved_stored_bytes=0)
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
    """One run of a chain on its way to the daemon. `whole` may be too long for one message.

    Room is reserved as if every block would pack. If one does not, that batch is given up, the
    remaining pages are checked, and the save goes on with their true sizes.
    """

    def __init__(
        self,
        link: Link,
        committer: Committer,
        whole: Reserve,
        pages: Sequence[int],
        packer: Packer,
        arena_of: Callable[[Session], Arena],
        intact: Callable[[], bool],
    ) -> None:
        self._link = link
        self._committer = committer
        self._whole = whole
        self._pages = pages
        self._packer = packer
        self._arena_of = arena_of
        self._sizes = [packer.size_to_save(whole.layers)] * len(whole.digests)
        self._are_sizes_checked = False
        self._unfit_batch: int | None = None
        self._intact = intact
        self._held = 0
        self._is_cut_short = False
        self._copy_error: BaseException | None = None
        self._last_job: Future[None] | None = None

    def start(self) -> Future[int]:
        """Returns once the pages are read, with the future number of leading blocks held."""
        with self._committer.turn:
            if self._whole.digests and self._intact():
                self._link.call(self._copy_all, None)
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

    def _copy_all(self, client: Client) -> None:
        session, size = session_of(client), self._packer.plain_bytes
        if self._sizes[0] < size and size in self._committer.unfit_sizes:
            self._check_sizes(0)
        self._copy_batches(session, 0)
        if (start := self._unfit_batch) is not None:
            self._unfit_batch = None
            self._check_sizes(start)
            self._copy_batches(session, start)

    def _check_sizes(self, start: int) -> None:
        pages, size = self._pages[start : len(self._sizes)], self._packer.plain_bytes
        unfit, self._are_sizes_checked = self._packer.unfit(pages), True
        choices = self._sizes[start], size
        self._sizes[start:] = map(choices.__getitem__, map(unfit.__contains__, pages))
        (self._committer.unfit_sizes.add if unfit else self._committer.unfit_sizes.discard)(size)

    def _copy_batches(self, session: Session, start: int) -> None:
        total, step = len(self._sizes), self._batch_blocks(session)
        was_busy = self._committer.is_busy
        slots = self._reserve(session, start, step)
        while not self._is_cut_short and self._unfit_batch is None:
            end = start + len(slots.offsets)
            if end == start + step < total:
                # The daemon finds room for the next batch during this one's copy.
                was_busy = True
                slots = self._reserve(session, end, step, (slots, start))
            else:
                self._hand_over(slots, start)
                if end == total or not was_busy or self._unfit_batch is not None:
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
            whole.scope, whole.digests[span], self._sizes[span], whole.layer, whole.layers, parent
        )
        # Another engine may have stored a block plain that this one would pack, or the reverse.
        request.any_size = len(self._packer.loadable_sizes) > 1
        request.node = own_node(session) if whole.node is None else whole.node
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
        offsets, sizes = list(compress(slots.offsets, is_new)), list(compress(slots.sizes, is_new))
        try:
            if self._packer.read(pages, self._arena_of(slots.session), offsets, sizes):
                if self._intact():
                    self._committer.uncommitted[last] = slots
                    self._last_job = self._committer.add(lambda: self._commit(slots, start, last))
                    return
            elif not self._are_sizes_checked:
                self._unfit_batch = start
                slots.release()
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
                self._held += (count := self._link.call(lambda _: slots.commit(), 0))
                sizes = list(compress(slots.sizes, map(HELD.__ne__, slots.offsets[:count])))
                kv_bytes = len(sizes) * self._packer.plain_bytes
                self._committer.saved_bytes.update(
                    saved_kv_bytes=kv_bytes, saved_stored_bytes=sum(sizes)
                )
        finally:
            self._committer.uncommitted.pop(last, None)
            if self._held < start + len(slots.offsets):
                self._is_cut_short = True
            slots.release()

    def _batch_blocks(self, session: Session) -> int:
        size, count = self._whole.sizes[0], len(self._whole.sizes)
        most = min(MAX_BATCH_BYTES, session.welcome.arena_bytes // _ARENA_SHARES) // size
        return max(1, min(MAX_BATCH, most, max(-(-count // 4), _MIN_BATCH_BYTES // size)))
