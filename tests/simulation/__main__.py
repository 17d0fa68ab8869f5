"""Run many seeds, or replay one with its events."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter

from tests.simulation.run import Result, simulate
from tests.simulation.world import Broken, Violation

# Of processor time, so that a busy machine does not matter.
_SEED_SECONDS = 30
_PROGRESS_SEEDS = 500


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's events")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if arguments.replay is None:
        return soak(range(arguments.first, arguments.first + arguments.seeds), arguments.jobs)
    result = simulate(arguments.replay, is_verbose=True)
    print(f"seed {result.seed}: {result.violation or 'passed'}\ntrace {result.trace_digest}")
    return result.violation is not None


def soak(seeds, jobs):
    totals, seeds_with, failures = Counter(), Counter(), 0
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        run_all = stack.enter_context(multiprocessing.Pool(jobs)).imap if jobs > 1 else map
        for count, result in enumerate(run_all(_guarded, seeds), 1):
            totals += result.tally
            seeds_with.update(result.tally.keys())
            if result.violation:
                failures += 1
                print(f"seed {result.seed}: {result.violation}")
                print(f"  replay it: make soak REPLAY={result.seed}", flush=True)
            if count % _PROGRESS_SEEDS == 0:
                print(f"{count} seeds, {failures} failed", flush=True)
    print(f"{'times':>10} {'seeds':>7}")
    for name in sorted(totals):
        print(f"{totals[name]:10} {seeds_with[name]:7}  {name}")
    print(
        f"seeds {seeds[0]} to {seeds[-1]}: {failures} failed, in {time.monotonic() - began:.0f} s "
        f"and {sum(os.times()[:4]) / len(seeds):.2f} s of processor time a seed"
    )
    return failures > 0


def _guarded(seed):
    """A loop with no await in it, or a fault of the simulation's own, fails only its seed."""

    def interrupt(number, frame):
        raise TimeoutError(f"it took over {_SEED_SECONDS} s")

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, _SEED_SECONDS)
    try:
        return simulate(seed)
    except Exception:
        return Result(seed, Violation(Broken.ERROR, traceback.format_exc()), "", Counter())
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    sys.exit(main())
