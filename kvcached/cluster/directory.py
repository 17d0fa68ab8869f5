"""What the other nodes hold, within a fixed amount of memory. Synchronous, with no I/O."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from kvcached.address import Scope
from kvcached.block import Tier
from kvcached.cluster.kinds import of_any_salt, of_any_scope
from kvcached.cluster.records import Records
from kvcached.core.scopes import UnsaltedScopes
from kvcached.wire.directory import BUCKETS, RECORD_BYTES, Cursor, Kind, Update, unpack_record

log = logging.getLogger(__name__)

# What Python and malloc add to the records themselves; bench/directory.py checks the sum.
_BUCKET_OVERHEAD_BYTES = 56
_KIND_OVERHEAD_BYTES = 400
_NUMBER_OVERHEAD_BYTES = 80
_FRAGMENTATION = 1.15

_TIME_STEP_NS = 1 << 14
_CHANGES_PER_STEP = 256
_KINDS_PER_STEP = 64
_BUCKETS_PER_TRIM = 64
_TIERS = {tier.value: tier for tier in (Tier.GPU, Tier.RAM, Tier.SSD)}
# Shared by the listings of all the peers that have not answered, and never written.
_NO_RECORDS = Records()


class Entry(NamedTuple):
    """A block that another node holds."""

    kind: Kind
    tier: Tier
    first_put_ns: int


class Listing:
    """The copy of one node's listing."""

    def __init__(self) -> None:
        self.cursor = Cursor()
        self.records = _NO_RECORDS
        self.kinds: dict[int, Kind] = {}
        self.next_trim = 0
        self.latest_ns = 0
        """No block that the node has listed since it started was first put later, by its clock."""

    def find(self, fingerprint: bytes, layer: int) -> list[Entry]:
        """The entries that cover this layer: at most one with bytes, and one on a GPU."""
        entries = []
        for record in self.records.find(fingerprint):
            number, tier, first_put_ns = unpack_record(record)
            kind = self.kinds.get(number)
            if kind and tier in _TIERS and kind.layer <= layer < kind.layer + kind.layers:
                entries.append(Entry(kind, _TIERS[tier], first_put_ns))
        return entries

    def fields_of(self, fingerprint: bytes, entry: Entry) -> bytes:
        """What follows the fingerprint in the record from which `find` made this entry."""
        for record in self.records.find(fingerprint):
            number, *rest = unpack_record(record)
            if entry == (self.kinds.get(number), *rest):
                return record[len(fingerprint) :]
        raise KeyError(entry)


@attrs.define
class _SharedKind:
    kind: Kind
    uses: int = 0


class Directory:
    """Listings that share a budget. Past it, the largest loses its least recently changed entries.

    A chain is put at one time, so it is forgotten at about one time rather than left with holes.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.forgotten = 0
        self._listings: set[Listing] = set()
        self._kind_bytes = 0
        self._kinds: dict[Kind, _SharedKind] = {}
        self._has_warned = False
        self.unsalted = UnsaltedScopes()

    def __len__(self) -> int:
        return sum(len(listing.records) for listing in self._listings)

    @property
    def used_bytes(self) -> int:
        counts = [len(listing.records) for listing in self._listings]
        buckets = sum(min(count, BUCKETS) for count in counts)
        records = int(sum(counts) * RECORD_BYTES * _FRAGMENTATION)
        return records + buckets * _BUCKET_OVERHEAD_BYTES + self._kind_bytes

    def scopes(self, model: str) -> Iterator[Scope]:
        """The scopes in which some other node holds blocks of `model`."""
        packed = {kind.packed_scope for kind in self._kinds if kind.model == model}
        return map(Scope.unpack, packed - {b""})

    def apply(self, listing: Listing, update: Update) -> Iterator[None]:
        """Bring `listing` up to the update's cursor, in steps of about a millisecond.

        Stopping half-way is safe: the cursor moves last, and a change can be applied twice.
        """
        if update.cursor.epoch != listing.cursor.epoch:
            self.drop(listing)
        if listing not in self._listings:
            listing.records = Records()
            self._listings.add(listing)
        for count, (number, kind) in enumerate(update.kinds, 1):
            self._define(listing, number, kind)
            if not count % _KINDS_PER_STEP:
                yield
        changes, step = update.changes, _CHANGES_PER_STEP * RECORD_BYTES
        for first in range(0, len(changes), step):
            for start in range(first, min(first + step, len(changes)), RECORD_BYTES):
                listing.records.apply(changes[start : start + RECORD_BYTES])
            yield
        for index, bucket in enumerate(update.page, update.cursor.bucket - len(update.page)):
            listing.records.replace(index, bucket)
        listing.cursor = update.cursor
        latest_ns = _latest_first_put_ns(b"".join([changes, *update.page]))
        listing.latest_ns = max(listing.latest_ns, latest_ns)
        while self.used_bytes > self.budget_bytes:
            self._trim(max(self._listings, key=lambda each: each.records.used_bytes))
            yield

    def drop(self, listing: Listing) -> None:
        """Empty a listing. Its next poll starts from nothing."""
        for number in list(listing.kinds):
            self._define(listing, number, None)
        listing.cursor, listing.records, listing.latest_ns = Cursor(), _NO_RECORDS, 0
        self._listings.discard(listing)

    def _define(self, listing: Listing, number: int, kind: Kind | None) -> None:
        if earlier := listing.kinds.pop(number, None):
            self._count_kind(earlier, -1)
        if kind is None:
            return
        # Kinds are never trimmed, so they get a quarter of the budget, and grow vaguer as it fills.
        if self._has_room(kind, self.budget_bytes // 16):
            listing.kinds[number] = self._count_kind(kind, 1)
        elif self._has_room(vague := of_any_salt(kind), self.budget_bytes // 8) or self._has_room(
            vague := of_any_scope(kind), self.budget_bytes // 4
        ):
            listing.kinds[number] = self._count_kind(vague, 1)
        else:
            self.forgotten += 1
            if not self._has_warned:
                self._has_warned = True
                log.warning("some of the peers' blocks are unknown: raise cluster.directory_mib")

    def _has_room(self, kind: Kind, limit_bytes: int) -> bool:
        if kind in self._kinds:
            return self._kind_bytes + _NUMBER_OVERHEAD_BYTES <= self.budget_bytes // 4
        return self._kind_bytes + _NUMBER_OVERHEAD_BYTES + _cost(kind) <= limit_bytes

    def _count_kind(self, kind: Kind, change: int) -> Kind:
        """Returns the one copy of `kind` that all listings share."""
        shared = self._kinds.setdefault(kind, _SharedKind(kind))
        was_used = shared.uses > 0
        shared.uses += change
        self._kind_bytes += change * _NUMBER_OVERHEAD_BYTES
        if was_used != (shared.uses > 0):
            self._kind_bytes += change * _cost(kind)
            if kind.packed_scope:
                self.unsalted.count(Scope.unpack(kind.packed_scope), change)
        if not shared.uses:
            del self._kinds[kind]
        return shared.kind

    def _trim(self, listing: Listing) -> None:
        records, first = listing.records, listing.next_trim
        before = len(records)
        for index in range(first, first + _BUCKETS_PER_TRIM):
            bucket = records.buckets[index]
            oldest = len(bucket) // RECORD_BYTES // 32 + 1
            records.replace(index, bucket[oldest * RECORD_BYTES :])
        listing.next_trim = (first + _BUCKETS_PER_TRIM) % BUCKETS
        self.forgotten += before - len(records)


def _cost(kind: Kind) -> int:
    return _KIND_OVERHEAD_BYTES + len(kind.model) + len(kind.packed_scope)


def _latest_first_put_ns(records: bytes) -> int:
    """Rounded up. The time is the top of a record's second word, so the largest word has it."""
    words = np.frombuffer(records, "<u8")[1::2]
    if not len(words):
        return 0
    start = int(words.argmax()) * RECORD_BYTES
    return unpack_record(records[start : start + RECORD_BYTES])[2] + _TIME_STEP_NS
