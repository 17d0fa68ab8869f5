"""The copy path and real vLLM on a GPU: `python -m bench.gpu [--rehearse] [SECTION...]`.

At full size it needs a GPU with 48 GiB, and 80 GiB of RAM with 70 of them free in /dev/shm. Each
section runs in a process of its own, under a time limit, with its log in $OUT or .cache/bench-gpu.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from bench.figures import Row
from bench.gpu import copies, report, serving
from bench.gpu.plan import FULL, REHEARSAL

# With the seconds that each may take. Baselines come before what is compared with them.
SECTIONS = {
    "copies": (copies.by_shape, 120),
    "ways": (copies.by_page_size, 120),
    "packing": (partial(copies.by_shape, pack=True), 180),
    "vllm-none": (serving.with_no_connector, 240),
    "vllm-native": (serving.with_vllms_own, 360),
    "vllm-ours": (serving.with_ours, 540),
    "vllm-packed": (serving.with_packing, 360),
}
_CLEAN_UP_SECONDS = 20
_LOG_TAIL_LINES = 25


def measure(section: str, is_rehearsal: bool, results: Path) -> None:
    """Each figure is written at once, so that a section that fails keeps those before."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    with results.open("a", buffering=1) as file:
        for figure in SECTIONS[section][0](REHEARSAL if is_rehearsal else FULL):
            print(json.dumps({"section": section, **figure}), file=file)


def run(section: str, is_rehearsal: bool, folder: Path) -> tuple[list[dict], Row | None]:
    """The section's figures, and a row if it did not finish."""
    results, log = folder / f"{section}.jsonl", folder / f"{section}.log"
    results.write_text("")
    command = [sys.executable, "-m", "bench.gpu", section, "--into", str(results)]
    limit = SECTIONS[section][1]
    with log.open("w") as output:
        child = subprocess.Popen(
            command + ["--rehearse"] * is_rehearsal,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        trouble = f"exit status {child.returncode}" if child.wait(limit) else None
    except subprocess.TimeoutExpired:
        trouble = "out of time"
    finally:
        # First it may remove its arena. Then its engine and its daemon go, whatever their state.
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_CLEAN_UP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    figures = list(map(json.loads, results.read_text().splitlines()))
    if not trouble:
        return figures, None
    print(*log.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:], sep="\n")
    return figures, Row(f"Section {section}", f"{trouble}; see {log}", f"ends in {limit} s", False)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rehearse", action="store_true", help="with a tiny model, on a CPU")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}: choose from {', '.join(SECTIONS)}")
    if options.into:
        measure(*options.sections, options.rehearse, options.into)
        return 0
    if not (options.rehearse or torch.cuda.device_count()):
        parser.error("torch finds no GPU. --rehearse runs the same code on a CPU")
    # vLLM's own connector needs a GPU.
    chosen = options.sections or set(SECTIONS) - {"vllm-native" if options.rehearse else ""}
    folder = Path(os.environ.get("OUT", ".cache/bench-gpu")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    earlier, lines, is_whole = [], [], True
    for section in filter(chosen.__contains__, SECTIONS):
        print(f"== {section}", flush=True)
        figures, failure = run(section, options.rehearse, folder)
        new = [line for figure in figures for line in report.judge(figure, earlier)]
        for line in [*new, failure] if failure else new:
            print(line if isinstance(line, Row) else f"       {line}", flush=True)
        earlier += figures
        lines += new
        is_whole &= not failure
    if options.rehearse:
        print("This was a rehearsal: its figures say nothing about a GPU.")
        return 0 if is_whole else 1
    return 0 if is_whole and all(line.is_met for line in lines if isinstance(line, Row)) else 1


if __name__ == "__main__":
    sys.exit(main())
