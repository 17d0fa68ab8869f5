import os
import stat
import sys

import pytest

from tests.cluster.helpers import chain
from tests.support import wait_until
from tests.support.daemon import DaemonFailed


def under_umask(mask):
    return ["sh", "-c", f'umask {mask}; exec "$@"', "sh", sys.executable, "-m", "kvcached", "serve"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def loose(*roots):
    paths = [path for root in roots for path in (root, *root.rglob("*"))]
    return [path for path in paths if mode(path) != (0o700 if path.is_dir() else 0o600)]


def holds(folder, data):
    try:
        return any(data in path.read_bytes() for path in folder.iterdir())
    except FileNotFoundError:
        return True


def test_all_is_private_under_any_umask_but_the_sockets(make_daemon, tmp_path):
    daemon = make_daemon(start=False, command=under_umask("000"))
    run = daemon.uds.parent / "run"
    daemon.configure(
        uds=run / "kv.sock", ram_path=run / "ram/arena", trace_path=tmp_path / "t/trace.jsonl"
    )
    cache = daemon.start().client(timeout=30)
    cache.retain(chain("m").put(cache).digests, 1000)
    cache.clear("other")
    assert [mode(path) for path in (run, *run.glob("kv.sock*"))] == [0o750, 0o660, 0o660]
    daemon.stop()
    folders = daemon.ssd_dir, daemon.index_dir
    assert not loose(*folders, run / "ram", tmp_path / "t")

    # As the first release left them.
    (daemon.index_dir / "KVCACHED").unlink()
    for path in (*folders, *daemon.folder.glob("*/*"), tmp_path / "t/trace.jsonl"):
        if path.suffix != ".kvb":
            path.chmod(0o755 if path.is_dir() else 0o644)
    daemon.start().stop()
    assert not loose(*folders, tmp_path / "t")

    (shared := daemon.ssd_dir / "another program's").touch()
    shared.chmod(0o644)
    daemon.ssd_dir.chmod(0o755)
    daemon.start()
    assert (mode(daemon.ssd_dir), mode(shared)) == (0o755, 0o644)


def test_cleared_bytes_leave_the_arena_and_the_index_but_not_an_open_view(make_daemon, tmp_path):
    daemon = make_daemon(ram_path=tmp_path / "arena", ram_gib=1 / 256)
    cache = daemon.client(timeout=30)
    gone, kept = chain("m", salt="team-a").put(cache), chain("m", salt="b").put(cache)
    cache.flush()
    assert holds(daemon.index_dir, gone.digests[0]) and holds(tmp_path, gone.digests[0])
    with cache.view(gone.digests[:1]) as views:
        cache.clear(salt="team-a")
        reusing = chain("reusing", 2, 100).put(cache)
        wait_until(lambda: not any(holds(tmp_path, b[-64:]) for b in gone.blocks[1:]), "the wipe")
        assert not holds(tmp_path, gone.blocks[1][2048:2112])
        assert views == gone.blocks[:1]
    wait_until(lambda: not holds(tmp_path, gone.blocks[0][:64]), "the wipe after the view")
    wait_until(lambda: not holds(daemon.index_dir, gone.digests[0]), "the index's purge")
    cache.flush()
    for folder in (tmp_path, daemon.index_dir, daemon.ssd_dir):
        assert not any(holds(folder, trace) for trace in (b"team-a", *gone.digests))
    assert holds(daemon.index_dir, kept.digests[0])
    assert cache.get(kept.digests + reusing.digests) == kept.blocks + reusing.blocks


def test_the_next_daemon_wipes_what_a_killed_one_could_not(make_daemon, tmp_path):
    daemon = make_daemon(ram_path=tmp_path / "arena", ram_gib=1 / 256)
    cache = daemon.client(timeout=30)
    gone, kept = chain("gone", 1).put(cache), chain("kept").put(cache)
    with cache.view(gone.digests) as views:
        cache.clear("gone")
        daemon.restart(kill=True)
        assert holds(tmp_path, gone.blocks[0]) and views == gone.blocks
    wait_until(lambda: not holds(tmp_path, gone.blocks[0][:64]), "the wipe")
    assert cache.get(kept.digests) == kept.blocks


@pytest.mark.parametrize("name", ["arena", "arena.ledger"])
def test_another_programs_file_at_ram_path_is_kept(make_daemon, tmp_path, name):
    (tmp_path / name).write_bytes(content := os.urandom(1 << 20))
    with pytest.raises(DaemonFailed, match=r"is not a.*kv\.ram_path"):
        make_daemon(ram_path=tmp_path / "arena", ram_gib=1 / 1024)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: content}
