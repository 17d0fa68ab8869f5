"""Run fuzzers, each in its own process, and print one line for each."""

import argparse
import hashlib
import importlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import FINDINGS, TARGETS

_MAX_INPUT_BYTES = 8192
_TOKENS = Path(__file__).parent / "tokens.dict"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=float, default=600, help="CPU time for each")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--work", type=Path, default=Path(".cache/fuzz"), help="corpora and logs")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no fuzzer is called {unknown.pop()!r}: choose from {', '.join(TARGETS)}")
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda name: _fuzz(name, options), options.targets or TARGETS))
    return 0 if all(passed) else 1


def _fuzz(name: str, options: argparse.Namespace) -> bool:
    corpus, findings = options.work / name, FINDINGS / name
    log = corpus.with_suffix(".log")
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    for seed in importlib.import_module(f"fuzz.targets.{name}").seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    command = [
        *(sys.executable, "-m", "fuzz.engine", name, str(options.seconds)),
        *(f"-max_len={_MAX_INPUT_BYTES}", f"-artifact_prefix={findings}/", "-print_final_stats=1"),
        "-rss_limit_mb=8192",  # tracemalloc leaks about 2 KiB for each trace that is read.
        "-report_slow_units=1200",  # It counts wall time; the engine limits CPU time.
        *(f"-dict={_TOKENS}", str(corpus), str(findings)),
    ]
    with log.open("wb") as output:
        status = subprocess.run(command, stdout=output, stderr=output, check=False).returncode
    text = log.read_text(errors="replace")
    spent = re.findall(r"cpu_seconds: (\d+)", text)
    if status or not spent:
        print(f"{name}: FAILED. The end of {log}:", *text.splitlines()[-50:], sep="\n", flush=True)
        return False
    inputs = int(re.findall(r"number_of_executed_units: (\d+)", text)[-1])
    edges = int(re.findall(r" cov: (\d+)", text)[-1])
    totals = f"{spent[-1]} s of CPU time, {inputs:,} inputs, {edges} edges"
    print(f"{name}: no finding in {totals}", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
