# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""The Triton kernel that copies a batch straight between page-locked blocks and their pages."""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kvcached.connectors._shared.layout import MAX_CHUNK_BYTES, Layout

# Enough to fill PCIe 5, which leaves the rest of an H100's 132 multiprocessors to the engine.
PROGRAMS = 16
WARPS = 16
# What a program moves in one step. Triton vectorises only if that is at least two chunks.
_STEP_BYTES = 2 * MAX_CHUNK_BYTES
_WORDS = {16: tl.int64, 8: tl.int64, 4: tl.int32, 2: tl.int16, 1: tl.int8}


def table_of(
    layout: Layout, base: int, offsets: Sequence[int], pages: Sequence[int], to_pages: bool
) -> bytes:
    """All that the kernel needs to know about a batch, as 64-bit words."""
    header = array("q", [base, to_pages, len(layout.chunks), len(pages)])
    return b"".join([header, layout.chunks.data, array("q", offsets), array("q", pages)])


def constants(layout: Layout, alignment: int) -> dict[str, object]:
    """What the kernel is compiled for."""
    word_bytes, chunk_bytes = min(alignment, 8), max(layout.chunk_bytes, 16)
    return {
        "WORD": _WORDS[alignment],
        "WORD_BYTES": word_bytes,
        "ALIGNMENT": alignment,
        "ROWS": min(_STEP_BYTES // chunk_bytes, 128),
        "WIDTH": chunk_bytes // word_bytes,
    }


def launch(table: torch.Tensor, layout: Layout, alignment: int) -> None:
    """Queue a batch on the current stream. `alignment` divides all its addresses and lengths."""
    copy_chunks[(PROGRAMS,)](table, **constants(layout, alignment), num_warps=WARPS)


@triton.jit
def copy_chunks(
    table,
    WORD: tl.constexpr,
    WORD_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    base = tl.load(table)
    to_pages = tl.load(table + 1) != 0
    chunk_count = tl.load(table + 2).to(tl.int32)
    block_count = tl.load(table + 3).to(tl.int32)
    chunks = table + 4
    offsets = chunks + 4 * chunk_count
    pages = offsets + block_count
    items = chunk_count * block_count
    lanes = tl.arange(0, WIDTH)[None, :]
    first = tl.program_id(0) * ROWS
    while first < items:
        wanted = first + tl.arange(0, ROWS)
        item = tl.minimum(wanted, items - 1)
        block = item // chunk_count
        chunk = chunks + 4 * (item % chunk_count)
        in_page = tl.load(chunk) + tl.load(chunk + 1) * tl.load(pages + block)
        in_block = base + tl.load(offsets + block) + tl.load(chunk + 2)
        words = tl.where(wanted < items, tl.load(chunk + 3).to(tl.int32) // WORD_BYTES, 0)
        source = tl.where(to_pages, in_block, in_page).to(tl.pointer_type(WORD))
        target = tl.where(to_pages, in_page, in_block).to(tl.pointer_type(WORD))
        # The hints let a thread move 16 bytes with one instruction.
        source = tl.multiple_of(source, ALIGNMENT)
        target = tl.multiple_of(target, ALIGNMENT)
        words = tl.multiple_of(words, ALIGNMENT // WORD_BYTES)
        inside = lanes < words[:, None]
        tl.store(target[:, None] + lanes, tl.load(source[:, None] + lanes, inside), inside)
        first += tl.num_programs(0) * ROWS
