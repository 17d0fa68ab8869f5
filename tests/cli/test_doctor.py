import errno
import resource
from datetime import timedelta

import pytest

from kvcached.transports.pki import Authority
from tests.cluster.etcd_server import EtcdServer
from tests.support import free_port, run_cli


@pytest.fixture
def examine(cli, make_daemon):
    def run(name, **settings):
        daemon = make_daemon(start=False, **settings)
        result = cli(daemon, "doctor", "--json")
        assert [path.name for path in daemon.folder.iterdir()] == ["config.toml"]
        checks = result.data["checks"]
        assert result.status == any(check["verdict"] == "fail" for check in checks)
        assert all(bool(c["fix"]) == (c["verdict"] in ("warn", "fail")) for c in checks)
        found = [check for check in checks if check["name"] == name]
        return " | ".join(f"{c['verdict']} {c['detail']}; {c['fix']}" for c in found)

    return run


def refusal(code):
    def refuse(*_):
        raise OSError(code, "refused here")

    return refuse


def test_it_agrees_with_the_running_daemon(cli, daemon):
    checks = {c["name"]: c for c in reversed(cli(daemon, "doctor", "--json").data["checks"])}
    fallbacks = daemon.client().stats().fallbacks
    assert len(checks) == 14 and checks["daemon"]["verdict"] == "ok"
    assert (checks["io_uring"]["verdict"] == "ok") == ("threads" not in fallbacks)
    assert ("refuses" in checks["O_DIRECT"]["detail"]) == ("buffered" in fallbacks)
    assert "shared memory" in cli(daemon, "doctor").out


def test_the_machines_troubles_come_with_their_fixes(examine, monkeypatch, tmp_path):
    assert "lower kv.ram_gib" in examine("shared memory", ram_gib=1 << 20)
    (tmp_path / "file").touch()
    assert examine("O_DIRECT", ssd_dir=tmp_path / "file/ssd").startswith("fail cannot write")
    assert examine("RDMA", transport="rdma", plugins={"rdma": {"device": "x"}}).startswith("fail")
    monkeypatch.setattr("kvcached.tools.doctor.host.try_ring", refusal(errno.EPERM))
    monkeypatch.setattr("kvcached.accel.ENABLED", True)
    assert "seccomp" in examine("io_uring")
    monkeypatch.setattr("kvcached.accel.ENABLED", False)
    assert "install Rust" in examine("io_uring")
    assert examine("accelerator").startswith("warn")
    small = {resource.RLIMIT_NOFILE: (1024, 1024), resource.RLIMIT_AS: (1 << 20, 1 << 20)}
    monkeypatch.setattr("resource.getrlimit", lambda limit: small.get(limit, (-1, -1)))
    limits = examine("limits")
    assert "LimitNOFILE" in limits and "LimitAS" in limits


def test_udp_buffers_and_mtu(examine, monkeypatch, tmp_path):
    cluster = {"peers": [f"127.0.0.1:{free_port()}"]}
    assert "towards 127.0.0.1" in examine("MTU", cluster=cluster)
    monkeypatch.setattr("kvcached.tools.doctor.network.SYSCTLS", tmp_path)
    for limit, expected in ((212992, "sysctl -w net.core.rmem_max"), (4 << 20, "ok up to")):
        for name in ("rmem_max", "wmem_max"):
            (tmp_path / name).write_text(f"{limit}\n")
        assert expected in examine("UDP buffers", cluster=cluster)
    for mtu, verdict in ((1200, "fail"), (1500, "warn"), (9000, "ok")):

        async def routes(_, mtu=mtu):
            return [(mtu, "peer")]

        monkeypatch.setattr("kvcached.tools.doctor.network._route_mtus", routes)
        slow = {"quic": {"engine": "aioquic"}}
        assert examine("MTU", cluster=cluster, plugins=slow).startswith(verdict)


@pytest.mark.parametrize(
    ("days", "harm", "expected"),
    [
        (99, None, "ok valid until"),
        (3, None, "warn"),
        (-1, None, "expired"),
        (99, "ca", "does not vouch"),
        (99, "key", "matching pair"),
    ],
)
def test_certificates(examine, tmp_path, days, harm, expected):
    authority, stranger = Authority(), Authority("another")
    cert, key = authority.issue(timedelta(days=days))
    pems = {"ca": authority.certificate, "cert": cert, "key": key}
    if harm:
        pems[harm] = {"ca": stranger.certificate, "key": stranger.key}[harm]
    for name, pem in pems.items():
        (tmp_path / name).touch(0o600)
        (tmp_path / name).write_bytes(pem)
    files = {f"{name}_file": tmp_path / name for name in pems}
    assert expected in examine("certificates", security={"require_mtls": True, **files})


def test_etcd(examine):
    down = f"http://127.0.0.1:{free_port()}"
    assert examine("etcd", cluster={"etcd_endpoints": [down]}).startswith(f"fail {down}")
    with EtcdServer() as etcd:
        etcd.call("kv/put", key=b"/cognitora/kv/cognitora/nodes/a", value=b"{}")
        found = examine("etcd", cluster={"etcd_endpoints": [etcd.url, down]})
    assert found.startswith(f"ok {etcd.url} lists 1 ") and f"warn {down}" in found


def test_with_no_other_config_it_checks_that_of_make_run(tmp_path):
    (tmp_path / "kvcached").mkdir()
    (tmp_path / "kvcached/trial.toml").write_text("[kv]\nram_gib = 0.5\n")
    report = run_cli("doctor", "--json", env={"XDG_STATE_HOME": str(tmp_path)}).stdout
    assert "trial.toml" in report
