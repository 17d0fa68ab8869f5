"""The harness's handle on one engine process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


class Seat:
    def __init__(self, daemon, name, *, is_native, **settings):
        self.name = name
        self.is_started = self.is_resting = False
        self._path = daemon.folder / f"{name}.journal"
        self._path.touch()
        self._read_bytes = 0
        arguments = {"uds": str(daemon.uds), "journal": str(self._path), "name": name, **settings}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.chaos.engine", json.dumps(arguments)],
            stdin=subprocess.DEVNULL,
            cwd=_ROOT,
            env={**os.environ, **({} if is_native else {"KVCACHED_NATIVE": "0"})},
        )

    def news(self):
        """The journal's entries since the last call."""
        with self._path.open("rb") as journal:
            journal.seek(self._read_bytes)
            whole_lines, end, _ = journal.read().rpartition(b"\n")
        self._read_bytes += len(whole_lines + end)
        for kind, details in map(json.loads, whole_lines.splitlines()):
            if kind == "started":
                self.is_started = True
            elif kind == "resting":
                self.is_resting = True
            else:
                yield kind, details

    def hurry(self):
        if self.is_started:  # Until then the signal would kill it.
            self.process.send_signal(signal.SIGUSR1)

    def rest_or_go_on(self):
        self.is_resting = False
        self.process.send_signal(signal.SIGUSR2)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
