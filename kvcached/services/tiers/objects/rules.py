"""Which of the bucket's blocks may be served and kept: marks, ages, and what a pack counts for."""

from collections.abc import Callable

import attrs

from kvcached.address import Address, Scope
from kvcached.core.marks import ClearMarks
from kvcached.services.tiers.objects.index import Index, Pack, Place

MAX_PACKS = 1 << 17
MAX_INDEXED_BLOCKS = 1 << 22
_SLACK_PARTS = 16
_MAX_SKEW_NS = 86400 * 10**9


@attrs.frozen
class Rules:
    cap_bytes: int
    _ttl_seconds: float
    own_marks: ClearMarks
    _shared_marks: ClearMarks
    wall_ns: Callable[[], int]

    @property
    def slack_bytes(self) -> int:
        """The part of the cap that is kept free, and that a node may fill between two surveys."""
        return self.cap_bytes // _SLACK_PARTS

    @property
    def plausible_ns(self) -> int:
        """The latest stamp to take from the bucket: all later stamps here would follow it."""
        return self.own_marks.plausible_ns or self.wall_ns() + _MAX_SKEW_NS

    @property
    def expired_ns(self) -> int:
        """Packs that were written by then have had their time."""
        return self.wall_ns() - int(self._ttl_seconds * 1e9) if self._ttl_seconds else -1

    def weight(self, size: int, blocks: int) -> int:
        """What a pack counts for against the cap, which so bounds every node's index too."""
        cap = self.cap_bytes
        return max(size, cap // MAX_PACKS, blocks * cap // MAX_INDEXED_BLOCKS)

    def refuses(self, scope: Scope, first_put_ns: int) -> bool:
        own, shared = self.own_marks, self._shared_marks
        return own.refuses(scope, first_put_ns) or shared.refuses(scope, first_put_ns)

    def condemns(self, pack: Pack) -> bool:
        """An object cannot be changed, so it goes with its first block that must."""
        return pack.written_ns <= self.expired_ns or self.refuses(pack.scope, pack.oldest_ns)

    def finder(self, index: Index) -> Callable[[Address], Place | None]:
        """A lookup of what may be served, good until the caller next awaits."""
        verdicts: dict[Pack, bool] = {}

        def find(address: Address) -> Place | None:
            if not (place := index.find(address)):
                return None
            if (is_fit := verdicts.get(pack := place.pack)) is None:
                is_fit = verdicts[pack] = self.is_fit(pack)
            return place if is_fit else None

        return find

    def is_fit(self, pack: Pack) -> bool:
        return not self.condemns(pack) and pack.latest_ns <= self.plausible_ns
