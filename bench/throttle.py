"""A real disk at a lower rate, through a control group of this process's own. It needs root."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")


@contextmanager
def throttled(folders: Sequence[Path], *, read: int = 0, write: int = 0) -> Iterator[None]:
    """Limit this process, and those that it starts meanwhile, on each of the folders' disks.

    The rates are in bytes a second, with 0 for no limit.
    """
    is_version_1 = (_GROUPS / "blkio").exists()
    top, key = (_GROUPS / "blkio", ":blkio:") if is_version_1 else (_GROUPS, "0::")
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    home = top / next(line for line in lines if key in line).partition(f"{key}/")[2]
    (group := top / f"kvcached-bench-{os.getpid()}").mkdir()
    try:
        for disk in map(_whole_disk, folders):
            if is_version_1:
                (group / "blkio.throttle.read_bps_device").write_text(f"{disk} {read}")
                (group / "blkio.throttle.write_bps_device").write_text(f"{disk} {write}")
            else:
                (group / "io.max").write_text(f"{disk} rbps={read or 'max'} wbps={write or 'max'}")
        (group / "cgroup.procs").write_text("0")
        yield
    finally:
        (home / "cgroup.procs").write_text("0")
        group.rmdir()


def _whole_disk(folder: Path) -> str:
    device = folder.stat().st_dev
    node = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    return ((node.parent if (node / "partition").exists() else node) / "dev").read_text().strip()
