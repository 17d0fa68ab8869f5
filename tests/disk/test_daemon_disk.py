"""What a client sees when the disk under a real daemon misbehaves."""

import contextlib
import os
import random
import resource
import shutil
import struct

import pytest
from rocksdict import Options, Rdict

from kvcached.errors import FlushError
from tests.disk.faults import mounted, stalled
from tests.disk.helpers import MIB, SCOPE, await_state, bytes_on_disk, chain, file_of, save
from tests.support import wait_until


def test_a_shortened_write_is_a_counted_miss_and_a_new_put_works(make_daemon):
    daemon = make_daemon(ram_gib=16 / 1024, index="memory")
    cache = daemon.client()
    digests, blocks = chain(1, count=1, size=2 * MIB)
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (MIB, limits[1]))
    assert cache.put(SCOPE, digests, blocks) == 1
    with pytest.raises(FlushError) as caught:
        cache.flush()
    assert caught.value.unsaved == 1 and not file_of(daemon, digests[0]).exists()
    for seed in range(2, 20):  # pushes it out of RAM
        cache.put(SCOPE, *chain(seed, count=1, size=2 * MIB))
    assert cache.get(digests) == [None]
    wait_until(lambda: cache.stats().misses == 1)
    assert cache.stats().write_failures and cache.stats().dropped and not cache.stats().spills

    wait_until(lambda: cache.stats().ram_used_bytes <= 0.9 * 16 * MIB)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, limits)
    save(daemon, digests, blocks)
    assert daemon.restart(kill=True).client().get(digests) == blocks


@pytest.mark.parametrize("io_uring", [True, False])
def test_a_stalled_read_is_a_miss_and_all_else_goes_on(make_daemon, io_uring):
    daemon = make_daemon(plugins={"files": {"io_uring": io_uring}})
    slow, quick, new = chain(1, count=1), chain(2), chain(3)
    save(daemon, *slow)
    save(daemon, *quick)
    cache = daemon.restart().client()
    with stalled(file_of(daemon, slow[0][0])) as is_waiting:
        assert daemon.client(timeout=2).get(slow[0]) == [None]
        assert cache.get(quick[0]) == quick[1]
        assert cache.put(SCOPE, *new) == 4 and cache.get(new[0]) == new[1]
        assert is_waiting(), "the stall ended early"
    assert cache.get(slow[0]) == slow[1]


def test_ten_times_the_cap_never_exceeds_it(make_daemon):
    daemon = make_daemon(ram_gib=4 / 1024, ssd_gib=8 / 1024)
    cache = daemon.client()
    for seed in range(80):
        digests, blocks = chain(seed, size=MIB // 4)
        assert cache.put(SCOPE, digests, blocks) == 4
        with contextlib.suppress(FlushError):  # the cap may have evicted what RAM still holds
            cache.flush()
        assert bytes_on_disk(daemon) <= 8 * MIB
    stats = cache.stats()
    assert stats.spills >= 320 and stats.ssd_evictions and stats.ssd_used_bytes > 7 * MIB
    assert daemon.restart().client().get(digests) == blocks


def test_serving_goes_on_with_a_full_file_system_and_spills_resume(make_daemon, tmp_path):
    with mounted(tmp_path, "tmpfs", "size=48m") as path:
        daemon = make_daemon(ram_gib=4 / 1024, ssd_dir=path / "ssd", index_dir=path / "index")
        cache = daemon.client()
        with pytest.raises(OSError, match="No space"):
            (path / "filler").write_bytes(bytes(48 * MIB))
        for seed in range(30):
            digests, blocks = chain(seed)
            assert cache.put(SCOPE, digests, blocks) == 4 and cache.get(digests) == blocks
        with pytest.raises(FlushError, match=r"No space left"):
            cache.flush()
        assert await_state(cache, "full").write_failures and not cache.stats().ssd_outages
        (path / "filler").unlink()
        for seed in range(30, 60):
            digests, blocks = chain(seed)
            cache.put(SCOPE, digests, blocks)
        wait_until(lambda: cache.stats().spills)
        cache.flush()
        assert daemon.restart(kill=True).client().get(digests) == blocks
        daemon.kill()


def test_refused_direct_io_is_visible_and_odd_sizes_are_exact(make_daemon, tmp_path):
    digests = SCOPE.digests(range(5))
    blocks = [random.Random(0).randbytes(size) for size in (1, 511, 4095, 4097, MIB + 1)]
    with mounted(tmp_path, "ramfs") as path:
        daemon = make_daemon(ssd_dir=path / "ssd")
        save(daemon, digests, blocks)
        cache = daemon.restart(kill=True).client()
        assert cache.get(digests) == blocks
        assert "buffered" in cache.stats().fallbacks and "refuses O_DIRECT" in daemon.log
        daemon.kill()


@pytest.mark.parametrize(
    "lose", [shutil.rmtree, lambda folder: (folder / "CURRENT").write_text("nonsense")]
)
def test_a_lost_index_is_rebuilt_from_the_files(daemon, lose):
    digests, blocks = chain(1, count=20)
    save(daemon, digests, blocks)
    daemon.kill()
    lose(daemon.index_dir)
    cache = daemon.start().client()
    assert cache.match(digests) == 20 and cache.get(digests) == blocks
    daemon.stop()
    with Rdict(str(daemon.index_dir), Options(raw_mode=True)) as database:
        family = database.get_column_family("kv")
        assert list(family.keys()) == sorted(digest + bytes(4) for digest in digests)
        family.close()


def test_files_with_any_times_are_found_without_an_index(make_daemon):
    daemon = make_daemon(index="memory", ssd_ttl_secs=0)
    digests, blocks = chain(1)
    save(daemon, digests, blocks)
    for digest, seconds in zip(digests, (10**10, -(10**9), 0), strict=False):
        os.utime(file_of(daemon, digest), (seconds, seconds))
    assert daemon.restart(kill=True).client().get(digests) == blocks


def test_cognitoras_folders_are_emptied_of_its_files_only(make_daemon):
    daemon = make_daemon(start=False)
    digests, blocks = chain(1)
    daemon.ssd_dir.mkdir()
    with Rdict(str(daemon.index_dir), Options(raw_mode=True)) as database:
        for digest, block in zip(digests, blocks, strict=True):
            # The bincode of a model's name, the layer, the size, two times and the tier.
            record = struct.pack("<Q1sI3QI", 1, b"m", 0, len(block), 0, 0, 2)
            database[digest + bytes(4)] = record
            file_of(daemon, digest).write_bytes(block)
    notes = [folder / "notes.txt" for folder in (daemon.ssd_dir, daemon.index_dir)]
    for path in notes:
        path.write_text("mine")
    assert daemon.start().client().get(digests) == [None] * 4
    assert not bytes_on_disk(daemon) and [path.read_text() for path in notes] == ["mine"] * 2
    save(daemon, digests, blocks)
    assert daemon.restart().client().get(digests) == blocks
    assert daemon.log.count("discarded") == 2, "one line for each folder"
