"""Finding and reading blocks through shared memory, with no round trip.

`kvcached.wire.table` has the rules that make this safe. Whatever cannot be settled here is left
for the daemon: these calls stop there and say `UNSURE`.
"""

import enum
import platform
import struct
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from kvcached import accel
from kvcached.block import PAGE_BYTES, Tier
from kvcached.wire import table
from kvcached.wire.table import ENTRY, IN_RAM, STORED, Layout, nearest_tier

_MAX_PROBES = 2048
_ENTRY_BYTES = ENTRY.size
_unpack_entry = ENTRY.unpack_from


class Stop(enum.Enum):
    """Why a walk over digests ended."""

    END = enum.auto()
    MISS = enum.auto()
    UNSURE = enum.auto()


_STOPS = _END, _MISS, _UNSURE = tuple(Stop)


class TableReader:
    is_usable = platform.machine() in ("x86_64", "AMD64")
    """The daemon's plain stores keep their order only on x86, as do the loads made here."""

    def __init__(self, layout: Layout, memory: memoryview, arena: memoryview) -> None:
        self._header = layout.header(memory).cast("Q")
        self._heads = layout.heads(memory)
        self._mask = layout.buckets - 1
        self._entries = layout.entries(memory)
        self._generations = layout.generations(memory)
        self._arena = arena
        self.native = None
        if accel.ENABLED:
            self.native = accel.native.SharedTable(
                table.VERSION, memory, arena, layout.buckets, layout.entries_offset, layout.capacity
            )

    def match(self, digests: Sequence[bytes], layer: int, run: list[int]) -> Stop:
        """Append to `run` the leading blocks that RAM or the SSD holds."""
        if self.native:
            return _STOPS[self.native.match(digests, layer, run)]
        for digest in digests:
            found = self._find(digest, layer)
            if isinstance(found, Stop):
                return found
            run.append(found[0])
        return _END

    def read(
        self,
        digests: Sequence[bytes],
        start: int,
        layer: int,
        whole: bool,
        out: "list[bytes | None] | Sequence[memoryview]",
        run: list[int],
    ) -> Stop:
        """Read RAM blocks from position `start` on, appending each one's number to `run`.

        `out` has, for each digest, a buffer to fill or a None to replace with the bytes.
        """
        if self.native:
            return _STOPS[self.native.read(digests, start, layer, whole, out, run)]
        arena, generations = self._arena, self._generations
        for position in range(start, len(digests)):
            found = self._find(digests[position], layer)
            if isinstance(found, Stop):
                return found
            block, (generation, _, first_layer, layers, size, tiers, page, _) = found
            offset = page * PAGE_BYTES
            if not whole:
                size //= layers
                offset += (layer - first_layer) * size
            elif layer != first_layer:
                return _UNSURE
            source, target = arena[offset : offset + size], out[position]
            if not tiers & IN_RAM or not 0 < size == len(source):
                return _UNSURE
            if isinstance(target, memoryview):
                if len(target) != size:
                    return _UNSURE
                target[:] = source
                if generations[block] != generation:
                    return _UNSURE
            else:
                data = source.tobytes()
                if generations[block] != generation:
                    return _UNSURE
                out[position] = data  # type: ignore[index]
            run.append(block)
        return _END

    def locate(self, digest: bytes, layer: int) -> Tier | Stop:
        unlinks = self._header[table.UNLINKS]
        entry, held = self._heads[xxh3_64_intdigest(digest) & self._mask], 0
        try:
            for _ in range(_MAX_PROBES):
                if not entry:
                    if self._header[table.UNLINKS] != unlinks:
                        break
                    return nearest_tier(held) or _MISS
                generation, name, first, layers, _, tiers, _, following = _unpack_entry(
                    self._entries, entry * _ENTRY_BYTES
                )
                if name == digest:
                    if generation & 1 or self._generations[entry] != generation:
                        break
                    if 0 <= layer - first < layers:
                        held |= tiers
                entry = following
        except struct.error:
            pass
        return _UNSURE

    def _find(
        self, digest: bytes, layer: int
    ) -> tuple[int, tuple[int, bytes, int, int, int, int, int, int]] | Stop:
        unlinks = self._header[table.UNLINKS]
        entry = self._heads[xxh3_64_intdigest(digest) & self._mask]
        probes = 0
        while entry:
            try:
                fields = _unpack_entry(self._entries, entry * _ENTRY_BYTES)
            except struct.error:
                return _UNSURE
            if fields[1] == digest:
                generation, _, first, layers, _, tiers, _, _ = fields
                if generation & 1 or self._generations[entry] != generation:
                    return _UNSURE
                if tiers & STORED and 0 <= layer - first < layers:
                    return entry, fields
            entry = fields[7]
            if (probes := probes + 1) == _MAX_PROBES:
                return _UNSURE
        return _MISS if self._header[table.UNLINKS] == unlinks else _UNSURE
