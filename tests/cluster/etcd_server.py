"""A real etcd of one member. `make test` installs it."""

import base64
import contextlib
import json
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx

from tests.support import free_port, wait_until


class EtcdServer:
    """With `pki`, a folder like that of `kvcached pki init`, it demands a client certificate.

    With `from_file` its settings are in a file, which in 3.4 leaves the JSON gateway off.
    """

    def __init__(self, pki=None, host="127.0.0.1", prefix=(), from_file=False):
        self.folder = Path(tempfile.mkdtemp(prefix="kvc-etcd-"))
        self.url = f"{'https' if pki else 'http'}://{host}:{free_port()}"
        self.process = None
        peer_url = f"http://127.0.0.1:{free_port()}"
        self._command = [
            *prefix,
            "etcd",
            f"--data-dir={self.folder / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ]
        if from_file:
            options = (option[2:].split("=", 1) for option in self._command if option[:2] == "--")
            (self.folder / "etcd.yml").write_text("".join(f"{k}: {v}\n" for k, v in options))
            self._command = [*prefix, "etcd", f"--config-file={self.folder / 'etcd.yml'}"]
        if pki:
            self._command += [
                "--client-cert-auth",
                f"--trusted-ca-file={pki / 'ca.crt'}",
                f"--cert-file={pki / 'leaf.crt'}",
                f"--key-file={pki / 'leaf.key'}",
            ]

    def start(self):
        log = self.folder / "log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(self._command, stdout=output, stderr=output)

        def serving():
            assert self.process.poll() is None, log.read_text()
            return any(
                "serving" in line and "client" in line for line in log.read_text().split("\n")
            )

        wait_until(serving, "etcd to serve")
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def wipe(self):
        self.kill()
        shutil.rmtree(self.folder / "data")
        self.start()

    def call(self, method, **request):
        """Values that are bytes are sent as base64."""
        body = json.dumps(request, default=lambda raw: base64.b64encode(raw).decode())
        reply = httpx.post(f"{self.url}/v3/{method}", content=body, trust_env=False, timeout=60)
        return reply.raise_for_status().json()

    def contents(self):
        stored = self.call("kv/range", key=b"\0", range_end=b"\0").get("kvs", [])
        return {base64.b64decode(pair["key"]).decode(): pair for pair in stored}

    def close(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self.kill()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()
