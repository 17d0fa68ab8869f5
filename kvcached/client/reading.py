"""Reads: through the shared table where that settles them, and through the daemon where not."""

from collections.abc import Sequence
from time import monotonic

from kvcached.client.arguments import batches
from kvcached.client.copying import copy_out
from kvcached.client.leases import lend
from kvcached.client.session import Session
from kvcached.client.table import Stop
from kvcached.errors import InvalidRequest
from kvcached.wire import local

# The daemon answers with a miss this far into the client's timeout, so a slow disk or peer is not
# mistaken for a dead daemon.
_DEADLINE_SHARE = 0.8
_END, _MISS, _UNSURE = Stop


def match(session: Session, digests: list[bytes], layer: int) -> int:
    mapping = session.mapping
    run: list[int] = []
    stop = mapping.table.match(digests, layer, run) if mapping.table else _UNSURE
    if stop is _UNSURE or (stop is _MISS and mapping.has_peers()):
        for batch in batches(digests, len(run)):
            blocks = session.call(local.Match(batch, layer), local.Numbers).values
            run += blocks
            if len(blocks) < len(batch):
                break
    report(session, local.MATCH, run, len(digests) - len(run), layer, 0.0)
    return len(run)


def read(
    session: Session,
    digests: list[bytes],
    layer: int,
    whole: bool,
    out: list[bytes | None] | Sequence[memoryview],
    past_misses: bool,
) -> int:
    """Fill `out` as `TableReader.read` does, and return how many blocks were found."""
    started, mapping = monotonic(), session.mapping
    table = mapping.direct_table
    run: list[int] = []
    position, may_ask = 0, True
    while position < len(digests):
        stop = _UNSURE
        if table:
            found = len(run)
            stop = table.read(digests, position, layer, whole, out, run)
            if not mapping.is_current():
                raise session.lost()
            if stop is _END:
                break
            position += len(run) - found
        if may_ask and (stop is _UNSURE or mapping.has_peers()):
            position, is_late = _read_pinned(
                session, digests, position, layer, whole, out, past_misses, run
            )
            may_ask = not is_late
        else:
            position += 1
        if len(run) < position and not past_misses:
            break
    report(session, local.GET, run, len(digests) - len(run), layer, monotonic() - started)
    return len(run)


def view(
    session: Session, digests: list[bytes], layer: int, whole: bool, views: list[memoryview]
) -> None:
    """Append to `views` the leading blocks, each pinned while a buffer made from it lives."""
    run: list[int] = []
    started, is_over = monotonic(), False
    while len(run) < len(digests) and not is_over:
        lock = session.hold()
        pinned = pin(session, digests, len(run), layer, whole, past_misses=False, lasting=True)
        is_over = pinned.is_late or not pinned.ticket
        if pinned.ticket:
            arena = lend(session, lock, pinned.ticket).toreadonly()
            for block, offset, size in pinned.places:
                if not size:
                    is_over = True
                    break
                views.append(arena[offset : offset + size])
                run.append(block)
    report(session, local.GET, run, len(digests) - len(run), layer, monotonic() - started)


def _read_pinned(
    session: Session,
    digests: list[bytes],
    position: int,
    layer: int,
    whole: bool,
    out: list[bytes | None] | Sequence[memoryview],
    past_misses: bool,
    run: list[int],
) -> tuple[int, bool]:
    """Read one piece. Returns the position after it, and whether the daemon ran out of time."""
    lock = session.hold()
    pinned = pin(session, digests, position, layer, whole, past_misses=past_misses, lasting=False)
    try:
        arena = session.mapping.arena
        offsets, targets = [], []
        for block, offset, size in pinned.places:
            target = out[position]
            position += 1
            if not size:
                if past_misses:
                    continue
                break
            if not isinstance(target, memoryview):
                out[position - 1] = arena[offset : offset + size].tobytes()  # type: ignore[index]
            elif len(target) == size:
                offsets.append(offset)
                targets.append(target)
            else:
                raise InvalidRequest(
                    f"buffer {position - 1} has {len(target)} bytes, but the stored "
                    f"{'block' if whole else 'layer'} has {size}"
                )
            run.append(block)
        copy_out(arena, offsets, targets)
    finally:
        if pinned.ticket:
            session.outbox.add(local.Release(pinned.ticket))
        del lock
    return position, pinned.is_late


def pin(
    session: Session,
    digests: list[bytes],
    start: int,
    layer: int,
    whole: bool,
    *,
    past_misses: bool,
    lasting: bool,
) -> local.Pinned:
    batch, seconds = next(batches(digests, start)), session.timeout * _DEADLINE_SHARE
    return session.call(local.Pin(batch, layer, whole, past_misses, lasting, seconds), local.Pinned)


def report(
    session: Session, use: int, run: list[int], missing: int, layer: int, seconds: float
) -> None:
    session.mapping.touch(run)
    session.report((use, run, missing, layer, seconds))
