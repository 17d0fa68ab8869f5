"""What a stop saves of RAM."""

import trio

from kvcached import Scope
from kvcached.wire.table import IN_SSD
from tests.disk.rig import BLOCK_BYTES, started
from tests.support import wait_until


def test_prompts_with_one_hot_head_all_match_after_a_stop(make_daemon):
    daemon = make_daemon(ram_gib=1 / 256)
    scope = Scope(model="m", dtype="uint8", block_size=1)
    prompts = [scope.digests([0] * 4 + [number] * 8) for number in range(1, 21)]
    blocks = [bytes([number]) * (64 << 10) for number in range(12)]
    with daemon.client(timeout=60) as client:
        for digests in prompts:
            assert client.put(scope, digests, blocks) == 12
            wait_until(lambda: client.stats().ram_used_bytes <= 0.9 * (4 << 20))
        assert client.stats().spills
        held = [client.match(digests) for digests in prompts]
    daemon.restart()
    with daemon.client(timeout=60) as client:
        assert [client.match(digests) for digests in prompts] == held
        assert client.get(prompts[-1]) == blocks


async def test_heads_of_saved_chains_go_first_and_then_the_latest_prefixes(autojump_clock):
    async with started(saves_on_stop=True) as rig:
        catalog, chains = rig.store.catalog, {}
        for name in ("spilled", "cold", "warm"):
            chains[name] = [catalog.find(*address) for address in rig.put(name, 40)]
            await trio.sleep(1)
        rig.tiers.saver.save(chains["spilled"][-1:])
        await trio.sleep(1)
        order, save = [], rig.tiers.saver.save
        rig.tiers.saver.save = lambda run: order.extend(run) or save(run)
    assert order == chains["spilled"][:-1] + chains["warm"] + chains["cold"]
    assert all(catalog.tiers[block] & IN_SSD for block in order)


async def test_a_slow_disk_does_not_hold_up_a_stop(autojump_clock):
    async with started(saves_on_stop=True) as rig:
        rig.put("m", 120)
        rig.disk.mend = lambda: None
        rig.disk.bytes_per_second, began = BLOCK_BYTES, trio.current_time()
    assert 3 <= trio.current_time() - began <= 6.01
