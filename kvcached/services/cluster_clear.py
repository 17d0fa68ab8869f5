"""`clear --cluster`. Its marks are kept apart from a node's own, and every node passes them on."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import trio

from kvcached.cluster.followers import MAX_PEERS, poll_seconds
from kvcached.cluster.peers import Contact, Peer
from kvcached.config import Config
from kvcached.core.marks import ClearMarks
from kvcached.errors import FormatError, InvalidRequest, KvcachedError
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.service import PeerService
from kvcached.wire import commands
from kvcached.wire.selector import EVERYTHING, Selector

logger = logging.getLogger(__name__)

FILE_NAME = "cluster-clear-marks.json"
# All marks travel in one message of at most 1 MiB.
_MAX_MARKS_BYTES = 512 << 10
_MAX_CALLS = 32
_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_STALL_SECONDS = 10.0
_SETTLE_SECONDS = 300.0
_REMEMBER_DEPARTED_SECONDS = 86400.0
_NEEDS_MTLS = (
    "clearing a cluster needs mTLS, since anyone could otherwise order it: set "
    "security.require_mtls on every node, or run `kvcached clear` on each"
)
_TOO_OLD = "its release cannot clear by {}: upgrade it, and it will catch up"
_UNREACHED = {
    Contact.NONE: "it has not answered yet",
    Contact.SILENT: "it is not answering",
    Contact.NO_DIRECTORY: "its release only moves blocks, and cannot clear: empty its folders",
}


class ClusterClear:
    """Spreads the cluster's clear marks, and enforces those that it learns."""

    def __init__(self, config: Config, tiers: TierManager, cluster: PeerService) -> None:
        self._name = config.cluster.name
        self._is_allowed = config.security.require_mtls
        self._wait_seconds = poll_seconds(config.kv.peer_timeout_ms / 1000)
        self._tiers = tiers
        self._cluster = cluster
        self._file = MarksFile(tiers.marks_file.folders, FILE_NAME, tiers.marks_file.guard)
        self._known = ClearMarks()
        self._file.load_into(self._known)
        # A mark is saved here only once it has been enforced.
        self._enforced = dict(self._known.marks)
        self._version = self._settled_version = self._cleared = 0
        self._failure = ""
        self._askers: dict[Selector, str] = {}
        """Who asked for each mark, if it was since this daemon started."""
        self._changed = Pulse()
        self._calls = trio.CapacityLimiter(_MAX_CALLS)
        self._last_seen: dict[str, float] = {}

    async def run(self) -> None:
        if self._is_allowed:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._enforce)
                nursery.start_soon(self._keep_peers_current)

    async def clear(self, selector: Selector, asker: str) -> list[dict[str, object]]:
        """Clear on every node, and return a row for each."""
        if not self._is_allowed:
            raise InvalidRequest(f"nothing was cleared: {_NEEDS_MTLS}")
        peers, missed = self._cluster.peers.answering(), self._out_of_reach()
        # One mark must cover the blocks of the node whose clock is furthest ahead.
        before = await self._ask(peers, self._share, missed)
        mark_ns = max([self._tiers.stamp_clear(), *(reply.now_ns for reply in before.values())])
        cleared_here = self._cleared
        self._learn([(selector, mark_ns)], f"{asker}, with the cluster")
        after = await self._ask(before, partial(self._share_until_settled, selector), missed)
        while self._settled_version != self._version:
            await self._changed.wait()
        problem = self._failure or await self._tiers.left_behind(selector)
        nodes = [_row(self._cluster.node_id, self._cleared - cleared_here, problem)]
        for peer, reply in after.items():
            cleared = max(0, reply.cleared - before[peer].cleared)
            nodes.append(_row(peer.node_id, cleared, reply.failure))
        nodes += [_row(node_id, None, why) for node_id, why in missed]
        return nodes

    async def answer(self, request: commands.ShareMarks) -> commands.MarksTaken:
        if not self._is_allowed:
            raise FormatError(_NEEDS_MTLS)
        sender = (
            f"peer {request.sender!r:.200}" if request.sender else "a peer of the first release"
        )
        try:
            self._learn(commands.marks_of(request), sender)
        except InvalidRequest as error:
            raise FormatError(str(error)) from None
        with trio.move_on_after(self._wait_seconds):
            while self._settled_version != self._version:
                await self._changed.wait()
        left = await self._tiers.left_behind(request.subject)
        by_model, by_field = commands.split_marks(self._known.marks)
        return commands.MarksTaken(
            self._name,
            by_model,
            self._tiers.stamp(),
            self._settled_version == self._version,
            self._cleared,
            self._failure or left,
            commands.REVISION,
            by_field,
        )

    def _learn(self, marks: Iterable[tuple[Selector, int]], asker: str) -> None:
        known = self._known.marks
        news = [
            (selector, mark_ns)
            for selector, mark_ns in marks
            if mark_ns > max(known.get(EVERYTHING, -1), known.get(selector, -1))
        ]
        if not news:
            return
        merged = ClearMarks()
        merged.marks = dict(known)
        for selector, mark_ns in news:
            if mark_ns > merged.marks.get(EVERYTHING, -1):
                merged.add(selector, mark_ns)
        if len(self._offer(merged)) > _MAX_MARKS_BYTES:
            raise InvalidRequest(
                "too many models, salts and tenants have been cleared one by one: "
                "`kvcached clear --all --cluster` starts the count again"
            )
        askers = self._askers | {selector: asker for selector, _ in news}
        self._askers = {
            selector: who for selector, who in askers.items() if selector in merged.marks
        }
        # From now on, what this node stores is later than the marks, whatever its clock says.
        self._tiers.store.marks.observe(max(merged.marks.values()))
        self._known = merged
        self._version += 1
        self._changed.fire()

    async def _enforce(self) -> None:
        while True:
            while self._settled_version == self._version:
                await self._changed.wait()
            version, known = self._version, self._known
            fresh = dict(known.marks.items() - self._enforced.items())
            asker = " and ".join(sorted({self._askers[selector] for selector in fresh}))
            try:
                self._cleared += await self._tiers.enforce(fresh, _STALL_SECONDS, asker)
                await self._file.save(known)
            except (KvcachedError, OSError) as error:
                self._failure = str(error)
                logger.warning("a cluster-wide clear is incomplete here: %s", error)
            else:
                self._enforced, self._failure = known.marks, ""
            self._settled_version = version
            self._changed.fire()

    async def _keep_peers_current(self) -> None:
        """Swap marks with each peer that has started or come back, and whenever they change."""
        current: dict[Peer, tuple[int, int]] = {}
        while True:
            peers = self._cluster.peers.answering()
            self._remember(peers)
            wanted = {peer: (peer.listing.cursor.epoch, self._version) for peer in peers}
            due = [peer for peer in peers if current.get(peer) != wanted[peer]]
            failures: list[tuple[str, str]] = []
            reached = await self._ask(due, self._share, failures)
            current = {peer: wanted[peer] for peer in wanted.keys() - (due - reached.keys())}
            for node_id, why in failures:
                logger.debug("cannot swap clear marks with %s: %s", node_id, why)
            await trio.sleep(_RETRY_SECONDS if failures else _LOOK_SECONDS)

    def _remember(self, peers: Iterable[Peer]) -> None:
        for peer in peers:
            self._last_seen.pop(peer.node_id, None)
            self._last_seen[peer.node_id] = trio.current_time()
        while len(self._last_seen) > 2 * MAX_PEERS:
            del self._last_seen[next(iter(self._last_seen))]

    def _out_of_reach(self) -> list[tuple[str, str]]:
        """etcd forgets a node that is down, so those that were here lately count too."""
        since = trio.current_time() - _REMEMBER_DEPARTED_SECONDS
        missed = {name: "it has left" for name, seen in self._last_seen.items() if seen > since}
        peers = self._cluster.peers
        missed |= {p.node_id: _UNREACHED[p.contact] for p in peers if p.contact in _UNREACHED}
        answering = {peer.node_id for peer in peers.answering()}
        return [(name, why) for name, why in missed.items() if name not in answering]

    async def _ask(
        self,
        peers: Iterable[Peer],
        call: Callable[[Peer], Awaitable[commands.MarksTaken]],
        failures: list[tuple[str, str]],
    ) -> dict[Peer, commands.MarksTaken]:
        replies = {}

        async def ask(peer: Peer) -> None:
            try:
                replies[peer] = await call(peer)
            except KvcachedError as error:
                failures.append((peer.node_id, str(error)))

        async with trio.open_nursery() as nursery:
            for peer in peers:
                nursery.start_soon(ask, peer)
        return replies

    async def _share(self, peer: Peer, subject: Selector = EVERYTHING) -> commands.MarksTaken:
        async with self._calls:
            offer = self._offer(self._known, subject)
            raw = await self._cluster.transport.exchange(peer.endpoint, offer)
        reply = commands.unpack(raw, commands.MarksTaken)
        self._learn(commands.marks_of(reply), f"peer {peer.node_id!r}")
        if subject.field and reply.revision < 2:
            raise KvcachedError(_TOO_OLD.format(subject.field))
        return reply

    async def _share_until_settled(self, subject: Selector, peer: Peer) -> commands.MarksTaken:
        with trio.move_on_after(_SETTLE_SECONDS):
            while not (reply := await self._share(peer, subject)).is_settled:
                await trio.sleep(_LOOK_SECONDS)
            return reply
        raise KvcachedError(f"it is still removing blocks after {_SETTLE_SECONDS:g} s")

    def _offer(self, marks: ClearMarks, subject: Selector = EVERYTHING) -> bytes:
        by_model, by_field = commands.split_marks(marks.marks)
        sender = self._cluster.node_id
        return commands.pack(
            commands.ShareMarks(self._name, by_model, commands.REVISION, by_field, sender, subject)
        )


def _row(node_id: str, cleared: int | None, problem: str) -> dict[str, object]:
    return {"node_id": node_id, "cleared": cleared, "problem": problem[:500] or None}
