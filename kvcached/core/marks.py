"""What `clear` and the age limit have ruled out, by the time at which blocks were first put."""

from collections import deque
from collections.abc import Iterable

from kvcached.address import Scope
from kvcached.block import UNKNOWN_SCOPE
from kvcached.errors import InvalidRequest
from kvcached.wire.selector import EVERYTHING, Selector, selectors_of

MAX_MARKS = 65536
_MAX_CACHED_SCOPES = 4096
_MAX_RECENT_CLEARS = 256
_NEVER = -(1 << 63) - 1


class ClearMarks:
    """Blocks first put at or before their mark are refused, wherever they come from."""

    def __init__(self) -> None:
        self.marks: dict[Selector, int] = {}
        """Unix nanoseconds. Only `add` changes it."""
        self.expired_ns: int | None = None
        """With an age limit, a mark on every block that moves with the clock and is not saved."""
        self.plausible_ns: int | None = None
        """With an age limit, the latest time to take from a peer. Any later ages all blocks."""
        self.latest_ns = 0
        """The latest time that was stamped or observed."""
        self._fields: set[str] = set()
        self._mark_by_root: dict[bytes, int] = {}

    @property
    def is_empty(self) -> bool:
        """Whether no block at all is refused."""
        return not self.marks and self.expired_ns is None

    def refuses(self, scope: Scope, first_put_ns: int) -> bool:
        if self.expired_ns is not None and (
            first_put_ns <= self.expired_ns or scope == UNKNOWN_SCOPE
        ):
            return True
        return bool(self.marks) and first_put_ns <= self._mark_of(scope)

    def stamp(self, wall_ns: int) -> int:
        """A time later than every mark and block so far, even if the clock was set back."""
        self.latest_ns = max(wall_ns, self.latest_ns + 1)
        return self.latest_ns

    def observe(self, stamp_ns: int) -> None:
        """Take note of a block from disk or a peer, so that the next mark covers it."""
        self.latest_ns = max(self.latest_ns, stamp_ns)

    def add(self, selector: Selector, mark_ns: int) -> None:
        """Raises `InvalidRequest` at the limit: forgetting a mark would let its blocks return."""
        if selector == EVERYTHING:
            self.marks = {each: old for each, old in self.marks.items() if old > mark_ns}
        elif selector not in self.marks and len(self.marks) >= MAX_MARKS:
            raise InvalidRequest(
                f"{MAX_MARKS} models, salts and tenants have been cleared one by one, which is the "
                "limit: clear the whole node to start the count again"
            )
        self.marks[selector] = max(mark_ns, self.marks.get(selector, mark_ns))
        if selector.field:
            self._fields.add(selector.field)
        self._mark_by_root.clear()
        self.observe(mark_ns)

    def _mark_of(self, scope: Scope) -> int:
        known = self._mark_by_root
        if (mark_ns := known.get(scope.root)) is None:
            if len(known) == _MAX_CACHED_SCOPES:
                known.clear()
            covering = self.marks if scope == UNKNOWN_SCOPE else selectors_of(scope, self._fields)
            mark_ns = known[scope.root] = max(self.marks.get(each, _NEVER) for each in covering)
        return mark_ns


class RecentClears:
    """When marks were set, for a put of which the daemon hears only at its end."""

    def __init__(self) -> None:
        self._clears: deque[tuple[float, int]] = deque(maxlen=_MAX_RECENT_CLEARS)

    def note(self, now: float, marks_ns: Iterable[int]) -> None:
        self._clears.extend((now, mark_ns) for mark_ns in marks_ns)

    def stamp_at(self, began_at: float, earliest_ns: int, latest_ns: int) -> int:
        """A stamp between the two given, which the marks set since `began_at` cover."""
        for set_at, mark_ns in reversed(self._clears):
            if set_at < began_at:
                return latest_ns
            if mark_ns >= earliest_ns:
                latest_ns = min(latest_ns, mark_ns)
        return earliest_ns if len(self._clears) == _MAX_RECENT_CLEARS else latest_ns
