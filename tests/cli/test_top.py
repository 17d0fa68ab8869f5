import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import termios

from kvcached.tools.rates import between
from tests.cluster.helpers import chain
from tests.support import wait_until


def test_top_outlasts_a_restart_and_restores_the_terminal(daemon):
    chain("first-model").put(daemon.client())
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    modes, screen = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    with contextlib.ExitStack() as stack:
        top = subprocess.Popen(
            [sys.executable, "-m", "kvcached", "top", "-n", "0.2", "-c", daemon.config_path],
            stdin=theirs,
            stdout=theirs,
            env={**os.environ, "TERM": "xterm"},
        )
        for cleanup in (lambda: os.close(ours), lambda: os.close(theirs), top.wait, top.kill):
            stack.callback(cleanup)
        wait_until(lambda: shows("first-model"))
        daemon.kill()
        wait_until(lambda: shows("Retrying"))
        chain("second-model").put(daemon.start().client())
        wait_until(lambda: shows("second-model"))
        os.write(ours, b"q")
        wait_until(lambda: shows("\x1b[?1049l"))
        assert top.wait(60) == 0
        assert termios.tcgetattr(theirs) == modes


def test_rates_and_quantiles_cover_only_the_interval():
    class Counts(dict):
        def __missing__(self, name):
            return 0

    def snapshot(uptime, counts, **stats):
        latency = {"bounds_seconds": [1, 2, 3], "counts": {"ram": counts}}
        return {"uptime_seconds": uptime, "stats": Counts(stats), "latency": latency}

    recent = between(
        snapshot(10, [500, 0, 0, 0], ram_hits=500),
        snapshot(12, [500, 98, 2, 0], ram_hits=600, hit_tokens=1600, miss_tokens=4800),
    )
    assert (recent["hit_ratio"], recent["per_second"]["ram_hits"]) == (0.25, 50)
    assert recent["latency_seconds"]["ram"] == {"p50": 2, "p99": 3}
