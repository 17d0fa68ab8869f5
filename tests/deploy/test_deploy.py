"""The systemd unit against its validator, and the container image's entry point."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.deploy.tools import ROOT, output

LOCKS_MEMORY = """
import ctypes, sys
print(sys.argv[1], ctypes.CDLL(None).mlock(bytes(1 << 20), 1 << 20) == 0)
"""


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit = tmp_path / "kvcached.service"
    text = (ROOT / "deploy/systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/kvcached/bin", str(Path(sys.executable).parent)))
    assert unit.name not in output("systemd-analyze", "verify", unit).stderr
    output("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)
    (tmp_path / "etc").mkdir()
    users = ROOT / "deploy/systemd/sysusers.conf"
    assert "kvcached" in output("systemd-sysusers", "--dry-run", "--root", tmp_path, users).stderr


@pytest.mark.parametrize(("state", "more"), [("stopping", ""), ("running", " --restart")])
def test_the_unit_drains_everything_only_if_the_host_is_going_down(state, more, tmp_path):
    text = (ROOT / "deploy/systemd/kvcached.service").read_text().replace("\\\n", " ")
    (line,) = re.findall(r"^ExecStop=-(.*)", text, re.MULTILINE)
    for name, script in (("systemctl", f"echo {state}"), ("kvcached", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = shlex.split(line.replace("$$", "$").replace("/opt/kvcached/bin", str(tmp_path)))
    assert output("env", f"PATH={tmp_path}", *command).stdout == f"drain --seconds 30{more}\n"


@pytest.mark.parametrize("is_granted", [True, False])
def test_the_images_user_can_lock_memory_if_the_container_has_ipc_lock(is_granted):
    if os.geteuid() or not os.path.exists("/usr/bin/python3"):
        pytest.skip("this needs root, and the system's Python")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        for part in ("bin", "entry"):
            (folder / part).mkdir()
        (folder / "bin/kvcached").write_text(LOCKS_MEMORY)
        (folder / "bin/python").symlink_to("/usr/bin/python3")
        capable = shutil.copy("/usr/bin/python3", folder / "bin/python-ipc-lock")
        output("/usr/sbin/setcap", "cap_ipc_lock=ep", capable)
        entry = shutil.copy(ROOT / "deploy/container-entrypoint", folder / "entry/kvcached")
        bounding = f"--bounding-set=-all{',+ipc_lock' * is_granted}"
        user = "setpriv", "--reuid=7090", "--regid=7090", "--clear-groups", bounding
        said = output("prlimit", "--memlock=65536", *user, entry, "serve").stdout
    assert said == f"serve {is_granted}\n"
