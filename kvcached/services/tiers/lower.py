"""What the reader and the evictor know of a tier below RAM."""

from collections.abc import Sequence
from typing import Protocol

from kvcached.address import Address
from kvcached.core.delivery import Source
from kvcached.services.runtime.pulse import Pulse

BATCH_BLOCKS = 32
"""Starting this many writes holds the event loop, and so a put, for under a millisecond."""


class LowerTier(Protocol):
    """A place from which blocks can be brought into RAM.

    Throughout, `block` is the catalog's number for the address, or 0 if the store lacks it.
    Whatever is not `async` is quick and does no I/O.
    """

    is_remote: bool
    """A read on behalf of a peer skips such a tier."""

    def holds(self, address: Address, block: int) -> bool: ...

    def source(self, address: Address, block: int) -> Source | None:
        """What fetching the block would cost, if this tier holds it."""

    def open_read(self, addresses: Sequence[Address]) -> "TierRead":
        """Begin one read. There is nothing to close."""


class TierRead(Protocol):
    """One tier's part in one read, whose position among its addresses only moves forward."""

    def read_ahead(self, position: int) -> None:
        """Start to fetch from `position` on, if that costs the tier little."""

    def may_have(self, position: int, block: int) -> bool:
        """Whether `fetch` is worth a try. False once it has been tried for this position."""

    def has_room(self, position: int, block: int) -> bool:
        """False if `fetch` would wait for room, which the read's own pins may be taking."""

    async def fetch(self, position: int) -> None:
        """Try to bring the block into RAM, where it stays until the caller next awaits.

        It raises nothing. Reads of the same block share one fetch, which cancelling leaves running.
        """


class TierWriter(Protocol):
    """The writing side of a lower tier that takes RAM's victims."""

    batch_bytes: int
    """About as much as one `spill` should be given."""
    leaving_bytes: int
    """RAM that will be free once the spills in flight have ended."""
    progress: Pulse
    """Fires whenever a write or a deletion ends, or the tier's health changes."""

    @property
    def is_usable(self) -> bool: ...

    @property
    def has_capacity(self) -> bool:
        """Whether another `spill` may start."""

    @property
    def is_writing(self) -> bool: ...

    def spill(self, run: Sequence[int]) -> None:
        """Start to write blocks after `Store.begin_spill`. The writer calls `Store.end_write`."""

    async def trim(self) -> None:
        """Evict from the tier until it is within its cap."""
