"""Runs of blocks as offsets into the arena, for callers that copy the bytes themselves.

Not public. Nothing here runs Python or makes an object for each block.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from time import monotonic

from kvcached.client import reading
from kvcached.client.client import Client
from kvcached.client.session import Session
from kvcached.wire import local

_LONG_COPY_BYTES = 8 << 20

Copy = Callable[[int, Sequence[int], Sequence[int]], int]
"""Takes some blocks' first position in the run, their offsets and their sizes, and copies them out.

It returns how many leading ones it could use.
"""


def session_of(client: Client) -> Session:
    """The client's session with a live daemon, or `Unavailable`."""
    return client._link.session()


def read(
    session: Session,
    digests: list[bytes],
    sizes: range,
    step: int,
    copy: Copy,
    run: list[int],
    wanted: Callable[[], bool],
) -> None:
    """Pass the leading blocks of these `sizes` to `copy`, and append their numbers to `run`.

    Only what `run` counts was copied whole: `copy` may have been given more.
    """
    started = monotonic()
    missing, is_in_ram = 0, True
    while len(run) < len(digests) and not missing and wanted():
        if is_in_ram:
            is_in_ram = _read_unpinned(session, digests, sizes, step, copy, run)
        elif not _read_pinned(session, digests, sizes, copy, run):
            missing = len(digests) - len(run)
    reading.report(session, local.GET, run, missing, 0, monotonic() - started)


def _read_unpinned(
    session: Session, digests: list[bytes], sizes: range, step: int, copy: Copy, run: list[int]
) -> bool:
    """Copy up to `step` blocks with no round trip, then check that they stayed in place."""
    mapping = session.mapping
    table = mapping.direct_table and mapping.direct_table.native
    # A silent daemon takes no expired block out of its table.
    if not (table and mapping.is_beating()):
        return False
    batch = digests[len(run) : len(run) + step]
    blocks, generations, offsets, found = table.sized_places(batch, sizes[0], sizes[-1])
    if not blocks:
        return False
    if len(blocks) < step and sum(found) >= _LONG_COPY_BYTES:
        _start_fetching(session, digests[len(run) + len(blocks) :][: len(blocks)])
    mapping.touch(blocks)
    usable = copy(len(run), offsets, found)
    intact = min(usable, table.unchanged(blocks, generations))
    if not mapping.is_current():
        raise session.lost()
    run += blocks[:intact]
    return intact == step


def _start_fetching(session: Session, digests: list[bytes]) -> None:
    """The blocks after those in RAM come from a lower tier while those are being copied."""
    if digests:
        session.outbox.add(local.Prefetch(digests[: local.MAX_BATCH], 0))
        session.post(session.timeout)


def _read_pinned(
    session: Session, digests: list[bytes], sizes: range, copy: Copy, run: list[int]
) -> bool:
    """Copy as many blocks as the daemon pins at once. Returns whether more may follow."""
    lock = session.hold()
    pinned = reading.pin(session, digests, len(run), 0, True, past_misses=False, lasting=True)
    if not pinned.ticket:
        return False
    try:
        blocks, offsets, found = zip(*pinned.places, strict=True)
        if count := len(list(takewhile(sizes.__contains__, found))):
            count = copy(len(run), offsets[:count], found[:count])
            run += blocks[:count]
        return count == len(found) and not pinned.is_late
    finally:
        session.outbox.add(local.Release(pinned.ticket))
        del lock
