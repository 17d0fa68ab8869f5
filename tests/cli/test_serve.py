import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvcached import Client, Scope
from kvcached.config import load_config
from kvcached.endpoint import Endpoint
from tests.support import DaemonFailed, run_cli

SCOPE = Scope(model="m", dtype="float16", block_size=4)


def test_a_notify_unit_hears_of_start_and_stop(make_daemon):
    daemon = make_daemon(start=False, command=[Path(sys.executable).with_name("cgn-kvcached")])
    daemon.env["NOTIFY_SOCKET"] = str(daemon.uds.with_name("notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(daemon.env["NOTIFY_SOCKET"])
        manager.settimeout(60)
        daemon.start(wait=False)
        assert manager.recv(100) == b"READY=1"
        assert daemon.client().stats().warm_blocks == 0
        assert daemon.stop() == 0
        assert manager.recv(100) == b"STOPPING=1"
    assert [path.name for path in daemon.uds.parent.iterdir()] == ["notify"]


def test_stats_then_ctrl_c(daemon):
    daemon.client().put(SCOPE, SCOPE.digests(range(8)), [bytes(4096)] * 2)
    counters = json.loads(run_cli("stats", "--json", "--config", daemon.config_path).stdout)
    assert (counters["warm_blocks"], counters["ram_cap_bytes"]) == (2, 64 << 20)
    table = run_cli("stats", env={"KVCACHED_UDS": str(daemon.uds)}).stdout
    assert re.search(r"^ram_used_bytes +8192 \(8\.0 KiB\)$", table, re.M)

    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(60) == 0
    assert "Traceback" not in daemon.log
    result = run_cli("stats", "-c", daemon.config_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and str(daemon.uds) in line


def cause_of_refusal(daemon):
    with pytest.raises(DaemonFailed, match="exited with 1"):
        daemon.start()
    assert "Traceback" not in daemon.log
    assert not list(daemon.uds.parent.glob("*.sock*"))
    return daemon.log.splitlines()[-1]


def test_a_busy_port_gets_one_line(make_daemon):
    daemon = make_daemon(start=False)
    with socket.create_server(Endpoint.parse(daemon.listen)):
        cause = cause_of_refusal(daemon)
    assert daemon.listen in cause and "kv.listen" in cause


@pytest.mark.parametrize("key", ["ssd_dir", "index_dir"])
def test_an_unusable_folder_gets_one_line(make_daemon, key):
    daemon = make_daemon(start=False)
    daemon.configure(**{key: daemon.config_path / "below-a-file"})
    assert "below-a-file" in cause_of_refusal(daemon)


def test_mtls_without_its_files_does_not_start(make_daemon, tmp_path):
    files = dict.fromkeys(("ca_file", "cert_file", "key_file"), tmp_path / "absent")
    daemon = make_daemon(start=False, security={"require_mtls": True, **files})
    assert str(tmp_path / "absent") in cause_of_refusal(daemon)


def test_the_trial_config_stays_on_loopback_and_in_the_state_directory(make_daemon):
    daemon = make_daemon(start=False)
    state = daemon.uds.parent
    script = Path(__file__).parents[2] / "scripts/trial_config.py"

    def write():
        env = {**os.environ, "XDG_STATE_HOME": str(state)}
        return Path(subprocess.check_output([sys.executable, script], env=env, text=True).strip())

    path = write()
    kv = load_config(path).kv
    assert all(each.is_loopback for each in (kv.listen, kv.quic_listen, kv.admin_listen))
    assert all(each.is_relative_to(state) for each in (path, *kv.ssd_dir, kv.index_dir))
    path.write_text("# edited")
    assert write().read_text() == "# edited"

    daemon.configure(uds=kv.uds)
    daemon.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(state))
        patch.setattr("kvcached.discovery.SYSTEM_UDS", state / "absent")
        patch.setattr("kvcached.discovery.SYSTEM_CONFIG", state / "absent")
        with Client() as cache:
            assert cache.stats().ram_cap_bytes == 64 << 20
    assert daemon.listen in daemon.log and str(kv.uds) in daemon.log
