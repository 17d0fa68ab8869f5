"""Every block's metadata, in columns indexed by block number.

The columns that clients need are the shared table itself, so there is no second copy to keep true.
An entry is a stored block, an address that a GPU holds, or a placeholder for an absent parent.
"""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from kvcached.address import DIGEST_BYTES, Address, Scope
from kvcached.block import BlockMeta
from kvcached.core.flat import integers
from kvcached.core.scopes import ScopeTable
from kvcached.wire import table
from kvcached.wire.table import DIGEST_OFFSET, ENTRY, STORED, Layout

_ENTRY_BYTES = ENTRY.size
_DIGEST_WORDS = slice(DIGEST_OFFSET // 8, (DIGEST_OFFSET + DIGEST_BYTES) // 8)
_LAYER_WORDS = slice(table.LAYER, None, _ENTRY_BYTES // 4)
_ODD_FACTORS = np.array([xxh3_64_intdigest(bytes(n)) | 1 for n in range(4)], np.uint64).view("q")


class Catalog:
    """Finds entries and links them into chains. `Store` decides what they hold."""

    def __init__(self, layout: Layout, memory: memoryview) -> None:
        identity = layout.pack()
        memory[: len(identity)] = identity
        capacity = self.capacity = layout.capacity
        self._header = layout.header(memory).cast("Q")
        self._heads = layout.heads(memory)
        self._mask = layout.buckets - 1
        self._entries = layout.entries(memory)
        self._next = layout.field(memory, table.NEXT)
        self.generations = layout.generations(memory)
        self.first_layers = layout.field(memory, table.LAYER)
        self.layer_counts = layout.field(memory, table.LAYERS)
        self.sizes = layout.field(memory, table.SIZE)
        self.tiers = layout.field(memory, table.TIERS)
        self.pages = layout.field(memory, table.PAGE)
        self.touches = memory[layout.touches_offset :].cast("d")

        self.checksums = integers("Q", capacity)
        self.first_puts = integers("q", capacity)
        self.locations = integers("q", capacity)
        self.scope_numbers = integers("I", capacity)
        self.scopes = ScopeTable()
        self.parents = integers("I", capacity)
        self._first_children = integers("I", capacity)
        self._next_siblings = integers("I", capacity)
        self._previous_siblings = integers("I", capacity)
        self._unused = array("I")
        self.end = 1
        """Every entry in use has a lower number."""

    def __len__(self) -> int:
        return self.end - 1 - len(self._unused)

    def announce_peers(self, present: bool) -> None:
        """Tell clients whether a miss in the table is worth a question to the daemon."""
        self._header[table.HAS_PEERS] = present

    def entries_of(self, digest: bytes) -> list[int]:
        found, entries = [], self._entries
        entry = self._heads[xxh3_64_intdigest(digest) & self._mask]
        while entry:
            start = entry * _ENTRY_BYTES + DIGEST_OFFSET
            if entries[start : start + DIGEST_BYTES].tobytes() == digest:
                found.append(entry)
            entry = self._next[entry]
        return found

    def find(self, digest: bytes, layer: int) -> int:
        """The block in RAM or on SSD that covers this address, or 0."""
        for entry in self.entries_of(digest):
            if self.tiers[entry] & STORED and self.covers(entry, layer):
                return entry
        return 0

    def covers(self, entry: int, layer: int) -> bool:
        return 0 <= layer - self.first_layers[entry] < self.layer_counts[entry]

    def entry_at(self, digest: bytes, layer: int) -> int:
        """The entry whose first layer has this address. An empty one is made if need be."""
        for entry in self.entries_of(digest):
            if self.first_layers[entry] == layer:
                return entry
        if self._unused:
            entry = self._unused.pop()
        else:
            entry, self.end = self.end, self.end + 1
        bucket = xxh3_64_intdigest(digest) & self._mask
        start = entry * _ENTRY_BYTES + DIGEST_OFFSET
        self.generations[entry] += 1
        self._entries[start : start + DIGEST_BYTES] = digest
        self.first_layers[entry], self.layer_counts[entry], self.sizes[entry] = layer, 1, 0
        self._next[entry] = self._heads[bucket]
        self.generations[entry] += 1
        self._heads[bucket] = entry
        return entry

    def discard_if_unused(self, entry: int) -> None:
        if self.tiers[entry] or self._first_children[entry]:
            return
        bucket = xxh3_64_intdigest(self.digest(entry)) & self._mask
        before = self._heads[bucket]
        if before == entry:
            self._heads[bucket] = self._next[entry]
        else:
            while self._next[before] != entry:
                before = self._next[before]
            self._next[before] = self._next[entry]
        self._header[table.UNLINKS] += 1
        self._unused.append(entry)

    def adopt(self, parent: int, child: int) -> None:
        """Link `child` under `parent`, unless that closes a cycle: then it starts a chain."""
        if parent == child or (self._first_children[child] and child in self.lineage(parent)):
            return
        sibling = self._first_children[parent]
        self.parents[child], self._first_children[parent] = parent, child
        self._previous_siblings[child], self._next_siblings[child] = 0, sibling
        if sibling:
            self._previous_siblings[sibling] = child

    def disown(self, child: int) -> None:
        parent = self.parents[child]
        if not parent:
            return
        before, after = self._previous_siblings[child], self._next_siblings[child]
        if before:
            self._next_siblings[before] = after
        else:
            self._first_children[parent] = after
        if after:
            self._previous_siblings[after] = before
        self.parents[child] = 0
        self.discard_if_unused(parent)

    def children(self, entry: int) -> Iterator[int]:
        child = self._first_children[entry]
        while child:
            yield child
            child = self._next_siblings[child]

    def lineage(self, entry: int) -> Iterator[int]:
        """`entry`, then its ancestors, up to the chain's first block or the first absent one."""
        while entry:
            yield entry
            entry = self.parents[entry]

    def digest(self, entry: int) -> bytes:
        start = entry * _ENTRY_BYTES + DIGEST_OFFSET
        return self._entries[start : start + DIGEST_BYTES].tobytes()

    def meta(self, block: int) -> BlockMeta:
        parent = self.parents[block]
        return BlockMeta(
            self.address(block),
            self.layer_counts[block],
            self.sizes[block],
            self.checksums[block],
            self.digest(parent) if parent else None,
            self.scope(block),
            self.first_puts[block],
        )

    # The rest is `kvcached.abc.Blocks`.

    def address(self, block: int) -> Address:
        return Address(self.digest(block), self.first_layers[block])

    def parent(self, block: int) -> int:
        return self.parents[block]

    def size(self, block: int) -> int:
        return self.sizes[block]

    def scope(self, block: int) -> Scope:
        return self.scopes[self.scope_numbers[block]]

    def last_used(self, block: int) -> float:
        return self.touches[block]

    def is_chain(self, run: Sequence[int]) -> bool:
        return list(map(self.parents.__getitem__, run[1:])) == list(run[:-1])

    def fingerprints(self, run: Sequence[int]) -> "array[int]":
        entries = np.frombuffer(self._entries, f"V{_ENTRY_BYTES}").take(run)
        words = entries.view(np.int64).reshape(-1, _ENTRY_BYTES // 8)
        # Callers choose digests, so any part of one may be all that tells it from another.
        hashes = words[:, _DIGEST_WORDS] @ _ODD_FACTORS + entries.view(np.uint32)[_LAYER_WORDS]
        return array("q", hashes.tobytes())
