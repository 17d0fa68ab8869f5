"""What the kernel says that a process holds."""

import contextlib
import os
from pathlib import Path


def descriptors(pid):
    """What each open descriptor names, except the three standard streams."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if int(link.name) > 2:
                targets.append(os.readlink(link))
    return targets


def mapped_files(pid, is_wanted=bool):
    """The name and inode of each file that is mapped."""
    rows = (line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {(row[5], int(row[4])) for row in rows if len(row) == 6 and is_wanted(row[5])}


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
