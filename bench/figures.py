"""Percentiles, result rows and the fio baseline, for the benchmarks to share."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
DEPTH = 32


class Row(NamedTuple):
    what: str
    figure: str
    target: str
    is_met: bool

    def __str__(self) -> str:
        verdict = "met   " if self.is_met else "MISSED"
        return f"{verdict} {self.what}: {self.figure} [target: {self.target}]"


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * percent / 100))]


def fio(folder: Path, mode: str, size: int, total: int, *more: str) -> float:
    """Bytes a second on one large file, through io_uring and O_DIRECT."""
    command = (
        f"fio --name=bench --ioengine=io_uring --direct=1 --iodepth={DEPTH} --rw={mode} "
        f"--bs={size} --size={total} --output-format=json"
    )
    # Buffers in huge pages, as the arena's are. On small pages a virtual disk is far slower.
    env = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    arguments = [*command.split(), *more, f"--directory={folder}"]
    output = subprocess.run(arguments, env=env, check=True, capture_output=True).stdout
    return float(json.loads(output)["jobs"][0][mode.removeprefix("rand")]["bw_bytes"])
