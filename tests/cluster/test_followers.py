"""The polling loop, on a simulated clock."""

from collections import Counter
from itertools import pairwise

import trio

from kvcached.cluster.directory import Directory
from kvcached.cluster.followers import Followers
from kvcached.cluster.peers import Contact, Peers
from kvcached.cluster.publisher import Publisher
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError
from kvcached.wire.directory import pack_update, unpack_poll

HERE, THERE = Endpoint("here", 1), Endpoint("there", 1)


class Node:
    """A node at `HERE`, which is also its own transport."""

    def __init__(self, nursery, members):
        self.publishers = {HERE: Publisher("test", "here")}
        self.polls = Counter()
        self.poll_times = []
        self.peers = Peers(is_cleared=lambda *_: False, announce=lambda _: None)
        self.followers = Followers(self, self.peers, Directory(1 << 20), self.publishers[HERE], 2)
        self.followers.set_members([(str(member), member) for member in members])
        nursery.start_soon(self.followers.run)

    async def exchange(self, peer, message):
        self.polls[peer] += 1
        self.poll_times.append(trio.current_time())
        poll = unpack_poll(message)
        await trio.sleep(poll.wait_ms / 1000)
        if peer not in self.publishers:
            raise PeerError("refused")
        if peer == HERE:
            self.followers.retry_now()
        return pack_update(self.publishers[peer].update(poll))


async def test_a_node_that_lists_itself_and_a_dead_peer_polls_them_rarely(nursery, autojump_clock):
    node = Node(nursery, [HERE, THERE])
    await trio.sleep(100)
    assert node.polls[HERE] <= 11
    assert node.polls[THERE] <= 70
    assert node.peers.answering() == []


async def test_a_first_contact_cuts_the_wait_for_a_silent_peer_short(nursery, autojump_clock):
    node = Node(nursery, [THERE])
    await trio.sleep(30)
    node.publishers[THERE] = Publisher("test", "there")
    node.followers.retry_now()
    await trio.sleep(0.11)
    assert node.peers.named("there").contact is Contact.FOLLOWED


async def test_an_unlisted_peer_is_kept_until_it_stops_answering(nursery, autojump_clock):
    node = Node(nursery, [THERE])
    node.publishers[THERE] = Publisher("test", "there")
    await trio.sleep(5)
    node.followers.set_members([])
    await trio.sleep(100)
    assert [peer.round_trip_seconds for peer in node.peers.answering()] == [0]
    del node.publishers[THERE]
    await trio.sleep(5)
    assert list(node.peers) == []


async def test_a_dismissed_peer_is_dropped_though_it_answers(nursery, autojump_clock):
    node = Node(nursery, [THERE])
    node.publishers[THERE] = Publisher("test", "there")
    await trio.sleep(5)
    node.followers.set_members([], dismissed=[THERE])
    await trio.sleep(1.1)
    assert list(node.peers) == []


async def test_a_node_listed_twice_is_followed_at_the_address_that_stays(nursery, autojump_clock):
    other = Endpoint("there", 2)
    node = Node(nursery, [THERE, other])
    node.publishers[THERE] = node.publishers[other] = Publisher("test", "there")
    await trio.sleep(2)
    node.followers.set_members([("other", other)], dismissed=[THERE])
    await trio.sleep(1.2)
    assert [peer.endpoint for peer in node.peers.answering()] == [other]


async def test_dead_peers_take_turns_and_delay_no_live_one(nursery, autojump_clock):
    dead = [Endpoint("dead", port) for port in range(1, 301)]
    node = Node(nursery, dead)
    await trio.sleep(50)
    node.polls.clear()
    for _ in range(20):
        node.followers.retry_now()
        await trio.sleep(0.5)
    assert set(node.polls) == set(dead)
    assert node.polls.total() <= 401
    assert min(later - earlier for earlier, later in pairwise(node.poll_times)) > 0.004
    node.publishers[THERE] = Publisher("test", "there")
    node.followers.set_members([(str(member), member) for member in [*dead, THERE]])
    await trio.sleep(0.05)
    assert [peer.endpoint for peer in node.peers.answering()] == [THERE]
