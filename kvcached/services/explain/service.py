"""Turns clients' reports of lookups into figures, records and the curve."""

from collections.abc import Callable, Sequence

import attrs
import trio

from kvcached.abc import Use
from kvcached.address import DIGEST_BYTES, Address, Scope
from kvcached.block import Tier, padded
from kvcached.config import Config
from kvcached.core.scopes import UnsaltedScopes
from kvcached.core.store import Store
from kvcached.services.explain.causes import Causes, Finding
from kvcached.services.explain.curve import Lookup, SizeCurve
from kvcached.services.explain.losses import REFUSED, LossTable
from kvcached.services.explain.origins import Origins
from kvcached.services.explain.records import Record, Records
from kvcached.services.explain.scopes import OtherScopes
from kvcached.services.explain.totals import Totals, is_first_rank, labels_of
from kvcached.services.explain.unnamed import Caller, Unnamed
from kvcached.stats import Cause, Loss, Stats
from kvcached.wire import local

MAX_SCOPES_WITH_LOSSES = 4096
_MAX_REPORT_AGE_SECONDS = 7 * 86400.0
_MAX_LATER_CHAINS = 16384
# A block that was lost long ago may have been forgotten, and then counts as never seen.
_LACK_OF_ROOM = (Cause.EVICTED, Cause.NEVER_SEEN, Cause.INCOMPLETE)
_FULL = (Loss.RAM_FULL, Loss.SSD_FULL)


class Explainer:
    """It works by runs and by requests, and does nothing for each block of a hit or a put."""

    def __init__(
        self,
        config: Config,
        store: Store,
        match: Callable[[Sequence[Address]], list[int]],
        peers_scopes: UnsaltedScopes,
        wall_ns: Callable[[], int],
    ) -> None:
        def is_held(digest: bytes) -> bool:
            return bool(match([Address(digest)]))

        catalog, limits = store.catalog, store.limits
        self._store, self._catalog = store, catalog
        self._losses = LossTable(limits.ram_blocks + limits.ssd_blocks)
        self._origins = Origins(catalog, is_held)
        self._other_scopes = OtherScopes(catalog.scopes, peers_scopes, is_held)
        self._has_lost_for_room = False
        self._later_chains: set[bytes] = set()
        """The roots of scopes that requests use beside their first."""
        self.scopes_with_losses: dict[bytes, None] = {}
        """Packed, latest last. They let `lookup` name a lost prompt whose whole scope has gone."""
        self.causes = Causes(catalog, self._losses, self._other_scopes, is_held, wall_ns)
        self.curve = SizeCurve(limits.ram_bytes, limits.ssd_bytes, config.kv.ram_high_watermark)
        self.records = Records()
        self.totals = Totals()
        self.unnamed = Unnamed(self.totals, config.kv.block_size_tokens)
        store.loss_listeners.append(self._notice_loss)
        store.fetch_listeners.append(self._notice_fetch)
        store.use_listeners.append(self._notice_use)

    def hear_request(self, caller: Caller, report: local.RequestReport) -> None:
        """Raises `FormatError`."""
        scope, now = Scope.unpack(report.scope), trio.current_time()
        when, labels = _plausible(report.looked_up_at, now), labels_of(scope, caller.name)
        tokens, own = report.tokens, min(report.engine_tokens, report.tokens)
        loaded = min(report.loaded_tokens, tokens - own)
        matched = min(report.matched_tokens, tokens)
        series = self.totals.of(labels, now)
        series.tally.engine_tokens += own
        series.tally.hit_tokens += loaded
        series.tally.miss_tokens += tokens - own - loaded
        series.save(loaded, report.tokens_per_second)

        finding = self.causes.of_request(report, scope, when, now)
        if opening := report.key or report.token_ids:
            self._other_scopes.remember(scope, opening)
        if len(self._later_chains) > _MAX_LATER_CHAINS:
            self._later_chains.clear()
        self._later_chains.update(report.other_roots)
        self._later_chains.discard(scope.root)
        record = Record(report.id, labels, when, tokens, own, matched, loaded, (0, 0, 0), finding)
        self._add(record, report.digests, scope.block_size, now)

    def hear_match(self, caller: Caller, report: local.MatchReport) -> None:
        """Its tokens are counted from the client's `Uses`, which are never left out."""
        now, head = trio.current_time(), self._head(report.digests)
        if not self.unnamed.note_scope(caller, self._catalog.scope(head) if head else None):
            return
        scope, size = self.unnamed.likely_scope(caller)
        when, labels = _plausible(report.looked_up_at, now), labels_of(scope, caller.name)
        finding = Finding(Cause.TOO_SLOW)
        if not report.is_too_slow:
            finding = self.causes.of_stops(report.stops, when, now)
        tokens, matched = report.blocks * size, min(report.matched_blocks, report.blocks) * size
        record = Record("", labels, when, tokens, 0, matched, None, (0, 0, 0), finding)
        self._add(record, report.digests, size, now)

    def note_refusal(self, digest: bytes) -> None:
        """A put found no room for this block."""
        self._losses.add(digest, REFUSED, trio.current_time())

    def report(self, stats: Stats) -> None:
        for name, value in attrs.asdict(self.totals.sum()).items():
            setattr(stats, name, value)
        stats.requests = self.records.count
        causes = self.records.requests_by_cause
        stats.miss_causes = {cause.value: count for cause, count in causes.items() if count}

    def _add(self, record: Record, digests: bytes, block_tokens: int, now: float) -> None:
        """Work out the record's tiers, keep it, and show its chain to the curve."""
        own, matched = record.engine_tokens, max(record.matched_tokens, record.engine_tokens)
        first, end = own // block_tokens, -(-matched // block_tokens)
        ram_end, ssd_end = self._origins.split(digests, first, end, record.when)
        in_ram, local_ = (
            min(max(each * block_tokens, own), matched) for each in (ram_end, ssd_end)
        )
        tiers = in_ram - own, local_ - in_ram, matched - local_
        self.records.add(record._replace(tier_tokens=tiers))

        reached = matched if record.loaded_tokens is None else own + record.loaded_tokens
        found, cause = (
            round(reached / block_tokens) if reached > own else first,
            record.finding.cause,
        )
        lookup = Lookup(
            digests,
            block_tokens,
            padded(self._catalog.sizes[self._head(digests)]),
            engine_blocks=first,
            ram_blocks=min(ram_end, found),
            local_blocks=min(ssd_end, found),
            found_blocks=found,
            lacked_tokens=record.tokens - own,
            wants_ram=cause in _LACK_OF_ROOM or cause is Cause.TOO_SLOW,
            wants_ssd=cause in _LACK_OF_ROOM,
            when=record.when,
        )
        if self._has_lost_for_room:
            # Now, and not at the loss, which is when the cache holds least.
            self._has_lost_for_room = False
            self.curve.note_full(self._store.held_bytes)
        self.curve.add_lookup(lookup, now)

    def _head(self, digests: bytes) -> int:
        return self._catalog.find(digests[:DIGEST_BYTES], 0)

    def _notice_loss(self, run: Sequence[int], kind: Loss, now: float) -> None:
        catalog, scopes = self._catalog, self.scopes_with_losses
        self._losses.add(catalog.digests(run), kind, now)
        self._has_lost_for_room |= kind in _FULL
        for number in set(map(catalog.scope_numbers.__getitem__, run)):
            packed = catalog.scopes[number].pack()
            scopes[packed] = scopes.pop(packed, None)
            if len(scopes) > MAX_SCOPES_WITH_LOSSES:
                del scopes[next(iter(scopes))]

    def _notice_fetch(self, run: Sequence[int], origin: Tier) -> None:
        self._origins.note_fetch(run, origin, trio.current_time())

    def _notice_use(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        if use is not Use.PUT or not run or not self.curve.is_started:
            return
        catalog = self._catalog
        scope, size = catalog.scope(run[0]), padded(catalog.sizes[run[0]])
        if (
            catalog.first_layers[run[0]]
            or scope.root in self._later_chains
            or not is_first_rank(scope)
        ):
            self.curve.add_other_put(size * len(run))
        else:
            self.curve.add_put(catalog.digests(run), size, now)


def _plausible(when: float, now: float) -> float:
    return max(when, now - _MAX_REPORT_AGE_SECONDS) if when <= now else now
