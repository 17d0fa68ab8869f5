"""What the daemon holds for one client: its tickets and its GPU entries."""

import enum
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from kvcached.errors import InvalidRequest, Unavailable
from kvcached.services.api.local.addresses import LongRead
from kvcached.services.api.local.share import Share
from kvcached.services.api.local.window import Window
from kvcached.services.cache import Cache, Caller, Put
from kvcached.wire.local import HELD

VIEW_FRACTION = 0.5
"""Of RAM, for one client's views. Its process keeps room for puts."""
GPU_FRACTION = 0.5
"""Of the node's GPU entries, for one client."""


class Purpose(enum.Enum):
    """Why a client has slots pinned."""

    PUT = enum.auto()
    COPY = enum.auto()
    VIEW = enum.auto()
    ROOM = enum.auto()


class Ticket(NamedTuple):
    """Slots that stay pinned for a client."""

    purpose: Purpose
    slots: list[int]
    size: int
    """In whole pages."""
    put: Put | None = None
    cells: Sequence[int] = ()
    """Where a warm arena's ledger records it."""
    room_for: int = 0
    """For room that is held in advance, the size of the block to come."""
    issued_ns: int = 0

    @property
    def blocks(self) -> int:
        return len(self.put.digests if self.put else self.slots)


class Session:
    """One client, over all its connections."""

    def __init__(self, number: int, cache: Cache, window: Window, share: Share) -> None:
        self.number = number
        self.share = share
        self.connections = self.hits = self.misses = self.pid = 0
        self.name = ""
        self.caller = Caller()
        self.is_welcomed = False
        self.long_read = LongRead()
        self.held_bytes = dict.fromkeys(Purpose, 0)
        self._cache = cache
        self._window = window
        self._tickets: dict[int, Ticket] = {}
        self._ticket_numbers = count(1)
        self._gpu_entries: set[int] = set()

    @property
    def who(self) -> str:
        """The client, for the log."""
        return f"{self.name!r} (process {self.pid})"

    @property
    def has_tickets(self) -> bool:
        return bool(self._tickets)

    @property
    def view_room(self) -> int:
        allowed = int(self._cache.ram_bytes * VIEW_FRACTION)
        return min(allowed - self.held_bytes[Purpose.VIEW], self.share.ram_room)

    def may_view(self, size: int) -> bool:
        """A client's first view may be of any size, so that no block is too large to view."""
        is_first = not self.held_bytes[Purpose.VIEW] and self.share.ram_room > 0
        return is_first or size <= self.view_room

    def row(self) -> dict[str, object]:
        return {
            "name": self.name,
            "engine": self.caller.name if self.caller.is_named else "",
            "pid": self.pid,
            "hits": self.hits,
            "misses": self.misses,
            "gpu_blocks": len(self._gpu_entries),
            "pinned_bytes": sum(self.held_bytes.values()),
        }

    def issue(self, ticket: Ticket) -> int:
        """Take over the pins of the ticket's slots."""
        number = next(self._ticket_numbers)
        slots = [slot for slot in ticket.slots if slot != HELD]
        self._count(ticket, 1)
        self._window.enter(slots)
        try:
            if cells := self._cache.record_lease(self.number, slots):
                ticket = ticket._replace(cells=cells)
        except Unavailable:
            self.end(ticket)
            raise
        self._tickets[number] = ticket
        return number

    def open_put(self, number: int) -> Put:
        ticket = self._tickets.get(number)
        if not (ticket and ticket.put):
            raise InvalidRequest(f"ticket {number} is no open reservation")
        return ticket.put

    def redeem(self, number: int) -> Ticket:
        """Take a ticket out of the client's hands. The caller must `end` it."""
        if number not in self._tickets:
            raise InvalidRequest(f"ticket {number} is not open")
        return self._tickets.pop(number)

    def end(self, ticket: Ticket) -> None:
        self._count(ticket, -1)
        slots = [slot for slot in ticket.slots if slot != HELD]
        self._window.leave(slots)
        self._cache.end_lease(slots, ticket.cells)

    def release(self, number: int) -> None:
        if number in self._tickets:
            self.end(self.redeem(number))

    def release_all(self) -> None:
        for number in list(self._tickets):
            self.release(number)

    def add_to_gpu(self, digests: list[bytes], layer: int, size: int, now: float) -> int:
        """Returns how many fit under the limits of the node and of one client."""
        cache, own, limit = self._cache, self._gpu_entries, self._cache.max_gpu_blocks
        for added, digest in enumerate(digests):
            is_full = cache.gpu_blocks >= limit or len(own) >= limit * GPU_FRACTION
            if is_full and not self._gpu_entry(digest, layer):
                return added
            cache.add_to_gpu(digest, layer, size, own, now)
        return len(digests)

    def remove_from_gpu(self, digests: list[bytes], layer: int) -> None:
        for digest in digests:
            if entry := self._gpu_entry(digest, layer):
                self._gpu_entries.remove(entry)
                self._cache.remove_from_gpu(entry)

    def shed_gpu_entries(self, limit: int) -> bool:
        """Remove up to `limit` of them, and say whether any are left."""
        for _ in range(min(limit, len(self._gpu_entries))):
            self._cache.remove_from_gpu(self._gpu_entries.pop())
        return bool(self._gpu_entries)

    def _gpu_entry(self, digest: bytes, layer: int) -> int:
        """The entry that this client has reported, or 0."""
        catalog = self._cache.catalog
        for entry in catalog.entries_of(digest):
            if catalog.first_layers[entry] == layer and entry in self._gpu_entries:
                return entry
        return 0

    def _count(self, ticket: Ticket, sign: int) -> None:
        share = self.share
        self.held_bytes[ticket.purpose] += sign * ticket.size
        share.ram_room -= sign * ticket.size
        self._window.room_bytes += sign * ticket.size * (ticket.purpose is Purpose.ROOM)
        share.tickets += sign
        share.ticket_blocks += sign * ticket.blocks
        share.reads += sign * (ticket.purpose is Purpose.COPY)
