"""The daemon's side of the shared table: finding, adding and removing entries by their address.

The columns that clients need are the table itself, so there is no second copy to keep true. An
entry is a stored block, an address that a GPU holds, or a placeholder for an absent parent.
"""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvcached.address import DIGEST_BYTES
from kvcached.core.flat import MIN_VECTOR_ITEMS, integers
from kvcached.wire import table
from kvcached.wire.table import DIGEST_OFFSET, ENTRY, STORED, Layout

MIN_BULK_BLOCKS = 4
"""Fewer are handled sooner one by one."""
ENTRY_BYTES = ENTRY.size
unpack_entry = ENTRY.unpack_from
_DIGEST_WORDS = slice(DIGEST_OFFSET // 8, (DIGEST_OFFSET + DIGEST_BYTES) // 8)
_LAYER_WORDS = slice(table.LAYER, None, ENTRY_BYTES // 4)
_ODD_FACTORS = np.array([xxh3_64_intdigest(bytes(n)) | 1 for n in range(4)], np.uint64).view("q")

Indexes = NDArray[np.intp]


class Entries:
    """A chained hash table that clients read while it changes: see `wire.table`."""

    def __init__(self, layout: Layout, memory: memoryview) -> None:
        identity = layout.pack()
        memory[: len(identity)] = identity
        capacity = self.capacity = layout.capacity
        self._header = layout.header(memory).cast("Q")
        self._heads = layout.heads(memory)
        self._mask = layout.buckets - 1
        self._entries = layout.entries(memory)
        self._next = layout.field(memory, table.NEXT)
        self._digests = np.ndarray(
            capacity, f"V{DIGEST_BYTES}", self._entries, DIGEST_OFFSET, (ENTRY_BYTES,)
        )
        self.generations = layout.generations(memory)
        self.first_layers = layout.field(memory, table.LAYER)
        self.layer_counts = layout.field(memory, table.LAYERS)
        self.sizes = layout.field(memory, table.SIZE)
        self.tiers = layout.field(memory, table.TIERS)
        self.pages = layout.field(memory, table.PAGE)
        self.touches = memory[layout.touches_offset :].cast("d")
        self._words = np.frombuffer(self._entries, np.uint64).reshape(capacity, -1)
        self._homes = integers("I", capacity)
        """Each entry's bucket."""
        self._unused = array("I")
        self._has_peers = self._has_objects = False
        self.end = 1
        """Every entry in use has a lower number."""

    def __len__(self) -> int:
        return self.end - 1 - len(self._unused)

    def announce_peers(self, present: bool) -> None:
        """Tell clients whether a miss in the table is worth a question to the daemon."""
        self._has_peers = present
        self._header[table.HAS_PEERS] = present or self._has_objects

    def announce_objects(self, present: bool) -> None:
        """As `announce_peers`, for blocks in the object tier."""
        self._has_objects = present
        self._header[table.HAS_PEERS] = present or self._has_peers

    def entries_of(self, digest: bytes) -> list[int]:
        found, entries = [], self._entries
        entry = self._heads[xxh3_64_intdigest(digest) & self._mask]
        while entry:
            start = entry * ENTRY_BYTES + DIGEST_OFFSET
            if entries[start : start + DIGEST_BYTES].tobytes() == digest:
                found.append(entry)
            entry = self._next[entry]
        return found

    def known_positions(self, digests: Sequence[bytes]) -> list[int]:
        """Which of these digests have an entry."""
        positions: Iterable[int] = range(len(digests))
        if len(digests) >= MIN_BULK_BLOCKS:
            # In one gather, the misses in the processor's caches overlap.
            positions = np.asarray(self._heads)[self._buckets(digests)].nonzero()[0].tolist()
        return [position for position in positions if self.entries_of(digests[position])]

    def stored_positions(self, digests: Sequence[bytes]) -> list[int]:
        """Of which of these digests RAM or the SSD holds any layer."""
        positions, entries = self._search(digests, self._buckets(digests))
        return positions[np.asarray(self.tiers)[entries] & STORED != 0].tolist()  # type: ignore[no-any-return]

    def find(self, digest: bytes, layer: int) -> int:
        """The block in RAM or on SSD that covers this address, or 0."""
        entry = self._heads[xxh3_64_intdigest(digest) & self._mask]
        while entry:
            _, name, first, layers, _, tiers, _, following = unpack_entry(
                self._entries, entry * ENTRY_BYTES
            )
            if name == digest and tiers & STORED and 0 <= layer - first < layers:
                return entry
            entry = following
        return 0

    def covers(self, entry: int, layer: int) -> bool:
        return 0 <= layer - self.first_layers[entry] < self.layer_counts[entry]

    def tiers_at(self, digest: bytes, layer: int) -> int:
        """Every tier that holds this address, a GPU included."""
        tiers = 0
        for entry in self.entries_of(digest):
            if self.covers(entry, layer):
                tiers |= self.tiers[entry]
        return tiers

    def entry_at(self, digest: bytes, layer: int) -> int:
        """The entry whose first layer has this address. An empty one is made if need be."""
        entries, bucket = self._entries, xxh3_64_intdigest(digest) & self._mask
        entry = head = self._heads[bucket]
        while entry:
            _, name, first, _, _, _, _, following = unpack_entry(entries, entry * ENTRY_BYTES)
            if name == digest and first == layer:
                return entry
            entry = following
        if self._unused:
            entry = self._unused.pop()
        else:
            entry, self.end = self.end, self.end + 1
        self.generations[entry] = odd = self.generations[entry] + 1
        start = entry * ENTRY_BYTES + DIGEST_OFFSET
        entries[start : start + DIGEST_BYTES] = digest
        self.first_layers[entry], self.layer_counts[entry], self.sizes[entry] = layer, 1, 0
        self._next[entry], self._homes[entry] = head, bucket
        self.generations[entry] = odd + 1
        self._heads[bucket] = entry
        return entry

    def entries_at(self, digests: Sequence[bytes], layers: Indexes) -> Indexes:
        """`entry_at` for many. No two have the same address."""
        buckets = self._buckets(digests)
        positions, entries = self._search(digests, buckets)
        is_same = np.asarray(self.first_layers)[entries] == layers[positions]
        found = np.zeros(len(digests), np.intp)
        found[positions[is_same]] = entries[is_same]
        if len(missing := np.flatnonzero(found == 0)):
            at = found[missing] = np.array(self._take_numbers(len(missing)))
            generations = np.asarray(self.generations)
            generations[at] += 1
            self._words[at, _DIGEST_WORDS] = _words_of(digests)[missing]
            np.asarray(self.first_layers)[at] = layers[missing]
            np.asarray(self.layer_counts)[at], np.asarray(self.sizes)[at] = 1, 0
            generations[at] += 1
            self._link(at, buckets[missing])
        return found

    def toggle(self, run: Sequence[int], tier: int) -> None:
        """Show clients that blocks have entered or left a tier, which voids their reads so far."""
        generations, tiers = self.generations, self.tiers
        if len(run) < MIN_VECTOR_ITEMS:
            for block in run:
                generations[block] = odd = generations[block] + 1
                tiers[block] ^= tier
                generations[block] = odd + 1
        else:
            at = np.fromiter(run, np.intp, len(run))
            np.asarray(generations)[at] += 1
            np.asarray(tiers)[at] ^= tier
            np.asarray(generations)[at] += 1

    def digest(self, entry: int) -> bytes:
        start = entry * ENTRY_BYTES + DIGEST_OFFSET
        return self._entries[start : start + DIGEST_BYTES].tobytes()

    def packed_address(self, entry: int) -> bytes:
        start = entry * ENTRY_BYTES + DIGEST_OFFSET
        digest = self._entries[start : start + DIGEST_BYTES].tobytes()
        return digest + self.first_layers[entry].to_bytes(4, "little")

    def digests(self, run: Sequence[int]) -> bytes:
        """Those of a run, joined."""
        if len(run) < MIN_BULK_BLOCKS:
            return b"".join(map(self.digest, run))
        return self._digests[np.fromiter(run, np.intp, len(run))].tobytes()

    def fingerprints(self, run: Sequence[int]) -> "array[int]":
        entries = np.frombuffer(self._entries, f"V{ENTRY_BYTES}").take(run)
        words = entries.view(np.int64).reshape(-1, ENTRY_BYTES // 8)
        # Callers choose digests, so any part of one may be all that tells it from another.
        hashes = words[:, _DIGEST_WORDS] @ _ODD_FACTORS + entries.view(np.uint32)[_LAYER_WORDS]
        return array("q", hashes.tobytes())

    def _buckets(self, digests: Sequence[bytes]) -> Indexes:
        hashes = np.fromiter(map(xxh3_64_intdigest, digests), np.uint64, len(digests))
        return hashes.view(np.intp) & self._mask

    def _search(self, digests: Sequence[bytes], buckets: Indexes) -> tuple[Indexes, Indexes]:
        """Each position that has an entry of its digest, once for each, and that entry."""
        wanted, positions = _words_of(digests), np.arange(len(digests))
        entries = np.asarray(self._heads)[buckets].astype(np.intp)
        found = [(positions[:0], entries[:0])]
        while len(left := entries.nonzero()[0]):
            positions, entries = positions[left], entries[left]
            is_same = (self._words[entries, _DIGEST_WORDS] == wanted[positions]).all(axis=1)
            found.append((positions[is_same], entries[is_same]))
            entries = np.asarray(self._next)[entries].astype(np.intp)
        return np.concatenate([each for each, _ in found]), np.concatenate([e for _, e in found])

    def _take_numbers(self, count: int) -> list[int]:
        numbers = self._unused[-count:].tolist()[::-1]
        del self._unused[-count:]
        first, self.end = self.end, self.end + count - len(numbers)
        numbers += range(first, self.end)
        return numbers

    def _name(self, at: Indexes, digests: Sequence[bytes]) -> None:
        self._words[at, _DIGEST_WORDS] = _words_of(digests)

    def _link(self, at: Indexes, buckets: Indexes) -> None:
        """Let lookups find new entries."""
        heads, following = np.asarray(self._heads), np.asarray(self._next)
        np.asarray(self._homes)[at] = buckets
        while len(at):
            following[at] = heads[buckets]
            heads[buckets] = at
            # Of those that share a bucket, one has got in.
            left = (heads[buckets] != at).nonzero()[0]
            at, buckets = at[left], buckets[left]

    def _unlink(self, unused: Sequence[int]) -> None:
        heads, homes, following = self._heads, self._homes, self._next
        left = unused
        if len(unused) >= MIN_VECTOR_ITEMS:
            at = np.fromiter(unused, np.intp, len(unused))
            buckets = np.asarray(homes)[at]
            is_first = np.asarray(heads)[buckets] == at
            np.asarray(heads)[buckets[is_first]] = np.asarray(following)[at[is_first]]
            left = at[~is_first].tolist()
        for entry in left:
            before = heads[bucket := homes[entry]]
            if before == entry:
                heads[bucket] = following[entry]
            else:
                while following[before] != entry:
                    before = following[before]
                following[before] = following[entry]
        self._header[table.UNLINKS] += 1
        self._unused.extend(unused)


def _words_of(digests: Sequence[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(digests), np.uint64).reshape(-1, DIGEST_BYTES // 8)
