"""Every block's metadata, in columns indexed by block number."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcached.address import Address, Scope
from kvcached.block import BlockMeta, padded, padded_sum
from kvcached.core.entries import ENTRY_BYTES, Entries, Indexes, unpack_entry
from kvcached.core.flat import MIN_VECTOR_ITEMS, integers
from kvcached.core.scopes import ScopeTable, needs_ancestors
from kvcached.wire import table
from kvcached.wire.meta import pack_fixed
from kvcached.wire.record_columns import Records
from kvcached.wire.table import IN_RAM, STORED, Layout

_BLOCK_MASK = (1 << 32) - 1
_MIN_CHECKED_AT_ONCE = 128
_MAX_CLIMBS_AT_ONCE = 24

Times = NDArray[np.float64]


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


class Catalog(Entries):
    """Describes blocks and links them into chains. `Store` decides what they hold."""

    def __init__(self, layout: Layout, memory: memoryview) -> None:
        super().__init__(layout, memory)
        capacity = self.capacity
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
        self.flushes = 0
        """How many are under way."""

    def resolve(self, token: int) -> int:
        """The token's block, or 0 if it has left the store since, even if it has come back."""
        block = token & _BLOCK_MASK
        return block if self.tokens[block] == token and self.tiers[block] & STORED else 0

    def next_serial(self) -> int:
        """Added to a block's number, it makes a new token."""
        self._admissions = (self._admissions + 1) & _BLOCK_MASK >> 1
        return self._admissions << 32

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
        self._name(at, chain.digests)
        np.asarray(self.first_layers)[at] = chain.layer
        np.asarray(self.layer_counts)[at] = chain.layers
        np.asarray(self.sizes)[at] = chain.sizes
        np.asarray(self.pages)[at] = chain.slots
        np.asarray(self.tiers)[at] = IN_RAM
        generations[at] += 1
        self._link(at, self._buckets(chain.digests))
        if parent:
            self.adopt(parent, blocks[0])
        np.asarray(self.parents)[at[1:]] = at[:-1]
        if needs_ancestors(chain.scope):
            np.asarray(self.needs)[at[1:]] = at[:-1]
        np.asarray(self.first_children)[at[:-1]] = at[1:]
        return blocks

    def enter_records(self, records: Records, last_uses: Times) -> list[int]:
        """Number blocks that are not stored, a column at a time. `adopt_all` must follow."""
        rows = records.rows
        at = self.entries_at(records.column("digest"), rows["layer"])
        generations = np.asarray(self.generations)
        generations[at] += 1
        np.asarray(self.layer_counts)[at], np.asarray(self.sizes)[at] = rows["layers"], rows["size"]
        generations[at] += 1
        np.asarray(self.checksums)[at] = rows["checksum"]
        np.asarray(self.first_puts)[at] = rows["first_put_ns"]
        np.asarray(self.touches)[at] = last_uses
        np.asarray(self.tokens)[at] = at + self.next_serial()
        # By identity, because a scope's own hash is slow.
        names = list(map(id, records.scopes))
        named = dict(zip(names, records.scopes, strict=True))
        numbers = {name: self.scopes.acquire(named[name], n) for name, n in Counter(names).items()}
        np.asarray(self.scope_numbers)[at] = list(map(numbers.__getitem__, names))
        return at.tolist()  # type: ignore[no-any-return]

    def adopt_all(self, blocks: Sequence[int], records: Records) -> None:
        """Link blocks that are stored by now under their parents."""
        rows, children = records.rows, np.array(blocks)
        follows = rows["has_parent"] != 0
        # Only a block that starts at layer 0 can cover that layer.
        plain = (follows & (rows["layer"] == 0)).nonzero()[0]
        # The first child of each parent.
        firsts = dict(zip(rows["parent"][plain[::-1]].tolist(), plain[::-1].tolist(), strict=True))
        at = np.fromiter(firsts.values(), np.intp, len(firsts))
        parents = self.entries_at(list(firsts), np.zeros(len(firsts), np.intp))
        is_safe = self._surely_no_cycle(parents, children[at])
        self._adopt_each(parents[is_safe], children[at[is_safe]])
        follows[at[is_safe]] = False
        left = children[follows].tolist(), *(rows[n][follows].tolist() for n in ("parent", "layer"))
        for block, parent, layer in zip(*left, strict=True):
            self.adopt(self.find(parent, layer) or self.entry_at(parent, layer), block)

    def _surely_no_cycle(self, parents: Indexes, children: Indexes) -> NDArray[np.bool_]:
        """For each new link, whether its parent's chain soon ends, and not at one of `children`."""
        up, heads = np.asarray(self.parents), parents
        for _ in range(_MAX_CLIMBS_AT_ONCE):
            if not (above := up.take(heads)).any():
                break
            heads = np.where(above, above, heads)
        return (up.take(heads) == 0) & ~np.isin(heads, children, kind="sort")  # type: ignore[no-any-return]

    def _adopt_each(self, parents: Indexes, children: Indexes) -> None:
        """`adopt` for links that share no parent and close no cycle."""
        first_children, previous = (
            np.asarray(self.first_children),
            np.asarray(self._previous_siblings),
        )
        siblings = np.asarray(self.next_siblings)[children] = first_children[parents]
        np.asarray(self.parents)[children], first_children[parents] = parents, children
        previous[children] = 0
        previous[siblings[siblings != 0]] = children[siblings != 0]
        if standalone := self.scopes.standalone:
            scopes = np.asarray(self.scope_numbers)[children].tolist()
            parents = np.where([scope in standalone for scope in scopes], 0, parents)
        np.asarray(self.needs)[children] = parents

    def is_bare_tail(self, tail: Sequence[int], tier: int) -> bool:
        """Whether a block and these ancestors of it have no other children, and only `tier`."""
        tiers, first_children, siblings = self.tiers, self.first_children, self.next_siblings
        if len(tail) >= _MIN_CHECKED_AT_ONCE:
            at = np.fromiter((0, *tail), np.intp, len(tail) + 1)
            faults = np.asarray(first_children)[at[1:]] != at[:-1]
            faults |= np.asarray(tiers)[at[1:]] != tier
            return not (faults.any() or np.asarray(siblings)[at[:-1]].any())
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

    def adopt(self, parent: int, child: int) -> None:
        """Link `child` under `parent`, unless that closes a cycle: then it starts a chain."""
        parents, first_children, above = self.parents, self.first_children, parent
        if first_children[child]:
            while above and above != child:
                above = parents[above]
        if above == child:
            return
        sibling = first_children[parent]
        parents[child], first_children[parent] = parent, child
        self.needs[child] = 0 if self.scope_numbers[child] in self.scopes.standalone else parent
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
        if len(run) < 2:
            return padded(self.sizes[run[0]]) if run else 0
        return padded_sum(itemgetter(*run)(self.sizes))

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

    def meta(self, block: int) -> BlockMeta:
        _, digest, layer, layers, size, _, _, _ = unpack_entry(self._entries, block * ENTRY_BYTES)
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
            _, digest, layer, layers, size, _, _, _ = unpack_entry(entries, block * ENTRY_BYTES)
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
