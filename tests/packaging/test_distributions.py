"""The client's own distribution, and the unrelated one that also imports as `kvcached`."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DAEMON, CLIENT = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "client")
)
LAUNCH = "import sys, cgn_kvcached; sys.exit(cgn_kvcached.main())"


def launch(*arguments, first_on_path, before="", **env):
    env = {**os.environ, "PYTHONPATH": f"{first_on_path}:{ROOT}", **env}
    command = [sys.executable, "-P", "-c", f"{before}\n{LAUNCH}", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def install_unrelated(folder):
    (folder / "kvcached-0.1.6.dist-info").mkdir()
    (folder / "kvcached-0.1.6.dist-info/METADATA").write_text("Name: kvcached\nVersion: 0.1.6\n")


def test_the_two_projects_agree():
    assert set(CLIENT["dependencies"]) < set(DAEMON["dependencies"])
    for key in ("version", "requires-python"):
        assert CLIENT[key] == DAEMON[key]


def test_an_engine_needs_none_of_the_daemons_other_dependencies():
    def names(project):
        return {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in project["dependencies"]}

    absent = names(DAEMON) - names(CLIENT) | {"google", "OpenSSL"}
    for package in ("client", "connectors", "wire"):
        for path in (ROOT / "kvcached" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    modules = [getattr(node, "module", None) or each.name for each in node.names]
                    assert absent.isdisjoint(name.split(".")[0] for name in modules), path


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_doctor_names_the_unrelated_package_whichever_was_installed_last(
    tmp_path, make_daemon, is_overwritten
):
    install_unrelated(tmp_path)
    if is_overwritten:
        (tmp_path / "kvcached/cli").mkdir(parents=True)
        (tmp_path / "kvcached/__init__.py").touch()
        (tmp_path / "kvcached/cli/__init__.py").touch()
    config = make_daemon(start=False).config_path
    done = launch("doctor", "-c", config, "--json", first_on_path=tmp_path)
    assert done.returncode == 1
    said = done.stderr if is_overwritten else done.stdout
    assert "unrelated package kvcached 0.1.6" in said and "pip uninstall kvcached" in said
    assert "Traceback" not in done.stderr


def test_with_only_the_client_doctor_checks_the_way_to_the_daemon(tmp_path, daemon):
    def run(command, uds=daemon.uds):
        before = "from cgn_kvcached import installed; installed.DAEMON = 'not-installed'"
        done = launch(command, first_on_path=tmp_path, before=before, KVCACHED_UDS=str(uds))
        return done.returncode, done.stdout + done.stderr

    status, said = run("doctor")
    assert status == 0 and daemon.quic_listen in said
    status, said = run("doctor", tmp_path / "nobody.sock")
    assert status == 1 and "nobody.sock" in said
    status, said = run("serve")
    assert status == 1 and "only the client is installed" in said
    install_unrelated(tmp_path)
    assert "unrelated package" in run("doctor")[1]
