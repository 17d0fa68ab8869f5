"""Lossless packing on a CPU, with real KV: `python -m bench.packing [SECTION...]`.

The first run downloads four small models, and keeps their KV in .cache/bench-packing.
"""

import argparse
import sys

from bench.figures import Row
from bench.packing import capacity, engine, speed, values

# The last one binds the process to one core.
SECTIONS = {
    "values": values.table,
    "capacity": capacity.tokens_held,
    "engine": engine.with_a_model,
    "daemon": speed.through_a_daemon,
    "core": speed.on_one_core,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.packing", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}: choose from {', '.join(SECTIONS)}")
    are_met = True
    for section in filter(chosen.__contains__, SECTIONS):
        print(f"== {section}", flush=True)
        for line in SECTIONS[section]():
            print(line, flush=True)
            are_met &= not isinstance(line, Row) or line.is_met
    return 0 if are_met else 1


if __name__ == "__main__":
    sys.exit(main())
