"""What the reader and the evictor know of a tier below RAM."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import trio
from msgspec import Struct

from kvcached.address import Address
from kvcached.core.delivery import Meter
from kvcached.services.runtime.pulse import Pulse

NOT_KNOWN_YET = 0
"""The size of a copy that a tier may or may not hold: only a fetch would tell.

No match counts it, and it is fetched only when a read has reached it.
"""


# A read makes one of each for every block, which a `Struct` does in C.
class Copy(Struct, frozen=True):
    """A block as a lower tier holds it."""

    tier: "LowerTier"
    key: Hashable
    """The same for every address that it covers, and unlike the key of any other tier's copy."""
    size: int
    tokens: int
    meter: Meter | None
    """How fast its source delivers."""
    place: Any
    """Whatever the tier needs to fetch it."""
    batch: Hashable = None
    """Set by a tier whose requests are dear. Neighbours that share it are asked for together."""
    block: int = 0
    """Its number, if the store holds it already."""


class Flight(Struct, eq=False):
    """The fetch of one copy, which every read that wants the block shares."""

    copy: Copy
    slot: int | None = None
    """Pinned for its bytes until it ends. With a size not known yet, the tier finds the room."""
    started_at: float = 0.0
    block: int = 0
    """Set by the tier, once the block is in the store."""
    is_done: bool = False
    is_written_off: bool = False
    """Set by the tier with `finish`, if it hangs on a failed source while others could deliver."""
    _done: trio.Event | None = None
    """Made by the first read that waits. Most flights arrive before their turn."""

    async def wait(self) -> None:
        if self._done is None:
            self._done = trio.Event()
        if self.is_done:
            self._done.set()
        await self._done.wait()

    def finish(self) -> None:
        """Send the reads on. A tier calls it early if the slot cannot be given back yet."""
        self.is_done = True
        if self._done is not None:
            self._done.set()


Finder = Callable[[Address, int], Copy | None]
"""Takes an address that is not in RAM, and its number in the catalog or 0."""
End = Callable[[Sequence[Flight]], None]


class LowerTier(Protocol):
    """A place from which blocks can be brought into RAM. Every method is quick and does no I/O.

    The reader shares fetches, reads ahead and finds room. A tier only finds copies and moves bytes.
    """

    @property
    def is_remote(self) -> bool:
        """A read on behalf of a peer skips such a tier."""

    def finder(self) -> Finder | None:
        """A lookup of what the tier holds, good until the caller next awaits. None if nothing."""

    def fetch(self, flights: Sequence[Flight], end: End) -> None:
        """Start to bring copies of one size into RAM, in order, even if no read waits.

        Pass each flight to `end` exactly once, later, when its block is in the store or cannot be
        had, and nothing writes to its slot any more.
        """

    def note_timeout(self, flight: Flight, seconds: float) -> None:
        """A read has given up on a flight, after waiting this long."""


class TierWriter(Protocol):
    """The writing side of a lower tier that takes RAM's victims."""

    batch_bytes: int
    """About as much as one `write` should be given."""
    progress: Pulse
    """Fires whenever a write or a deletion ends, or the tier's health changes."""

    @property
    def has_capacity(self) -> bool:
        """Whether another `write` may start."""

    @property
    def is_writing(self) -> bool: ...

    def write(self, run: Sequence[int]) -> None:
        """Start to write blocks whose write the store has begun. The writer ends it there."""

    async def trim(self) -> None:
        """Evict from the tier until it is within its cap."""
