"""Takes clients' reports of lookups, and answers `kvcached requests`."""

from itertools import islice

import attrs
import msgspec
import trio

from kvcached.services.api.local.session import Session
from kvcached.services.cache import Cache, Finding, finding_row
from kvcached.wire import local


@attrs.frozen
class Requests:
    cache: Cache

    async def hear_request(self, session: Session, report: local.RequestReport) -> None:
        self.cache.explainer.hear_request(session.caller, report)

    async def hear_match(self, session: Session, report: local.MatchReport) -> None:
        self.cache.explainer.hear_match(session.caller, report)

    async def latest(self, session: Session, request: local.GetRequests) -> local.StatsReply:
        records, now = self.cache.explainer.records.latest(request), trio.current_time()
        rows = [record.row(now) for record in islice(records, request.limit)]
        while len(msgspec.msgpack.encode(rows)) > 0.99 * local.MAX_MESSAGE_BYTES:
            del rows[len(rows) // 2 :]
        return local.StatsReply({"requests": rows})

    async def explain(self, session: Session, request: local.Explain) -> local.StatsReply:
        lost = self.cache.explainer.causes.of_loss([request.digest], trio.current_time())
        return local.StatsReply(finding_row(lost or Finding()))
