"""A daemon that writes down each long turn of its event loop."""

import functools
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import trio

from kvcached.cli import main
from tests.support import Daemon

_LONG_SECONDS = 0.001
_FILE = "turns.log"


class Turn(NamedTuple):
    """All that the loop ran between two polls of its sockets."""

    seconds: float
    cpu_seconds: float
    began: float


def watched_daemon(**settings: Any) -> Daemon:
    command, path = [sys.executable, "-m", __spec__.name, "serve"], str(Path(__file__).parents[1])
    return Daemon(command=command, env={"PYTHONPATH": path}, **settings)


def long_turns(daemon: Daemon, since: float) -> list[Turn]:
    lines = (daemon.folder / _FILE).read_text().splitlines()
    return [turn for line in lines if (turn := Turn(*map(float, line.split()))).began >= since]


class _Watch(trio.abc.Instrument):
    def __init__(self) -> None:
        self._file = os.open(_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.after_io_wait(0)

    def after_io_wait(self, timeout: float) -> None:
        self._began, self._cpu = time.monotonic(), time.thread_time()

    def before_io_wait(self, timeout: float) -> None:
        if (seconds := time.monotonic() - self._began) > _LONG_SECONDS:
            cpu_seconds = time.thread_time() - self._cpu
            os.write(self._file, f"{seconds} {cpu_seconds} {self._began}\n".encode())


if __name__ == "__main__":
    trio.run = functools.partial(trio.run, instruments=[_Watch()])
    sys.exit(main())
