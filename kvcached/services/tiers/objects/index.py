"""Which pack holds which block, as this node last saw the bucket."""

from array import array
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvcached.address import Address, Scope
from kvcached.wire.objects import MAX_BLOCKS, Row, Table

# A stripe is read in one request. A chain's ends cut some short, so this is above 8 MiB.
_MIN_STRIPE_BYTES = 10 << 20
_MAX_STRIPE_BLOCKS = 1024
# So that no dictionary's growth holds up the event loop.
_SHARDS = 256
_MAX_CACHED_LAYERS = 1024


class Pack:
    """One object."""

    def __init__(self, name: str, table: Table, table_bytes: int, written_ns: int) -> None:
        self.name = name
        self.table = table
        self.scope = table.scope
        self.written_ns = written_ns
        rows = list(table.rows())
        self.blocks = len(rows)
        self.offsets = array("Q", accumulate((row.size for row in rows), initial=table_bytes))
        """Where each block starts, and where the last one ends."""
        self.size = self.offsets[-1]
        self.oldest_ns = min(row.first_put_ns for row in rows)
        self.latest_ns = max(row.first_put_ns for row in rows)
        self.run_starts = array(
            "H", (at for at, row in enumerate(rows) if not at or row.parent != rows[at - 1].digest)
        )
        """The positions of the blocks that do not follow the one before them."""
        self.number = 0
        """0 unless it is in the index."""
        self._stripes = max(self.size // _MIN_STRIPE_BYTES, -(-self.blocks // _MAX_STRIPE_BLOCKS))

    def stripe_of(self, position: int) -> int:
        return self.offsets[position] * self._stripes // self.size


class Place(NamedTuple):
    pack: Pack
    position: int
    row: Row


class Index:
    """Of two packs with the same block, it names the later one."""

    def __init__(self) -> None:
        self.packs: dict[str, Pack] = {}
        self.size = self.blocks = 0
        self.scopes: Counter[Scope] = Counter()
        self._numbered: dict[int, Pack] = {}
        self._last_number = 0
        # Only integers, which the garbage collector does not walk.
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        self._ranges: Counter[tuple[int, int]] = Counter()
        """How many blocks have each first layer and count of layers."""
        self._first_layers: dict[int, list[int]] = {}
        """For a layer, the first layers of the ranges that cover it."""

    def find(self, address: Address) -> Place | None:
        digest, layer = address
        if (firsts := self._first_layers.get(layer)) is None:
            if len(self._first_layers) == _MAX_CACHED_LAYERS:
                self._first_layers.clear()
            covering = {first for first, count in self._ranges if 0 <= layer - first < count}
            firsts = self._first_layers[layer] = sorted(covering)
        for first in firsts:
            key = xxh3_64_intdigest(digest, first)
            if entry := self._shards[key % _SHARDS].get(key):
                pack, position = self._numbered[entry // MAX_BLOCKS], entry % MAX_BLOCKS
                row = pack.table.row(position)
                if row.digest == digest and 0 <= layer - row.layer < row.layers:
                    return Place(pack, position, row)
        return None

    def add(self, pack: Pack, *, is_latest: bool = False) -> None:
        if pack.name in self.packs:
            return
        pack.number = self._last_number = self._last_number + 1
        self.packs[pack.name] = self._numbered[pack.number] = pack
        for entry, row in enumerate(pack.table.rows(), pack.number * MAX_BLOCKS):
            key = xxh3_64_intdigest(row.digest, row.layer)
            shard = self._shards[key % _SHARDS]
            rival = self._numbered.get(shard.get(key, 0) // MAX_BLOCKS)
            if is_latest or not rival or rival.written_ns <= pack.written_ns:
                shard[key] = entry
        self._count(pack, 1)

    def remove(self, name: str) -> None:
        if pack := self.packs.pop(name, None):
            for position, row in enumerate(pack.table.rows()):
                self.forget(Place(pack, position, row))
            del self._numbered[pack.number]
            pack.number = 0
            self._count(pack, -1)

    def forget(self, place: Place) -> None:
        """Stop naming one block."""
        key = xxh3_64_intdigest(place.row.digest, place.row.layer)
        shard = self._shards[key % _SHARDS]
        if shard.get(key) == place.pack.number * MAX_BLOCKS + place.position:
            del shard[key]

    def _count(self, pack: Pack, sign: int) -> None:
        self.size += sign * pack.size
        self.blocks += sign * pack.blocks
        self.scopes[pack.scope] += sign
        if not self.scopes[pack.scope]:
            del self.scopes[pack.scope]
        for layers, blocks in Counter(row[1:3] for row in pack.table.rows()).items():
            self._ranges[layers] += sign * blocks
            if self._ranges[layers] in (0, sign * blocks):
                self._first_layers.clear()
            if not self._ranges[layers]:
                del self._ranges[layers]
