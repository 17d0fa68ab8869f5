"""Measures kvcached beside Mooncake Store, LMCache, Valkey and the hardware's limits."""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

from bench.figures import KIB, MIB, Row
from bench.peers import chart, remote, sections, tables
from bench.peers.contenders import SYSTEMS
from bench.peers.race import ROOT
from bench.peers.results import from_records
from bench.peers.workload import BATCH_BYTES, SIZES

PAGE = ROOT / "docs/performance.md"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    add, several = parser.add_argument, min(4, max(2, len(os.sched_getaffinity(0))))
    sizes = [size // KIB for size in SIZES]
    add("sections", nargs="*", help=f"some of {', '.join(sections.SECTIONS)}; all by default")
    add(
        "--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, metavar="NAME", help="%(choices)s"
    )
    add("--sizes", nargs="+", type=int, choices=sizes, default=sizes, help="blocks, in KiB")
    add("--clients", nargs="+", type=int, default=[1, several], help="counts of client processes")
    add("--rounds", type=int, default=5)
    add("--batched-mib", type=int, default=256, help="what a round moves in batches")
    add("--prefix-mib", type=int, default=1024, help="what `remote` fetches; a multiple of 64")
    add("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    add("--out", type=Path, default=Path("build/bench-peers"), help="a folder for the results")
    add("--peers-venv", type=Path, default=Path(".venv-peers"))
    add("--saved", action="store_true", help="measure nothing, and report what --out holds")
    add("--publish", action="store_true", help="put the tables and the chart into the docs")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections.SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    if min(options.rounds, *options.clients) < 1:
        parser.error("--rounds and --clients must be 1 or more")
    if options.batched_mib < (least := max(options.clients) * BATCH_BYTES // MIB):
        parser.error(f"--batched-mib must be {least} or more, so that each client has a batch")
    if options.prefix_mib < 1 or options.prefix_mib * MIB % remote.STEP_BYTES:
        parser.error("--prefix-mib must be a multiple of 64")
    if options.publish and options.sections:
        parser.error("--publish needs every section")
    return options


def report(names: list[str], folder: Path) -> dict[str, str]:
    """Write results.md and the chart, and return the Markdown of each part of the manual."""
    figures = [json.loads(sections.saved(name, folder).read_text()) for name in names]
    rows = [Row(**row) for each in figures for row in each["targets"]]
    parts = {"targets": tables.of_targets(rows)}
    if results := from_records([record for each in figures for record in each.get("race", ())]):
        parts |= {"losses": tables.of_losses(results), "race": tables.of_race(results)}
        chart.draw(results, folder / "performance.png")
    text = "\n\n".join(reversed(parts.values())) + "\n"
    (folder / "results.md").write_text(text)
    print(text)
    print(f"{sum(row.is_met for row in rows)} of {len(rows)} targets met. See {folder}/.")
    if results:
        parts["race"] = tables.of_race(results, for_manual=True)
    return parts


def publish(parts: dict[str, str], folder: Path) -> None:
    page = PAGE.read_text()
    for name, text in parts.items():
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->{after}"
    PAGE.write_text(page)
    PAGE.with_suffix(".png").write_bytes((folder / "performance.png").read_bytes())


def main() -> None:
    options = parse_options()
    names = options.sections or list(sections.SECTIONS)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in [] if options.saved else names:
        began = time.monotonic()
        outcome = "done" if sections.run(name, options) else "FAILED"
        print(f"{name}: {outcome} after {time.monotonic() - began:.0f} s", flush=True)
    missing = [name for name in names if not sections.saved(name, options.out).exists()]
    parts = report([name for name in names if name not in missing], options.out)
    if missing:
        sys.exit(f"no results from: {', '.join(missing)}")
    if options.publish:
        publish(parts, options.out)


if __name__ == "__main__":
    main()
