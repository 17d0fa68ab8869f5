"""This node's listing, as its followers read it. Synchronous, with no state for any follower."""

import logging
import secrets
from itertools import accumulate, takewhile

import attrs

from kvcached.cluster.kinds import of_any_salt, of_any_scope
from kvcached.cluster.records import Records
from kvcached.tuning import USUAL, Tuning
from kvcached.wire.directory import (
    BUCKETS,
    GONE,
    KEY_BYTES,
    MAX_KINDS,
    RECORD_BYTES,
    Cursor,
    Kind,
    Poll,
    Update,
    bucket_of,
    fingerprint,
    pack_record,
    unpack_record,
)

log = logging.getLogger(__name__)

MAX_SALTED_KINDS = 1 << 10
"""With this many kinds, a further salt is listed as "any salt"."""
MAX_SCOPED_KINDS = 1 << 13
"""With this many, a further scope is listed by its model, type and block size alone."""
_KINDS_PER_UPDATE = 1 << 10
_SCOPE_BYTES_PER_UPDATE = 1 << 15
_PAGE_BYTES = 1 << 18


@attrs.define
class _KindUse:
    number: int
    blocks: int = 0


class Publisher:
    def __init__(self, cluster: str, node_id: str, tuning: Tuning = USUAL) -> None:
        self.cluster = cluster
        self.node_id = node_id
        self.epoch = secrets.randbits(63) + 1
        self.complete = False
        """Set once `preload` has seen every block. Snapshots wait for that."""
        self.unlisted = 0
        """Blocks that were left out because even the vaguest kinds were used up."""
        self._records = Records()
        self._vague_numbers: set[int] = set()
        self._log = bytearray()
        self._log_changes = tuning.logged_changes
        self._update_bytes = tuning.changes_per_update * RECORD_BYTES
        self._log_start = 0
        self._kinds: dict[Kind, _KindUse] = {}
        self._free_numbers: list[int] = []
        # By number: the version that last defined or withdrew it, oldest first.
        self._definitions: dict[int, tuple[int, Kind | None]] = {}
        self._kinds_version = 0

    def __len__(self) -> int:
        return len(self._records)

    def preload(self, digest: bytes, kind: Kind, tier: int, first_put_ns: int) -> None:
        """List a block that is not news: followers get it with their snapshot."""
        self._set(digest, kind, tier, first_put_ns)

    def note(self, digest: bytes, kind: Kind, tier: int, first_put_ns: int) -> None:
        """List a block's nearest tier, or `GONE`. Repeating what is listed sends nothing."""
        self._log += self._set(digest, kind, tier, first_put_ns)
        if len(self._log) >= 2 * self._log_changes * RECORD_BYTES:
            del self._log[: self._log_changes * RECORD_BYTES]
            self._log_start += self._log_changes

    def has_news(self, poll: Poll) -> bool:
        epoch, kinds, changes, bucket = poll.cursor
        current = (epoch, kinds, changes) == (self.epoch, self._kinds_version, self._log_end)
        return not current or (self.complete and bucket < poll.buckets.stop)

    def update(self, poll: Poll) -> Update:
        """What comes after the poll's cursor, as far as one message holds it."""
        if poll.cluster != self.cluster:
            return Update(self.cluster, self.node_id, Cursor())
        epoch, kinds_version, position, bucket = poll.cursor
        if epoch != self.epoch:
            kinds_version = 0
        if epoch != self.epoch or not self._log_start <= position <= self._log_end:
            position, bucket = self._log_end, 0
        kinds_version, kinds = self._kinds_after(kinds_version)
        start = (position - self._log_start) * RECORD_BYTES
        changes = bytes(self._log[start : start + self._update_bytes])
        position += len(changes) // RECORD_BYTES
        bucket = max(bucket, poll.buckets.start)
        # A page shows the present, so no change that is older may arrive after it.
        page_is_due = self.complete and position == self._log_end
        page = self._page(range(bucket, poll.buckets.stop)) if page_is_due else []
        cursor = Cursor(self.epoch, kinds_version, position, bucket + len(page))
        more = self.has_news(attrs.evolve(poll, cursor=cursor))
        changes = _within(poll.buckets, changes)
        return Update(self.cluster, self.node_id, cursor, more, kinds, changes, page)

    @property
    def _log_end(self) -> int:
        return self._log_start + len(self._log) // RECORD_BYTES

    def _set(self, digest: bytes, kind: Kind, tier: int, first_put_ns: int) -> bytes:
        """Returns the record if it changed anything, else b""."""
        exact, kind = kind, self._listed_kind(digest, kind)
        use = self._kinds.get(kind)
        if use is None:
            if tier == GONE:
                return b""
            if len(self._kinds) == MAX_KINDS:
                self._leave_out(kind)
                return b""
            number = self._free_numbers.pop() if self._free_numbers else len(self._kinds)
            use = self._kinds[kind] = _KindUse(number)
            self._define(number, kind)
        if kind != exact:
            self._vague_numbers.add(use.number)
        record = pack_record(digest, use.number, tier, first_put_ns)
        earlier = self._records.apply(record)
        use.blocks += (record[KEY_BYTES] != GONE) - bool(earlier)
        if not use.blocks:
            del self._kinds[kind]
            self._free_numbers.append(use.number)
            self._vague_numbers.discard(use.number)
            self._define(use.number, None)
        return b"" if earlier == record or (tier == GONE and not earlier) else record

    def _listed_kind(self, digest: bytes, kind: Kind) -> Kind:
        """The kind under which a block is listed already, or else the most exact that has room."""
        if self._vague_numbers and (records := self._records.find(fingerprint(digest))):
            numbers = {unpack_record(record)[0] for record in records}
            for vague in (of_any_salt(kind), of_any_scope(kind)):
                if (use := self._kinds.get(vague)) and use.number in numbers:
                    return vague
        if kind in self._kinds or len(self._kinds) < MAX_SALTED_KINDS:
            return kind
        if (vague := of_any_salt(kind)) in self._kinds or len(self._kinds) < MAX_SCOPED_KINDS:
            return vague
        return of_any_scope(kind)

    def _leave_out(self, kind: Kind) -> None:
        if not self.unlisted:
            log.warning(
                "peers are not told of some blocks of %.200r, because this node lists %d kinds "
                "of block (models, layer ranges and sizes): clear the models that are not in use",
                kind.model,
                MAX_KINDS,
            )
        self.unlisted += 1

    def _define(self, number: int, kind: Kind | None) -> None:
        self._kinds_version += 1
        self._definitions.pop(number, None)
        self._definitions[number] = self._kinds_version, kind

    def _kinds_after(self, version: int) -> tuple[int, list[tuple[int, Kind | None]]]:
        newest_first = takewhile(
            lambda item: item[1][0] > version, reversed(self._definitions.items())
        )
        batch = list(newest_first)[: -_KINDS_PER_UPDATE - 1 : -1]
        sizes = accumulate(len(kind.packed_scope) if kind else 0 for _, (_, kind) in batch)
        del batch[sum(size <= _SCOPE_BYTES_PER_UPDATE for size in sizes) :]
        reached = batch[-1][1][0] if batch else self._kinds_version
        return reached, [(number, kind) for number, (_, kind) in batch]

    def _page(self, indexes: range) -> list[bytes]:
        page, room = [], _PAGE_BYTES
        for index in indexes:
            page.append(self._records.buckets[index][-_PAGE_BYTES:])
            room -= len(page[-1])
            if room <= 0:
                break
        return page


def _within(buckets: range, changes: bytes) -> bytes:
    if len(buckets) == BUCKETS:
        return changes
    records = (changes[at : at + RECORD_BYTES] for at in range(0, len(changes), RECORD_BYTES))
    return b"".join(record for record in records if bucket_of(record) in buckets)
