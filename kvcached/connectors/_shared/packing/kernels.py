# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"
"""The Triton kernels that pack and unpack a batch straight between pages and page-locked blocks.

A thread takes four values at a time: eight bytes of a page, four low bytes and two bytes of codes.
A page is cut into pieces of one length, each of which is contiguous and lies within one tile.
"""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kvcached.connectors._shared.kernel import PROGRAMS, WARPS
from kvcached.connectors._shared.layout import Layout
from kvcached.wire import packed

# Tiles in one step of a program. Unpacking waits for the bus twice in each step.
_ROWS = 4

_MAGIC = tl.constexpr(int.from_bytes(packed.MAGIC, "little"))
_DIRECTORY = tl.constexpr(packed.HEADER_BYTES // 4)
_VALUES = tl.constexpr(packed.TILE_VALUES)
_QUADS = tl.constexpr(packed.TILE_VALUES // 4)
_MAX_BASE = tl.constexpr(packed.MAX_BASE)
_MAX_ABOVE_MEAN = tl.constexpr(packed.MAX_ABOVE_MEAN)
_POSITION_BITS = tl.constexpr(packed.POSITION_BITS)
_END_BITS = tl.constexpr(packed.END_BITS)
_END_MASK = tl.constexpr((1 << packed.END_BITS) - 1)
# A tile's exceptions in one step, and the zeros that end a block in one step.
_EXCEPTIONS = tl.constexpr(128)
_ZEROS = tl.constexpr(4096)
_HEADER_WORDS = tl.constexpr(9)


def table_of(
    layout: Layout,
    form: packed.Format,
    size: int,
    base: int,
    offsets: Sequence[int],
    pages: Sequence[int],
    flags: int,
) -> bytes:
    """All that a kernel needs to know about a batch, as 64-bit words.

    At the address `flags` is a zero byte for each block, which is set if the block fails. With a
    `size` of 0, packing writes nothing else.
    """
    places = form.tiles_at, form.exceptions_at, form.max_exceptions
    header = [base, flags, size, len(pages), len(layout.pieces), form.plain_bytes // 2, *places]
    return b"".join([array("q", header), layout.pieces.data, array("q", [*offsets, *pages])])


def constants(layout: Layout) -> dict[str, object]:
    """What the kernels are compiled for."""
    return {"PIECE_QUADS": layout.piece_bytes // 8, "ROWS": _ROWS}


def launch(table: torch.Tensor, layout: Layout, to_pages: bool) -> None:
    """Queue a batch on the current stream. All its addresses are multiples of 16."""
    kernel = unpack_tiles if to_pages else pack_blocks
    kernel[(PROGRAMS,)](table, **constants(layout), num_warps=WARPS)


@triton.jit
def pack_blocks(table, PIECE_QUADS: tl.constexpr, ROWS: tl.constexpr):
    """One program packs a whole block, so its exceptions come in order with no atomic add."""
    arena, flags, size, blocks, pieces, piece_count, offsets = _batch(table)
    values, tiles, tiles_at, exceptions_at, max_exceptions = _format(table)
    writes = size > 0
    quads = tl.arange(0, _QUADS)[None, :]
    block = tl.program_id(0)
    while block < blocks:
        start = arena + tl.load(offsets + block)
        page = tl.load(offsets + blocks + block)
        head = start.to(tl.pointer_type(tl.int32))
        exceptions = (start + exceptions_at).to(tl.pointer_type(tl.int16))
        used = tl.full([], 0, tl.int32)
        first = tl.full([], 0, tl.int32)
        while (first < tiles) & (used <= max_exceptions):
            tile = first + tl.arange(0, ROWS)
            count, lows_at, codes_at, inside = _in_block(start + tiles_at, tile, values)
            in_page, exists = _in_page(pieces, piece_count, page, first, PIECE_QUADS, ROWS)
            words = tl.reshape(tl.load(in_page, exists, 0), [ROWS, _QUADS]).to(tl.uint64)
            highs = _even_bytes(words >> 8)
            codes = highs & 0x07070707 | highs >> 4 & 0x08080808
            codes = (codes | codes >> 4) & 0x00FF00FF
            tl.store(lows_at, _even_bytes(words), inside & writes)
            tl.store(codes_at, (codes | codes >> 8).to(tl.uint16), inside & writes)

            magnitudes = highs & 0x7F7F7F7F
            base = _base_for(magnitudes, count)
            # Each byte is 0 if its value lies in the window.
            beyond = (magnitudes + (128 - base[:, None]).to(tl.uint32) * 0x01010101) & 0x78787878
            outside = tl.where(inside, (beyond + 0x78787878) >> 7 & 0x01010101, 0)
            in_quad = (outside * 0x01010101 >> 24).to(tl.int32)
            in_tile = tl.sum(in_quad, 1)
            ends = used + tl.cumsum(in_tile, 0)
            at = (ends - in_tile)[:, None] + tl.cumsum(in_quad, 1) - in_quad
            # Each round stores the first exception that is left in each quad. Few have a second.
            rounds = tl.max(tl.max(in_quad, 1), 0)
            while rounds > 0:
                rest = outside & outside - 1
                lane = ((outside ^ rest) * 0x00010203 >> 24).to(tl.int32)
                upper = (magnitudes.to(tl.int32) >> 8 * lane + 3) & 15
                exception = (4 * quads + lane | upper << _POSITION_BITS).to(tl.int16)
                tl.store(
                    exceptions + at, exception, (outside != 0) & (at < max_exceptions) & writes
                )
                outside = rest
                at += 1
                rounds -= 1
            tl.store(head + _DIRECTORY + tile, ends | base << _END_BITS, (tile < tiles) & writes)
            used += tl.sum(in_tile, 0)
            first += ROWS
        if used > max_exceptions:
            tl.store(flags + block, 1)
        elif writes:
            tl.store(head, _MAGIC)
            tl.store(head + 1, 2 * values)
            # The room may hold an evicted block's bytes.
            gap = _DIRECTORY + tiles + tl.arange(0, 32)
            tl.store(head + gap, 0, gap < tiles_at // 4)
            end = (size - exceptions_at) // 2
            while used < end:
                zeros = used + tl.arange(0, _ZEROS)
                tl.store(exceptions + zeros, 0, zeros < end)
                used += _ZEROS
        block += tl.num_programs(0)


@triton.jit
def unpack_tiles(table, PIECE_QUADS: tl.constexpr, ROWS: tl.constexpr):
    """Only exceptions' addresses depend on what a block holds, and each is checked first."""
    arena, flags, _, blocks, pieces, piece_count, offsets = _batch(table)
    values, tiles, tiles_at, exceptions_at, max_exceptions = _format(table)
    steps = (tiles + ROWS - 1) // ROWS
    item = tl.program_id(0)
    while item < blocks * steps:
        block, first = item // steps, item % steps * ROWS
        start = arena + tl.load(offsets + block)
        page = tl.load(offsets + blocks + block)
        head = start.to(tl.pointer_type(tl.int32))
        tile = first + tl.arange(0, ROWS)
        count, lows_at, codes_at, inside = _in_block(start + tiles_at, tile, values)
        # These loads all cross the bus together.
        magic = tl.load(head, first == 0, _MAGIC)
        plain_bytes = tl.load(head + 1, first == 0, 2 * values)
        entry = tl.load(head + _DIRECTORY + tile, tile < tiles, 0)
        before = tl.load(head + _DIRECTORY + tile - 1, (tile > 0) & (tile < tiles), 0)
        lows = tl.load(lows_at, inside, 0)
        codes = tl.load(codes_at, inside, 0).to(tl.uint32)

        base = entry >> _END_BITS & 255
        begin, end = before & _END_MASK, entry & _END_MASK
        is_bad = (base > _MAX_BASE) | (begin > end) | (end > max_exceptions) | (end - begin > count)
        codes = (codes | codes << 8) & 0x00FF00FF
        codes = (codes | codes << 4) & 0x0F0F0F0F
        bases = base[:, None].to(tl.uint32) * 0x01010101
        above = ((codes | 0x08080808) - (bases & 0x07070707)) & 0x07070707
        highs = (bases + above) | (codes & 0x08080808) << 4
        words = (_spread(lows) | _spread(highs) << 8).to(tl.int64)
        in_page, exists = _in_page(pieces, piece_count, page, first, PIECE_QUADS, ROWS)
        tl.store(in_page, tl.reshape(words, [ROWS * _QUADS // PIECE_QUADS, PIECE_QUADS]), exists)

        # Other threads stored the values that the exceptions correct.
        tl.debug_barrier()
        exceptions = (start + exceptions_at).to(tl.pointer_type(tl.uint16))
        wanted = tl.where(is_bad, 0, end - begin)
        most = tl.max(wanted, 0)
        done = tl.full([], 0, tl.int32)
        while done < most:
            index = done + tl.arange(0, _EXCEPTIONS)[None, :]
            is_wanted = index < wanted[:, None]
            at = exceptions + begin[:, None] + index
            exception = tl.load(at, is_wanted, 0).to(tl.int32)
            earlier = tl.load(at - 1, is_wanted & (index > 0), 0).to(tl.int32) & _VALUES - 1
            position = exception & _VALUES - 1
            is_right = (position < count[:, None]) & ((index == 0) | (position > earlier))
            is_bad |= tl.max((is_wanted & ~is_right).to(tl.int32), 1) != 0
            is_wanted &= is_right
            byte = 2 * (tile[:, None] * _VALUES + position) + 1
            piece = pieces + 2 * (byte // (8 * PIECE_QUADS))
            high = tl.load(piece, is_wanted, 0) + tl.load(piece + 1, is_wanted, 0) * page
            high = (high + byte % (8 * PIECE_QUADS)).to(tl.pointer_type(tl.uint8))
            kept = tl.load(high, is_wanted, 0).to(tl.int32) & 0x87
            tl.store(high, (kept | exception >> _POSITION_BITS << 3).to(tl.uint8), is_wanted)
            done += _EXCEPTIONS
        is_foreign = (magic != _MAGIC) | (plain_bytes != 2 * values)
        tl.store(flags + block, 1, is_foreign | (tl.max(is_bad.to(tl.int32), 0) != 0))
        item += tl.num_programs(0)


@triton.jit
def _batch(table):
    flags = tl.load(table + 1).to(tl.pointer_type(tl.int8))
    size, blocks = tl.load(table + 2).to(tl.int32), tl.load(table + 3).to(tl.int32)
    pieces, piece_count = table + _HEADER_WORDS, tl.load(table + 4).to(tl.int32)
    return tl.load(table), flags, size, blocks, pieces, piece_count, pieces + 2 * piece_count


@triton.jit
def _format(table):
    values, tiles_at = tl.load(table + 5).to(tl.int32), tl.load(table + 6).to(tl.int32)
    exceptions_at, max_exceptions = tl.load(table + 7).to(tl.int32), tl.load(table + 8).to(tl.int32)
    return values, (values + _VALUES - 1) // _VALUES, tiles_at, exceptions_at, max_exceptions


@triton.jit
def _in_block(start, tile, values):
    """Each tile's number of values, and for each four of them two addresses and a mask."""
    count = tl.minimum(tl.maximum(values - tile * _VALUES, 0), _VALUES)
    lows = start + tile * (_VALUES // 2 * 3)
    # With these hints a thread takes 16 low bytes and their codes with one instruction each. With
    # 16 bytes of codes it would need two for the low bytes, each touching half of every sector.
    codes = tl.multiple_of((lows + count).to(tl.pointer_type(tl.uint16)), 8)
    lows = tl.multiple_of(lows.to(tl.pointer_type(tl.uint32)), 16)
    quads = tl.arange(0, _QUADS)[None, :]
    inside = quads < tl.multiple_of(count // 4, 16)[:, None]
    return count, lows[:, None] + quads, codes[:, None] + quads, inside


@triton.jit
def _in_page(pieces, piece_count, page, first, PIECE_QUADS: tl.constexpr, ROWS: tl.constexpr):
    """The address of each four values from tile `first` on, a piece in each row, and a mask."""
    piece = first * (_QUADS // PIECE_QUADS) + tl.arange(0, ROWS * _QUADS // PIECE_QUADS)
    row = pieces + 2 * tl.minimum(piece, piece_count - 1)
    start = (tl.load(row) + tl.load(row + 1) * page).to(tl.pointer_type(tl.int64))
    quads = tl.multiple_of(start, 16)[:, None] + tl.arange(0, PIECE_QUADS)[None, :]
    return quads, (piece < piece_count)[:, None]


@triton.jit
def _base_for(magnitudes, count):
    a, b = magnitudes & 127, magnitudes >> 8 & 127
    c, d = magnitudes >> 16 & 127, magnitudes >> 24
    largest = tl.max(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)).to(tl.int32), 1)
    mean = tl.sum((a + b + c + d).to(tl.int32), 1) // tl.maximum(count, 1)
    return tl.maximum(tl.minimum(largest, mean + _MAX_ABOVE_MEAN) - 7, 0)


@triton.jit
def _even_bytes(words):
    words &= 0x00FF00FF00FF00FF
    words = (words | words >> 8) & 0x0000FFFF0000FFFF
    return (words | words >> 16).to(tl.uint32)


@triton.jit
def _spread(bytes4):
    """The inverse of `_even_bytes`."""
    words = bytes4.to(tl.uint64)
    words = (words | words << 16) & 0x0000FFFF0000FFFF
    return (words | words << 8) & 0x00FF00FF00FF00FF
