"""Checks the fuzzers: each must find a bug that is planted in a copy of its parser."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_CPU_SECONDS = 300


class Bug(NamedTuple):
    target: str
    file: str
    right: str
    wrong: str


BUGS = (
    Bug("frames", "wire/frame.py", "if len(header) % ADDRESS_BYTES:", "if False:"),
    Bug("messages", "wire/local.py", "if len(buffer) < end:", "if len(buffer) < end - 1:"),
    Bug(
        "requests",
        "services/api/local/ingest.py",
        "len(request.checksums) != len(ticket.slots)",
        "0",
    ),
    Bug("records", "wire/record.py", " and len(raw) >= _HEAD.size", ""),
    Bug("arena", "services/warm/recovery.py", "damaged.add(number)", "pass"),
    Bug("directory", "wire/directory.py", "if cursor.bucket > BUCKETS:", "if False:"),
    Bug("traces", "wire/trace.py", "if not isinstance(fields, dict):", "if False:"),
    Bug("packed", "connectors/_shared/packing/reference.py", ", append=count)", ")"),
    Bug("tenants", "config/tenants.py", "if quota.reserved > quota.limit:", "if False:"),
    Bug("objects", "wire/objects.py", "len(raw) != rows_at + blocks * _ROW.size", "False"),
)


def is_found(bug: Bug) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for package in ("kvcached", "fuzz"):
            left_out = shutil.ignore_patterns("findings", "__pycache__")
            shutil.copytree(_ROOT / package, Path(folder, package), ignore=left_out)
        parser = Path(folder, "kvcached", bug.file)
        source = parser.read_text()
        if source.count(bug.right) != 1:
            sys.exit(f"{bug.file} no longer has {bug.right!r} once: plant another bug")
        parser.write_text(source.replace(bug.right, bug.wrong))
        command = [sys.executable, "-m", "fuzz", bug.target, f"--seconds={_CPU_SECONDS}"]
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=False)
        return any(Path(folder, "fuzz", "findings", bug.target).glob("crash-*"))


def main() -> int:
    missed = 0
    for bug in BUGS:
        found = is_found(bug)
        print(f"{bug.target}: {'found' if found else 'MISSED'} the bug in {bug.file}", flush=True)
        missed += not found
    return missed


if __name__ == "__main__":
    sys.exit(main())
