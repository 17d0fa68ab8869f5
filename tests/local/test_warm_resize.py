"""A warm arena that shrinks, with blocks of mixed sizes and a daemon that dies at every step."""

import mmap
import random
import shutil
from contextlib import asynccontextmanager, closing
from itertools import count

import pytest

from kvcached.block import PAGE_BYTES, checksum, padded
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.warm.cells import CellFile
from kvcached.services.warm.ledger import Ledger
from kvcached.services.warm.recovery import Recovery
from tests.local.blocks import content, scope_of
from tests.local.test_warm_slides import Fuse, Killed

SCOPE = scope_of("m")
OLD_PAGES, NEW_PAGES = 100, 31


@asynccontextmanager
async def started(folder, pages):
    size, path = pages * PAGE_BYTES, folder / "arena"
    with closing(CellFile(path, size, may_resize=True)) as cells, path.open("a+b") as file:
        file.truncate(OLD_PAGES * PAGE_BYTES)
        memory = memoryview(mmap.mmap(file.fileno(), size))
        store = Store(Limits(size, gpu_blocks=0), LruPolicy, ram=memory)
        admission, ledger = Admission(store), Ledger(store, cells)
        ledger.record_uses = lambda now: None  # Every daemon here is killed.
        async with running(Recovery(store, admission, ledger, SessionLocks(cells.fd)).run):
            yield store, admission


async def fill(folder, dice):
    """Five chains, put in turns. Returns their blocks, the last chain first and each head first."""
    chains = [
        [(digest, content(digest, dice.randint(1, 5) * PAGE_BYTES - 7)) for digest in digests]
        for digests in (SCOPE.digests([number] * 4) for number in range(5))
    ]
    async with started(folder, OLD_PAGES) as (store, admission):
        for depth in range(4):
            for stamp, chain in dice.sample(list(enumerate(chains, 2)), 5):
                (digest, block), parent = chain[depth], chain[depth - 1][0] if depth else None
                put = Put(SCOPE, [digest], [len(block)], stamp if depth == 3 else 1, parent=parent)
                slots = admission.reserve(put, 0)
                store.arena.view(slots[0])[: len(block)] = block
                admission.commit(put, slots, [checksum(block)], 0)
    return [block for chain in reversed(chains) for block in chain]


@pytest.mark.parametrize("seed", range(4))
async def test_exactly_the_best_blocks_stay_whenever_it_is_killed(tmp_path, monkeypatch, seed):
    fuse, expected, room = Fuse(monkeypatch), {}, NEW_PAGES * PAGE_BYTES
    for digest, block in await fill(tmp_path / "full", random.Random(seed)):
        if (room := room - padded(len(block))) >= 0:
            expected[digest] = block
    for steps in count():
        folder = shutil.copytree(tmp_path / "full", tmp_path / str(steps))
        fuse.steps_left = steps
        try:
            async with started(folder, NEW_PAGES):
                pass
        except* Killed:
            pass
        is_finished, fuse.steps_left = fuse.steps_left >= 0, -1
        async with started(folder, NEW_PAGES) as (store, _):
            assert (store.ram_blocks, store.counters.checksum_failures) == (len(expected), 0)
            for digest, block in expected.items():
                slot = store.catalog.pages[store.catalog.find(digest, 0)]
                assert store.arena.view(slot)[: len(block)] == block
        if is_finished:
            break
    assert steps > 20
