"""Real daemons on real file systems that fall ill, and recover."""

import json
import shutil

import httpx
import pytest
from rich.console import Console

from kvcached.cli._dashboard import draw
from kvcached.errors import FlushError, KvcachedError
from kvcached.tools.control import Control
from tests.cluster.helpers import PATIENT_MS, join
from tests.disk.faults import beside, ext4, frozen, mounted, shut_down
from tests.disk.helpers import SCOPE, await_state, chain, save
from tests.support import DaemonFailed, run_cli, wait_until

OUT = "out_of_service"
COLD, NEW = chain(1), chain(2)


def with_cold_blocks(daemon):
    save(daemon, *COLD)
    return daemon.restart().client(timeout=30)


def fetch(daemon, path):
    return httpx.get(f"http://{daemon.admin_listen}{path}", trust_env=False, timeout=30)


def assert_out(cache, why):
    with pytest.raises(FlushError, match=f"out of service .*{why}"):
        cache.flush()
    wait_until(lambda: cache.stats().ssd_blocks_set_aside == 4, "the blocks to be set aside")
    assert (cache.match(COLD[0]), cache.get(COLD[0])) == (0, [None] * 4)
    assert cache.put(SCOPE, *NEW) == 4 and cache.get(NEW[0]) == NEW[1]
    with pytest.raises(FlushError, match=why):
        cache.retain(NEW[0], 60)


def assert_back(daemon, cache):
    await_state(cache, "ok")
    assert (cache.match(COLD[0]), cache.get(COLD[0])) == (4, COLD[1])
    cache.flush()
    assert daemon.log.count("is out of service") == daemon.log.count("back in service") == 1
    assert daemon.restart(kill=True).client().get(COLD[0] + NEW[0]) == COLD[1] + NEW[1]


def test_a_read_only_disk_is_shown_everywhere(make_daemon, tmp_path, capsys):
    with mounted(tmp_path, "tmpfs") as path:
        daemon = make_daemon(ssd_dir=path / "ssd")
        cache = with_cold_blocks(daemon)
        assert fetch(daemon, "/healthz/ssd").text == "ok\n"
        beside(path, "mount", "-o", "remount,ro")
        assert_out(cache, "Read-only")
        with pytest.raises(KvcachedError, match="clear mark was not saved"):
            cache.clear(model="other")
        routes = [fetch(daemon, route) for route in ("/healthz", "/readyz", "/healthz/ssd")]
        assert [each.status_code for each in routes] == [200, 200, 503]
        assert "Read-only" in routes[2].text
        assert 'ssd_state{state="out_of_service"} 1' in fetch(daemon, "/metrics").text
        assert "Read-only" in run_cli("stats", "--config", daemon.config_path).stdout
        with Control([daemon.uds]) as control:
            Console(width=120).print(draw(control.status(), [], 120))
        assert "The SSD is out of service: Read-only" in capsys.readouterr().out
        checks = json.loads(run_cli("doctor", "--json", "--config", daemon.config_path).stdout)
        assert any(
            check["verdict"] == "fail" and "out of service" in check["detail"]
            for check in checks["checks"]
        )
        beside(path, "mount", "-o", "remount,rw")
        wait_until((path / "ssd" / "clear-marks.json").exists, "the mark to be saved after all")
        assert_back(daemon, cache)
        daemon.kill()


@pytest.mark.parametrize("io_uring", [True, False])
def test_a_frozen_file_system_that_also_holds_the_index(make_daemon, tmp_path, io_uring):
    with ext4(tmp_path) as path:
        options = {"files": {"io_uring": io_uring}}
        folders = {"ssd_dir": path / "ssd", "index_dir": path / "index"}
        daemon = make_daemon(ram_gib=8 / 1024, plugins=options, **folders)
        cache = with_cold_blocks(daemon)
        with frozen(path):
            for seed in range(10, 40):  # Spills hang in the kernel.
                assert cache.put(SCOPE, *chain(seed)) == 4
            assert_out(cache, "not answered")
        assert_back(daemon, cache)
        daemon.kill()


def test_a_dead_device_leaves_ram_serving_and_the_daemon_able_to_stop(make_daemon, tmp_path):
    with ext4(tmp_path) as path:
        daemon = make_daemon(ssd_dir=path / "ssd", index_dir=path / "index")
        cache = with_cold_blocks(daemon)
        shut_down(path)
        assert cache.get(COLD[0]) == [None] * 4
        assert_out(cache, "Input/output error")
        assert daemon.stop() == 0


def test_reads_go_to_peers_and_peers_stop_asking(make_daemon, tmp_path):
    with mounted(tmp_path, "tmpfs") as path:
        sick = make_daemon(ssd_dir=path / "ssd", peer_timeout_ms=PATIENT_MS)
        well = make_daemon(start=False, peer_timeout_ms=PATIENT_MS)
        save(sick, *COLD)
        save(sick, *NEW)
        sick.stop()
        here, there = join([sick, well])
        there.put(SCOPE, *NEW)
        wait_until(lambda: there.match(COLD[0]) == 4 and here.stats().directory_entries == 4)
        beside(path, "mount", "-o", "remount,ro")
        with pytest.raises(FlushError):
            here.flush()
        assert here.get(NEW[0]) == NEW[1] and here.stats().peer_hits == 4
        wait_until(lambda: not there.match(COLD[0]), "the directory to drop the blocks")
        beside(path, "mount", "-o", "remount,rw")
        wait_until(lambda: there.match(COLD[0]) == 4, "the directory to list them again")
        assert there.get(COLD[0]) == COLD[1]
        sick.kill()


def test_a_moved_folder_is_waited_for(daemon):
    cache = with_cold_blocks(daemon)
    away = daemon.ssd_dir.rename(daemon.folder / "away")
    assert_out(cache, "was moved")
    assert not daemon.ssd_dir.exists()
    away.rename(daemon.ssd_dir)
    assert_back(daemon, cache)


def test_the_disk_beneath_a_lost_mount_is_not_written_to(make_daemon, tmp_path):
    with mounted(tmp_path, "tmpfs") as path:
        daemon = make_daemon(ssd_dir=path, ram_gib=4 / 1024)
        cache = with_cold_blocks(daemon)
        beside(path, "umount", "--lazy")
        assert_out(cache, "another file system")
        for seed in range(10, 30):
            cache.put(SCOPE, *chain(seed))
        assert not list(tmp_path.iterdir())


def test_a_folder_with_blocks_of_its_own_is_left_alone(daemon):
    cache = with_cold_blocks(daemon)
    shutil.copytree(daemon.ssd_dir.rename(daemon.folder / "away"), daemon.ssd_dir)
    before = sorted(daemon.ssd_dir.iterdir())
    assert_out(cache, "blocks of its own")
    assert sorted(daemon.ssd_dir.iterdir()) == before


def test_removed_folders_are_made_again_with_their_lock_and_marks(make_daemon, tmp_path):
    daemon = make_daemon(ssd_dir=tmp_path / "ssd", index_dir=tmp_path / "index")
    cache = with_cold_blocks(daemon)
    cache.clear(model="other")
    save(daemon, *NEW)
    for folder in list(tmp_path.iterdir()):
        shutil.rmtree(folder)
    cache.flush()
    assert (cache.match(COLD[0]), cache.stats().cold_blocks) == (0, 4)
    wait_until(lambda: len(list(tmp_path.glob("*/clear-marks.json"))) == 2, "the marks")
    with pytest.raises(DaemonFailed, match="another daemon is using"):
        make_daemon(ssd_dir=daemon.ssd_dir)
    assert daemon.restart(kill=True).client().get(NEW[0]) == NEW[1]
