"""Why a request's match went no further."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from kvcached.address import DIGEST_BYTES, Scope
from kvcached.core.catalog import Catalog
from kvcached.services.explain.losses import REFUSED, LossTable, Lost
from kvcached.services.explain.scopes import OtherScopes, differing_fields
from kvcached.stats import Cause, Loss
from kvcached.wire import local

_LOSSES = {
    REFUSED: (Cause.EVICTED, "there was no room when it was put"),
    Loss.RAM_FULL: (Cause.EVICTED, "RAM was full"),
    Loss.SSD_TOO_SLOW: (Cause.EVICTED, "RAM was full, and the SSD did not keep up"),
    Loss.SSD_FULL: (Cause.EVICTED, "the SSD was full"),
    Loss.BROKEN_CHAIN: (Cause.EVICTED, "an earlier block of the prompt was lost"),
    Loss.GUEST: (Cause.EVICTED, "it was in borrowed RAM, which was needed"),
    Loss.TENANT_LIMIT: (Cause.EVICTED, "its tenant was at its limit"),
    Loss.EXPIRED: (Cause.EXPIRED, "it outlived kv.ssd_ttl_secs or kv.max_age_secs"),
    Loss.CLEARED: (Cause.CLEARED, ""),
    Loss.SSD_FAILED: (Cause.DAMAGED, "the SSD failed, or its copy was damaged"),
}
_MAX_FIELDS = 8
_MAX_SHOWN_CHARACTERS = 40


class Finding(NamedTuple):
    cause: Cause | None = None
    """None if no full block was missing."""
    detail: str = ""
    lost_seconds_ago: float | None = None
    fields: tuple[str, ...] = ()
    """Those in which the scope that holds the prompt differs."""


@attrs.frozen
class Causes:
    """Judges a lookup as of its own time: its report may come after its blocks were stored."""

    _catalog: Catalog
    _losses: LossTable
    _other_scopes: OtherScopes
    _is_held: Callable[[bytes], bool]
    _wall_ns: Callable[[], int]

    def of_request(
        self, report: local.RequestReport, scope: Scope, when: float, now: float
    ) -> Finding:
        if report.reason in local.REASONS:
            return Finding(Cause(report.reason), report.detail)
        if report.matched_tokens - report.engine_tokens - report.loaded_tokens >= scope.block_size:
            return Finding(Cause.LOAD_FAILED, report.detail or "fewer blocks loaded than matched")
        # The engine's own blocks may hide the gap at which the match ended.
        start = report.matched_tokens // scope.block_size * DIGEST_BYTES
        gap = report.digests[start : start + DIGEST_BYTES]
        is_hidden = report.matched_tokens < report.engine_tokens and len(gap) == DIGEST_BYTES
        finding = self.of_stops(report.stops, when, now, gap if is_hidden else None)
        if finding == Finding(Cause.NEVER_SEEN) and (report.token_ids or report.key):
            reached = max(report.matched_tokens, report.engine_tokens)
            if other := self._other_scopes.find(scope, report.token_ids, report.key, reached):
                return _difference(scope, other)
        return finding

    def of_stops(
        self, stops: list[bytes], when: float, now: float, gap: bytes | None = None
    ) -> Finding:
        """`stops` would have made the match longer. The first is of the request's first chain."""
        if not stops:
            return Finding()
        when_ns = self._wall_ns() - int((now - when) * 1e9)
        lacking = [digest for digest in stops if not self._was_held(digest, when_ns)]
        is_first_held = stops[0] not in lacking
        if is_first_held and gap and not self._was_held(gap, when_ns):
            return self.of_loss([gap], when) or Finding(
                Cause.INCOMPLETE, "an earlier block, which the engine holds, was not stored"
            )
        if lost := self.of_loss(lacking, when):
            return lost
        if not is_first_held:
            return Finding(Cause.NEVER_SEEN)
        if lacking:
            return Finding(Cause.INCOMPLETE, "another rank or KV group lacks the next block")
        return Finding(Cause.NEVER_SEEN, "the next block was still on its way")

    def of_loss(self, digests: list[bytes], when: float) -> Finding | None:
        """The latest loss of the first of them that was lost."""

        def explains(lost: Lost) -> bool:
            # A refusal after the lookup may be that of the request's own put.
            return lost.kind is not REFUSED or lost.when <= when

        for losses in self._losses.find(digests):
            if lost := next(filter(explains, losses), None):
                return Finding(*_LOSSES[lost.kind], max(0.0, when - lost.when))
        return None

    def _was_held(self, digest: bytes, when_ns: int) -> bool:
        block = self._catalog.find(digest, 0)
        return self._catalog.first_puts[block] <= when_ns if block else self._is_held(digest)


def _difference(ours: Scope, theirs: Scope) -> Finding:
    def shown(scope: Scope, name: str) -> str:
        value = scope.fields.get(name)
        return "not set" if value is None else repr(value[-_MAX_SHOWN_CHARACTERS:])

    fields = differing_fields(ours, theirs)[:_MAX_FIELDS]
    # Whoever knows a salt can share its blocks.
    parts = [
        "salt differs"
        if name == "salt"
        else f"{name} is {shown(theirs, name)} there, {shown(ours, name)} here"
        for name in fields
    ]
    detail = "; ".join(parts)[: 2 * local.MAX_REQUEST_ID]
    return Finding(Cause.OTHER_SCOPE, detail, None, tuple(f[: local.MAX_NAME] for f in fields))
