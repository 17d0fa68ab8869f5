"""A daemon whose wall clock the test can step. Run as a module, this file is that daemon."""

import os
import sys
import time
from pathlib import Path

_OFFSET_FILE = "clock-offset"
COMMAND = [sys.executable, __file__, "serve"]
"""For `Daemon(command=...)`."""


def set_clock(daemon, seconds_ahead):
    """It holds at once, and for later starts."""
    (draft := daemon.folder / f"{_OFFSET_FILE}.new").write_text(str(int(seconds_ahead)))
    draft.replace(daemon.folder / _OFFSET_FILE)


def _serve():
    true_ns, offset = time.time_ns, Path(os.getcwd(), _OFFSET_FILE)
    time.time_ns = lambda: true_ns() + (int(offset.read_text()) if offset.exists() else 0) * 10**9
    time.time = lambda: time.time_ns() / 1e9
    from kvcached.cli import main  # Only now, as modules keep `time.time_ns` as a default.

    return main()


if __name__ == "__main__":
    sys.exit(_serve())
