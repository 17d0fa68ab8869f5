"""The eviction invariants hold, and the machine notices when each is broken."""

import ctypes
import math
import mmap
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from kvcached.abc import RamStorage
from kvcached.backends.ssd import BlockFiles
from kvcached.core import admission
from kvcached.core.eviction import dropping
from kvcached.core.eviction.broken import BrokenChains
from kvcached.core.eviction.saved import SavedBlocks
from kvcached.core.eviction.victims import Victims
from kvcached.core.marks import ClearMarks
from kvcached.core.memory.arena import Arena
from kvcached.core.memory.reclaim import Reclaimer
from kvcached.core.recency import Recency
from kvcached.core.store import Store
from kvcached.core.tenancy.accounts import Tenant, Tenants
from kvcached.core.tenancy.limits import TenantSpiller
from kvcached.libc import address_of
from kvcached.plugins import POLICY, load_plugin
from kvcached.policies.lru import LruPolicy
from kvcached.services.evictor import Evictor
from kvcached.services.tiers.disk import saver
from kvcached.services.tiers.disk.saver import Saver
from kvcached.stats import Loss
from kvcached.testing import eviction_machine
from kvcached.testing._machine.blocks import BY_ADDRESS, CHAINS
from kvcached.testing._machine.node import Config

# `make test-eviction` runs many more.
EXAMPLES = int(os.environ.get("KVCACHED_MACHINE_EXAMPLES", "25"))


def run(examples, **plugins):
    limits = settings(
        max_examples=examples,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(eviction_machine(**plugins), settings=limits)


@pytest.mark.parametrize(
    "plugins",
    [{}, {"ssd": BlockFiles}, {"policy": load_plugin(POLICY, "learned")}],
    ids=["lru", "files", "learned"],
)
def test_the_invariants_hold(plugins):
    run(EXAMPLES, **plugins)


def tour(**plugins):
    """Fixed steps past every invariant, where a search would take a varying time to find them."""
    machine = eviction_machine(**plugins)()
    try:
        machine.start(config=Config(24 * 4096, 4 << 20, 100, 0.5, False), spilled=3, fresh=3)
        machine.wait(seconds=45)
        machine.read(run=CHAINS[-1])
        machine.wait(seconds=60)
        machine.tick()
        machine.read_a_stored_block(pick=0, whole_chain=False, keep_pin=True)
        machine.break_the_disk(fault="stall")
        for chain in CHAINS[:8]:
            machine.put(run=chain)
        machine.mend_the_disk()
        machine.unpin()
        machine.flush()
        machine.wait(seconds=1e7)
        machine.tick()
        machine.clear(model=None)
        machine.restart(index="lost", ssd_bytes=20 * 4096)
        for chain in CHAINS[:8]:
            machine.put(run=chain)
            machine.tick()
    finally:
        machine.teardown()


def full_tour():
    """Fixed steps through tiers that are full, past orphans and between pins."""
    machine = eviction_machine()()
    try:
        machine.start(config=Config(64 * 4096, 64 * 4096, 0, 0.5, False), spilled=8, fresh=0)
        for chain in CHAINS[:6]:
            machine.put(run=chain)
        machine.put(run=CHAINS[6][3:])
        machine.wait(seconds=45)
        for chain in CHAINS[8:]:
            machine.put(run=chain)
        machine.restart(index="kept", ssd_bytes=0)
        for block in list(BY_ADDRESS.values())[:40]:
            machine.put(run=[block])
        machine.restart(index="kept", ssd_bytes=0)
        pinned, *small = [block for block in BY_ADDRESS.values() if block.size <= 4096]
        for block in small[:32]:
            machine.put(run=[block])
            machine.reserve(run=[pinned])
        machine.put(run=CHAINS[0][:1])
    finally:
        machine.teardown()


def shared_tour():
    """Fixed steps among tenants and guests, without an SSD and with one."""
    for ssd_bytes in (0, 64 * 4096):
        machine = eviction_machine()()
        try:
            tenants = {"a": (0.4, 1.0), "b": (0.0, 0.25)}
            machine.start(
                config=Config(40 * 4096, ssd_bytes, 0, 0.9, False, tenants), spilled=0, fresh=0
            )
            machine.put(run=CHAINS[0])
            if ssd_bytes:
                machine.flush()
            for pick, chain in enumerate(CHAINS[4:12] * 2):
                machine.put(run=chain)
                if pick > 7:
                    machine.make_guests(pick=pick, is_unplaced=pick % 2 == 0)
                if (pick < 4 or pick > 11) and ssd_bytes:
                    machine.flush()
            machine.reload(tenants={"c": (0.0, 0.1)})
            machine.tick()
        finally:
            machine.teardown()


def test_the_tours_pass_when_nothing_is_broken():
    tour(ssd=BlockFiles)
    full_tour()
    shared_tour()


class AliasedRam(RamStorage):
    """Its second half is its first half again."""

    def __init__(self, settings):
        size, fd = settings.capacity_bytes, os.memfd_create("aliased")
        os.ftruncate(fd, size)
        self.memory = mmap.mmap(fd, size)
        start = address_of(self.buffer) + size // 2
        arguments = (
            start,
            size // 2,
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | 0x10,
            fd,
            0,
        )
        assert ctypes.CDLL(None).mmap(*map(ctypes.c_long, arguments)) != -1  # 0x10: MAP_FIXED
        os.close(fd)

    @property
    def buffer(self):
        return memoryview(self.memory)

    def close(self):
        pass


class Garbles(BlockFiles):
    async def read(self, batch):
        found = await super().read(batch)
        batch[-1][0].data[0] ^= 1
        return found


class NeverDeletes(BlockFiles):
    async def delete(self, batch):
        pass


class WarmestFirst(LruPolicy):
    def __init__(self, settings):
        super().__init__(settings)
        self._last_used = lambda block: -settings.blocks.last_used(block)


class GivesUp(LruPolicy):
    def choose(self, tier, now):
        return None


@pytest.mark.parametrize(
    ("plugins", "complaint"),
    [
        ({"ram": AliasedRam}, "wrong bytes|pinned bytes"),
        ({"ssd": Garbles}, "with no fault injected"),
        ({"ssd": NeverDeletes}, "came back with other copies"),
        ({"policy": WarmestFirst, "coldest_first": True}, "are colder"),
        ({"policy": GivesUp}, "chose none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_plugin_is_caught(plugins, complaint):
    with pytest.raises(AssertionError, match=complaint):
        tour(**plugins)


def test_the_search_finds_a_broken_policy_by_itself():
    with pytest.raises(AssertionError, match="are colder"):
        run(1000, policy=WarmestFirst, coldest_first=True)


async def do_nothing(*_, **__):
    pass


def evict_uncounted(store, run, now, cause=None):
    store.remove_from_ram(run, now, Loss.SSD_TOO_SLOW)


async def claim_anything(saver, size, blocks):
    return True


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "complaint"),
    [
        (Arena, "is_pinned", lambda *_: False, "pinned, but"),
        (Arena, "unpin_all", lambda *_: None, "a pin leaked"),
        (Store, "evict", evict_uncounted, "were dropped, but"),
        (Reclaimer, "take_from_victims", lambda *_, **__: None, "could take room"),
        (Evictor, "_hold_watermark", do_nothing, "above the watermark"),
        (Saver, "_claim", claim_anything, "over its cap"),
        (Recency, "take_expired", lambda *_: None, "outlived"),
        (Recency, "is_expired", lambda *_: True, "expired early"),
        (ClearMarks, "refuses", lambda *_: False, "cleared, but"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_daemon_is_caught(monkeypatch, owner, name, sabotage, complaint):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=complaint):
        tour()


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "complaint"),
    [
        (dropping, "dependants", lambda *_: [], "cut a hole"),
        (Victims, "requeue", lambda *_: None, "the useless"),
        (BrokenChains, "_check", lambda *_: None, "usable bytes"),
        (Arena, "could_fit", lambda _, size, count: count, "evicted in vain"),
        (Reclaimer, "_is_over", False, "more than it took"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wasteful_eviction_is_caught(monkeypatch, owner, name, sabotage, complaint):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=complaint):
        full_tour()


def allow_any(store, tenant, size, count, *_, **__):
    return count


def all_saved(saved):
    return {saved.of(tenant): math.inf for tenant in saved._tenants.by_number.values()}


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "complaint"),
    [
        (Tenant, "surplus", lambda *_: math.inf, "was reserved|within its tenant's reservation"),
        (SavedBlocks, "_allowances", all_saved, "which was reserved"),
        (admission, "make_ram_room", allow_any, "took its tenant over"),
        (saver, "begin_within_limits", lambda _, run, now: run, "over its limit on the SSD"),
        (TenantSpiller, "advance", lambda *_: None, "over its limit in RAM"),
        (Tenants, "end_reservations", lambda *_: None, "a reservation leaked"),
        (Tenants, "disown", lambda *_: None, "the tenant . has"),
        (Reclaimer, "take_from_guests", lambda room, *_: room._take_free(), "kept the guests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfair_eviction_is_caught(monkeypatch, owner, name, sabotage, complaint):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=complaint):
        shared_tour()
