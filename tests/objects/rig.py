"""Real tier managers that share a `FakeBucket`, on a mock clock."""

from contextlib import asynccontextmanager
from pathlib import Path

import trio

from kvcached import Scope
from kvcached.abc import Address, IndexSettings, checksum
from kvcached.backends.memory_index import MemoryIndex
from kvcached.core.admission import Put
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.objects.tier import ObjectSettings
from kvcached.wire.local import HELD
from tests.disk.rig import BLOCK_BYTES, RAM_BLOCKS, Rig

SURVEY_SECONDS = 11
"""Time enough for every node to look at the bucket again."""


def wall_ns():
    return 1_800_000_000 * 10**9 + int(trio.current_time() * 1e9)


class Chain:
    """Blocks with bytes of their own."""

    def __init__(self, model="m", count=4, *, start=0, size=BLOCK_BYTES, **fields):
        self.scope = Scope(model=model, dtype="uint8", block_size=1, **fields)
        self.digests = self.scope.digests(range(start, start + count))
        self.addresses = [Address(digest) for digest in self.digests]
        self.sizes = [size] * count

    def block(self, at):
        return self.digests[at] * (self.sizes[at] // 32)

    @property
    def blocks(self):
        return list(map(self.block, range(len(self.digests))))


class Node(Rig):
    def __init__(self, ram_blocks=RAM_BLOCKS, has_ssd=False, watermark=1, **options):
        """Watching an SSD's health makes long sleeps slow, so it has one only if asked."""
        if has_ssd:
            super().__init__(ram_blocks, watermark=watermark, **options)
            return
        self.store = Store(Limits(ram_blocks * BLOCK_BYTES, gpu_blocks=1), LruPolicy)
        index, marks = MemoryIndex(IndexSettings(Path())), MarksFile([])
        self.tiers = TierManager(
            self.store, None, index, marks, watermark=watermark, evict_interval_seconds=1, **options
        )
        self.stats = self.tiers.stats

    def store_chain(self, chain, part=slice(None), *, layer=0, layers=1):
        """Returns the tokens of the blocks."""
        at, now = range(len(chain.digests))[part], trio.current_time()
        parent = chain.digests[at[0] - 1] if at[0] else None
        digests, sizes = chain.digests[part], chain.sizes[part]
        put = Put(chain.scope, digests, sizes, self.tiers.stamp(), layer, layers, parent)
        slots, sums = self.tiers.admission.reserve(put, now), []
        for slot, data in zip(slots, map(chain.block, at), strict=True):
            sums.append(checksum(data))
            if slot != HELD:
                self.store.arena.view(slot)[: len(data)] = data
        assert self.tiers.admission.commit(put, slots, sums, now) == len(at)
        catalog = self.store.catalog
        return [catalog.tokens[catalog.find(digest, layer)] for digest in digests]

    async def save(self, chain, part=slice(None), **options):
        tokens = self.store_chain(chain, part, **options)
        assert await self.tiers.objects.save(tokens) == tokens

    async def get(self, chain, seconds=4, layer=0):
        """The bytes of each block, or None."""
        found, reader = [], self.tiers.reader
        addresses = [Address(digest, layer) for digest in chain.digests]
        while rest := addresses[len(found) :]:
            pins = await reader.pin(rest, deadline=trio.current_time() + seconds, past_misses=True)
            found += [pin and bytes(self.store.arena.view(pin.slot)[: pin.size]) for pin in pins]
            reader.unpin(pins)
        return found


@asynccontextmanager
async def node(bucket, *, cap_bytes=1 << 30, ttl_seconds=0, ahead_seconds=0, max_age=0, **options):
    """It has had time to list the bucket."""
    rig = Node(
        objects=ObjectSettings(bucket, cap_bytes, ttl_seconds),
        wall_ns=lambda: wall_ns() + ahead_seconds * 10**9,
        **options,
    )
    rig.tiers.expiry.configure(max_age)
    async with running(rig.tiers.run), running(rig.tiers.expiry.run):
        await trio.sleep(0.5)
        yield rig
        assert not rig.store.arena.pinned_bytes
