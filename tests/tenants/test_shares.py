"""Reservations and limits, on the real tiers around a disk in memory and a mock clock."""

import itertools
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import trio

from kvcached import Scope
from kvcached.abc import Address, Policy, checksum
from kvcached.core.admission import Put
from kvcached.core.tenancy.handover import Handover
from kvcached.core.tenancy.order import MAX_PARKED_PER_CHOICE
from kvcached.errors import FlushError
from kvcached.policies.learned import LearnedPolicy
from kvcached.policies.lru import LruPolicy
from kvcached.services.runtime.layers import running
from kvcached.services.tenants import TenantKeeper
from kvcached.stats import Loss
from tests.disk.rig import BLOCK_BYTES, RAM_BLOCKS, started

SSD_BLOCKS = 2000
_numbers = itertools.count()
_SUM = checksum(bytes(BLOCK_BYTES))


class NewestFirst(Policy):
    """Has only the methods that a policy must have, and no notion of age."""

    def __init__(self, settings):
        self.candidates = {}
        self.calls = Counter()

    def offer(self, tier, block, now):
        self.calls["offer"] += 1
        self.candidates.setdefault(tier, {})[block] = None

    def withdraw(self, tier, block):
        self.calls["withdraw"] += 1
        del self.candidates[tier][block]

    def choose(self, tier, now):
        self.calls["choose"] += 1
        return next(reversed(self.candidates.get(tier, {})), None)


each_policy = pytest.mark.parametrize("policy", [LruPolicy, LearnedPolicy, NewestFirst])


class Node:
    def __init__(self, rig, keeper):
        self.rig, self.keeper, self.store = rig, keeper, rig.store

    def reserve(self, tenant, count):
        scope = Scope(model="m", dtype="uint8", block_size=1, tenant=tenant)
        digests = scope.digests([next(_numbers)] * count)
        put = Put(scope, digests, [BLOCK_BYTES] * count, self.rig.tiers.stamp())
        return put, self.rig.tiers.admission.reserve(put, trio.current_time())

    def put(self, tenant, count=8):
        """The addresses that it stored."""
        put, slots = self.reserve(tenant, count)
        stored = self.rig.tiers.admission.commit(put, slots, [_SUM] * count, trio.current_time())
        return [Address(digest) for digest in put.digests[:stored]]

    async def fill(self, tenant, blocks, pause=0.01):
        chains = []
        for _ in range(blocks // 8):
            chains.append(self.put(tenant))
            await trio.sleep(pause)
        return chains

    async def reload(self, **quotas):
        self.keeper.configure(quotas, 0.9)
        await trio.sleep(5)

    def found(self, chains):
        return sum(map(self.rig.match, chains))

    def held(self, tenant):
        """Its blocks in RAM and on the SSD."""
        own = self.store.tenants.by_name[tenant]
        return own.ram.held // BLOCK_BYTES, own.ssd.held // BLOCK_BYTES


@asynccontextmanager
async def node_with(policy=LruPolicy, ram_blocks=RAM_BLOCKS, ssd_blocks=SSD_BLOCKS, **quotas):
    sizes = {"ram_blocks": ram_blocks, "ssd_bytes": ssd_blocks * BLOCK_BYTES}
    async with started(policy=policy, watermark=0.9, **sizes) as rig:
        keeper = TenantKeeper(rig.store, rig.tiers.saver, quotas, 0.9)
        async with running(keeper.run):
            yield Node(rig, keeper)


@each_policy
@pytest.mark.parametrize("ssd_blocks", [400, SSD_BLOCKS])
async def test_a_flood_takes_all_but_what_a_quiet_tenant_uses(autojump_clock, policy, ssd_blocks):
    async with node_with(policy, ssd_blocks=ssd_blocks, quiet=(0.5, 1), flood=(0, 1)) as node:
        quiet = await node.fill("quiet", 64)
        await node.rig.tiers.flush(5)
        await node.fill("flood", 2 * ssd_blocks)
        assert (node.found(quiet), node.held("quiet")) == (64, (64, 64))
        in_ram, on_ssd = node.held("flood")
        assert in_ram + 64 >= 0.87 * RAM_BLOCKS and on_ssd + 64 >= 0.95 * ssd_blocks


@each_policy
async def test_what_is_past_a_reservation_competes_like_any_block(autojump_clock, policy):
    async with node_with(policy, big=(0.25, 1), other=(0.65, 1)) as node:
        node.rig.disk.stall()
        node.store.can_spill = False
        await node.fill("big", RAM_BLOCKS)
        other = await node.fill("other", 160)
        assert node.found(other) == 160
        await node.fill("other", 400)
        assert 64 <= node.held("big")[0] <= 72


@each_policy
async def test_a_flood_that_outruns_the_disk_drops_only_its_own(autojump_clock, policy):
    """The quiet tenant is far past its share of RAM, and within that of the SSD."""
    async with node_with(policy, quiet=(0.25, 1)) as node:
        node.rig.disk.bytes_per_second = 100 * BLOCK_BYTES
        quiet = []
        for _ in range(50):
            quiet.append(node.put("quiet"))
            await node.fill("flood", 160)
        assert node.store.counters.dropped > 5000
        assert node.found(quiet) == 400


@each_policy
async def test_a_tenant_at_its_limit_spills_and_displaces_only_its_own(autojump_clock, policy):
    async with node_with(policy, capped=(0, 0.25)) as node:
        others = await node.fill("other", 64)
        chains = []
        for _ in range(200):
            chains += await node.fill("capped", 8)
            in_ram, on_ssd = node.held("capped")
            assert in_ram <= RAM_BLOCKS / 4 and on_ssd <= SSD_BLOCKS / 4
        assert node.found(others) == 64 and node.store.counters.dropped == 0
        assert node.found(chains) >= 0.95 * SSD_BLOCKS / 4
        lost = node.store.counters.lost_bytes
        assert lost[Loss.TENANT_LIMIT] == sum(lost.values()) > 0


async def test_reservations_in_flight_count_and_a_long_put_is_cut_short(autojump_clock):
    async with node_with(capped=(0, 0.25), barred=(0, 0)) as node:
        _, slots = node.reserve("capped", 40)
        assert len(node.put("capped", 100)) == 24
        node.rig.tiers.admission.abort(slots)
        assert len(node.put("capped", 100)) == 64
        assert node.put("barred") == []
        assert node.store.tenants.by_name["capped"].refused_bytes == (76 + 36) * BLOCK_BYTES


@each_policy
async def test_a_reload_adds_lowers_and_removes_tenants(autojump_clock, policy):
    async with node_with(policy) as node:
        await node.fill("a", 1200)
        b = await node.fill("b", 40)
        await node.reload(a=(0, 0.1), b=(0.5, 1))
        in_ram, on_ssd = node.held("a")
        assert 0 < in_ram <= 25 and 180 <= on_ssd <= 200
        await node.fill("c", 2 * SSD_BLOCKS)
        assert node.found(b) == 40
        await node.reload()
        assert not node.store.tenants.is_on
        assert len(node.put("a", RAM_BLOCKS)) == RAM_BLOCKS


async def test_retention_and_flush_stop_at_the_limit(autojump_clock):
    async with node_with(ssd_blocks=128, capped=(0, 0.25)) as node:
        retention, kept = node.rig.tiers.retention, node.put("capped", 24)
        assert await retention.retain(kept, 1000, 5) == 24
        more = node.put("capped", 16)
        with pytest.raises(FlushError, match="a tenant's limit"):
            await retention.retain(more, 1000, 5)
        with pytest.raises(FlushError, match="8 of 40 blocks"):
            await node.rig.tiers.flush(5)
        assert node.rig.stats().retained_bytes == 24 * BLOCK_BYTES
        await node.reload(capped=(0, 0.05))
        assert node.held("capped")[1] == node.found([kept]) == 24


async def test_a_tenant_whose_ssd_share_is_retained_holds_up_no_other(autojump_clock):
    async with node_with(ssd_blocks=1000, capped=(0, 0.2)) as node:
        for _ in range(5):
            assert await node.rig.tiers.retention.retain(node.put("capped", 40), 1000, 5) == 40
        node.put("capped")
        others = await node.fill("other", 600)
        assert node.found(others) == 600


async def test_reservations_shrink_with_a_full_file_system(autojump_clock):
    async with node_with(early=(0.5, 1), late=(0.4, 1)) as node:
        node.rig.disk.space_bytes = 400 * BLOCK_BYTES
        await node.fill("early", 1000)
        late = await node.fill("late", 240)
        assert node.found(late) == 240 and node.held("late")[1] > 100


async def test_a_block_that_a_pin_needs_is_not_offered_to_a_full_ssd_for_ever(autojump_clock):
    async with node_with(ssd_blocks=16) as node:
        assert await node.rig.tiers.retention.retain(node.put("a", 16), 1000, 5) == 16
        chain = node.put("a", RAM_BLOCKS - 16)
        pins = await node.rig.tiers.reader.pin(chain[-1:], deadline=trio.current_time() + 1)
        # Time passes only once the evictor has stopped.
        await trio.sleep(3)
        assert all(pins) and node.found([chain]) == len(chain)


async def test_reads_find_room_when_all_is_reserved(autojump_clock):
    async with node_with(a=(0.5, 1), b=(0.5, 1)) as node:
        first = (await node.fill("a", 400))[0]
        await node.fill("b", 400)
        assert not node.store.catalog.is_in_ram(node.store.catalog.find(*first[0]))
        assert await node.rig.read(first) == [b"\0"] * 8


@pytest.mark.parametrize("is_protected_late", [False, True])
async def test_a_put_does_not_pass_over_the_protected_blocks(autojump_clock, is_protected_late):
    quota = (0, 1) if is_protected_late else (0.8, 1)
    async with node_with(NewestFirst, ram_blocks=4000, quiet=quota) as node:
        node.store.can_spill = False
        for tenant in ["flood"] * 1000 + ["quiet"] * 3000:
            node.put(tenant, 1)
        Handover(node.store, {"quiet": (0.8, 1)})
        for _ in range(300):
            node.store.policy.calls.clear()
            assert node.put("flood", 1)
            assert node.store.policy.calls.total() <= 2 * MAX_PARKED_PER_CHOICE + 4
        assert node.held("quiet")[0] == 3000
