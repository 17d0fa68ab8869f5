"""What the daemon holds for one client: its tickets and its GPU entries."""

import enum
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from kvcached.core.admission import Put
from kvcached.core.store import Store
from kvcached.errors import InvalidRequest, Unavailable
from kvcached.services.local.window import Window
from kvcached.services.warm.ledger import Ledger
from kvcached.wire.local import HELD

MAX_TICKETS = 65536


class Purpose(enum.Enum):
    PUT = enum.auto()
    COPY = enum.auto()
    VIEW = enum.auto()


class Ticket(NamedTuple):
    """Slots that stay pinned for a client."""

    purpose: Purpose
    slots: list[int]
    size: int
    put: Put | None = None
    cells: Sequence[int] = ()
    """Where a warm arena's ledger records it."""


class Session:
    def __init__(self, number: int, store: Store, window: Window, ledger: Ledger | None) -> None:
        self.number = number
        self.connections = self.hits = self.misses = self.pid = 0
        self.name = ""
        self.is_welcomed = False
        self.held_bytes = dict.fromkeys(Purpose, 0)
        self._store = store
        self._window = window
        self._ledger = ledger
        self._tickets: dict[int, Ticket] = {}
        self._ticket_numbers = count(1)
        self._gpu_entries: set[int] = set()

    @property
    def has_tickets(self) -> bool:
        return bool(self._tickets)

    @property
    def view_room(self) -> int:
        """Views may pin half of RAM, so that one client cannot starve the others."""
        return self._store.arena.capacity_bytes // 2 - self.held_bytes[Purpose.VIEW]

    def row(self) -> dict[str, object]:
        return {
            "name": self.name,
            "pid": self.pid,
            "hits": self.hits,
            "misses": self.misses,
            "gpu_blocks": len(self._gpu_entries),
            "pinned_bytes": sum(self.held_bytes.values()),
        }

    def check_ticket_limit(self) -> None:
        if len(self._tickets) >= MAX_TICKETS:
            raise Unavailable(f"this client has {MAX_TICKETS} open views and puts: close some")

    def issue(self, ticket: Ticket) -> int:
        """Take over the pins of the ticket's slots."""
        number = next(self._ticket_numbers)
        slots = [slot for slot in ticket.slots if slot != HELD]
        self.held_bytes[ticket.purpose] += ticket.size
        self._window.enter(slots)
        if self._ledger:
            try:
                ticket = ticket._replace(cells=self._ledger.add_lease(self.number, slots))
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
        self.held_bytes[ticket.purpose] -= ticket.size
        if self._ledger:
            self._ledger.cells.remove(ticket.cells)
        slots = [slot for slot in ticket.slots if slot != HELD]
        self._window.leave(slots)
        self._store.arena.unpin_all(slots)

    def release(self, number: int) -> None:
        if number in self._tickets:
            self.end(self.redeem(number))

    def release_all(self) -> None:
        for number in list(self._tickets):
            self.release(number)

    def add_to_gpu(self, digests: list[bytes], layer: int, size: int, now: float) -> int:
        """Returns how many fit under the node's limit."""
        store = self._store
        for added, digest in enumerate(digests):
            if store.gpu_blocks >= store.limits.gpu_blocks:
                return added
            entry = store.catalog.entry_at(digest, layer)
            if entry not in self._gpu_entries:
                self._gpu_entries.add(entry)
                store.add_to_gpu(entry, size, now)
        return len(digests)

    def remove_from_gpu(self, digests: list[bytes], layer: int) -> None:
        catalog = self._store.catalog
        for digest in digests:
            for entry in catalog.entries_of(digest):
                if catalog.first_layers[entry] == layer and entry in self._gpu_entries:
                    self._gpu_entries.remove(entry)
                    self._store.remove_from_gpu(entry)

    def shed_gpu_entries(self, limit: int) -> bool:
        """Remove up to `limit` of them, and say whether any are left."""
        for _ in range(min(limit, len(self._gpu_entries))):
            self._store.remove_from_gpu(self._gpu_entries.pop())
        return bool(self._gpu_entries)
