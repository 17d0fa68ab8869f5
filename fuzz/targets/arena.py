"""The arena's metadata: a ledger given to the real recovery, and the shared table's header."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import attrs

from fuzz.parts import (
    FIRST_PUT_NS,
    LONG_SCOPE,
    SCOPE,
    Choices,
    digest,
    parse,
    payload,
    run,
    sample_meta,
)
from kvcached.block import PAGE_BYTES, BlockMeta, checksum, padded
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Limits, Store
from kvcached.errors import StartupError
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.warm.cells import SUFFIX, CellFile
from kvcached.services.warm.ledger import Ledger
from kvcached.services.warm.recovery import Recovery
from kvcached.wire import ledger, table
from kvcached.wire.ledger import CELL_BYTES

_LEDGER, _TABLE = range(2)
_PAGES = 8
_ARENA = b"".join(payload(page, PAGE_BYTES) for page in range(_PAGES))
_LIVE_SESSION = 1
_BODY_BYTES = CELL_BYTES - 8
_DAMAGED = 0xFF
_TABLE_BYTES = 1 << 18


def seeds() -> Iterator[bytes]:
    cells = [
        ledger.pack_header(len(_ARENA)),
        *ledger.pack_scope(SCOPE),
        *ledger.pack_scope(LONG_SCOPE),
        _pack_block(1, sample_meta(1)),
        _pack_block(2, sample_meta(2, PAGE_BYTES)),
        _pack_block(5, sample_meta(5, 8, LONG_SCOPE)),
        *ledger.pack_lease(_LIVE_SESSION, [(2, PAGE_BYTES), (6, 2 * PAGE_BYTES)]),
        *ledger.pack_lease(_LIVE_SESSION + 1, [(3, PAGE_BYTES)]),
    ]
    two_pages = checksum(_ARENA[6 * PAGE_BYTES :])
    sliding = attrs.evolve(sample_meta(6), size=2 * PAGE_BYTES, checksum=two_pages)
    slide = _pack_block(6, sliding), ledger.SlideCell(6, 5, 2, 0).pack()
    for each in (cells, [*cells[:2], *slide]):
        yield bytes([_LEDGER]) + b"".join(b"\0" + cell[:_BODY_BYTES] for cell in each)
    yield bytes([_TABLE]) + table.Layout.for_entries(100).pack()


def _pack_block(slot: int, meta: BlockMeta) -> bytes:
    shape = meta.address, meta.layers, meta.size, meta.checksum, meta.first_put_ns
    return ledger.BlockCell(slot, ledger.scope_key(meta.scope), *shape, meta.parent).pack()


def check(data: bytes) -> None:
    choices = Choices(data)
    if choices.among(range(2)) == _TABLE:
        _check_table(choices.rest())
        return
    cells = []
    while choices:
        # Sealed here, or every change would stop at the checksum.
        is_damaged, body = choices.number() == _DAMAGED, choices.take(_BODY_BYTES)
        seal = checksum(body) + is_damaged if any(body) else 0
        cells.append(body + (seal % 2**64).to_bytes(8, "little"))
    with tempfile.TemporaryDirectory() as folder:
        run(partial(_check_ledger, Path(folder, "arena"), b"".join(cells)))


def _check_table(header: bytes) -> None:
    if layout := parse(lambda raw: table.Layout.unpack(raw, _TABLE_BYTES), header):
        assert header.startswith(layout.pack())
        memory = memoryview(bytes(_TABLE_BYTES))
        assert len(layout.heads(memory)) == layout.buckets
        assert len(layout.generations(memory)) == len(layout.field(memory, table.NEXT))
        assert len(layout.generations(memory)) == layout.capacity
        assert layout.touches_offset + 8 * layout.capacity <= _TABLE_BYTES


async def _check_ledger(arena: Path, content: bytes) -> None:
    path = Path(f"{arena}{SUFFIX}")
    arena.write_bytes(_ARENA)
    path.write_bytes(content)
    try:
        left = await _start(arena)
    except StartupError:
        assert (path.read_bytes(), arena.read_bytes()) == (content, _ARENA), "a refusal wrote"
        return
    await _start(arena, left)


async def _start(arena: Path, expected: set[BlockMeta] | None = None) -> set[BlockMeta]:
    """Recover, check, and put one more block. Returns what the next start must find."""
    with closing(CellFile(arena, len(_ARENA))) as cells, arena.open("a+b") as file:
        file.truncate(len(_ARENA))
        memory = memoryview(mmap.mmap(file.fileno(), len(_ARENA)))
        store = Store(Limits(len(_ARENA), gpu_blocks=0), LruPolicy, ram=memory)
        admission, locks = Admission(store), SessionLocks(cells.fd)
        lock = locks.take(_LIVE_SESSION)
        try:
            async with running(Recovery(store, admission, Ledger(store, cells), locks).run):
                recovered = _check_blocks(store)
                if expected is not None:
                    assert recovered == expected, "a restart lost or invented a block"
                    return recovered
                _put(store, admission)
                return _check_blocks(store)
        finally:
            os.close(lock)


def _put(store: Store, admission: Admission) -> None:
    # No digest in the ledger can be foreseen to be this one's.
    name = digest(0)[:24] + checksum(b"".join(map(store.catalog.digest, _blocks(store)))).to_bytes(
        8
    )
    put, data = Put(SCOPE, [name], [PAGE_BYTES], store.marks.stamp(FIRST_PUT_NS)), b"new!" * 1024
    if slots := admission.reserve(put, 0):
        store.arena.view(slots[0])[:] = data
        assert admission.commit(put, slots, [checksum(data)], 0) == 1


def _blocks(store: Store) -> list[int]:
    return [block for block in range(store.catalog.end) if store.catalog.tiers[block]]


def _check_blocks(store: Store) -> set[BlockMeta]:
    metas, extents = set(), []
    for block in _blocks(store):
        meta, start = store.catalog.meta(block), store.catalog.pages[block] * PAGE_BYTES
        data = store.arena.memory[start : start + meta.size]
        assert len(data) == meta.size and checksum(data) == meta.checksum, "wrong bytes"
        metas.add(meta)
        extents.append((start, start + padded(meta.size)))
    assert all(one[1] <= other[0] for one, other in pairwise(sorted(extents))), "blocks overlap"
    held = sum(end - start for start, end in extents)
    assert held <= store.arena.used_bytes <= held + store.arena.pinned_bytes, "a slot leaked"
    return metas
