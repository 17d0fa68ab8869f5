"""The files in deploy/, each against its real validator."""

import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from tests.support import run_cli

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/kvcached"


def output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def helm():
    found = subprocess.run(
        [ROOT / "scripts/need-conda", "helm", "kubernetes-helm"], capture_output=True, text=True
    )
    if "or micromamba" in found.stderr:
        pytest.skip(found.stderr.strip())
    assert found.returncode == 0, found.stderr
    return found.stdout.strip()


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit = tmp_path / "kvcached.service"
    text = (ROOT / "deploy/systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/kvcached/bin", str(Path(sys.executable).parent)))
    assert unit.name not in output("systemd-analyze", "verify", unit).stderr
    output("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)
    (tmp_path / "etc").mkdir()
    users = ROOT / "deploy/systemd/sysusers.conf"
    assert "kvcached" in output("systemd-sysusers", "--dry-run", "--root", tmp_path, users).stderr


@pytest.mark.parametrize(
    "values",
    [
        {},
        {
            "tlsSecret": "certificates",
            "arenaDir": "",
            "config": {
                "kv": {"ram_gib": 0.5, "ssd_ttl_secs": 3600, "transport": "tcp"},
                "cluster": {"etcd_endpoints": ["etcd:2379"]},
                "security": {"allow": ["10.0.0.0/8"]},
            },
        },
    ],
    ids=["defaults", "changed"],
)
def test_the_chart_lints_and_renders_a_config_that_the_daemon_accepts(helm, tmp_path, values):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    options = CHART, "--values", tmp_path / "values.yaml"
    output(helm, "lint", "--strict", *options)
    config_map, daemon_set = yaml.safe_load_all(output(helm, "template", "kv", *options).stdout)
    (tmp_path / "config.toml").write_text(config_map["data"]["cognitora.toml"])
    checked = run_cli("check", "--config", tmp_path / "config.toml")
    assert checked.returncode == 0, checked.stderr
    assert "unknown key" not in checked.stderr
    config = tomllib.loads(checked.stdout)
    assert config["security"]["require_mtls"] == bool(values) == (not config["kv"]["ram_path"])
    assert config["security"]["allow"] == (["10.0.0.0/8"] if values else [])

    pod = daemon_set["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert set(mounts) == {volume["name"] for volume in pod["volumes"]}
    paths = [config["kv"][key] for key in ("uds", "ssd_dir", "index_dir", "ram_path")]
    for path in filter(None, [*paths, config["security"]["key_file"]]):
        assert any(Path(path).is_relative_to(mount) for mount in mounts.values()), path
    assert container["resources"]["requests"]["memory"] == ("2Gi" if values else "5Gi")
    assert container["image"].endswith(version("cgn-kvcached"))
