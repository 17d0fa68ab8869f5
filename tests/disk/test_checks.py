"""The conformance checks must fail plugins that are broken."""

import mmap
import os

import attrs
import pytest

from kvcached.abc import RamStorage, Tier
from kvcached.backends.memory_index import MemoryIndex
from kvcached.backends.ssd import BlockFiles
from kvcached.backends.ssd.names import RetiredNames
from kvcached.plugins import POLICY, STORAGE, installed, load_plugin
from kvcached.testing import (
    FaultyDisk,
    check_index,
    check_policy,
    check_ram_storage,
    check_ssd_storage,
)

LruPolicy = load_plugin(POLICY, "lru")


def test_the_built_in_ram_conforms():
    check_ram_storage(load_plugin(STORAGE, "shm"))


@pytest.mark.parametrize("name", installed(POLICY))
def test_the_built_in_policies_conform(name):
    check_policy(load_plugin(POLICY, name))


async def test_the_fake_disk_conforms():
    disks = {}
    await check_ssd_storage(lambda settings: disks.setdefault(settings.path, FaultyDisk()))


class Ram(RamStorage):
    def __init__(self, settings):
        self.memory = mmap.mmap(-1, settings.capacity_bytes)

    @property
    def buffer(self):
        return memoryview(self.memory)

    def close(self):
        pass


class ShortRam(Ram):
    buffer = property(lambda self: memoryview(self.memory)[1:])


class CopyingRam(Ram):
    buffer = property(lambda self: memoryview(bytearray(self.memory)))


class UnrelatedFd(Ram):
    def __init__(self, settings):
        super().__init__(settings)
        self.file = os.memfd_create("unrelated")
        os.ftruncate(self.file, settings.capacity_bytes)

    fd = property(lambda self: self.file)


class StrictClose(Ram):
    def close(self):
        self.memory.close()


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (ShortRam, "the buffer has"),
        (CopyingRam, "stay in place"),
        (UnrelatedFd, "fd must map"),
        (StrictClose, "while views exist"),
    ],
)
def test_broken_ram_is_caught(broken, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_ram_storage(broken)


class LosesTheLastByte(BlockFiles):
    async def read(self, batch):
        found = await super().read(batch)
        for lease, _ in batch:
            lease.data[-1] = 0
        return found


class AlwaysHits(BlockFiles):
    async def read(self, batch):
        return [True for _ in await super().read(batch)]


class Overwrites(BlockFiles):
    async def write(self, leases):
        await self.delete([(lease.meta.address, 0) for lease in leases])
        self._retired = RetiredNames()
        return await super().write(leases)


class NeverDeletes(BlockFiles):
    async def delete(self, batch):
        pass


class NeedsTheIndex(BlockFiles):
    def recover(self, known):
        return iter(known)


class ForgetsParents(BlockFiles):
    def recover(self, known):
        for block in super().recover(known):
            yield attrs.evolve(block, meta=attrs.evolve(block.meta, parent=None))


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (LosesTheLastByte, "wrong bytes"),
        (AlwaysHits, "wrong bytes"),
        (Overwrites, "different locations"),
        (NeverDeletes, "delete must remove"),
        (NeedsTheIndex, "whatever the index knows"),
        (ForgetsParents, "metadata"),
    ],
)
async def test_a_broken_ssd_is_caught(broken, complaint):
    with pytest.raises(AssertionError, match=complaint):
        await check_ssd_storage(broken)


class OutOfOrder(MemoryIndex):
    async def apply(self, changes):
        await super().apply(changes[::-1])


class EmptyMeansDelete(MemoryIndex):
    async def apply(self, changes):
        await super().apply([(address, record or None) for address, record in changes])


@pytest.mark.parametrize(
    ("broken", "durable"), [(OutOfOrder, False), (EmptyMeansDelete, False), (MemoryIndex, True)]
)
async def test_a_broken_index_is_caught(broken, durable):
    with pytest.raises(AssertionError):
        await check_index(broken, durable=durable)


class IgnoresWithdrawals(LruPolicy):
    def withdraw(self, tier, block):
        pass


class KnowsOnlyRam(LruPolicy):
    def choose(self, tier, now):
        return super().choose(Tier.RAM, now)


class GivesUp(LruPolicy):
    def choose(self, tier, now):
        return None


@pytest.mark.parametrize("broken", [IgnoresWithdrawals, KnowsOnlyRam, GivesUp])
def test_a_broken_policy_is_caught(broken):
    with pytest.raises((AssertionError, KeyError)):
        check_policy(broken)
