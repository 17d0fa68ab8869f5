"""Puts requests back together from the matches, gets and puts that the daemon hears of."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from zlib import crc32

from kvcached.abc.policy import Blocks, Use
from kvcached.core.learned.history import History
from kvcached.core.learned.segment import Past, Segment
from kvcached.core.steps import Steps

MAX_OPEN_REQUESTS = 256
_MAX_SEGMENTS_PER_REQUEST = 64
_NO_PAST = Past(0, 0.0, 0, 0, 0, 0, 0, None)


class Request(Steps):
    """One engine request, as far as it has been heard."""

    def __init__(self, number: int, use: Use, block_tokens: int, scope: int) -> None:
        super().__init__(use)
        self.number = number
        self.block_tokens = block_tokens
        self.scope = scope
        self.origin = 0
        self.parts: list[tuple[Segment, Past | None]] = []
        """Its segments, head first, each with its past before this request; None if it is new."""
        self.blocks = 0
        self.known_blocks = 0
        self.previous: Past | None = None
        """The past of its last known block."""


class Assembler:
    """Decides which request each report belongs to, and moves the blocks into its segments."""

    def __init__(self, blocks: Blocks, history: History, on_begin: Callable[[float], None]) -> None:
        self._on_begin = on_begin
        self._count = 0
        self._blocks = blocks
        self._history = history
        self._open: OrderedDict[int, Request] = OrderedDict()

    def chains(self, run: Sequence[int]) -> Iterator[Sequence[int]]:
        """`run`, split wherever a block does not follow its predecessor."""
        parents = list(map(self._blocks.parent, run[1:]))
        start = 0
        if parents != list(run[:-1]):
            for end, parent in enumerate(parents, 1):
                if parent != run[end - 1]:
                    yield run[start:end]
                    start = end
        yield run[start:]

    def hear(self, use: Use, run: Sequence[int], missing: int, now: float) -> Request | None:
        """The request that the chain `run` begins or extends; None if it tells nothing new."""
        history, row_of = self._history, self._history.row_of
        known = len(run)
        while known and not row_of[run[known - 1]]:
            known -= 1
        anchor = self._blocks.parent(run[0])
        request: Request | None = None
        reused: list[tuple[Segment, int]] = []
        for segment, count in history.ancestry(run[known - 1] if known else anchor):
            user = self._open.get(segment.past.request)
            if user is not None:
                is_latest = user.number == self._count
                is_inside = not reused and known == len(run)
                if is_inside and user.is_repeated_by(use, run[-1], missing, is_latest=is_latest):
                    user.use = use
                    return None
                if segment.blocks[count - 1] == user.tip and user.is_continued_by(use, anchor):
                    request = user
                    break
            reused.append((segment, count))
        if any(not row_of[block] for block in run[:known]):
            known, reused, request = 0, [], None
        request = request or self._begin(use, run[-1], now)
        request.use, request.missing, request.tip = use, missing, run[-1]
        for segment, count in reversed(reused):
            self._add_known(request, segment.past, *history.cut(segment, count))
        if known < len(run):
            self._add_put(request, array("i", run[known:]))
        return request

    def segments_left(self, number: int) -> list[Segment]:
        """Those that a recent request still has."""
        request = self._open.get(number)
        return [segment for segment, _ in request.parts if segment.blocks] if request else []

    def _begin(self, use: Use, block: int, now: float) -> Request:
        self._count += 1
        self._on_begin(now)
        scope = self._blocks.scope(block)
        request = Request(self._count, use, scope.block_size, crc32(scope.root))
        self._open[request.number] = request
        if len(self._open) > MAX_OPEN_REQUESTS:
            self._open.popitem(last=False)
        return request

    def _add_put(self, request: Request, run: "array[int]") -> None:
        """Add blocks that have no segment: first the ghosts that have come back, then the new."""
        history = self._history
        fingerprints, start = self._blocks.fingerprints(run), 0
        while start < len(run):
            segment, count = history.recognise(fingerprints, start)
            if segment is None or segment.past.request == request.number:
                self._add_new(request, fingerprints[start:], run[start:])
                return
            history.cut(segment, count)
            end = start + count
            self._add_known(request, segment.past, fingerprints[start:end], run[start:end])
            start = end

    def _add_known(
        self, request: Request, past: Past, fingerprints: "array[int]", run: "array[int]"
    ) -> None:
        last, last_past = self._last_part(request)
        crowded = len(request.parts) >= _MAX_SEGMENTS_PER_REQUEST
        if last is None or not (crowded or (last_past is not None and _alike(last_past, past))):
            last = self._add_part(request, run[-1], past)
        self._history.append(last, fingerprints, run)
        request.blocks += len(run)
        request.known_blocks += len(run)
        request.previous = past
        if past.forks > 1 and run[-1]:
            request.origin = crc32(self._blocks.address(run[-1]).digest)

    def _add_new(self, request: Request, fingerprints: "array[int]", run: "array[int]") -> None:
        """The last block gets a segment of its own: it often holds what the next turn rewrites."""
        history = self._history
        tail, past = self._last_part(request)
        if tail is not None and past is None:
            request.parts.pop()
            old_fingerprints, old_run = history.remove(tail)
            fingerprints, run = old_fingerprints + fingerprints, old_run + run
            request.blocks -= len(old_run)
        if len(run) > 1:
            body, past = self._last_part(request)
            if body is None or past is not None:
                body = self._add_part(request, run[-1], None)
            history.append(body, fingerprints[:-1], run[:-1])
            request.blocks += len(run) - 1
        history.append(self._add_part(request, run[-1], None), fingerprints[-1:], run[-1:])
        request.blocks += 1

    def _last_part(self, request: Request) -> tuple[Segment | None, Past | None]:
        """The request's last segment, unless later requests have taken all of it."""
        if request.parts and request.parts[-1][0].blocks:
            return request.parts[-1]
        return None, None

    def _add_part(self, request: Request, block: int, past: Past | None) -> Segment:
        size = self._blocks.size(block or request.tip)
        segment = self._history.create(request.blocks, size, _NO_PAST)
        request.parts.append((segment, past))
        return segment


def _alike(one: Past, other: Past) -> bool:
    return (
        one.request == other.request
        and one.uses.bit_length() == other.uses.bit_length()
        and one.forks.bit_length() == other.forks.bit_length()
    )
