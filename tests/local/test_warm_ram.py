"""RAM that outlives the daemon, with `kv.ram_path`."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from kvcached import Tier, Unavailable
from tests.local.blocks import KIB, MIB, chain
from tests.support import DaemonFailed, wait_until


@pytest.fixture
def arena():
    folder = Path(tempfile.mkdtemp(prefix="kvc-", dir="/dev/shm"))
    yield folder / "arena"
    shutil.rmtree(folder)


@pytest.fixture
def warm(make_daemon, arena):
    return make_daemon(ram_path=arena, ram_gib=4 / 1024, ssd_gib=0, ram_high_watermark=1)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def test_every_committed_block_survives_a_kill_and_a_stop(warm, arena):
    cache = warm.client(timeout=30)
    small = [chain("small", 1, 8 * KIB, number) for number in range(512)]
    for talk in small:
        cache.put(*talk)
    survivors = small[::2]
    for _, digests, _ in survivors:
        cache.get(digests)
    # Every other block goes, so this put has to slide the survivors together.
    big = chain("a model with a long name " * 20, 4, 512 * KIB)
    assert cache.put(*big, layers=4) == 4
    for kill in (True, False):
        warm.restart(kill=kill)
        assert cache.stats().warm_blocks == 260
        assert all(cache.get(digests) == blocks for _, digests, blocks in [*survivors, big])
    assert cache.clear(model="small") == 256
    warm.restart(kill=True)
    assert cache.stats().warm_blocks == 4
    assert sorted(os.listdir(arena.parent)) == ["arena", "arena.ledger"]


def test_old_clients_keep_their_views_and_cannot_damage_other_blocks(warm):
    old, new = warm.client(timeout=30), warm.client(timeout=30)
    viewed, unfinished = chain("viewed", 1, MIB), chain("unfinished", 1, MIB)
    old.put(*viewed)
    with old.view(viewed[1]) as views, old.reserve(*unfinished[:2], [MIB]) as room:
        warm.restart(kill=True)
        assert new.get(viewed[1] + unfinished[1]) == [*viewed[2], None]
        new.clear()
        warm.restart(kill=True)
        later = chain("later", 4, MIB)
        assert new.put(*later) == 2
        room.buffers[0][:] = unfinished[2][0]
        with pytest.raises(Unavailable):
            room.commit()
        assert views == viewed[2]
        assert old.get(later[1][:2]) == later[2][:2]
    wait_until(lambda: new.stats().ram_used_bytes == 2 * MIB, "the old leases to end")
    assert new.put(*later) == 4


def test_a_block_on_the_ssd_too_comes_back_in_both_tiers(make_daemon, arena):
    daemon = make_daemon(ram_path=arena)
    cache = daemon.client(timeout=30)
    scope, digests, blocks = chain("m", 6)
    cache.put(scope, digests[:3], blocks[:3])
    cache.flush()
    cache.put(scope, digests, blocks)
    daemon.restart(kill=True)
    stats = cache.stats()
    assert (stats.warm_blocks, stats.cold_blocks) == (6, 3)
    assert cache.locate(digests) == [Tier.RAM] * 6
    assert cache.get(digests) == blocks


def test_a_damaged_block_is_not_served(warm, arena):
    cache = warm.client(timeout=30)
    scope, digests, blocks = chain("m", 3)
    cache.put(scope, digests, blocks)
    warm.kill()
    overwrite(arena, arena.read_bytes().index(blocks[1]) + 9, bytes([blocks[1][9] ^ 1]))
    warm.start()
    assert cache.get(digests) == [blocks[0], None, blocks[2]]
    assert "2 blocks recovered, 1 damaged" in warm.log


@pytest.mark.parametrize("trouble", ["is damaged", "cut short"])
def test_an_arena_that_does_not_fit_is_replaced_under_its_old_clients(warm, arena, trouble):
    cache = warm.client(timeout=30)
    scope, digests, blocks = chain("m", 2)
    cache.put(scope, digests, blocks)
    with cache.view(digests) as views:
        warm.kill()
        if trouble == "is damaged":
            overwrite(f"{arena}.ledger", 300, b"damage")
        else:
            os.truncate(arena, MIB)
        warm.start()
        assert trouble in warm.log
        assert cache.get(digests) == [None, None]
        assert cache.put(*chain("other", 256)) == 256
        assert views == blocks


def test_a_new_size_keeps_the_most_recently_used_prefixes(warm, arena):
    cache, talks = warm.client(timeout=30), [chain("m", 8, 128 * KIB, n) for n in range(4)]
    for talk in talks:
        cache.put(*talk)
    cache.get(talks[0][1])
    cache.stats()
    warm.configure(ram_gib=2.5 / 1024)
    warm.restart()
    assert [cache.match(digests) for _, digests, _ in talks] == [8, 0, 4, 8]
    assert cache.stats().warm_blocks == 20
    assert arena.stat().st_blocks * 512 == 2.5 * MIB

    warm.configure(ram_gib=6 / 1024)
    warm.restart(kill=True)
    assert cache.put(*chain("more", 28, 128 * KIB)) == 28
    for (_, digests, blocks), held in zip(talks, [8, 0, 4, 8], strict=True):
        assert cache.get(digests) == blocks[:held] + [None] * (8 - held)


def test_a_smaller_size_leaves_old_clients_what_they_hold(warm, arena):
    old, new = warm.client(timeout=30), warm.client(timeout=30)
    first, viewed, unfinished = (chain(name, 1, MIB) for name in ("first", "viewed", "unfinished"))
    old.put(*first)
    old.put(*chain("cold", 1, MIB))
    # The reservation straddles the new end, and the view lies past it.
    with old.reserve(*unfinished[:2], [MIB]) as room:
        old.put(*viewed)
        old.get(first[1])
        with old.view(viewed[1]) as views:
            old.stats()
            warm.configure(ram_gib=2.5 / 1024)
            warm.restart()
            assert new.stats().ram_used_bytes == 2.5 * MIB
            room.buffers[0][:] = unfinished[2][0]
            assert new.get(first[1] + viewed[1]) == first[2] + viewed[2]
            later = chain("later", 5, 512 * KIB)
            assert new.put(*later) == 4
            assert (views, room.buffers[0]) == (viewed[2], unfinished[2][0])
    wait_until(lambda: arena.stat().st_blocks * 512 == 2.5 * MIB, "the old leases to end")
    assert new.put(*later) == 5


def test_an_idle_client_gives_up_its_leases_by_itself(warm):
    old, data = warm.client(timeout=30), chain("m", 1, MIB)
    old.put(*data)
    with old.view(data[1]):
        warm.freeze()  # It never hears of the release.
    warm.restart(kill=True)
    new = warm.client(timeout=30)
    assert new.clear() == 1
    wait_until(lambda: new.stats().ram_used_bytes == 0, "the old lease to end")


@pytest.mark.parametrize("name", ["arena", "arena.ledger"])
def test_a_file_that_is_removed_under_the_daemon_costs_only_the_warm_start(warm, arena, name):
    cache, before, after = warm.client(timeout=30), chain("before", 2), chain("after", 2)
    cache.put(*before)
    (arena.parent / name).unlink()
    cache.put(*after)
    assert warm.client().get(before[1] + after[1]) == before[2] + after[2]
    with cache.view(before[1]) as views:
        wait_until(lambda: "the next start will have empty RAM" in warm.log)
        warm.restart(kill=True)
        assert cache.get(before[1] + after[1]) == [None] * 4
        assert cache.put(*chain("other", 4, MIB)) == 4
        assert views == before[2]
    warm.restart(kill=True)
    assert cache.stats().warm_blocks == 4


def test_an_arena_that_was_replaced_by_other_bytes_serves_none_of_them(warm, arena):
    cache, data = warm.client(timeout=30), chain("m", 2)
    cache.put(*data)
    (other := arena.with_name("other")).write_bytes(os.urandom(4 * MIB))
    other.replace(arena)
    assert cache.get(data[1]) == data[2]
    warm.restart(kill=True)
    assert cache.get(data[1]) == [None, None]
    assert cache.stats().checksum_failures == 2


def test_a_full_tmpfs_costs_no_stored_block_and_puts_resume(make_daemon, tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=5m", "none", tmp_path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting needs root")
    try:
        warm = make_daemon(ram_path=tmp_path / "arena", ram_gib=4 / 1024, ssd_gib=0)
        cache, before, during = warm.client(timeout=30), chain("before", 8), chain("during", 64)
        cache.put(*before)
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(2 * MIB))
        assert cache.put(*during) == 64
        assert "enlarge its file system" in warm.log
        assert cache.get(before[1] + during[1]) == before[2] + during[2]
        with pytest.raises(Unavailable, match="No space"):
            cache.put(*chain("refused", 200))
        assert cache.stats().reserved_bytes == 0
        warm.restart(kill=True)
        assert cache.get(before[1]) == before[2]
        (tmp_path / "filler").unlink()
        assert cache.put(*during) == 64
        warm.restart(kill=True)
        assert cache.get(during[1]) == during[2]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_what_is_not_ours_to_replace_is_left_alone(warm, make_daemon, arena):
    with pytest.raises(DaemonFailed, match="another daemon is using"):
        make_daemon(ram_path=arena)
    warm.stop()
    overwrite(f"{arena}.ledger", 8, b"\x02")
    with pytest.raises(DaemonFailed, match="format version 2"):
        warm.start()
    assert arena.stat().st_size == 4 * MIB
    (arena.parent / "notes").write_text("precious")
    with pytest.raises(DaemonFailed, match="is not an arena"):
        make_daemon(ram_path=arena.parent / "notes")
    assert (arena.parent / "notes").read_text() == "precious"
