"""Every block's metadata, in columns indexed by block number.

The columns that clients need are the shared table itself, so there is no second copy to keep true.
An entry is a stored block, an address that a GPU holds, or a placeholder for an absent parent.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvcached.address import DIGEST_BYTES, Address, Scope
from kvcached.block import BlockMeta, padded
from kvcached.core.flat import MIN_VECTOR_ITEMS, integers
from kvcached.core.scopes import ScopeTable
from kvcached.wire import table
from kvcached.wire.meta import pack_fixed
from kvcached.wire.record import Record
from kvcached.wire.table import DIGEST_OFFSET, ENTRY, IN_RAM, STORED, Layout

MIN_BULK_BLOCKS = 4
"""Fewer are handled sooner one by one."""
_BLOCK_MASK = (1 << 32) - 1
_ENTRY_BYTES = ENTRY.size
_unpack_entry = ENTRY.unpack_from
_DIGEST_WORDS = slice(DIGEST_OFFSET // 8, (DIGEST_OFFSET + DIGEST_BYTES) // 8)
_LAYER_WORDS = slice(table.LAYER, None, _ENTRY_BYTES // 4)
_ODD_FACTORS = np.array([xxh3_64_intdigest(bytes(n)) | 1 for n in range(4)], np.uint64).view("q")


def needs_ancestors(scope: Scope) -> bool:
    """False for a sliding window's blocks or recurrent states, which are of use on their own."""
    return scope.fields.get("needs") != "none"


class NewChain(NamedTuple):
    """Blocks in RAM, each the child of the one before, whose digests have no entry yet."""

    digests: Sequence[bytes]
    sizes: Sequence[int]
    slots: Sequence[int]
    checksums: Sequence[int]
    layer: int
    layers: int
    scope: Scope
    first_put_ns: int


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
        self._digests = np.ndarray(
            capacity, f"V{DIGEST_BYTES}", self._entries, DIGEST_OFFSET, (_ENTRY_BYTES,)
        )
        self.generations = layout.generations(memory)
        self.first_layers = layout.field(memory, table.LAYER)
        self.layer_counts = layout.field(memory, table.LAYERS)
        self.sizes = layout.field(memory, table.SIZE)
        self.tiers = layout.field(memory, table.TIERS)
        self.pages = layout.field(memory, table.PAGE)
        self.touches = memory[layout.touches_offset :].cast("d")

        self.checksums = integers("Q", capacity)
        self.first_puts = integers("q", capacity)
        self.tokens = integers("Q", capacity)
        """Each names one stay of a block in the store. Work in flight keeps it: see `resolve`."""
        self._admissions = 0
        self.locations = integers("q", capacity)
        self.drives = integers("B", capacity)
        """Which drive holds its copy on the SSD."""
        self.scope_numbers = integers("I", capacity)
        self.scopes = ScopeTable()
        self.parents = integers("I", capacity)
        """The block that each follows in its chain."""
        self.needs = integers("I", capacity)
        """Its parent if it is useless without it, or else 0: see `needs_ancestors`."""
        self.first_children = integers("I", capacity)
        self.next_siblings = integers("I", capacity)
        self._previous_siblings = integers("I", capacity)
        self._unused = array("I")
        self._has_peers = self._has_objects = False
        self.flushes = 0
        """How many are under way."""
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
            start = entry * _ENTRY_BYTES + DIGEST_OFFSET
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

    def is_stored(self, digest: bytes) -> bool:
        """Whether RAM or the SSD holds any layer of it."""
        entry = self._heads[xxh3_64_intdigest(digest) & self._mask]
        while entry:
            _, name, _, _, _, tiers, _, entry = _unpack_entry(self._entries, entry * _ENTRY_BYTES)
            if name == digest and tiers & STORED:
                return True
        return False

    def find(self, digest: bytes, layer: int) -> int:
        """The block in RAM or on SSD that covers this address, or 0."""
        entry = self._heads[xxh3_64_intdigest(digest) & self._mask]
        while entry:
            _, name, first, layers, _, tiers, _, following = _unpack_entry(
                self._entries, entry * _ENTRY_BYTES
            )
            if name == digest and tiers & STORED and 0 <= layer - first < layers:
                return entry
            entry = following
        return 0

    def resolve(self, token: int) -> int:
        """The token's block, or 0 if it has left the store since, even if it has come back."""
        block = token & _BLOCK_MASK
        return block if self.tokens[block] == token and self.tiers[block] & STORED else 0

    def next_serial(self) -> int:
        """Added to a block's number, it makes a new token."""
        self._admissions = (self._admissions + 1) & _BLOCK_MASK >> 1
        return self._admissions << 32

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
            _, name, first, _, _, _, _, following = _unpack_entry(entries, entry * _ENTRY_BYTES)
            if name == digest and first == layer:
                return entry
            entry = following
        if self._unused:
            entry = self._unused.pop()
        else:
            entry, self.end = self.end, self.end + 1
        self.generations[entry] = odd = self.generations[entry] + 1
        start = entry * _ENTRY_BYTES + DIGEST_OFFSET
        entries[start : start + DIGEST_BYTES] = digest
        self.first_layers[entry], self.layer_counts[entry], self.sizes[entry] = layer, 1, 0
        self._next[entry] = head
        self.generations[entry] = odd + 1
        self._heads[bucket] = entry
        return entry

    def enter_chain(self, chain: NewChain, parent: int, now: float) -> list[int]:
        """Number a chain's blocks and show them to clients, a column at a time."""
        blocks = self._take_numbers(len(chain.digests))
        at, generations = np.array(blocks), np.asarray(self.generations)
        np.asarray(self.checksums)[at] = np.array(chain.checksums, np.uint64)
        np.asarray(self.first_puts)[at] = chain.first_put_ns
        np.asarray(self.scope_numbers)[at] = self.scopes.acquire(chain.scope, len(blocks))
        np.asarray(self.touches)[at] = now
        np.asarray(self.tokens)[at] = at + self.next_serial()
        generations[at] += 1
        words = np.frombuffer(self._entries, np.uint64).reshape(self.capacity, -1)
        digests = np.frombuffer(b"".join(chain.digests), np.uint64)
        words[at, _DIGEST_WORDS] = digests.reshape(len(blocks), -1)
        np.asarray(self.first_layers)[at] = chain.layer
        np.asarray(self.layer_counts)[at] = chain.layers
        np.asarray(self.sizes)[at] = chain.sizes
        np.asarray(self.pages)[at] = chain.slots
        np.asarray(self.tiers)[at] = IN_RAM
        generations[at] += 1
        heads, following = self._heads, self._next
        for block, bucket in zip(blocks, self._buckets(chain.digests).tolist(), strict=True):
            following[block] = heads[bucket]
            heads[bucket] = block
        if parent:
            self.adopt(parent, blocks[0])
        np.asarray(self.parents)[at[1:]] = at[:-1]
        if needs_ancestors(chain.scope):
            np.asarray(self.needs)[at[1:]] = at[:-1]
        np.asarray(self.first_children)[at[:-1]] = at[1:]
        return blocks

    def enter_records(self, records: Sequence[Record], last_uses: Sequence[float]) -> list[int]:
        """Number blocks that are not stored, a column at a time. `adopt_all` must follow."""
        columns = list(zip(*records, strict=True))
        digests, layers, counts, sizes, checksums, _, scopes, first_puts = columns[:8]
        blocks = list(map(self.entry_at, digests, layers))
        at, generations = np.array(blocks), np.asarray(self.generations)
        generations[at] += 1
        np.asarray(self.layer_counts)[at], np.asarray(self.sizes)[at] = counts, sizes
        generations[at] += 1
        np.asarray(self.checksums)[at] = np.array(checksums, np.uint64)
        np.asarray(self.first_puts)[at], np.asarray(self.touches)[at] = first_puts, last_uses
        np.asarray(self.tokens)[at] = at + self.next_serial()
        # By identity, because a scope's own hash is slow.
        names = list(map(id, scopes))
        named = dict(zip(names, scopes, strict=True))
        numbers = {name: self.scopes.acquire(named[name], n) for name, n in Counter(names).items()}
        np.asarray(self.scope_numbers)[at] = list(map(numbers.__getitem__, names))
        return blocks

    def adopt_all(self, blocks: Sequence[int], records: Sequence[Record]) -> None:
        """Link blocks that are stored by now under their parents."""
        find, entry_at, adopt = self.find, self.entry_at, self.adopt
        for block, record in zip(blocks, records, strict=True):
            if parent := record.parent:
                # Only a block that starts at layer 0 can cover that layer.
                layer = record.layer
                adopt((layer and find(parent, layer)) or entry_at(parent, layer), block)

    def is_bare_tail(self, tail: Sequence[int], tier: int) -> bool:
        """Whether a block and these ancestors of it have no other children, and only `tier`."""
        tiers, first_children, siblings = self.tiers, self.first_children, self.next_siblings
        below = 0
        for block in tail:
            if tiers[block] != tier or first_children[block] != below or siblings[below]:
                return False
            below = block
        return True

    def discard_tail(self, tail: Sequence[int]) -> None:
        """For a tail that was bare, once no tier holds it."""
        if len(tail) < MIN_VECTOR_ITEMS:
            parents, needs, first_children = self.parents, self.needs, self.first_children
            for block, above in pairwise(tail):
                parents[block] = needs[block] = first_children[above] = 0
        else:
            at = np.fromiter(tail, np.intp, len(tail))
            np.asarray(self.parents)[at[:-1]] = np.asarray(self.needs)[at[:-1]] = 0
            np.asarray(self.first_children)[at[1:]] = 0
        self.disown(tail[-1])
        self._unlink(tail)

    def discard_if_unused(self, entry: int) -> None:
        if not (self.tiers[entry] or self.first_children[entry]):
            self._unlink((entry,))

    def _buckets(self, digests: Sequence[bytes]) -> NDArray[np.int64]:
        hashes = np.fromiter(map(xxh3_64_intdigest, digests), np.uint64, len(digests))
        return hashes.view(np.int64) & self._mask

    def _take_numbers(self, count: int) -> list[int]:
        numbers = self._unused[-count:].tolist()[::-1]
        del self._unused[-count:]
        first, self.end = self.end, self.end + count - len(numbers)
        numbers += range(first, self.end)
        return numbers

    def _unlink(self, unused: Sequence[int]) -> None:
        heads, mask, entries, following = self._heads, self._mask, self._entries, self._next
        for entry in unused:
            start = entry * _ENTRY_BYTES + DIGEST_OFFSET
            bucket = xxh3_64_intdigest(entries[start : start + DIGEST_BYTES]) & mask
            before = heads[bucket]
            if before == entry:
                heads[bucket] = following[entry]
            else:
                while following[before] != entry:
                    before = following[before]
                following[before] = following[entry]
        self._header[table.UNLINKS] += 1
        self._unused.extend(unused)

    def adopt(self, parent: int, child: int) -> None:
        """Link `child` under `parent`, unless that closes a cycle: then it starts a chain."""
        if parent == child or (self.first_children[child] and child in self.lineage(parent)):
            return
        sibling = self.first_children[parent]
        self.parents[child], self.first_children[parent] = parent, child
        self.needs[child] = parent if needs_ancestors(self.scope(child)) else 0
        self._previous_siblings[child], self.next_siblings[child] = 0, sibling
        if sibling:
            self._previous_siblings[sibling] = child

    def disown(self, child: int) -> None:
        parent = self.parents[child]
        if not parent:
            return
        before, after = self._previous_siblings[child], self.next_siblings[child]
        if before:
            self.next_siblings[before] = after
        else:
            self.first_children[parent] = after
        if after:
            self._previous_siblings[after] = before
        self.parents[child] = self.needs[child] = 0
        self._previous_siblings[child] = self.next_siblings[child] = 0
        self.discard_if_unused(parent)

    def children(self, entry: int) -> Iterator[int]:
        child = self.first_children[entry]
        while child:
            yield child
            child = self.next_siblings[child]

    def is_needed(self, entry: int) -> bool:
        """Whether a stored block, in any tier, would be useless without it."""
        has_children = self.first_children[entry] != 0
        return has_children and any(map(self.needs.__getitem__, self.children(entry)))

    def bytes_of(self, run: Sequence[int]) -> int:
        """What the blocks take, in whole pages."""
        sizes = list(map(self.sizes.__getitem__, run))
        is_uniform = sizes and sizes.count(sizes[0]) == len(sizes)
        return len(sizes) * padded(sizes[0]) if is_uniform else sum(map(padded, sizes))

    def lineage(self, entry: int) -> Iterator[int]:
        """`entry`, then its ancestors, up to the chain's first block or the first absent one."""
        while entry:
            yield entry
            entry = self.parents[entry]

    def requirements(self, entry: int) -> Iterator[int]:
        """`lineage`, as far as each block needs the next."""
        while entry:
            yield entry
            entry = self.needs[entry]

    def digest(self, entry: int) -> bytes:
        start = entry * _ENTRY_BYTES + DIGEST_OFFSET
        return self._entries[start : start + DIGEST_BYTES].tobytes()

    def packed_address(self, entry: int) -> bytes:
        start = entry * _ENTRY_BYTES + DIGEST_OFFSET
        digest = self._entries[start : start + DIGEST_BYTES].tobytes()
        return digest + self.first_layers[entry].to_bytes(4, "little")

    def digests(self, run: Sequence[int]) -> bytes:
        """Those of a run, joined."""
        if len(run) < MIN_BULK_BLOCKS:
            return b"".join(map(self.digest, run))
        return self._digests[np.fromiter(run, np.intp, len(run))].tobytes()

    def meta(self, block: int) -> BlockMeta:
        _, digest, layer, layers, size, _, _, _ = _unpack_entry(self._entries, block * _ENTRY_BYTES)
        parent = self.parents[block]
        return BlockMeta(
            Address(digest, layer),
            layers,
            size,
            self.checksums[block],
            self.digest(parent) if parent else None,
            self.scopes[self.scope_numbers[block]],
            self.first_puts[block],
        )

    def packed_metas(self, run: Sequence[int]) -> list[bytes]:
        """`pack_meta` of each block's `meta`, with no object in between."""
        entries, parents, numbers = self._entries, self.parents, self.scope_numbers
        checksums, first_puts = self.checksums, self.first_puts
        metas, number, scope, previous, digest = [], -1, b"", 0, b""
        for block in run:
            parent = parents[block]
            above = b"" if not parent else digest if parent == previous else self.digest(parent)
            _, digest, layer, layers, size, _, _, _ = _unpack_entry(entries, block * _ENTRY_BYTES)
            if numbers[block] != number:
                scope = self.scopes[number := numbers[block]].pack()
            checksum, put_ns, previous = checksums[block], first_puts[block], block
            metas.append(
                pack_fixed(digest, layer, layers, size, checksum, put_ns, parent, above, len(scope))
                + scope
            )
        return metas

    # The rest is `kvcached.abc.Blocks`.

    @property
    def is_flushing(self) -> bool:
        return self.flushes > 0

    def is_in_ram(self, block: int) -> bool:
        return self.tiers[block] & table.IN_RAM != 0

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
        blocks = np.asarray(run, np.intp)
        return not np.count_nonzero(np.asarray(self.parents).take(blocks[1:]) != blocks[:-1])

    def fingerprints(self, run: Sequence[int]) -> "array[int]":
        entries = np.frombuffer(self._entries, f"V{_ENTRY_BYTES}").take(run)
        words = entries.view(np.int64).reshape(-1, _ENTRY_BYTES // 8)
        # Callers choose digests, so any part of one may be all that tells it from another.
        hashes = words[:, _DIGEST_WORDS] @ _ODD_FACTORS + entries.view(np.uint32)[_LAYER_WORDS]
        return array("q", hashes.tobytes())
