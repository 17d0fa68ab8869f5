"""The layout of the shared table, through which clients find blocks without a round trip.

    header (one page) | bucket heads (u32) | entries (64 bytes) | touch times (f64)

It is a chained hash table in the machine's byte order. A digest's bucket is its XXH3-64 modulo the
number of buckets, and entry 0 means "none". The daemon writes everything but the touch times.

Two rules make it safe to read while it changes. An entry's generation is odd during a change and
grows before the entry or its RAM is reused, so a reader that sees the same even generation before
and after has seen one block. And `UNLINKS` grows before a removed entry joins another chain, so a
miss is real if that count did not move.
"""

import struct
from typing import Self

import attrs

from kvcached.block import Tier, padded
from kvcached.errors import FormatError

VERSION = 1
HEADER_BYTES = 4096
_MAGIC = b"KVCTABLE"
_IDENTITY = struct.Struct("=8sIII")  # magic, version, capacity, buckets

# The header's live fields, as indexes of 64-bit words.
EPOCH = 8  # 0 once the daemon has stopped
HEARTBEAT = 9  # f64, on the daemon's monotonic clock
HAS_PEERS = 10  # whether a local miss may still be a hit elsewhere
LIFE_WORD = 11  # index of the 32-bit word that the kernel marks when the daemon dies; 0 for none
UNLINKS = 16
LIFE_MUTEX_OFFSET = 256
OWNER_DIED = 0x4000_0000
SILENCE_SECONDS = 1.0
"""A client that finds the heartbeat this old must hear from the daemon before it reads."""

# generation, digest, first layer, layers, size, tiers, first page in the arena, next in the bucket
ENTRY = struct.Struct("=Q32sIIIIII")
DIGEST_OFFSET = 8
LAYER, LAYERS, SIZE, TIERS, PAGE, NEXT = range(10, 16)  # indexes of 32-bit words

IN_GPU = 1 << Tier.GPU
IN_RAM = 1 << Tier.RAM
IN_SSD = 1 << Tier.SSD
STORED = IN_RAM | IN_SSD

# 16 MiB of heads. They are touched at random, so more cost memory even while the cache is empty.
_USUAL_BUCKETS = 1 << 22
# A table for terabytes gets more. Few blocks are as small as its capacity allows for.
_MAX_ENTRIES_PER_BUCKET = 16


def nearest_tier(tiers: int) -> Tier | None:
    """The fastest tier in an entry's set of tiers."""
    return Tier((tiers & -tiers).bit_length() - 1) if tiers else None


@attrs.frozen
class Layout:
    """Where a table's parts lie."""

    capacity: int
    buckets: int

    @classmethod
    def for_entries(cls, entries: int) -> Self:
        most = max(_USUAL_BUCKETS, 1 << (entries // _MAX_ENTRIES_PER_BUCKET).bit_length())
        return cls(entries + 1, min(1 << (entries // 2).bit_length(), most))

    @classmethod
    def unpack(cls, header: bytes, file_bytes: int) -> Self:
        if len(header) < _IDENTITY.size:
            raise FormatError("the shared table has no header")
        magic, version, capacity, buckets = _IDENTITY.unpack_from(header)
        if (magic, version) != (_MAGIC, VERSION):
            raise FormatError(f"the shared table is not of format version {VERSION}")
        layout = cls(capacity, buckets)
        if not capacity or buckets.bit_count() != 1 or layout.total_bytes > file_bytes:
            raise FormatError("the shared table's header does not match its size")
        return layout

    def pack(self) -> bytes:
        return _IDENTITY.pack(_MAGIC, VERSION, self.capacity, self.buckets)

    @property
    def entries_offset(self) -> int:
        return HEADER_BYTES + padded(4 * self.buckets)

    @property
    def touches_offset(self) -> int:
        # Clients map the touch times apart, and the largest pages in use have 64 KiB.
        return -(-(self.entries_offset + ENTRY.size * self.capacity) // 65536) * 65536

    @property
    def total_bytes(self) -> int:
        return self.touches_offset + padded(8 * self.capacity)

    def header(self, table: memoryview) -> memoryview:
        return table[:HEADER_BYTES]

    def heads(self, table: memoryview) -> memoryview:
        return table[HEADER_BYTES : HEADER_BYTES + 4 * self.buckets].cast("I")

    def entries(self, table: memoryview) -> memoryview:
        return table[self.entries_offset : self.entries_offset + ENTRY.size * self.capacity]

    def generations(self, table: memoryview) -> memoryview:
        return self.entries(table).cast("Q")[:: ENTRY.size // 8]

    def field(self, table: memoryview, word: int) -> memoryview:
        """One 32-bit field of every entry, as a column."""
        return self.entries(table).cast("I")[word :: ENTRY.size // 4]
