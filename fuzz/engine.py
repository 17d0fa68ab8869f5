"""Runs one target under atheris: `python -m fuzz.engine TARGET CPU_SECONDS [LIBFUZZER ARGS]`."""

import importlib
import logging
import os
import signal
import sys
import time
from typing import NoReturn

import atheris

_HANG_CPU_SECONDS = 20


def main() -> None:
    name, seconds, *options = sys.argv[1:]
    with atheris.instrument_imports(include=["kvcached"]):
        target = importlib.import_module(f"fuzz.targets.{name}")
    logging.disable(logging.WARNING)
    # libFuzzer's own limits count wall time, which means little on a shared machine.
    signal.signal(signal.SIGVTALRM, _hang)
    start = time.process_time()

    def run(data: bytes) -> None:
        if (spent := time.process_time() - start) > float(seconds):
            print(f"stat::cpu_seconds: {spent:.0f}", flush=True)
            os.kill(os.getpid(), signal.SIGUSR1)  # libFuzzer prints its totals and exits.
        signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_CPU_SECONDS)
        target.check(data)

    atheris.Setup([sys.argv[0], *options], run)
    atheris.Fuzz()


def _hang(*_: object) -> NoReturn:
    raise AssertionError(f"one input took over {_HANG_CPU_SECONDS} s")


if __name__ == "__main__":
    main()
