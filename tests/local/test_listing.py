"""What routers are told of the daemon's tiers, against a model of a strict router."""

from hypothesis import given
from hypothesis import strategies as st

from kvcached.connectors._shared import listing
from kvcached.connectors._shared.listing import Block, Listing
from kvcached.wire.table import IN_RAM, IN_SSD

BOTH = IN_RAM | IN_SSD


def chain(prompt, length, ranks=1):
    names = [b"%d/%d" % (prompt, at) for at in range(length)]
    return [
        Block(name, parent, None, tuple(name + b"@%d" % rank for rank in range(ranks)))
        for name, parent in zip(names, [None, *names], strict=False)
    ]


class Rig:
    """A listing, the daemon's tiers, and a router that takes no event twice."""

    def __init__(self):
        self.listing, self.daemon, self.router = Listing(), {}, set()
        self.orphans = 0

    def request(self, blocks):
        unknown = self.listing.use([block.digests[0] for block in blocks])
        self.listing.add([blocks[at] for at in unknown])

    def store(self, blocks, tiers, rank=None):
        ranks = slice(None) if rank is None else slice(rank, rank + 1)
        changes = {digest: tiers for block in blocks for digest in block.digests[ranks]}
        self.daemon |= changes
        self.listing.learn(changes)

    def publish(self):
        for digests in self.listing.questions():
            self.listing.learn({digest: self.daemon.get(digest, 0) for digest in digests})
        for has_entered, tier, blocks in self.listing.take_news():
            claims = {(block.name, tier) for block in blocks}
            if has_entered:
                assert [b.parent for b in blocks[1:]] == [b.name for b in blocks[:-1]]
                assert not claims & self.router
                known = {None, *(name for name, _ in self.router)}
                self.orphans += blocks[0].parent not in known
                self.router |= claims
            else:
                assert claims <= self.router
                self.router -= claims
        return self.router


def claims(blocks, *tiers):
    return {(block.name, tier) for block in blocks for tier in tiers}


PROMPTS, LENGTHS = st.integers(0, 2), st.integers(1, 5)
STEPS = st.one_of(
    st.tuples(st.just("request"), PROMPTS, LENGTHS),
    st.tuples(
        st.just("store"),
        *(PROMPTS, LENGTHS, st.sampled_from([0, IN_RAM, IN_SSD, BOTH])),
        st.sampled_from([None, None, 0, 1]),
    ),
    st.tuples(st.sampled_from(["publish", "restart", "reset", "new weights", "outage"])),
)


@given(st.lists(STEPS, max_size=25))
def test_a_router_ends_up_knowing_what_the_daemon_holds(steps):
    rig, requested = Rig(), {}
    for kind, *given_ in steps:
        if kind == "request":
            rig.request(blocks := chain(*given_, ranks=2))
            requested |= {block.name: block for block in blocks}
        elif kind == "store":
            rig.store(chain(*given_[:2], ranks=2), *given_[2:])
        elif kind == "restart":
            rig.daemon = {digest: tiers & IN_SSD for digest, tiers in rig.daemon.items()}
            rig.listing.doubt()
        elif kind == "reset":
            rig.publish().clear()
            rig.listing.retell()
        elif kind == "new weights":
            requested.clear()
            rig.listing.clear()
        elif kind == "outage":
            rig.listing.hide(True)
            assert not rig.publish()
            rig.listing.hide(False)
        else:
            rig.publish()
    expected = set()
    for name, block in requested.items():
        one, other = (rig.daemon.get(digest, 0) for digest in block.digests)
        if one and other:
            expected |= {
                (name, tier) for tier in (IN_RAM, IN_SSD) if tier & (one & other or IN_SSD)
            }
    assert rig.publish() == expected


def test_parents_are_told_first_whatever_their_tier():
    rig, blocks = Rig(), chain(0, 6)
    rig.store(blocks[4:], IN_RAM)
    rig.store(blocks[2:4], IN_SSD)
    rig.store(blocks[:2], IN_RAM)
    rig.request(blocks)
    assert len(rig.publish()) == 6
    rig.store(blocks, IN_SSD)
    assert rig.publish() == claims(blocks, IN_SSD)
    assert not rig.orphans


def test_past_its_bound_it_withdraws_the_end_of_the_chain_used_longest_ago(monkeypatch):
    monkeypatch.setattr(listing, "MAX_DIGESTS", 16)
    rig, (first, second, third) = Rig(), (chain(prompt, 3, ranks=2) for prompt in range(3))
    for blocks in (first, second, first, third):
        rig.store(blocks, IN_RAM)
        rig.request(blocks)
        rig.publish()
    assert rig.router == claims(first + second[:2] + third, IN_RAM)
    assert len(rig.listing) == 8


def test_blocks_that_the_daemon_lacks_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(listing, "MAX_ABSENT_BLOCKS", 4)
    rig, held = Rig(), chain(99, 5)
    rig.store(held, IN_SSD)
    for blocks in (held, *(chain(prompt, 3) for prompt in range(9))):
        rig.request(blocks)
        rig.publish()
    assert len(rig.listing) == 5 + 4
    rig.store(latest := chain(8, 3), IN_RAM)
    assert rig.publish() == claims(held, IN_SSD) | claims(latest, IN_RAM)
