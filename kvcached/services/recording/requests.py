"""From reports of matches, gets and puts to the lines of a trace."""

import secrets
import time
from collections import deque
from collections.abc import Sequence

from blake3 import blake3

from kvcached.abc import Use
from kvcached.address import Scope
from kvcached.core.catalog import Catalog
from kvcached.core.steps import Steps
from kvcached.wire.table import STORED
from kvcached.wire.trace import TraceRequest, format_request

# A request is written once nothing has been heard of it for this long...
_SETTLED_SECONDS = 2.0
# ...or this long, if it still has blocks to compute and put.
_PREFILL_SECONDS = 30.0
_LONGEST_REQUEST_SECONDS = 300.0
_MAX_OPEN_REQUESTS = 8192
_MAX_OPEN_BLOCKS = 1 << 20
# Every JSON reader keeps integers of this many bits exact.
_ID_BITS = 53


class _Request(Steps):
    def __init__(self, use: Use, now: float, scope: Scope, block_bytes: int) -> None:
        super().__init__(use)
        self.began = self.heard = now
        self.block_tokens = scope.block_size
        self.tenant = scope.fields.get("tenant") or None
        self.block_bytes = block_bytes
        self.ids: list[int] = []
        self.asked_blocks = 0

    def is_over(self, now: float) -> bool:
        patience = _SETTLED_SECONDS if len(self.ids) >= self.asked_blocks else _PREFILL_SECONDS
        return now >= min(self.heard + patience, self.began + _LONGEST_REQUEST_SECONDS)


class Requests:
    """Joins reports into requests, and turns those that are over into lines, in their order."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._arrived: set[int] = set()
        # Without a secret, whoever has the trace could test guesses at a prompt.
        self._secret = secrets.token_bytes(32)
        self._open: deque[_Request] = deque()
        self._open_blocks = 0
        self._latest_user: dict[int, _Request] = {}
        self._ending_in: dict[int, dict[_Request, None]] = {}

    def notice_change(self, block: int, before: int, after: int) -> None:
        if after & STORED and not before & STORED:
            self._arrived.add(block)

    def hear(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        # A block that this put has only just stored cannot lead back to an earlier request.
        new, self._arrived = self._arrived if use == Use.PUT else set(), set()
        if not run:
            return
        catalog, last = self._catalog, self._id(run[-1])
        user = None if run[-1] in new else self._latest_user.get(last)
        if user and user.is_repeated_by(use, last, missing, is_latest=user is self._open[-1]):
            user.use, user.heard = use, now
            return
        parent = self._id(catalog.parents[run[0]]) if catalog.parents[run[0]] else 0
        request, ids = None, []
        for block in catalog.lineage(run[-1]):
            block_id = self._id(block)
            waiting = () if block in new else self._ending_in.get(block_id, ())
            if request := next((r for r in waiting if r.is_continued_by(use, parent)), None):
                self._unlist_tip(request)
                break
            ids.append(block_id)
        if request is None:
            request = _Request(use, now, catalog.scope(run[-1]), catalog.sizes[run[-1]])
            self._open.append(request)
        request.ids += reversed(ids)
        request.use, request.tip, request.missing, request.heard = use, last, missing, now
        request.asked_blocks = max(request.asked_blocks, len(request.ids) + missing)
        self._open_blocks += len(ids)
        self._latest_user.update(dict.fromkeys(ids, request))
        self._ending_in.setdefault(last, {})[request] = None

    @property
    def is_crowded(self) -> bool:
        return len(self._open) > _MAX_OPEN_REQUESTS or self._open_blocks > _MAX_OPEN_BLOCKS

    def take_line(self, now: float, *, force: bool = False) -> bytes | None:
        """The oldest request, if it is over."""
        if not self._open or not (force or self._open[0].is_over(now)):
            return None
        request = self._open.popleft()
        self._open_blocks -= len(request.ids)
        self._unlist_tip(request)
        for block_id in request.ids:
            if self._latest_user.get(block_id) is request:
                del self._latest_user[block_id]
        began_ms = round(1000 * (time.time() - (now - request.began)))
        tokens = request.block_tokens
        return format_request(
            TraceRequest(
                [*request.ids],
                began_ms,
                len(request.ids) * tokens,
                tokens,
                request.block_bytes,
                tenant=request.tenant,
            )
        )

    def _id(self, block: int) -> int:
        keyed = blake3(self._catalog.address(block).pack(), key=self._secret).digest(8)
        return int.from_bytes(keyed) >> (64 - _ID_BITS)

    def _unlist_tip(self, request: _Request) -> None:
        del self._ending_in[request.tip][request]
        if not self._ending_in[request.tip]:
            del self._ending_in[request.tip]
