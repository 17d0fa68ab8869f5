"""The interpreter's exit, while a daemon thread is inside the extension."""

import subprocess
import sys

from kvcached.wire import table

UNMAPPING = f"""
import mmap, threading
from kvcached import accel

def new_table():
    arena = mmap.mmap(-1, 64 << 20, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return accel.native.SharedTable({table.VERSION}, mmap.mmap(-1, 1 << 16), arena, 2, 8192, 16)

tables = [new_table()]
# `start` returns once the thread lets go of the GIL, which it does to unmap the arena.
threading.Thread(target=tables.clear, daemon=True).start()

class SlowExit:
    def __del__(self, sleep=__import__("time").sleep):
        sleep(0.5)

slow = SlowExit()
"""


def test_a_thread_may_be_dropping_the_last_use_of_a_mapping():
    assert subprocess.run([sys.executable, "-c", UNMAPPING], timeout=60).returncode == 0
