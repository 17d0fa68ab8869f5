"""Plain installs into empty environments, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import httpx
import pytest

from kvcached.proto.kv_pb2 import StatsRequest
from tests.support.grpc_client import channel, stub

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
USE = """
import importlib.util, sys
import kvcached
from kvcached import Client, Scope
from kvcached.proto import kv_pb2

assert kvcached.__file__.startswith(sys.prefix), kvcached.__file__
assert not any(map(importlib.util.find_spec, ["torch", "hypothesis", "grpc"]))
scope = Scope(model="m", dtype="float16", block_size=4)
digests, blocks = scope.digests(range(8)), [b"a" * 5000, b"b" * 5000]
with Client(sys.argv[1], timeout=60) as cache:
    if sys.argv[2] == "put":
        assert cache.put(scope, digests, blocks) == 2
        cache.flush()
    assert cache.get(digests) == blocks
"""


def run(*command, cwd=None, **env):
    subprocess.run(list(map(str, command)), cwd=cwd, env={**os.environ, **env}, check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is tested need not be committed yet."""
    copy = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *identity, "commit", "--quiet", "--no-gpg-sign", "-m", "Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def dist(repository):
    """What `make dist` builds. Cargo shares the checkout's target folder, to save minutes."""
    (repository / "native/target").symlink_to(ROOT / "native/target")
    run("make", "dist", "VENV_READY=", f"PY={sys.executable}", cwd=repository)
    return repository / "dist"


@pytest.fixture
def environment():
    """Makes an empty environment of a Python version, where any user can reach it."""
    with tempfile.TemporaryDirectory(prefix="kvc-") as folder:
        os.chmod(folder, 0o755)

        def make(version):
            command = [ROOT / "scripts/need-conda", f"python{version}", f"python={version}"]
            python = subprocess.check_output(command, text=True).strip()
            run(python, "-m", "venv", "--without-pip", folder)
            return Path(folder, "bin/python")

        yield make


def install(python, *arguments, **env):
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--quiet", "--no-compile", *arguments, **env)


def has_extension(python):
    return bool(list(python.parents[1].glob("lib/*/site-packages/kvcached/*.so")))


def assert_it_serves(python, make_daemon):
    """Never as root."""
    user = AS_NOBODY if os.geteuid() == 0 else []
    command = [*user, python.with_name("cgn-kvcached")]
    daemon = make_daemon(command=command, env={"PYTHONPATH": ""}, start=False)
    for folder in (daemon.folder, daemon.uds.parent) if user else ():
        os.chown(folder, NOBODY, NOBODY)
    daemon.start()
    assert Path(f"{daemon.uds}.shm").stat().st_uid != 0
    run(*user, python, "-I", "-c", USE, daemon.uds, "put", cwd=daemon.folder)
    daemon.restart(kill=True)
    run(*user, python, "-I", "-c", USE, daemon.uds, "get", cwd=daemon.folder)
    run(*user, python.with_name("kvcached"), "stats", "-c", daemon.config_path, cwd=daemon.folder)
    with channel(daemon.listen) as opened:
        assert stub(opened).Stats(StatsRequest(), timeout=60).cold_blocks == 2
    assert httpx.get(f"http://{daemon.admin_listen}/status.js", trust_env=False).is_success
    assert daemon.stop() == 0


def test_both_wheels(dist, environment, make_daemon):
    python, pinned = environment("3.13"), ("--constraint", ROOT / "constraints.txt")
    [plain] = dist.glob("*-py3-none-any.whl")
    install(python, *pinned, plain)
    assert not has_extension(python)
    assert_it_serves(python, make_daemon)
    if not shutil.which("cargo"):
        pytest.skip("the other wheel needs cargo")
    [accelerated] = dist.glob("*-abi3-*.whl")
    install(python, "--force-reinstall", "--no-deps", accelerated)
    run(python, "-I", "-c", "import kvcached._native")
    assert_it_serves(python, make_daemon)


def test_the_source_archive_with_no_rust(dist, environment, make_daemon):
    python, [archive] = environment("3.11"), dist.glob("*.tar.gz")
    install(python, "--constraint", ROOT / "constraints.txt", archive, CARGO="no-such-cargo")
    assert not has_extension(python)
    assert_it_serves(python, make_daemon)


def test_a_git_url_with_the_oldest_dependencies(repository, environment, make_daemon):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # aioquic decides which of these two go together.
    free = ("cryptography", "pyOpenSSL")
    oldest = [each.replace(">=", "==") for each in declared if not each.startswith(free)]
    python = environment("3.11")
    install(python, f"git+file://{repository}", *oldest, KVCACHED_NATIVE="0")
    assert_it_serves(python, make_daemon)


def test_the_client_alone_from_a_git_url(repository, environment, daemon):
    python = environment("3.13")
    install(python, f"git+file://{repository}#subdirectory=client", KVCACHED_NATIVE="0")
    found = python.parents[1].glob("lib/*/site-packages/*.dist-info")
    names = {path.name.partition("-")[0] for path in found} - {"typing_extensions"}
    assert names == {"cgn_kvcached_client", "attrs", "blake3", "msgspec", "numpy", "xxhash"}
    use = USE.replace("from kvcached.proto import kv_pb2", "")
    run(python, "-I", "-c", use, daemon.uds, "put", cwd=daemon.folder)
    doctor = python.with_name("kvcached"), "doctor"
    run(*doctor, cwd=daemon.folder, KVCACHED_UDS=str(daemon.uds), PYTHONPATH="")
