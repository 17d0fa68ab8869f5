"""What else can happen to files and folders, under a running daemon and between its runs."""

import os
import shutil
import sys

import pytest

from kvcached.errors import FlushError, KvcachedError
from tests.disk.faults import flip_bit, mounted
from tests.disk.helpers import SCOPE, await_state, chain, file_of, save
from tests.support import DaemonFailed, wait_until

# Root would pass every check of permissions.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (not os.geteuid())
SERVE = [*UNPRIVILEGED, sys.executable, "-m", "kvcached", "serve"]


def replace_with(make):
    def replace(path, other):
        path.unlink()
        make(path, other)

    return replace


def overwrite_payload(path, other):
    path.write_bytes(path.read_bytes()[:4096] + other.read_bytes()[4096:])


HARMS = {
    "a flipped bit in the block": lambda path, _: flip_bit(path, 50_000),
    "a flipped bit in the header": lambda path, _: flip_bit(path, 40),
    "cut short": lambda path, _: os.truncate(path, 8192),
    "cut in the middle of a page": lambda path, _: os.truncate(path, 50_001),
    "emptied": lambda path, _: os.truncate(path, 0),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "removed": lambda path, _: path.unlink(),
    "another block's file": lambda path, other: shutil.copy(other, path),
    "another block's bytes": overwrite_payload,
    "unreadable": lambda path, _: path.chmod(0),
    "a folder": replace_with(lambda path, _: path.mkdir()),
    "a pipe": replace_with(lambda path, _: os.mkfifo(path)),
    "a link to another block": replace_with(lambda path, other: path.symlink_to(other)),
    "a link to itself": replace_with(lambda path, _: path.symlink_to(path)),
    "a link to nowhere": replace_with(lambda path, _: path.symlink_to("nowhere")),
}


@pytest.mark.parametrize(
    ("when", "io_uring"),
    [("running", True), ("running", False), ("stopped", True), ("index lost", True)],
)
def test_a_harmed_file_is_a_miss_and_a_new_put_works(make_daemon, when, io_uring):
    daemon = make_daemon(command=SERVE, plugins={"files": {"io_uring": io_uring}})
    digests, blocks = chain(1, count=1 + len(HARMS))
    save(daemon, digests, blocks)
    daemon.stop()
    if when == "running":
        daemon.start()
    sound, *files = (file_of(daemon, digest) for digest in digests)
    for harm, path in zip(HARMS.values(), files, strict=True):
        harm(path, sound)
    if when == "index lost":
        shutil.rmtree(daemon.index_dir)
    cache = (daemon if daemon.running else daemon.start()).client(timeout=30)
    found = [cache.get([digest])[0] for digest in digests]
    assert dict(zip(HARMS, found[1:], strict=True)) == dict.fromkeys(HARMS)
    stats = cache.stats()
    assert (found[0], stats.cold_blocks, stats.ssd_outages) == (blocks[0], 1, 0)
    if when == "running":
        assert (stats.read_failures, stats.checksum_failures) == (len(HARMS), 2)
        wait_until(lambda: len(list(daemon.ssd_dir.iterdir())) == 2, "all but the folder to go")
    save(daemon, digests, blocks)
    assert daemon.restart(kill=True).client().get(digests) == blocks


def test_foreign_things_under_a_blocks_name_are_not_written_through(daemon, tmp_path):
    digests, blocks = chain(1)
    precious = tmp_path / "precious"
    precious.write_text("mine")
    files = [file_of(daemon, digest) for digest in digests]
    files[0].symlink_to(precious)
    files[1].symlink_to(tmp_path / "not yet")
    os.link(precious, files[2])
    os.mkfifo(files[3])
    for name in (".kvcached-probe", "clear-marks.new", "retained.new"):
        (daemon.ssd_dir / name).symlink_to(precious)
    save(daemon, digests, blocks)
    cache = daemon.client()
    cache.clear(model="other")
    assert cache.retain(digests, 60) == 4
    assert daemon.restart(kill=True).client().get(digests) == blocks
    assert list(tmp_path.iterdir()) == [precious] and precious.read_text() == "mine"


@pytest.mark.parametrize("name", ["clear-marks.json", "retained.log"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_small_file_that_is_none_stops_the_start_clearly(make_daemon, name, make):
    daemon = make_daemon(start=False)
    daemon.ssd_dir.mkdir()
    make(daemon.ssd_dir / name)
    with pytest.raises(DaemonFailed, match=f"{name}: .*not a regular file"):
        daemon.start()


def test_a_folder_without_permissions_is_waited_for(make_daemon):
    daemon = make_daemon(command=SERVE)
    digests, blocks = chain(1)
    save(daemon, digests, blocks)
    cache = daemon.restart().client(timeout=30)
    daemon.ssd_dir.chmod(0)
    assert cache.get(digests) == [None] * 4
    assert "Permission denied" in await_state(cache, "out_of_service").ssd_trouble
    daemon.ssd_dir.chmod(0o700)
    await_state(cache, "ok")
    assert cache.get(digests) == blocks


def test_a_file_in_the_folders_place_is_left_alone(daemon):
    cache = daemon.client(timeout=30)
    shutil.rmtree(daemon.ssd_dir)
    daemon.ssd_dir.write_text("mine")
    with pytest.raises(FlushError, match="Not a directory"):
        cache.flush()
    assert daemon.ssd_dir.read_text() == "mine"
    daemon.ssd_dir.unlink()
    await_state(cache, "ok")
    save(daemon, *chain(1))


def use_up_bytes(path):
    with pytest.raises(OSError, match="No space"):
        (path / "filler").write_bytes(bytes(32 << 20))


def use_up_inodes(path):
    with pytest.raises(OSError, match="No space"):
        for number in range(100):
            (path / f"filler {number}").touch()


@pytest.mark.parametrize("use_up", [use_up_bytes, use_up_inodes])
def test_a_start_on_a_full_disk_serves_it_and_recovers(make_daemon, tmp_path, use_up):
    old, new = chain(1), chain(2)
    with mounted(tmp_path, "tmpfs", "size=32m,nr_inodes=100") as path:
        daemon = make_daemon(ssd_dir=path / "ssd", index_dir=path / "index")
        save(daemon, *old)
        daemon.stop()
        use_up(path)
        cache = daemon.start().client(timeout=30)
        assert cache.get(old[0]) == old[1] and cache.put(SCOPE, *new) == 4
        with pytest.raises(FlushError, match="No space left"):
            cache.flush()
        with pytest.raises(KvcachedError, match="clear mark was not saved"):
            cache.clear(model="other")
        assert not await_state(cache, "full").ssd_outages
        for filler in list(path.glob("filler*")):
            filler.unlink()
        cache.flush()
        assert not await_state(cache, "ok").index_trouble
        assert daemon.restart(kill=True).client().get(old[0] + new[0]) == old[1] + new[1]
        daemon.kill()


@pytest.mark.parametrize("pattern", ["*", "*.log", "CURRENT"])
def test_an_index_that_loses_files_is_rebuilt_while_running(daemon, pattern):
    old, new = chain(1), chain(2)
    save(daemon, *old)
    for path in list(daemon.index_dir.glob(pattern)):
        path.unlink()
    save(daemon, *new)
    assert daemon.client().stats().index_rebuilds == 1
    assert daemon.restart(kill=True).client().get(old[0] + new[0]) == old[1] + new[1]
    assert "discarded" not in daemon.log
