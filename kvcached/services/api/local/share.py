"""What one process may hold of the daemon, over all its clients."""

from kvcached.errors import Unavailable
from kvcached.services.api.callers import Account

RAM_FRACTION = 0.75
"""For views, reservations and reads in progress. The rest keeps other processes going."""
MAX_TICKETS = 65536
MAX_TICKET_BLOCKS = 1 << 20
MAX_EXCESS_READS = 32
MAX_LONG_REQUESTS = 256
MAX_PREFETCHES = 256
MAX_UNFINISHED_BYTES = 64 << 20


class Share(Account):
    """One process's use of RAM, tickets and requests, and the checks of its limits."""

    def __init__(self, ram_bytes: int) -> None:
        super().__init__()
        self.ram_room = int(ram_bytes * RAM_FRACTION)
        """Below 0 once a request has taken its one block past the share."""
        self.tickets = self.ticket_blocks = self.reads = 0
        self.long_requests = self.prefetches = self.unfinished_bytes = 0

    def check_tickets(self) -> None:
        if self.tickets >= MAX_TICKETS or self.ticket_blocks >= MAX_TICKET_BLOCKS:
            raise Unavailable(
                f"this process has {self.tickets} open views and puts, of {self.ticket_blocks} "
                f"blocks, and the limits are {MAX_TICKETS} and {MAX_TICKET_BLOCKS}: close some"
            )

    def check_reads(self) -> None:
        """A few reads may go past the share, so that a process with many views can still read."""
        if self.ram_room <= 0 and self.reads >= MAX_EXCESS_READS:
            raise Unavailable(
                f"this process has pinned {RAM_FRACTION:.0%} of RAM and has {self.reads} reads in "
                "progress, which is the limit: read from fewer threads, or raise kv.ram_gib"
            )

    def check_long_requests(self) -> None:
        if self.long_requests >= MAX_LONG_REQUESTS:
            raise Unavailable(
                f"this process has {MAX_LONG_REQUESTS} calls such as flush, clear and retain in "
                "progress, which is the limit: wait for one to end"
            )

    def check_unfinished_bytes(self) -> None:
        if self.unfinished_bytes > MAX_UNFINISHED_BYTES:
            raise Unavailable(
                f"this process has over {MAX_UNFINISHED_BYTES} bytes of half-sent messages, "
                "which is the limit: finish each before starting more"
            )
