"""Traces of conversations, whose later turns may list only their new blocks, as AIPerf's do."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvcached.errors import FormatError
from kvcached.wire.trace import TraceRequest

log = logging.getLogger(__name__)

MAX_JOINED_BLOCKS = 1 << 28
"""A session's prompts grow with the square of its turns, so the file's size does not bound them."""


class Turn(NamedTuple):
    line: TraceRequest
    is_continuation: bool = False
    """Whether its blocks follow those of its session's previous prompt."""


def in_order_of_arrival(lines: Iterable[TraceRequest]) -> Iterator[Turn]:
    """The lines that have blocks. From the first session on they are sorted by time.

    Such files list one session after the other, although the sessions overlap.
    """
    rest = iter(lines)
    latest_ms = None
    for line in rest:
        if line.session_id is not None:
            timed = _with_times([line, *rest], latest_ms)
            turns = _as_turns([each for each in timed if each.hash_ids])
            yield from sorted(turns, key=lambda turn: turn.line.timestamp_ms or 0)
        elif line.hash_ids:
            latest_ms = latest_ms if line.timestamp_ms is None else line.timestamp_ms
            yield Turn(line)


def _with_times(lines: list[TraceRequest], latest_ms: float | None) -> Iterator[TraceRequest]:
    if latest_ms is None:
        latest_ms = next((e.timestamp_ms for e in lines if e.timestamp_ms is not None), 0.0)
    previous_ms: dict[str, float] = {}
    for line in lines:
        earlier_ms = previous_ms.get(line.session_id or "")
        if line.timestamp_ms is not None:
            time_ms = max(line.timestamp_ms, earlier_ms or 0)
            latest_ms = max(latest_ms, time_ms)
        else:
            time_ms = (latest_ms if earlier_ms is None else earlier_ms) + (line.delay_ms or 0)
        if line.session_id:
            previous_ms[line.session_id] = time_ms
        yield line._replace(timestamp_ms=time_ms)


def _as_turns(lines: list[TraceRequest]) -> list[Turn]:
    """A later turn that begins as its session did is a whole prompt, and any other is new blocks.

    Where most are whole, the others are taken for whole too: a sub-agent's prompt looks like that.
    """
    first_ids: dict[str, int | str] = {}
    turns, whole = [], 0
    for line in lines:
        first_id = first_ids.get(line.session_id or "")
        if line.session_id and first_id is None:
            first_ids[line.session_id] = line.hash_ids[0]
        whole += first_id == line.hash_ids[0]
        turns.append(Turn(line, first_id not in (None, line.hash_ids[0])))
    partial = sum(turn.is_continuation for turn in turns)
    if whole and partial:
        log.warning(
            "of the trace's later turns, %d repeat their session's first hash id and %d do not: "
            "the latter are read as %s",
            whole,
            partial,
            "whole prompts too" if whole > partial else "only the turn's new blocks",
        )
    if whole > partial:
        return [Turn(line) for line in lines]
    _check_size(turns)
    return turns


def _check_size(turns: list[Turn]) -> None:
    lengths: Counter[str | None] = Counter()
    total = 0
    for line, is_continuation in turns:
        history = lengths[line.session_id] if is_continuation else 0
        lengths[line.session_id] = history + len(line.hash_ids)
        total += history
    if total > MAX_JOINED_BLOCKS:
        raise FormatError(
            f"its sessions' turns repeat {total:,} blocks of history, past the limit of "
            f'{MAX_JOINED_BLOCKS:,}: use a part of it, or remove "session_id" from whole prompts'
        )
