"""A real disk at a lower rate, through a control group of this process's own. It needs root."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")


@contextmanager
def writes_throttled(folder: Path, bytes_per_second: int) -> Iterator[None]:
    """Limit what this process, and those that it starts meanwhile, write to the folder's disk."""
    is_version_1 = (_GROUPS / "blkio").exists()
    top, key = (_GROUPS / "blkio", ":blkio:") if is_version_1 else (_GROUPS, "0::")
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    home = top / next(line for line in lines if key in line).partition(f"{key}/")[2]
    (group := top / f"kvcached-bench-{os.getpid()}").mkdir()
    try:
        disk = _whole_disk(folder)
        if is_version_1:
            (group / "blkio.throttle.write_bps_device").write_text(f"{disk} {bytes_per_second}")
        else:
            (group / "io.max").write_text(f"{disk} wbps={bytes_per_second}")
        (group / "cgroup.procs").write_text("0")
        yield
    finally:
        (home / "cgroup.procs").write_text("0")
        group.rmdir()


def _whole_disk(folder: Path) -> str:
    device = folder.stat().st_dev
    node = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    return ((node.parent if (node / "partition").exists() else node) / "dev").read_text().strip()
