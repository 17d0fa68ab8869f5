"""Plugins in the entry-point group `kvcached.policy`."""

import enum
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from kvcached.address import Address, Scope
from kvcached.block import Tier


class Use(enum.IntEnum):
    """What a client did with a run of blocks."""

    MATCH = 0
    GET = 1
    PUT = 2


class Blocks(Protocol):
    """A read-only view of the blocks that the daemon knows.

    A block is named by a small positive integer below `capacity`. The number is given to another
    block some time after this one has left every tier.
    """

    @property
    def capacity(self) -> int: ...

    @property
    def is_flushing(self) -> bool:
        """Whether a caller is waiting for blocks in RAM to be on the SSD as well."""

    def is_in_ram(self, block: int) -> bool: ...

    def address(self, block: int) -> Address: ...

    def parent(self, block: int) -> int:
        """The block before this one, which no tier need hold; 0 for a chain's first."""

    def size(self, block: int) -> int: ...

    def scope(self, block: int) -> Scope: ...

    def last_used(self, block: int) -> float:
        """When it or a descendant was last used, which can be later than `Policy.used` has said."""

    def is_chain(self, run: Sequence[int]) -> bool:
        """Whether each block is the parent of the next."""

    def fingerprints(self, run: Sequence[int]) -> "array[int]":
        """A signed 64-bit hash of each block's address, by which to know it if it comes back."""


@attrs.frozen
class PolicySettings:
    """The one argument of a policy factory."""

    blocks: Blocks
    ram_bytes: int
    ssd_bytes: int
    options: Mapping[str, object] = attrs.field(factory=dict)
    """The config's `[kv.plugins.NAME]` table."""


class Policy(ABC):
    """Ranks the leaves of the RAM and SSD tiers.

    The daemon keeps the rules (broken chains first, pinned blocks never, leaves before their
    ancestors) and offers the policy only leaves: blocks that no other in the tier needs. It holds
    back those that a tenant has reserved. Every method runs on the event loop: none may block, and
    state must stay bounded. Times are seconds on a monotonic clock.
    """

    @abstractmethod
    def offer(self, tier: Tier, block: int, now: float) -> None:
        """`block` is now a candidate in `tier`. Blocks found at start-up come with no `used`."""

    @abstractmethod
    def withdraw(self, tier: Tier, block: int) -> None:
        """`block`, which was a candidate in `tier`, no longer is."""

    @abstractmethod
    def choose(self, tier: Tier, now: float) -> int | None:
        """The candidate least worth keeping, or None if there is none. It stays a candidate."""

    def streak(self, tier: Tier, block: int, limit: int) -> int:
        """How many blocks rank alike, from the one just chosen up through its ancestors.

        The daemon may evict that many in a row, without offering them, as far as its rules allow.
        There is no need to count past `limit`.
        """
        return 1

    def used(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:  # noqa: B027
        """A client used `run`, in order, and asked for `missing` more blocks that were not here.

        One request may arrive in several pieces. A `PUT` lists new blocks and those already held,
        and comes before any of the new ones is offered.
        """

    def forget(self, block: int) -> None:  # noqa: B027
        """`block` has left both RAM and SSD. Its address can still be read during this call."""

    def tick(self, now: float) -> None:  # noqa: B027
        """Called at each of the evictor's rounds, for a few milliseconds of upkeep at most."""
