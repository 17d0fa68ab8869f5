"""The parts of a run. Each has a process of its own, and leaves SECTION.json in the folder."""

import argparse
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.figures import KIB, MIB
from bench.peers import remote
from bench.peers.contender import BenchmarkError
from bench.peers.contenders import ENTRIES, MOONCAKE_OVER_TCP
from bench.peers.race import race
from bench.peers.results import Results, to_records
from bench.peers.targets import judge
from bench.peers.workload import Workload

# The other benchmarks, each a function from a folder on the SSD to rows of the targets' table.
_ELSEWHERE = {
    "prompt": "bench.prompt:targets",
    "ssd": "bench.ssd_rates:targets",
    "quic": "bench.peer:targets",
    "busy": "bench.busy:targets",
    "million": "bench.million:targets",
}
SECTIONS = ("ram", *_ELSEWHERE, "remote")
# Mooncake opens wildcard ports whatever its flags, so the peers get only loopback. With a
# /dev/shm of its own, an interrupted run leaves none of LMCache's pools behind.
_SET_UP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
_ISOLATED = ("unshare", "--map-root-user", "--net", "--mount", "sh", "-c", _SET_UP, "sh")


def run(section: str, options: argparse.Namespace) -> bool:
    """Whether it ran to its end."""
    saved(section, options.out).unlink(missing_ok=True)
    has_peers = any(entry.is_peer for entry in ENTRIES if entry.system in options.systems)
    isolated = section == "remote" or (section == "ram" and has_peers)
    command = [
        sys.executable,
        "-m",
        "bench.peers.sections",
        section,
        json.dumps(vars(options), default=str),
    ]
    return not subprocess.run([*(_ISOLATED if isolated else ()), *command], check=False).returncode


def saved(section: str, folder: Path) -> Path:
    return Path(folder) / f"{section}.json"


def _measure(section: str, options: argparse.Namespace) -> dict[str, Any]:
    if section in _ELSEWHERE:
        rows = pkgutil.resolve_name(_ELSEWHERE[section])(Path(options.dir).absolute())
        return {"targets": [row._asdict() for row in rows]}
    entries = [entry for entry in ENTRIES if entry.system in options.systems]
    peers_python = Path(options.peers_venv).absolute() / "bin/python"
    if section == "remote":
        python = peers_python if MOONCAKE_OVER_TCP.system in options.systems else None
        rows = remote.targets(options.prefix_mib * MIB, options.rounds, python)
        return {"targets": [row._asdict() for row in rows]}
    results: Results = {}
    for kib in options.sizes:
        workload = Workload.standard(kib * KIB, options.batched_mib * MIB)
        results |= race(entries, workload, options.clients, options.rounds, peers_python)
    return {"targets": [row._asdict() for row in judge(results)], "race": to_records(results)}


def main() -> None:
    section, options = sys.argv[1], argparse.Namespace(**json.loads(sys.argv[2]))
    try:
        figures = _measure(section, options)
    except BenchmarkError as error:
        sys.exit(str(error))
    saved(section, options.out).write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
