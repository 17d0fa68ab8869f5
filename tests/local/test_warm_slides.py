"""A warm arena whose daemon dies at every step of a compaction, and of the recovery after it."""

import mmap
import os
from contextlib import asynccontextmanager, closing, suppress
from itertools import count

import pytest

from kvcached.block import PAGE_BYTES, checksum
from kvcached.core.admission import Admission, Put
from kvcached.core.memory.arena import Arena
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.warm.cells import CellFile
from kvcached.services.warm.ledger import Ledger
from kvcached.services.warm.recovery import Recovery
from tests.local.blocks import content, scope_of

SCOPE = scope_of("m")
# The second block slides over itself in four steps, the last one short. The third just moves.
PAGES = [2, 7, 1, 3]
ARENA_BYTES = sum(PAGES) * PAGE_BYTES
BLOCKS = {
    digest: content(digest, pages * PAGE_BYTES - 5)
    for digest, pages in zip(SCOPE.digests(range(4)), PAGES, strict=True)
}


class Killed(Exception):
    pass


class Fuse:
    """Kills before the write that it has counted down to, or halfway through that copy."""

    def __init__(self, monkeypatch):
        self.steps_left = -1
        write, copy = os.pwrite, Arena.copy_pages

        def pwrite(*arguments):
            self._step()
            return write(*arguments)

        def copy_pages(arena, source, target, length):
            if self.steps_left == 0:
                arena.memory[target * PAGE_BYTES :][: length * 2048] = bytes(length * 2048)
            self._step()
            copy(arena, source, target, length)

        monkeypatch.setattr(os, "pwrite", pwrite)
        monkeypatch.setattr(Arena, "copy_pages", copy_pages)

    def _step(self):
        self.steps_left -= 1
        if self.steps_left == -1:
            raise Killed


@asynccontextmanager
async def started(path):
    with closing(CellFile(path, ARENA_BYTES)) as cells, path.open("a+b") as file:
        file.truncate(ARENA_BYTES)
        memory = memoryview(mmap.mmap(file.fileno(), ARENA_BYTES))
        store = Store(Limits(ARENA_BYTES, gpu_blocks=0), LruPolicy, ram=memory)
        admission, ledger = Admission(store), Ledger(store, cells)
        ledger.record_uses = lambda now: None  # Every daemon here is killed.
        recovery = Recovery(store, admission, ledger, SessionLocks(cells.fd))
        async with running(recovery.run):
            yield store, admission


async def compact_until_killed(path, fuse, steps):
    """Returns whether it got to the end."""
    async with started(path) as (store, admission):
        for digest, block in BLOCKS.items():
            put = Put(SCOPE, [digest], [len(block)], 1)
            slots = admission.reserve(put, 0)
            store.arena.view(slots[0])[: len(block)] = block
            admission.commit(put, slots, [checksum(block)], 0)
        for digest in list(BLOCKS)[::3]:
            store.remove([store.catalog.find(digest, 0)], 0)
        fuse.steps_left = steps
        with suppress(Killed):
            return store.arena.compact(5 * PAGE_BYTES)
    return False


@pytest.mark.parametrize("recovery_steps", [-1, *range(6)])
async def test_a_block_that_was_being_slid_comes_back(tmp_path, monkeypatch, recovery_steps):
    fuse = Fuse(monkeypatch)
    for steps in count():
        path = tmp_path / f"arena-{steps}"
        is_finished = await compact_until_killed(path, fuse, steps)
        fuse.steps_left = recovery_steps
        try:
            async with started(path):
                pass
        except* Killed:
            pass
        fuse.steps_left = -1
        async with started(path) as (store, _):
            assert store.ram_blocks == 2
            for digest in list(BLOCKS)[1:3]:
                slot = store.catalog.pages[store.catalog.find(digest, 0)]
                assert store.arena.view(slot)[: len(BLOCKS[digest])] == BLOCKS[digest]
        if is_finished:
            break
    assert steps == 12
