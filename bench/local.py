"""One node against its targets, through the public client and a real daemon.

Each ratio's baseline is measured in the same run. Bytes are verified outside the timing.
"""

import argparse
import shutil
from pathlib import Path

from bench import local_ram, local_ssd
from bench.figures import Row

CASES = {
    "gpu": local_ram.gpu_lookup,
    "memory": local_ram.daemon_memory,
    "ssd": local_ssd.ssd_hits,
    "spill": local_ssd.puts_while_spilling,
    "overflow": local_ssd.overflow,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; all by default")
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not shutil.which("fio"):
        parser.exit(1, "fio is not installed: install your distribution's package `fio`\n")
    rows: list[Row] = []
    for name in arguments.cases or CASES:
        for row in CASES[name](arguments.dir):
            rows.append(row)
            print(row, flush=True)
    print(f"{sum(row.is_met for row in rows)} of {len(rows)} targets met")


if __name__ == "__main__":
    main()
