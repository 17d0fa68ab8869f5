"""Tells routers what RAM and the SSD hold, through vLLM's KV events and under vLLM's hashes.

vLLM publishes only after a step, and the daemon evicts while the engine is idle. So a thread of
ours follows the daemon, and publishes by itself.
"""

import logging
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from kvcached import Client
from kvcached.client import changes
from kvcached.client.runs import session_of
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.listing import Block, Listing
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._chains import Chains
from kvcached.connectors.vllm._groups import Group
from kvcached.connectors.vllm._streams import Streams

logger = logging.getLogger(__name__)

MAX_WAITING_NOTES = 1 << 16
_POLL_SECONDS = 0.1
# A restart is over sooner, and then most blocks are still there.
_AWAY_SECONDS = 3.0
_EVENTS_PER_BATCH = 64


class _Note(NamedTuple):
    request: Any
    group: int
    first: int
    shards: list[list[bytes]]
    """The digests from block `first` on, for each of the parts in which a block is stored."""


class Events:
    """The scheduler's thread calls it, and never waits. With no `publisher` it does nothing."""

    def __init__(
        self, publisher: _internals.Publisher | None, link: Link, streams: Streams
    ) -> None:
        self._link = link
        self._streams = streams
        self._notes: deque[_Note] = deque(maxlen=MAX_WAITING_NOTES if publisher else 0)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        if publisher:
            self._publisher = publisher
            self._listing = Listing()
            self._listed_notes = self._notes
            self._follower = changes.Follower()
            self._answered_at = time.monotonic()
            self._has_warned = False
            self._thread = threading.Thread(target=self._run, name="kvcached-events", daemon=True)
            self._thread.start()

    def note(self, request: Any, chains: Chains, group: Group, blocks: range) -> None:
        """The daemon holds these blocks of the request, or may soon."""
        if self._thread and blocks:
            own = [stream for stream in self._streams.own if stream.group == group.id]
            shards = [chains.digests(stream, blocks) for stream in own]
            self._notes.append(_Note(request, group.id, blocks.start, shards))

    def forget(self) -> None:
        """The engine has moved to other scopes, and can load none of the blocks noted so far."""
        self._notes = deque(maxlen=self._notes.maxlen)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            try:
                self._take_notes()
                self._publish()
            except Exception:
                if not self._has_warned:
                    self._has_warned = True
                    logger.exception("kvcached could not publish KV events")

    def _take_notes(self) -> None:
        if (notes := self._notes) is not self._listed_notes:
            self._listed_notes = notes
            self._listing.clear()
        if self._publisher.has_cleared():
            self._listing.retell()
        for _ in range(len(notes)):
            request, group, first, shards = notes.popleft()
            if _internals.reports_reused_blocks(request):
                self._listing.retell(shards[0])
            positions = [first + at for at in self._listing.use(shards[0])]
            described = self._publisher.describe(request, group, positions)
            self._listing.add(
                [
                    Block(name, parent, details, tuple(each[at - first] for each in shards))
                    for at, (name, parent, details) in zip(positions, described, strict=True)
                ]
            )

    def _publish(self) -> None:
        if not self._listing or self._link.call(self._follow, False):
            self._answered_at = time.monotonic()
            self._listing.hide(False)
        elif time.monotonic() - self._answered_at > _AWAY_SECONDS:
            self._listing.hide(True)
        else:
            return
        news = self._listing.take_news()
        for start in range(0, len(news), _EVENTS_PER_BATCH):
            self._publisher.publish(news[start : start + _EVENTS_PER_BATCH])

    def _follow(self, client: Client) -> bool:
        session = session_of(client)
        if not changes.is_offered(session):
            if not self._has_warned:
                self._has_warned = True
                logger.warning("kvcached publishes no KV events with this daemon: upgrade it")
            return False
        for changed in self._follower.catch_up(session):
            if changed is None:
                self._listing.doubt()
            else:
                self._listing.learn(changed)
        for digests in self._listing.questions():
            self._listing.learn(dict(zip(digests, changes.tiers_of(session, digests), strict=True)))
        return True
