"""Puts: reserve, copy and checksum in the caller's thread, commit."""

import operator
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest

from kvcached.address import Scope
from kvcached.block import check_shape
from kvcached.client.arguments import checked_digest, checked_layer
from kvcached.client.connection import expected
from kvcached.client.copying import copy_in
from kvcached.client.room import MAX_BLOCK_BYTES
from kvcached.client.session import Session
from kvcached.client.table import Stop
from kvcached.errors import InvalidRequest
from kvcached.libc import current_numa_node
from kvcached.wire import local

# The daemon's work for such a piece holds its event loop for a millisecond or two.
_MAX_PIECE_BLOCKS = 256
# A piece costs the daemon much the same whatever its size, so a long put has large ones.
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES, _PIECES_PER_PUT = 16 << 20, 64 << 20, 4


def checked_request(
    scope: Scope,
    digests: list[bytes],
    sizes: Sequence[int],
    layer: int,
    layers: int,
    parent: bytes | None,
) -> local.Reserve:
    """A whole put as one request, which may still be too long to send."""
    if not isinstance(scope, Scope):
        raise InvalidRequest(f"scope must be a kvcached.Scope, not {type(scope).__name__}")
    if len(sizes) != len(digests):
        raise InvalidRequest(f"{len(digests)} digests came with {len(sizes)} sizes")
    layer, layers = checked_layer(layer), checked_layer(layers, "layers")
    sizes = list(map(operator.index, sizes))
    for size in set(sizes):
        check_shape(layer, layers, size)
    parent = None if parent is None else checked_digest(parent)
    return local.Reserve(scope.pack(), digests, sizes, layer, layers, parent)


def own_node(session: Session) -> int | None:
    """The NUMA node of the calling thread, if the daemon has a choice."""
    return current_numa_node() if session.welcome.numa_nodes > 1 else None


def put(session: Session, whole: local.Reserve, blocks: Sequence[memoryview]) -> int:
    whole.node = own_node(session)
    if len(blocks) != 1 or (size := whole.sizes[0]) > MAX_BLOCK_BYTES or not session.may_hold_room:
        return _put_in_pieces(session, whole, blocks)
    began_at, room, lock = time.monotonic(), session.room, session.hold()
    if not (slot := room.take(size, began_at)):
        held = _put_in_pieces(session, whole, blocks)
        if room.wants_more:
            room.add(size, *session.exchange([local.HoldRoom(size, whole.node)]))
        return held
    ticket, offset = slot
    try:
        (checksum,) = copy_in(session.mapping.arena, [offset], blocks)
        requests: list[local.Message] = [local.PutInRoom(ticket, whole, checksum, began_at)]
        if room.wants_more:
            requests.append(local.HoldRoom(size, whole.node))
        done, *granted = session.exchange(requests)
    except BaseException:
        session.outbox.add(local.Release(ticket))
        raise
    finally:
        del lock
    if granted:
        room.add(size, *granted)
    return expected(done, local.Done).count


def _put_in_pieces(session: Session, whole: local.Reserve, blocks: Sequence[memoryview]) -> int:
    piece_bytes = min(max(_MIN_PIECE_BYTES, sum(whole.sizes) // _PIECES_PER_PUT), _MAX_PIECE_BYTES)
    # Reserved room cannot be spilled, so two pieces leave most of the arena to the evictor.
    spans = list(_spans(whole.sizes, min(piece_bytes, session.welcome.arena_bytes // 16)))
    if not spans:
        return 0
    lock = session.hold()
    pipeline = _Pipeline(session, whole, blocks)
    try:
        held = pipeline.run(spans)
    finally:
        pipeline.close()
        del lock
    if len(spans) > 1 and (table := session.mapping.table):
        # The first pieces may have been evicted while the last were copied.
        run: list[int] = []
        if table.match(whole.digests[:held], whole.layer, run) is Stop.MISS:
            return len(run)
    return held


class _Pipeline:
    """While one piece is copied, the daemon commits the one before and reserves the one after."""

    def __init__(
        self, session: Session, whole: local.Reserve, blocks: Sequence[memoryview]
    ) -> None:
        self._session = session
        self._whole = whole
        self._blocks = blocks
        self._open_tickets: list[int] = []
        self._copied: local.Commit | None = None

    def run(self, spans: list[slice]) -> int:
        """Returns how many leading blocks are held."""
        reserved = self._session.call(self._request(spans[0], 0), local.Reserved)
        self._open_tickets.append(reserved.ticket)
        held = 0
        for span, following in zip_longest(spans, spans[1:]):
            requests: list[local.Message] = []
            if commit := self._copied:
                requests.append(commit)
            goes_on = following and len(reserved.offsets) == span.stop - span.start
            if goes_on:
                requests.append(self._request(following, reserved.ticket))
            replies = self._copy_during(requests, reserved, span)
            if commit:
                held += expected(replies[0], local.Done).count
                if held < span.start:
                    return held
            if not goes_on:
                break
            if isinstance(replies[-1], local.Failed):
                self._commit_last()  # The pieces before a refused one are stored.
            reserved = expected(replies[-1], local.Reserved)
        return held + self._commit_last()

    def close(self) -> None:
        for ticket in self._open_tickets:
            self._session.outbox.add(local.Release(ticket))

    def _request(self, span: slice, follows: int) -> local.Reserve:
        whole = self._whole
        parent = whole.digests[span.start - 1] if span.start else whole.parent
        digests, sizes = whole.digests[span], whole.sizes[span]
        return local.Reserve(
            whole.scope, digests, sizes, whole.layer, whole.layers, parent, follows, node=whole.node
        )

    def _copy_during(
        self, requests: list[local.Message], reserved: local.Reserved, span: slice
    ) -> list[local.Message]:
        def copy() -> None:
            checksums = copy_in(self._session.mapping.arena, reserved.offsets, self._blocks[span])
            self._copied = local.Commit(reserved.ticket, checksums)

        if not requests:
            copy()
            return []
        replies = self._session.exchange(requests, copy)
        self._open_tickets = [reserved.ticket]
        if isinstance(replies[-1], local.Reserved):
            self._open_tickets.append(replies[-1].ticket)
        return replies

    def _commit_last(self) -> int:
        assert self._copied
        self._open_tickets.clear()
        return self._session.call(self._copied, local.Done).count


def _spans(sizes: Sequence[int], max_bytes: int) -> Iterator[slice]:
    start = 0
    while start < len(sizes):
        totals = list(accumulate(sizes[start : start + _MAX_PIECE_BLOCKS]))
        count = max(1, bisect_right(totals, max_bytes))
        yield slice(start, start + count)
        start += count
