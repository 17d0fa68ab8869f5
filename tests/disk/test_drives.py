"""Several drives: each holds a part of every prefix, and fails or fills by itself."""

import errno
import shutil
from contextlib import ExitStack

import pytest
import trio

from kvcached.testing import FaultyDisk
from kvcached.wire.selector import EVERYTHING
from tests.disk.faults import mounted
from tests.disk.helpers import MIB, SCOPE, await_state, chain, save
from tests.disk.rig import BLOCK_BYTES, started
from tests.support import DaemonFailed, run_cli, wait_until

BROKEN = OSError(errno.EIO, "Input/output error")


def disks(count):
    return [FaultyDisk() for _ in range(count)]


def held_by(disk, addresses):
    return [any(address == held for held, _ in disk.copies) for address in addresses]


def files_in(folder):
    return sorted(path.name for path in folder.glob("*.kvb"))


@pytest.mark.parametrize("count", [1, 2, 4])
async def test_one_read_takes_as_long_as_one_drives_part(autojump_clock, count):
    async with started(disks=disks(count)) as rig:
        addresses = await rig.put_cold("long", 64)
        assert [len(disk.copies) for disk in rig.disks] == [64 // count] * count
        for disk in rig.disks:
            disk.bytes_per_second = 64 * BLOCK_BYTES
        began = trio.current_time()
        assert await rig.read(addresses) == [b"x"] * 64
        assert trio.current_time() - began == pytest.approx(1 / count, rel=0.05)


@pytest.mark.parametrize("fault", ["error", "stall"])
async def test_a_lost_drive_costs_only_its_own_blocks(autojump_clock, fault):
    async with started(disks=disks(3)) as rig:
        old, sick = await rig.put_cold("old", 30), rig.disks[1]
        lost = held_by(sick, old)
        if fault == "stall":
            sick.stall()
        else:
            sick.error = BROKEN
        caught = rig.put("caught on the way", 30)
        rig.tiers.saver.save(rig.tiers.reader.match(caught))
        await rig.read(old, seconds=1)
        await rig.await_state("degraded", within=10)
        assert list(rig.stats().ssd_drives.values()) == ["ok", "out_of_service", "ok"]
        assert rig.stats().ssd_blocks_set_aside == sum(lost) == 10
        assert await rig.read(old) == [None if is_lost else b"x" for is_lost in lost]

        new = await rig.put_cold("new", 30)
        assert await rig.read(new) == [b"x"] * 30
        assert await rig.tiers.retention.retain(new, 1000, 5) == 30
        assert all(map(max, held_by(rig.disks[0], caught), held_by(rig.disks[2], caught)))

        sick.mend()
        await rig.await_state("ok", within=60)
        assert await rig.read(old) == [b"x"] * 30
        assert not any(held_by(sick, caught)) and not rig.store.arena.pinned_bytes


async def test_a_stalled_drive_leaves_the_others_their_share_of_ram(autojump_clock):
    async with started(disks=disks(2), ram_blocks=64) as rig:
        chains = [await rig.put_cold(str(number), 16) for number in range(8)]
        rig.disks[0].stall()
        for addresses in chains:
            await rig.read(addresses, seconds=0.3)
        await rig.await_state("degraded", within=10)
        wanted = [b"x" if is_held else None for is_held in held_by(rig.disks[1], chains[-1])]
        assert await rig.read(chains[-1]) == wanted


async def test_a_flushed_copy_that_returns_outlives_an_unsynced_one(autojump_clock):
    async with started(disks=disks(2)) as rig:
        addresses, (first, second) = rig.put("promised"), rig.disks
        await rig.tiers.flush(5)
        first.error = BROKEN
        await rig.await_state("degraded", within=30)
        rig.tiers.saver.save(
            [rig.store.catalog.find(*a) for a in addresses if not any(held_by(second, [a]))]
        )
        await trio.sleep(0.1)
        assert len(second.copies) == 8
        second.failing_syncs = 1
        first.mend()
        await trio.sleep(120)
        assert (rig.stats().ssd_state, len(first.copies), len(second.copies)) == ("ok", 4, 4)


async def test_what_is_cleared_while_a_drive_is_out_stays_cleared(autojump_clock):
    async with started(disks=disks(2)) as rig:
        addresses = await rig.put_cold("secret", 8)
        rig.disk.error = BROKEN
        await rig.await_state("degraded", within=30)
        assert await rig.tiers.clear(EVERYTHING, 5, "a test") == 4
        rig.disk.mend()
        await rig.await_state("ok", within=60)
        assert await rig.read(addresses) == [None] * 8 and not rig.disk.copies


def test_drives_can_be_added_moved_and_removed(make_daemon, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    daemon = make_daemon(ssd_dir=a)
    save(daemon, *(first := chain(1, count=6)))
    save(daemon.restart(ssd_dir=[b, a, c]), *(second := chain(2, count=6)))
    assert [len(files_in(folder)) for folder in (a, b, c)] == [8, 2, 2]
    assert daemon.client().retain(second[0], 1000) == 6

    cache = daemon.restart(kill=True, ssd_dir=[c, b, a]).client()
    assert cache.get(first[0] + second[0]) == first[1] + second[1]
    daemon.stop()
    checked = run_cli("fsck", "--config", daemon.config_path)
    assert checked.returncode == 0, checked.stdout

    cache = daemon.restart(ssd_dir=[a, c]).client()
    assert cache.get(first[0]) == first[1]
    assert cache.get(second[0]).count(None) == 2
    assert cache.stats().retained_bytes == 4 * (b / files_in(b)[0]).stat().st_size

    cache.clear()
    cache = daemon.restart(ssd_dir=[b, a]).client()
    assert cache.get(second[0]) == [None] * 6
    wait_until(lambda: not files_in(b) and (b / "clear-marks.json").exists())


def test_a_drive_that_goes_away_holds_up_no_flush_retain_or_clear(make_daemon, tmp_path):
    (tmp_path / "file").touch()
    a, b, dead = tmp_path / "a", tmp_path / "b", tmp_path / "file/ssd"
    daemon = make_daemon(ssd_dir=[dead, a, b])
    cache = daemon.client()
    assert str(dead) in await_state(cache, "degraded").ssd_trouble
    save(daemon, *chain(1))
    a.rename(tmp_path / "away")
    save(daemon, *(new := chain(2)))
    assert cache.stats().ssd_drives == {
        str(dead): "out_of_service",
        str(a): "out_of_service",
        str(b): "ok",
    }
    assert len(files_in(b)) == 8 and cache.retain(new[0], 1000) == 4
    assert cache.clear() == 8
    (tmp_path / "away").rename(a)
    wait_until(lambda: not files_in(a))


def test_one_folder_under_two_names_is_refused(make_daemon, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with pytest.raises(DaemonFailed, match="are one folder"):
        make_daemon(ssd_dir=[tmp_path / "a", tmp_path / "link"])


@pytest.mark.parametrize("sizes_mib", [[12], [6, 16]], ids=str)
def test_old_gives_way_to_new_when_file_systems_fill_first(make_daemon, tmp_path, sizes_mib):
    with ExitStack() as mounts:
        folders = []
        for number, mib in enumerate(sizes_mib):
            (point := tmp_path / str(number)).mkdir()
            folders.append(mounts.enter_context(mounted(point, "tmpfs", f"size={mib}m")) / "ssd")
        cap_mib = sum(sizes_mib) - 2
        daemon = make_daemon(ram_gib=4 / 1024, ssd_gib=cap_mib / 1024, ssd_dir=folders)
        if len(folders) > 1:  # The first is under half of the cap.
            wait_until(lambda: f"{folders[0]} has room for 6 MiB" in daemon.log)
        assert f"{folders[-1]} has room" not in daemon.log
        (folders[-1].parent / "filler").write_bytes(bytes(5 * MIB))
        chains = [chain(seed, size=MIB // 4) for seed in range(30)]
        for each in chains:
            save(daemon, *each)
        stats = daemon.client().stats()
        assert stats.ssd_used_bytes > (sum(sizes_mib) - 7) * MIB and not stats.ssd_outages

        cache = daemon.restart(kill=True).client()
        assert all(cache.get(digests) == blocks for digests, blocks in chains[-4:])
        assert not cache.match(chains[0][0])
        if len(folders) == 1:
            wait_until(lambda: f"under the {cap_mib} MiB that kv.ssd_gib gives it" in daemon.log)
        daemon.kill()


def test_a_drive_that_was_emptied_loses_no_retention_of_another(make_daemon, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    daemon = make_daemon(ssd_dir=folders)
    cache, (digests, blocks) = daemon.client(), chain(1)
    assert cache.put(SCOPE, digests, blocks) == cache.retain(digests, 1000) == 4
    retained = cache.stats().retained_bytes
    daemon.kill()
    shutil.rmtree(folders[0])
    assert daemon.start().client().stats().retained_bytes == retained // 2


async def test_a_write_that_ends_in_part_after_its_drive_was_given_up(autojump_clock):
    async with started(disks=disks(2), ram_blocks=1024) as rig:
        addresses, (sound, sick) = rig.put("caught on the way", 30), rig.disks
        sick.stall()
        rig.tiers.saver.save(rig.tiers.reader.match(addresses))
        await rig.await_state("degraded", within=10)
        assert all(held_by(sound, addresses))
        sick.failing_writes = 3
        sick.resume()
        await rig.await_state("ok", within=60)
        assert not sick.copies and not rig.store.arena.pinned_bytes
        assert await rig.read(addresses) == [b"x"] * 30
