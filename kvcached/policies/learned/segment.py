"""The unit that the policy remembers, scores and learns from.

There are tens of thousands, so they are kept from the garbage collector, whose walk would stall.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvcached.policies.learned.ages import Ints
from kvcached.policies.learned.clock import Wait
from kvcached.policies.learned.reuse_gaps import ReuseGaps

Fingerprints = NDArray[np.int64]
NOTHING = np.empty(0, np.int64)


class Visit(Struct, gc=False, frozen=True):
    """What is remembered of a request."""

    number: int
    ticks: float
    seconds: float
    wait: Wait | None
    """Since the turn before."""
    blocks: int
    turn: int
    """How many requests in a row had each gone on from the one before."""
    origin: int
    """The fingerprint of the shared prefix that the conversation began with."""
    growth: float
    """A moving average of the octaves that its turns added."""
    rewriting: float
    """And of how much of the turn before they left behind."""


class Past(Struct, gc=False, frozen=True):
    """What is known of a run of blocks as of the last request that used it."""

    visit: Visit
    uses: int
    forks: int
    """Uses by requests that did not simply continue the one before."""
    reuse_gaps: ReuseGaps


class Segment(Struct, gc=False, eq=False):
    """Adjacent blocks that one request used last and that have the same past.

    Later requests take blocks from its head. Evicted blocks stay listed, as ghosts, so that their
    return can be told by their fingerprints.
    """

    row: int
    request: int
    past: Past | None
    """None until its request has been described."""
    following: "Segment | None"
    """Its request's next segment."""
    fingerprints: Fingerprints
    blocks: Ints
    taken: int = 0
    """How many blocks have been cut from the head, which positions still count."""
    is_protected: bool = True
    interval: int = 0
    waiting: int = 0
    """How many blocks it had when its interval began."""
