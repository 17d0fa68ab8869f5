"""Buffers that lie in the arena itself."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Sequence

from kvcached.client.arguments import Buffer
from kvcached.client.copying import checksums
from kvcached.client.session import Lock, Session
from kvcached.errors import InvalidRequest
from kvcached.libc import address_of
from kvcached.wire import local


def lend(session: Session, lock: Lock, ticket: int) -> memoryview:
    """The arena, as a view whose ticket ends when the last buffer made from it goes."""
    exporter = session.mapping.export()
    weakref.finalize(exporter, _release, session, lock, ticket).atexit = False
    return memoryview(exporter).cast("B")


def _release(session: Session, lock: Lock, ticket: int) -> None:
    # `lock` is an argument only so that it lives until now.
    session.outbox.add(local.Release(ticket))


def take_back(views: Sequence[memoryview | None]) -> None:
    """End the views that were handed out, so that a leftover loop variable pins nothing."""
    # torch.frombuffer keeps a view's object but not its buffer, so releasing the view would leave
    # the tensor on unpinned memory. With torch around, a view ends when its last reference does.
    if "torch" not in sys.modules:
        _end_views(views)


def _end_views(views: Sequence[memoryview | None]) -> None:
    for view in views:
        if view is not None:
            with contextlib.suppress(BufferError):
                view.release()


class Slots:
    """Reserved room as offsets. It is given up by `release`, or when this object goes."""

    offsets: list[int]
    """For each leading block that got room, where to write it, or `HELD`."""

    def __init__(
        self, session: Session, request: local.Reserve, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """`meanwhile` runs while the daemon finds the room. If it raises, the session ends."""
        lock = session.hold()
        reserved = session.call(request, local.Reserved, meanwhile=meanwhile)
        self.session = session
        self.ticket = reserved.ticket
        self.offsets = reserved.offsets
        self.sizes = request.sizes
        self.release = weakref.finalize(self, _release, session, lock, reserved.ticket)
        self.release.atexit = False

    def commit(self) -> int:
        """Checksum the blocks, make them visible, and return how many leading ones are held."""
        try:
            sums = checksums(self.session.mapping.arena, self.offsets, self.sizes)
            return self.session.call(local.Commit(self.ticket, sums), local.Done).count
        finally:
            self.release()


class Reservation:
    """Room in the arena for the leading blocks of a put."""

    buffers: list[memoryview | None]
    """For each block that got room, the bytes to fill, or None if it is held already."""

    def __init__(self, session: Session, request: local.Reserve) -> None:
        slots = Slots(session, request)
        self._slots: Slots | None = slots
        self._exporter: Callable[[], Buffer | None] = lambda: None
        self._lent: list[weakref.ref[memoryview]] = []
        self.buffers = []
        self._lend(slots)
        self._collections = _count_collections()

    def commit(self) -> int:
        """Make the blocks visible and return how many leading ones are now held.

        Every write to the buffers, a device's too, must have ended. While an array, a tensor or a
        view made from one lives, this raises `InvalidRequest` and the reservation stays open.
        """
        if (slots := self._slots) is None:
            raise InvalidRequest("this reservation has ended")
        if not self._recall():
            self._lend(slots)
            raise InvalidRequest(
                "an array, tensor or memoryview made from this reservation's buffers still lives, "
                "and could change a stored block: delete it, then commit again"
            )
        self._slots = None
        return slots.commit()

    def close(self) -> None:
        """Give up the room, unless it was committed."""
        take_back(self.buffers)
        self.buffers.clear()
        self._slots = None

    def _lend(self, slots: Slots) -> None:
        """Fill `buffers`, from an exporter that lives as long as anything made from them."""
        if (exporter := self._exporter()) is None:
            exporter = slots.session.mapping.export()
            # The room stays reserved for as long as it can be written to.
            weakref.finalize(exporter, lambda _: None, slots).atexit = False
            self._exporter = weakref.ref(exporter)
        arena = memoryview(exporter).cast("B")
        self.buffers[:] = [
            None if offset == local.HELD else arena[offset : offset + size]
            for offset, size in zip(slots.offsets, slots.sizes, strict=False)
        ]
        self._lent += [weakref.ref(view) for view in self.buffers if view is not None]

    def _recall(self) -> bool:
        """End the buffers, and return whether that leaves no way to write to the room."""
        self.buffers.clear()
        if not self._end_lent_views():
            gc.collect()  # What is left may be garbage in a cycle.
            return self._end_lent_views()
        return True

    def _end_lent_views(self) -> bool:
        # Those that the caller still names, as a loop's variable does.
        views = [view for lent in self._lent if (view := lent()) is not None]
        if views and _backs_a_tensor(views, self._collections):
            return False
        _end_views(views)
        return self._exporter() is None


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def _backs_a_tensor(views: list[memoryview], collections: int) -> bool:
    """Whether `torch.frombuffer` was given one of `views`, and its memory is still in use.

    torch holds no export, so the only sign is the tensor itself. If the collector has not run
    since the views were made, that is among the few youngest objects.
    """
    if (torch := sys.modules.get("torch")) is None:
        return False
    objects = gc.get_objects(0)
    if _count_collections() != collections:
        objects = gc.get_objects()
    spans = []
    for view in views:
        with contextlib.suppress(ValueError):  # It has ended already.
            spans.append((address_of(view), address_of(view) + len(view)))
    kinds = (torch.Tensor, torch.UntypedStorage)
    for each in [each for each in objects if issubclass(type(each), kinds)]:
        with contextlib.suppress(RuntimeError):  # Some kinds of tensor have no memory.
            storage = each.untyped_storage() if isinstance(each, torch.Tensor) else each
            first, size = storage.data_ptr(), storage.nbytes()
            if any(start <= first < first + size <= end for start, end in spans):
                return True
    return False
