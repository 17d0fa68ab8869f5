"""A real object store on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from tests.support.daemon import free_port, wait_until

SPEC = "minio-server=2025.01.20.14.49.07"
BUCKET = "cache"
KEY_ID, SECRET = "test-key-id-4711", "test-secret-0815"

_NEED_CONDA = Path(__file__).parents[2] / "scripts/need-conda"


class Minio:
    """`with Minio() as server:` starts one that has an empty `BUCKET`, and removes it."""

    def __init__(self, parent_dir=None):
        self._program = subprocess.run(
            [_NEED_CONDA, "minio", SPEC], stdout=subprocess.PIPE, text=True, check=True
        ).stdout.strip()
        self._folder = Path(tempfile.mkdtemp(prefix="kvc-minio-", dir=parent_dir))
        self.port = free_port()

    def environment(self, port=None):
        """With explicit credentials, so that the library asks no metadata service for any."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        (self._folder / "data" / BUCKET).mkdir(parents=True)
        settings = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        address = f"127.0.0.1:{self.port}"
        command = [self._program, "server", "--quiet", "--address", address, "data"]
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=settings, stdout=log, stderr=log
            )
        try:
            wait_until(self._is_ready, "MinIO to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            url = f"http://127.0.0.1:{self.port}/minio/health/cluster"
            return httpx.get(url, trust_env=False).is_success
        except httpx.TransportError:
            return False


def foreign_variables():
    """Those of the user's own that would send the library elsewhere."""
    return [name for name in os.environ if name.startswith("AWS_")]
