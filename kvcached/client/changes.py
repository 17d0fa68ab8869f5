"""Follows which blocks RAM and the SSD hold. Not public.

A block's tiers are a set of `wire.table.STORED`'s bits, and are those of its layer 0.
"""

from collections.abc import Iterator

from kvcached.client.arguments import batches
from kvcached.client.session import Session
from kvcached.wire import local

_FIRST_REVISION = 3


def is_offered(session: Session) -> bool:
    """Whether the daemon is new enough for the other functions."""
    return session.welcome.revision >= _FIRST_REVISION


def tiers_of(session: Session, digests: list[bytes]) -> list[int]:
    """Each block's tiers now, whatever a GPU holds. It counts as no use."""
    return [
        tiers
        for batch in batches(digests)
        for tiers in session.call(local.GetTiers(batch), local.Numbers).values
    ]


class Follower:
    """One reader's place in the daemon's log of changes."""

    def __init__(self) -> None:
        self._cursor = 0

    def catch_up(self, session: Session) -> Iterator[dict[bytes, int] | None]:
        """Yields the new tiers of the blocks that have changed, in batches, oldest first.

        None stands for a gap, as at the first call and after a restart: ask `tiers_of` again.
        """
        while True:
            reply = session.call(local.GetChanges(self._cursor), local.Changes)
            self._cursor = reply.cursor
            yield None if reply.has_gap else dict(local.CHANGE.iter_unpack(reply.records))
            if not reply.has_more:
                return
