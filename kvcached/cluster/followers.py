"""One task for each member, which keeps its listing current by long polling."""

import logging
from collections.abc import Callable, Collection, Sequence

import trio

from kvcached.abc.transport import NoExchange, NotAdmitted, Transport
from kvcached.backoff import BackOff
from kvcached.cluster.directory import Directory
from kvcached.cluster.peers import Contact, Peer, Peers
from kvcached.cluster.publisher import Publisher
from kvcached.cluster.retries import RetryQueue
from kvcached.endpoint import Endpoint
from kvcached.errors import FormatError, PeerError
from kvcached.wire.directory import Poll, Update, pack_poll, unpack_update

log = logging.getLogger(__name__)

MAX_PEERS = 1024
_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 2.0
# For a node that answers but cannot be followed, which only a restart of it changes.
_RECHECK_SECONDS = 10.0
_KEEP_SILENT_LISTING_SECONDS = 60.0
_TIMING_SECONDS = 5.0
_TASKS_PER_TURN = 32


def poll_seconds(stall_seconds: float) -> float:
    """How long a poll waits for news: well short of what the transport takes for a stall."""
    return min(1.0, stall_seconds / 2)


def pause_seconds(peers: int) -> float:
    """The pause between two polls of a busy peer. A node makes about 100 polls a second at most."""
    return min(0.01 * peers, 0.5)


class Followers:
    """A peer is followed while it is listed, and after that for as long as that process answers.

    So a wiped etcd loses nobody, and neither does a node whose lease ran out in an etcd outage,
    while whoever gets the address of one that has left is a stranger.
    """

    def __init__(
        self,
        transport: Transport,
        peers: Peers,
        directory: Directory,
        own: Publisher,
        stall_seconds: float,
        changed: Callable[[Collection[Endpoint]], None] = lambda members: None,
    ) -> None:
        """`changed` is told who the members are, whenever that may have changed."""
        self._changed = changed
        self._transport = transport
        self._peers = peers
        self._directory = directory
        self._own = own
        self._wait_ms = int(1000 * poll_seconds(stall_seconds))
        self._listed: dict[Endpoint, str] = {}
        self._dismissed: set[Endpoint] = set()
        self._list_changed = trio.Event()
        self._newcomers = 0
        self._answering = 0
        self._retries = RetryQueue()
        # Every runnable task runs once a turn of the loop, so steps must not all share one.
        self._applying = trio.Lock()

    def set_members(
        self, members: Sequence[tuple[str, Endpoint]], dismissed: Collection[Endpoint] = ()
    ) -> None:
        """Those in `dismissed` are dropped even if they still answer, unless they are listed."""
        self._listed = {endpoint: node_id for node_id, endpoint in members}
        self._dismissed.update(self._peers.by_endpoint.keys() & dismissed)
        self._dismissed -= self._listed.keys()
        self._retries.put_first(peer for peer in self._peers if not self._is_member(peer))
        self._list_changed.set()
        self._announce()

    def retry_now(self) -> None:
        """A node has made its first contact, and it may be one that was not answering."""
        self._newcomers += 1
        # This node's poll of itself is a first contact too, and must not cause the next.
        waiting = (peer for peer in self._peers if peer.contact is not Contact.DUPLICATE)
        self._retries.hasten(waiting, _FIRST_RETRY_SECONDS)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._retries.run)
            while True:
                self._list_changed = trio.Event()
                known = self._peers.by_endpoint
                fresh = [item for item in self._listed.items() if item[0] not in known]
                room = MAX_PEERS - len(known)
                if len(fresh) > room:
                    log.warning("following only %d of the cluster's nodes", MAX_PEERS)
                for count, (endpoint, node_id) in enumerate(fresh[:room], 1):
                    self._peers.add(Peer(endpoint, node_id))
                    nursery.start_soon(self._follow, known[endpoint])
                    if not count % _TASKS_PER_TURN:
                        await trio.lowlevel.checkpoint()
                await self._list_changed.wait()

    def _is_member(self, peer: Peer) -> bool:
        if peer.endpoint in self._listed:
            return True
        return peer.contact is Contact.FOLLOWED and peer.endpoint not in self._dismissed

    def _announce(self) -> None:
        self._changed({*self._listed, *(p.endpoint for p in self._peers if self._is_member(p))})

    async def _follow(self, peer: Peer) -> None:
        pauses = BackOff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        last_heard, failures = trio.current_time(), 0
        await self._retries.wait(peer, 0, failures)
        while self._is_member(peer):
            newcomers = self._newcomers
            if update := await self._poll(peer):
                pauses.reset()
                last_heard, failures = trio.current_time(), 0
                if not update.more:
                    await trio.sleep(pause_seconds(self._answering))
                continue
            silent_seconds = trio.current_time() - last_heard
            if peer.contact is not Contact.SILENT or silent_seconds > _KEEP_SILENT_LISTING_SECONDS:
                self._directory.drop(peer.listing)
            seconds = pauses.next_pause(trio.current_time())
            if newcomers != self._newcomers and peer.contact is not Contact.DUPLICATE:
                seconds = _FIRST_RETRY_SECONDS
            elif peer.contact not in (Contact.SILENT, Contact.REFUSING):
                seconds = _RECHECK_SECONDS
            failures += 1
            if self._is_member(peer):
                await self._retries.wait(peer, seconds, failures)
        self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        log.info("peer %s has left", peer.node_id)
        self._directory.drop(peer.listing)
        self._peers.remove(peer)
        self._dismissed.discard(peer.endpoint)
        if peer.contact is Contact.FOLLOWED:
            self._answering -= 1
            # The node may still be listed under another address.
            self._retries.put_first(p for p in self._peers if p.contact is Contact.DUPLICATE)
        if len(self._peers.by_endpoint) == MAX_PEERS - 1:
            self._list_changed.set()

    async def _poll(self, peer: Peer) -> Update | None:
        began = trio.current_time()
        # Only a poll that is answered at once shows the round trip.
        is_timed = peer.contact is not Contact.FOLLOWED or began > peer.timed_at + _TIMING_SECONDS
        wait_ms = 0 if is_timed else self._wait_ms
        poll = pack_poll(Poll(self._own.cluster, peer.listing.cursor, wait_ms))
        try:
            reply = await self._transport.exchange(peer.endpoint, poll)
            if is_timed:
                peer.round_trip_seconds, peer.timed_at = trio.current_time() - began, began
            update = unpack_update(reply)
        except NoExchange as error:
            self._set_contact(peer, Contact.NO_DIRECTORY, f"{error}, so every miss asks it")
            return None
        except (PeerError, FormatError) as error:
            contact = Contact.REFUSING if isinstance(error, NotAdmitted) else Contact.SILENT
            self._set_contact(peer, contact, str(error))
            return None
        if update.cluster != self._own.cluster:
            self._set_contact(peer, Contact.FOREIGN, repr(update.cluster))
            return None
        async with self._applying:
            has_restarted = update.cursor.epoch != peer.listing.cursor.epoch
            if has_restarted and peer.endpoint not in self._listed:
                self._set_contact(peer, Contact.SILENT, "another process has its address")
                return None
            is_new = has_restarted or peer.contact is not Contact.FOLLOWED
            if is_new and not self._meet(peer, update):
                return None
            for _ in self._directory.apply(peer.listing, update):
                await trio.lowlevel.checkpoint()
        self._set_contact(peer, Contact.FOLLOWED, str(peer.endpoint))
        return update

    def _meet(self, peer: Peer, update: Update) -> bool:
        """A node has started or is back. False if it is already known under another address."""
        others = self._peers.answering()
        if update.cursor.epoch in (self._own.epoch, *(o.listing.cursor.epoch for o in others)):
            self._set_contact(peer, Contact.DUPLICATE, update.node_id)
            return False
        if update.node_id in (self._own.node_id, *(o.node_id for o in others if o is not peer)):
            log.warning("two nodes are called %r: give each its own node_id", update.node_id)
        peer.node_id = update.node_id
        peer.start_afresh()
        return True

    def _set_contact(self, peer: Peer, contact: Contact, detail: str) -> None:
        if contact is not peer.contact:
            trouble = contact in (Contact.SILENT, Contact.REFUSING, Contact.FOREIGN)
            level = logging.WARNING if trouble else logging.INFO
            log.log(level, "peer %s: %s (%s)", peer.node_id, contact.value, detail)
            self._answering += (contact is Contact.FOLLOWED) - (peer.contact is Contact.FOLLOWED)
            peer.contact, peer.problem = contact, detail if trouble else ""
            if peer.endpoint not in self._listed:
                self._announce()
